"""EBNF with quoted terminals, as plain rules. A file is in one of the `NOTATIONS`, and is read by its rules alone.

A group, option, repetition or character class in the rule of x becomes a symbol of its own: x.1, x.2 and so on.
Every choice is even, so an option is taken half of the time, and a repetition goes on half of the time.
"""

import re
import unicodedata
import warnings
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from nanocfg import cfg

MAX_CLASS = 5_000  # characters in a class
MAX_COUNT = 200  # in x{m,n}
_Side = tuple[str, ...]  # a right side, with 'x for the terminal x

_HEX = r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}"
_CODE = r"\#x[0-9A-Fa-f]+"
_TEXT = r""""[^"\n]*"|'[^'\n]*'|‘[^’\n]*’|“[^”\n]*”"""
_NONE = "(?!)"
_EBNF = {  # as people write it by hand. Each kind of token is tried in this order; `escape` applies within them
    "blank": r"[^\S\n]+|\\?\n|//.*|/\*(?s:.*?)\*/|\(\*(?s:.*?)\*\)",
    "remark": rf"(?!{_CODE}\b)\#.*|\[\s*(?i:wfc|vc):.*?\]|\[\d+[a-z]?\](?=[ \t]*\w+\s*::=)",
    "directive": r"%[ \t]*[a-z]+.*",
    "defines": r"::=|:=|-?->|→|=|:",
    "text": r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|‘[^’\n]*’|“[^”\n]*”""",
    "code": _CODE,
    "class": rf"""\[\^.*?\]|\[(?:{_HEX}|\\.|{_CODE}|\w-\w|[a-z][A-Z]|[\d_]|[^\w"'‘“<\]\n])++\]""",  # it holds no quote and no name
    "count": r"[?*+]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}|\{\s*,\s*\d+\s*\}|~\s*\d+(?:\s*\.\.\s*\d+)?",
    "name": r"<[^\s<>|][^<>|\n]*>|\w+(?:-\w+)*(?:\.-?\d+(?=\s*:))?",
    "range": r"\.\.\.?|…",
    "sign": r"\S",
    "escape": _HEX + r"""|\\[nrt\\"'\[\]^/-]""",
}
_GBNF = {"remark": r"\#.*", "defines": "::=", "class": r"\[(?:\\.|[^\]\\\n])+\]", "name": r"[\w-]+", "range": _NONE}
_W3C = {"defines": "::=", "text": _TEXT, "class": r"\[[^\]\n]+\]", "name": r"\w+(?:-\w+)*", "escape": _NONE}
_LARK = {"remark": r"\#.*", "defines": ":|->", "class": _NONE, "escape": _HEX + r'|\\[nrtf\\"]'}
_ISO = {"defines": "=", "text": _TEXT, "class": _NONE, "count": _NONE, "escape": _NONE}
NOTATIONS = {"gbnf": _GBNF, "w3c": _W3C, "lark": _LARK, "iso": _ISO, "ebnf": {}}  # how each differs from _EBNF
_ROOTS = {"::=": "root", ":": "start"}  # of GBNF and of Lark
_CLOSES = {"(": ")", "[": "]", "{": "}"}
_UNREAD = {  # what these mean where they begin an item
    "/": "a regular expression (or ABNF's /) is not read: write it with quoted terminals, classes and |",
    "-": "an exception, A - B, is not context-free in general: list what is left",
    "?": "a special sequence, ? ... ?, is prose: write its rules",
    ".": "`.` for any character has no alphabet to draw from: list the characters in a class",
    "!&~": "a negation or lookahead is not context-free: list what is allowed",
    "\"'": "a quote is not closed",
}
_UNREAD_CLASSES = {
    r"^\^": "is a negated class, which has no alphabet to draw from: list what is allowed",
    r"^(?:\\.|[^\\])*\\[dDwWsSp]|\[:\w+:": "is a regular expression's shorthand: list the characters, as in [0-9]",
    r"^\s*(\d*\.\d+|\d+/\d+)\s*$": "is a weight, and EBNF has none: write plain rules, or drop the weights",
}


class _Token(NamedTuple):
    kind: str  # a key of _EBNF, or label
    text: str
    line: int
    spaced: bool  # white space comes before it


def _scan(text: str, patterns: dict[str, str], nests: bool) -> list[_Token]:
    pattern = re.compile("|".join(f"(?P<{kind}>{x})" for kind, x in patterns.items()))
    tokens = []
    at, line, spaced = 0, 1, True
    while found := pattern.match(text, at):
        end = found.end()
        while nests and found[0][:2] == "(*" and text.count("(*", at, end) > text.count("*)", at, end):
            end = text.find("*)", end) + 2 if "*)" in text[end:] else at + 1  # never closed: the * is then refused
        is_blank = found.lastgroup in ("blank", "remark")
        if found.lastgroup == "remark" and re.match(r"#\s*\w+\s*[|;]", found[0]):  # it would hide the rest of a rule
            tokens.append(_Token("label", found[0], line, spaced))
        if not is_blank:
            tokens.append(_Token(str(found.lastgroup), found[0], line, spaced))
        line += text.count("\n", at, end)
        at, spaced = end, is_blank
    return tokens


class _Reader:
    """Recursive descent. Each method takes tokens off `self.todo`, which holds the rest of one rule, reversed."""

    def __init__(self, text: str, name: str, notation: str, chosen: bool) -> None:
        self.name = name
        self.notation = notation
        self.chosen = chosen  # by the file's extension or by --notation, and not by us
        self.patterns = _EBNF | NOTATIONS[notation]
        self.rules: cfg.Rules = {}
        self.helpers: dict[tuple[_Side, ...], str] = {}
        self.doubts: list[cfg.GrammarError] = []
        self.notes: dict[str, str] = {}  # a kind of warning -> its first case
        self.start: str | None = None
        self.taken = 0  # tokens so far
        self.fault: cfg.GrammarError | None = None
        try:
            self.read_rules(text)
            self.g = self.rooted()
        except cfg.GrammarError as error:
            self.fault = error
        except RecursionError:
            self.fault = cfg.GrammarError(f"{name}: its brackets are nested too deeply")

    def error(self, token: _Token, cause: str) -> cfg.GrammarError:
        return cfg.GrammarError(f"{self.name}:{token.line}: {cause}")

    def doubt(self, token: _Token, cause: str) -> None:
        """Refuse the file in the end. Until then it counts as read, so that no other notation takes it in silence."""
        self.doubts.append(self.error(token, cause))

    def read_rules(self, text: str) -> None:
        tokens = _scan(text, self.patterns, nests=self.notation == "iso")
        if self.notation == "ebnf" and any(token.text in "\"'" for token in tokens):  # "\" may be a whole literal
            self.patterns |= {"text": _TEXT, "escape": _NONE}
            tokens = _scan(text, self.patterns, nests=False)
        for token in (token for token in tokens if token.kind == "directive"):
            line = " ".join(re.split(r"\s//|\s#", token.text[1:])[0].split())
            if re.fullmatch(r"start \S+", line):
                self.start = line.split()[1]
            elif not re.fullmatch(r"""(import common\.|ignore )(WS|WS_INLINE|NEWLINE|" "|/(\\s| )\+?/)""", line):
                raise self.error(token, f"%{line} is not read: remove it, and write rules for any terminals it names")
        bodies = self.split([token for token in tokens if token.kind not in ("directive", "label")])
        for token in tokens:
            if token.kind == "label" and self.defines == ":" and not self.chosen:
                self.doubt(
                    token, f"{token.text[:30]} is a comment here, but a label and more of the rule in ANTLR: drop it"
                )
        self.heads = Counter(head for head, _ in bodies)

        # GBNF and Lark are known by their roots. In the others, unless chosen, what may be a slip is refused.
        has_root = _ROOTS.get(self.defines) in self.heads
        if self.notation in ("gbnf", "lark") and not (self.chosen or has_root):
            raise self.error(tokens[0], f"{self.notation} needs a root")
        self.wary = not self.chosen and self.notation in ("w3c", "ebnf")
        for self.head, body in bodies:
            self.last = body[0]
            self.todo = body[:0:-1]
            if self.head in self.rules and self.notation in ("gbnf", "lark"):
                raise self.error(self.last, f"{self.head} is defined twice: join its rules with |")
            if self.peek().text == "|" and self.peek().line > self.last.line:
                self.doubt(body[1], "nothing before this | would be an empty rule: drop the | or, to keep it, write ε")
            is_class = [token.kind for token in self.todo] == ["class"] and self.heads[self.head] == 1
            if not self.chosen and not is_class:
                self.doubt_weights(body)
            weights = self.rules.setdefault(self.head, {})
            for side in self.atom() if is_class else self.alternatives():  # a lone class needs no helper
                weights[side] = weights.get(side, 0) + 1
            if self.todo:
                raise self.error(self.peek(), f"{self.peek().text} closes nothing")

    def doubt_weights(self, body: list[_Token]) -> None:
        ends = [a for a, b in pairwise(body) if b.text == "|"] + body[-1:]  # of the alternatives
        if numbers := [end for end in ends if end.kind == "class" and re.fullmatch(r"\[[1-9]\d*\]", end.text)]:
            ways = f"{numbers[0].text} is a weight under --notation nltk, and a class of digits under gbnf or w3c"
            if numbers == ends and len(ends) + self.heads[self.head] > 2:
                raise self.error(numbers[0], f"{ways}: choose one")
            self.doubt(numbers[0], f"{ways}: choose one")

    def split(self, tokens: list[_Token]) -> list[tuple[str, list[_Token]]]:
        """Each rule's name, and its tokens from the defining sign on, without the ; or . that may end it."""
        self.defines = next((token.text for token in tokens if token.kind == "defines"), "")
        starts = []
        for k in (k for k, token in enumerate(tokens) if token.text == self.defines):
            first = max(0, k - 1)
            while first > 0 and tokens[first - 1].line == tokens[first].line and tokens[first - 1].text not in ";.":
                first -= 1
            head = [t for t in tokens[first:k] if t.text not in ("?", "!")]  # Lark's marks for its trees
            if self.defines == ":" and head and head[-1].text == "}":
                raise self.error(tokens[k], "Lark's templates are not read: write a rule for each use")
            if not head or any(t.kind != "name" for t in head) or (len(head) > 1 and self.defines != "="):
                cause = f"expected one name before '{self.defines}': quote it if it is a terminal"
                raise self.error(tokens[k], f"{cause}. {cfg.NOTATIONS}")
            starts.append((first, k, re.sub(r"\.-?\d+$", "", "_".join(t.text for t in head))))
        if not starts or starts[0][0] > 0:
            line = tokens[0].line if tokens else 1
            rule = f"a rule of {self.notation}" if self.chosen else "a rule"
            raise cfg.GrammarError(f"{self.name}:{line}: expected {rule}, which begins with a name. {cfg.NOTATIONS}")
        ends = [first for first, _, _ in starts[1:]] + [len(tokens)]
        bodies = [(name, tokens[k:end]) for (_, k, name), end in zip(starts, ends, strict=True)]

        lasts = [body[-1].text for _, body in bodies]
        has_stops = self.defines == "=" or (self.notation == "ebnf" and len(lasts) > 1 and set(lasts) == {"."})
        marks = {";", "."} if has_stops else {";"}
        if self.notation == "iso" and not self.chosen and not marks.issuperset(lasts):
            raise self.error(tokens[0], "iso ends each rule with ;")
        if self.defines != "=" and marks.intersection(lasts) and not marks.issuperset(lasts[:-1]):
            raise self.error(bodies[lasts.index(";")][1][-1], "is ; a terminal? Quote it, or end every rule with one")
        bodies = [(name, body[:-1] if body[-1].text in marks else body) for name, body in bodies]
        is_braced = all(len(body) > 2 and body[1].text + body[-1].text == "{}" for _, body in bodies)
        if is_braced and len(bodies) > 1 and self.notation == "ebnf" and not self.chosen:
            raise self.error(tokens[0], "{ } round every rule seems to be pest, a PEG: drop them, or write ( )*")
        return bodies

    def rooted(self) -> cfg.Grammar:
        """The root is GBNF's `root`, Lark's `start`, or else the first rule, unless another reaches all the rest."""
        if self.start and self.start not in self.rules:
            raise cfg.GrammarError(f"{self.name}: the start symbol {self.start} has no rule")
        root = self.start or _ROOTS.get(self.defines)
        g = cfg.Grammar(self.rules, root if root in self.rules else None, name=self.name)
        if g.unreachable and g.start != root:  # ISO's grammars are often written from the leaves up
            used = {b for a in self.rules for side in self.rules[a] for b in side if b != a}
            top = next((a for a in self.rules if a not in used), list(self.heads)[-1])
            if not (other := cfg.Grammar(self.rules, top, name=self.name)).unreachable:
                self.notes["root"] = f"{self.name}: the root is taken to be {top}: write %start {g.start} for the first"
                return other
        return g

    def peek(self, ahead: int = 1) -> _Token:
        return self.todo[-ahead] if ahead <= len(self.todo) else _Token("end", "", 0, True)

    def take(self) -> _Token:
        if not self.todo:
            raise self.error(self.last, f"the rule of {self.head} ends too soon")
        self.taken += 1
        self.last = self.todo.pop()
        return self.last

    def fresh(self) -> str:
        """A new helper, named after the rule that it is in."""
        stem, end = (self.head[:-1], ">") if self.head[0] == "<" else (self.head, "")
        names = (f"{stem}.{number}{end}" for number in range(1, len(self.rules) + len(self.heads) + 2))
        return next(name for name in names if name not in self.rules and name not in self.heads)

    def choice(self, sides: list[_Side]) -> _Side:
        """What stands for any one of these sides."""
        if len(set(sides)) == 1:
            return sides[0]
        if tuple(sides) not in self.helpers:
            self.helpers[tuple(sides)] = name = self.fresh()
            self.rules[name] = dict(Counter(sides))
        return (self.helpers[tuple(sides)],)

    def repeated(self, side: _Side, least: int, most: int | None) -> _Side:
        if not least <= (least if most is None else most) <= MAX_COUNT:
            raise self.error(self.last, f"counts must rise, and the limit is {MAX_COUNT}")
        if (size := len(side) * (most or least)) > cfg.MAX_LENGTH:
            raise self.error(self.last, f"the counts make {size:,} symbols in a row; the limit is {cfg.MAX_LENGTH:,}")
        if most is not None or not side:
            return self.choice([side * n for n in range(least, (most or least) + 1)])
        more = self.fresh()
        self.rules[more] = {(*side, more): 1, side if least else (): 1}
        return (*side * (least - 1), more)

    def alternatives(self) -> list[_Side]:
        sides = [self.sequence()]
        while self.peek().text == "|":
            self.take()
            sides.append(self.sequence())
        return sides

    def sequence(self) -> _Side:
        items: list[list[_Side]] = []
        while self.peek().text not in ("", "|", ")", "]", "}"):
            if self.peek().text == "," and self.defines == "=":
                self.take()
            elif self.peek().text == "," and self.defines == "::=" and self.notation == "ebnf" and items:
                self.doubt(self.take(), "is this comma a terminal? Quote it, or drop it")
            elif self.peek().text == "->" and self.defines == ":":  # Lark's name for an alternative
                self.take()
                self.take()
            else:
                items.append(self.item())
        return tuple(symbol for sides in items for symbol in self.choice(sides))

    def item(self) -> list[_Side]:
        """An atom with the counts that follow it."""
        sides = self.atom()
        while self.peek().kind == "count":
            after_group = self.last.text in _CLOSES.values()
            sign = self.take()
            after = self.peek()
            if after.text == "?":
                ways = f"is a lazy repetition in ANTLR, and an option elsewhere: write x{sign.text} or (x{sign.text})?"
                raise self.error(sign, f"{sign.text}? {ways}")
            if self.wary and sign.text in "?*+":
                if sign.text == "*" and sign.spaced and not after.spaced and after.text not in "|)]},":
                    raise self.error(sign, "a * before its item is ABNF's: write it after, as in x*")
                is_operand = after.kind == "name" or (after.kind == "text" and after.spaced)
                if is_operand and after.line == sign.line and sign.spaced == after.spaced and not after_group:
                    raise self.error(sign, f"{sign.text} has two readings: quote a terminal, or write x{sign.text} y")
            count = {"?": "0,1", "*": "0,", "+": "1,"}.get(sign.text, sign.text.replace("..", ","))
            bounds = [bound.strip() for bound in count.strip("{}~").split(",")]
            sides = [self.repeated(self.choice(sides), int(bounds[0] or 0), int(bounds[-1]) if bounds[-1] else None)]
        return sides

    def atom(self) -> list[_Side]:
        opens_rule = self.last.kind == "defines"
        token = self.take()
        if token.kind in ("text", "code"):
            return self.literal(token)
        if token.kind == "class":
            return self.character_class(token)
        if token.kind == "name":
            return [self.symbol(token)]
        if token.text == "(" or (token.text in _CLOSES and self.notation not in ("gbnf", "w3c")):
            return self.group(token, opens_rule)
        cause = next((_UNREAD[signs] for signs in _UNREAD if token.text in signs), "this is not understood")
        raise self.error(token, f"{cause}. If {token.text} is a terminal, quote it: every terminal must be quoted")

    def symbol(self, token: _Token) -> _Side:
        if token.text.isdecimal() and self.peek().text == "*" and token.text not in self.heads:  # ISO's 3 * x
            if not self.take().spaced and self.notation != "iso" and not self.peek().spaced:
                raise self.error(token, f"{token.text}*x is ABNF's 'at least': write x+, or {token.text} * x")
            return self.repeated(self.choice(self.atom()), int(token.text), int(token.text))

        # ISO's names may hold spaces: take the longest that has a rule.
        words = [token.text]
        while self.defines == "=" and self.peek(len(words)).kind == "name":
            words.append(self.peek(len(words)).text)
        while words and "_".join(words) not in self.heads:
            words.pop()
        if not words and token.text not in ("ε", "ϵ"):
            raise self.error(token, f"{token.text} has no rule: mend its spelling, or quote it if it is a terminal")
        for _ in words[1:]:
            self.take()
        return ("_".join(words),) if words else ()

    def group(self, opening: _Token, opens_rule: bool) -> list[_Side]:
        one_name = self.peek().kind == "name" and self.peek(2).text == ")"
        sides = self.alternatives()
        if self.peek().text != _CLOSES[opening.text]:
            raise self.error(opening, f"this {opening.text} is not closed: quote it if it is a terminal")
        self.take()
        has_arrows = self.defines in ("->", "-->", "→")
        if opening.text == "[":
            return [self.choice([(), self.choice(sides)])]
        if opening.text == "{":
            if self.wary and has_arrows:  # linguists write a choice so
                raise self.error(opening, "{ } has three readings: write ( )* to repeat, ( | ) to choose, or quotes")
            at_least_one = self.peek().text == "-" and self.peek(2).text in ("", *",|)]}")  # ISO's {x}-
            if at_least_one:
                self.take()
            return [self.repeated(self.choice(sides), int(at_least_one), None)]
        is_idle = len(sides) == 1 and self.peek().kind != "count"
        if self.wary and is_idle and (has_arrows or (one_name and (self.todo or not opens_rule))):
            raise self.error(opening, "these ( ) group nothing: write ( )? for optional, or quote or drop them")
        return sides

    def unescaped(self, token: _Token, text: str) -> str:
        def character(found: re.Match[str]) -> str:
            if digits := found[0][2:]:
                return chr(min(int(digits, 16), 0x10FFFF))
            return found[0][1].translate(str.maketrans("nrtf", "\n\r\t\f"))

        left = re.search(r"\\.", re.sub(self.patterns["escape"], "", text))
        if left and self.notation == "gbnf":
            raise self.error(token, f"GBNF has no escape {left[0]}: list the characters, or double the backslash")
        if left and not self.chosen:
            self.doubt(token, f"is {left[0]} an escape? Give --notation: gbnf or ebnf if so, and w3c or iso if not")
        has_codes = token.kind != "text" and self.notation != "gbnf"
        return re.sub(self.patterns["escape"] + f"|{_CODE}" * has_codes, character, text)

    def terminals(self, token: _Token, text: str) -> _Side:
        """White space parts the tokens of a string, so it is never one."""
        words = unicodedata.normalize("NFC", text).split()
        if not "".join(words).isprintable():
            raise self.error(token, f"{token.text} holds a character that cannot be printed: leave it out")
        if text and words != [text]:
            note = f"white space, as in {token.text}, only separates tokens: write '_' to have a token"
            self.notes.setdefault(" ", f"{self.name}:{token.line}: {note}")
        return tuple("'" + word for word in words)

    def span(self, token: _Token, low: str, high: str) -> list[_Side]:
        if len(low) != 1 or len(high) != 1 or not 0 <= ord(high) - ord(low) < MAX_CLASS:
            raise self.error(token, f"a range must rise from one character to another, by under {MAX_CLASS:,}")
        return [self.terminals(token, chr(code)) for code in range(ord(low), ord(high) + 1)]

    def literal(self, token: _Token) -> list[_Side]:
        def value(t: _Token) -> str:
            return self.unescaped(t, t.text[1:-1] if t.kind == "text" else t.text)

        if self.peek().text == "i" and not self.peek().spaced and (self.defines == ":" or "i" not in self.heads):
            raise self.error(token, f"{token.text}i stands for every letter case: list the spellings with |")
        if self.peek().kind == "range":
            self.take()
            return [self.choice(self.span(token, value(token), value(self.take())))]
        return [self.terminals(token, value(token))]

    def character_class(self, token: _Token) -> list[_Side]:
        inside = token.text[1:-1]
        for pattern, cause in _UNREAD_CLASSES.items():
            if re.search(pattern, inside):
                raise self.error(token, f"{token.text} {cause}")
        one = self.patterns["escape"] + (r"|\\.|." if self.notation == "gbnf" else f"|{_CODE}|.")
        sides = []
        for low, high in re.findall(f"({one})(?:-({one}))?", inside):
            sides += self.span(token, self.unescaped(token, low), self.unescaped(token, high or low))

        # Unless the notation was chosen, these brackets may be an option.
        characters = [side for side in sides if side]
        repeats = len(set(characters)) < len(characters) or inside.count(" ") > 1
        has_names = any(word in self.heads for word in re.findall(r"\w[\w-]+", inside))
        if not self.chosen and (has_names or (repeats and self.notation != "ebnf")):
            self.taken = -1  # another notation's fault will say more
            raise self.error(token, f"is {token.text} a class of characters? If so, give --notation gbnf or w3c")
        return list(dict.fromkeys(sides))


def _only_reading(text: str, name: str) -> _Reader:
    """Try each notation. Those that can read the whole file must agree on it."""
    tried = [_Reader(text, name, notation, chosen=False) for notation in NOTATIONS]
    readers = [reader for reader in tried if not reader.fault]
    if not readers:
        return max(reversed(tried), key=lambda reader: reader.taken)  # the fault of the one that got furthest
    if readers[0].notation == "gbnf":  # a rule named root tells it from W3C's
        readers = [reader for reader in readers if reader.notation != "w3c"]
    best = min(readers, key=lambda reader: len(reader.g.unreachable))
    if rivals := [x.notation for x in readers if x.g != best.g and len(x.g.unreachable) == len(best.g.unreachable)]:
        ways = f"as {best.notation} and as {rivals[0]}, which give different grammars"
        raise cfg.GrammarError(f"{name}: it has two readings, {ways}: choose one with --notation")
    return best


def read(text: str, name: str = "grammar", notation: str | None = None) -> cfg.Grammar:
    """The grammar in a text, in the given notation or in the only one that fits."""
    if notation and notation not in NOTATIONS:
        raise cfg.GrammarError(f"--notation must be one of nltk, plain, {', '.join(NOTATIONS)}; got {notation!r}")
    text = re.sub(r"\r\n?", "\n", text)
    reader = _Reader(text, name, notation, chosen=True) if notation else _only_reading(text, name)
    if reader.fault or reader.doubts:
        raise reader.fault or reader.doubts[0]
    for note in reader.notes.values():
        warnings.warn(note, stacklevel=2)
    return reader.g
