"""EBNF with quoted terminals, in the ISO, W3C, GBNF and Lark spellings, as plain rules. `cfg.parse` comes here.

A group, option, repetition or character class in the rule of x becomes a symbol of its own: x.1, x.2 and so on.
Every choice is even, so an option is taken half of the time, and a repetition goes on half of the time.
"""

import re
import unicodedata
import warnings
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING or not __package__:
    import cfg
else:
    from . import cfg

MAX_CLASS = 5_000  # characters in a class
MAX_COUNT = 200  # in x{m,n}
_Side = tuple[str, ...]  # a right side, with 'x for the terminal x

_PATTERNS = {  # tried in this order
    "comment": r"//.*|/\*(?s:.*?)\*/|\(\*(?s:.*?)\*\)|\#(?!x[0-9A-Fa-f]+\b).*|\[\s*(?i:wfc|vc):.*?\]",
    "number_of_rule": r"(?m:^)[ \t]*\[\d+[a-z]?\](?=\s*\w+\s*::=)",
    "space": r"[^\S\n]+|\\?\n",
    "directive": r"%[ \t]*[a-z]+.*",
    "defines": r"::=|:=|-?->|→|=|:",
    "text": "set by _scan",
    "code": r"\#x[0-9A-Fa-f]+",
    "count": r"\{\s*\d+\s*(?:,\s*\d*\s*)?\}|\{\s*,\s*\d+\s*\}|~\s*\d+(?:\s*\.\.\s*\d+)?",
    "name": r"<[^\s<>|][^<>|\n]*>|\w+(?:-\w+)*(?:\.\d+(?=\s*:))?",
    "sign": r"\.\.\.?|[|()\[\]{}?*+,;.!…-]",
    "stray": r"\S",
}
_PLAIN_TEXT = r""""[^"\n]*"|'[^'\n]*'|‘[^’\n]*’|“[^”\n]*”"""
_ESCAPED_TEXT = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|‘[^’\n]*’|“[^”\n]*”"""
_ESCAPE = r"""\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\[nrt\\"'\[\]^/-]"""
_WEIGHT = r"\s*(\d*\.\d+|\d+/\d+)\s*"
_CLOSES = {"(": ")", "[": "]", "{": "}"}
_UNREAD = {  # what these mean where they begin an item
    "/": "a regular expression (or ABNF's /) is not read: write it with quoted terminals, classes and |",
    "-": "an exception, A - B, is not context-free in general: list what is left",
    "?": "a special sequence, ? ... ?, is prose: write its rules",
    ".": "`.` for any character has no alphabet to draw from: list the characters in a class",
    "!": "a negation or lookahead is not context-free: list what is allowed",
    "&": "a lookahead is not context-free: list what is allowed",
    "~": "a negation has no alphabet to draw from: list what is allowed",
}


class _Token(NamedTuple):
    kind: str  # of _PATTERNS, or class
    text: str
    line: int
    spaced: bool = True  # white space comes before it


# ---------------------------------------------------------------------------------------- scanning


def _is_class(text: str, at: int, heads: set[str], defines: str) -> re.Match[str] | None:
    """The character class that opens here, unless the bracket opens an option."""
    found = re.compile(r"\[((?:\\.|[^\]\\\n])+)\]").match(text, at)
    if not found:
        return None
    inside = found[1]
    if re.fullmatch(_WEIGHT, inside):  # to be refused as such
        return found
    if inside[-1] in "\"'" and text.startswith(inside[-1], found.end()):  # the ] is in quotes
        return None
    unquoted, quotes = re.subn(_ESCAPED_TEXT, " ", inside)
    names = re.findall(_PATTERNS["name"], unquoted)
    signs_only = not re.sub(_PATTERNS["name"] + r"|[\s|()\[{}?*+,.]", "", unquoted)
    if not signs_only or not (names or quotes):
        return found
    padded = inside[0] == inside[-1] == " "
    if quotes or padded or heads & set(names):
        return None
    is_range = re.search(r"\w-\w", inside) and all(len(part) <= 2 for part in inside.split("-"))
    return found if is_range or inside.isdigit() or defines == "::=" else None


def _scan(text: str, escapes: bool) -> list[_Token]:
    patterns = _PATTERNS | {"text": _ESCAPED_TEXT if escapes else _PLAIN_TEXT}
    pattern = re.compile("|".join(f"(?P<{kind}>{x})" for kind, x in patterns.items()))
    starts = re.findall(rf"^[ \t]*(?:\[\w+\]\s*)?[?!]?([\w<][^\n\"'=:]*?)\s*({_PATTERNS['defines']})", text, re.M)
    heads = {word for head, _ in starts for word in (head, *head.split())}
    defines = "::=" if any(sign == "::=" for _, sign in starts) else ""

    tokens: list[_Token] = []
    at, line, spaced = 0, 1, True
    while found := pattern.match(text, at):
        kind = str(found.lastgroup)
        if found[0] == "[" and (characters := _is_class(text, at, heads, defines)):
            found = characters
            kind = "class"
        is_blank = kind in ("comment", "number_of_rule", "space")
        if not is_blank:
            tokens.append(_Token(kind, found[0], line, spaced))
        at = found.end()
        line = line + found[0].count("\n")
        spaced = is_blank
    return tokens


def _unescaped(text: str) -> str:
    def character(escape: re.Match[str]) -> str:
        letter = escape[0][1]
        digits = escape[0][2:]
        if digits:
            return chr(min(int(digits, 16), 0x10FFFF))
        return {"n": "\n", "r": "\r", "t": "\t"}.get(letter, letter)

    return re.sub(_ESCAPE + r"|\#x[0-9A-Fa-f]+" * (text[0] in "[#"), character, text)


# ----------------------------------------------------------------------------------------- reading


class _Reader:
    """Recursive descent. Each method takes tokens off `self.todo`, which holds the rest of one rule, reversed."""

    def __init__(self, text: str, name: str) -> None:
        self.name = name
        self.rules: cfg.Rules = {}
        self.helpers: dict[tuple[_Side, ...], str] = {}
        self.notes: dict[str, str] = {}  # a kind of warning -> its first case
        self.start: str | None = None

        # In ISO and W3C a backslash is itself, so "\" is a whole literal.
        readings = {escapes: _scan(text, escapes) for escapes in (True, False)}
        self.escapes = min(readings, key=lambda escapes: sum(t.kind == "stray" for t in readings[escapes]))
        tokens = [token for token in readings[self.escapes] if not self.directive(token)]
        self.defines = next((token.text for token in tokens if token.kind == "defines"), "")
        self.has_arrows = self.defines in ("->", "-->", "→")

        bodies = self.split(tokens)
        self.heads = {head for head, _ in bodies}
        if len(bodies) > 1 and all(len(body) > 2 and body[1].text + body[-1].text == "{}" for _, body in bodies):
            raise self.error(bodies[0][1][0], "{ } round every rule seems to be pest, a PEG: drop them, or write ( )*")
        self.has_options = any(token.text == "[" for token in tokens)
        for self.head, body in bodies:
            self.last = body[0]
            self.todo = body[:0:-1]
            if self.peek() == "|" and self.todo[-1].line > self.last.line:
                note = "nothing before this | is an empty rule: drop the | or, if you mean one, write ε"
                self.notes.setdefault("|", f"{self.name}:{self.todo[-1].line}: {note}")
            self.rules.setdefault(self.head, {})
            for side in self.alternatives():
                self.rules[self.head][side] = self.rules[self.head].get(side, 0) + 1
            if self.todo:
                raise self.error(self.todo[-1], f"{self.todo[-1].text} closes nothing")

    def error(self, token: _Token, cause: str) -> cfg.GrammarError:
        return cfg.GrammarError(f"{self.name}:{token.line}: {cause}")

    def directive(self, token: _Token) -> bool:
        """Take in a line that starts with %. Lark's lines about white space say what holds here anyway."""
        if token.kind != "directive":
            return False
        words = re.split(r"\s//|\s#", token.text[1:])[0].split()
        if words[0] == "start" and len(words) == 2:
            self.start = words[1]
        elif not re.fullmatch(r"""(import common\.|ignore )(WS|WS_INLINE|NEWLINE|" "|/(\\s| )\+?/)""", " ".join(words)):
            raise self.error(
                token, f"%{words[0]} is not read: remove it, and write rules for any terminals that it names"
            )
        return True

    def split(self, tokens: list[_Token]) -> list[tuple[str, list[_Token]]]:
        """Each rule's name, and its tokens from the defining sign on, without the ; or . that may end it."""
        starts = []
        for k, token in enumerate(tokens):
            if token.text != self.defines:
                continue
            first = k - 1
            while first > 0 and tokens[first - 1].line == tokens[first].line and tokens[first - 1].text not in ";.":
                first -= 1
            head = [t for t in tokens[max(0, first) : k] if t.text not in ("?", "!")]  # Lark's marks for its trees
            if not head or any(t.kind != "name" for t in head) or (len(head) > 1 and self.defines != "="):
                raise self.error(token, f"expected one name before '{self.defines}': quote it if it is a terminal")
            starts.append((first, k, re.sub(r"\.\d+$", "", "_".join(t.text for t in head))))
        if not starts or starts[0][0] > 0:
            raise self.error(tokens[0], f'{tokens[0].text} is not understood: expected a rule such as s ::= "a" s?')

        ends = [first for first, _, _ in starts[1:]] + [len(tokens)]
        bodies = [(name, tokens[k:end]) for (_, k, name), end in zip(starts, ends, strict=True)]
        marks = (
            (";", ".")
            if self.defines == "=" or (len(bodies) > 1 and all(b[-1].text == "." for _, b in bodies))
            else (";",)
        )
        closed = [body[-1] for _, body in bodies if body[-1].text in marks]
        if 0 < len(closed) < len(bodies) and self.defines != "=" and not all(b[-1] in closed for _, b in bodies[:-1]):
            raise self.error(closed[0], "is ; a terminal? Quote it, or end every rule with one")
        return [(name, body[:-1] if body[-1].text in marks else body) for name, body in bodies]

    def peek(self) -> str:
        return self.todo[-1].text if self.todo else ""

    def take(self) -> _Token:
        if not self.todo:
            raise self.error(self.last, f"the rule of {self.head} ends too soon")
        self.last = self.todo.pop()
        return self.last

    def fresh(self) -> str:
        """A new helper, named after the rule that it is in."""
        stem, end = (self.head[:-1], ">") if self.head[0] == "<" else (self.head, "")
        number = 1
        while (name := f"{stem}.{number}{end}") in self.rules or name in self.heads:
            number += 1
        self.rules[name] = {}
        return name

    def choice(self, sides: list[_Side]) -> _Side:
        """What stands for any one of these sides."""
        key = tuple(dict.fromkeys(sides))
        if len(key) == 1:
            return key[0]
        if key not in self.helpers:
            self.helpers[key] = self.fresh()
            self.rules[self.helpers[key]] = dict.fromkeys(key, 1)
        return (self.helpers[key],)

    def repeated(self, side: _Side, least: int, most: int | None) -> _Side:
        if not 0 <= least <= (least if most is None else most) <= MAX_COUNT:
            raise self.error(self.last, f"counts must rise, and the limit is {MAX_COUNT}")
        if most is not None:
            return self.choice([side * n for n in range(least, most + 1)])
        if not side:
            return ()
        more = self.fresh()
        self.rules[more] = {(*side, more): 1, side if least else (): 1}
        return (*side * (least - 1), more)

    def alternatives(self) -> list[_Side]:
        sides = self.sequence()
        while self.peek() == "|":
            self.take()
            sides += self.sequence()
        return sides

    def sequence(self) -> list[_Side]:
        """One side or, if a group or class is all there is, its own sides."""
        items: list[list[_Side]] = []
        while self.peek() not in ("", "|", ")", "]", "}"):
            if self.peek() == "," and self.defines in ("=", "::=") and items:
                if self.defines == "::=":
                    self.notes.setdefault(
                        ",", f"{self.name}:{self.todo[-1].line}: a comma only joins: quote a terminal"
                    )
                self.take()
            elif self.peek() == "->" and self.defines == ":":  # Lark's name for an alternative
                self.take()
                self.take()
            else:
                items.append(self.item(follows=bool(items)))
        if len(items) == 1 and self.peek() != "|" and self.last.kind == "class" and not self.todo:
            return items[0]
        return [tuple(symbol for sides in items for symbol in self.choice(sides))]

    def item(self, follows: bool) -> list[_Side]:
        """An atom with its postfix signs."""
        first = self.todo[-1]
        sides = self.atom(follows)
        while self.peek() in ("?", "*", "+") or (self.todo and self.todo[-1].kind == "count"):
            after_group = self.last.text in _CLOSES.values()
            sign = self.take()
            after = self.todo[-1] if self.todo else None
            if sign.text == "*" and sign.spaced and after and not after.spaced and after.text not in "|)]},":
                raise self.error(sign, "a * before its item is ABNF's: write it after, as in x*")
            is_infix = (
                after and after.line == sign.line and after.kind in ("name", "text") and sign.spaced == after.spaced
            )
            if is_infix and sign.kind == "sign" and not after_group and (sign.spaced or after and after.kind == "name"):
                ways = f'write "{sign.text}" for a terminal, or {first.text}{sign.text} and then a space'
                raise self.error(sign, f"{sign.text} has two readings: {ways}")
            numbers = [int(n) for n in re.findall(r"\d+", sign.text)]
            least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}.get(sign.text) or (numbers[0], numbers[-1])
            if re.search(r",\s*\}", sign.text):
                most = None
            if re.search(r"\{\s*,", sign.text):
                least = 0
            sides = [self.repeated(self.choice(sides), least, most)]
        return sides

    def atom(self, follows: bool) -> list[_Side]:
        token = self.take()
        if token.kind in ("text", "code"):
            return self.literal(token)
        if token.kind == "class":
            return self.character_class(token, follows)
        if token.kind == "name":
            return [self.symbol(token)]
        if token.text in _CLOSES:
            return self.group(token, follows)
        if token.text in "\"'":
            raise self.error(token, "a quote is not closed")
        raise self.error(
            token, _UNREAD.get(token.text, f"{token.text} is not understood: quote it if it is a terminal")
        )

    def symbol(self, token: _Token) -> _Side:
        if token.text.isdigit() and self.peek() == "*" and token.text not in self.heads:  # ISO's 3 * x
            if not self.take().spaced and self.todo and not self.todo[-1].spaced:
                raise self.error(
                    token, f"{token.text}*x is ABNF's 'at least': write x+ or, for exactly so many, {token.text} * x"
                )
            return self.repeated(self.choice(self.atom(False)), int(token.text), int(token.text))

        # ISO's names may hold spaces: take the longest that has a rule.
        words = [token.text]
        for other in reversed(self.todo if self.defines == "=" else []):
            if other.kind != "name":
                break
            words.append(other.text)
        while words and "_".join(words) not in self.heads:
            words.pop()
        if not words and token.text in ("ε", "ϵ"):
            return ()
        if not words:
            raise self.error(token, f"{token.text} has no rule: mend its spelling, or quote it if it is a terminal")
        for _ in words[1:]:
            self.take()
        return ("_".join(words),)

    def group(self, opening: _Token, follows: bool) -> list[_Side]:
        before = len(self.todo)
        one_name = self.todo and self.todo[-1].kind == "name"
        sides = self.alternatives()
        one_name = one_name and before - len(self.todo) == 1
        if self.peek() != _CLOSES[opening.text]:
            raise self.error(opening, f"this {opening.text} is not closed: quote it if it is a terminal")
        self.take()

        if opening.text == "[":
            return [self.choice([(), self.choice(sides)])]
        if opening.text == "{":
            if self.has_arrows:  # linguists write a choice so
                raise self.error(
                    opening, "{ } has three readings: write ( )* to repeat, ( | ) to choose, or quote them"
                )
            at_least_one = self.peek() == "-" and (len(self.todo) == 1 or self.todo[-2].text in ",|)]}")  # ISO's {x}-
            if at_least_one:
                self.take()
            return [self.repeated(self.choice(sides), int(at_least_one), None)]
        has_sign = self.peek() in ("?", "*", "+") or (self.todo and self.todo[-1].kind == "count")
        is_idle = len(sides) == 1 and not has_sign
        if is_idle and (self.has_arrows or (one_name and (follows or self.todo))):
            raise self.error(
                opening, "these ( ) group nothing: write ( )? if they mean optional, quote them, or drop them"
            )
        return sides

    def terminals(self, token: _Token, text: str) -> _Side:
        """White space parts the tokens of a string, so it is never one."""
        words = unicodedata.normalize("NFC", text).split()
        if not "".join(words).isprintable():
            raise self.error(token, f"{token.text} holds a character that cannot be printed: leave it out")
        if text and words != [text]:
            note = f"white space, as in {token.text}, only separates tokens: write '_' for a token of its own"
            self.notes.setdefault(" ", f"{self.name}:{token.line}: {note}")
        return tuple("'" + word for word in words)

    def span(self, token: _Token, low: str, high: str) -> list[_Side]:
        if len(low) != 1 or len(high) != 1 or not 0 <= ord(high) - ord(low) < MAX_CLASS:
            raise self.error(token, f"a range must rise from one character to another, by under {MAX_CLASS:,}")
        return [self.terminals(token, chr(code)) for code in range(ord(low), ord(high) + 1)]

    def literal(self, token: _Token) -> list[_Side]:
        def value(t: _Token) -> str:
            if t.kind == "code":
                return _unescaped(t.text)
            return (_unescaped(t.text) if self.escapes else t.text)[1:-1]

        if self.peek() == "i" and not self.todo[-1].spaced:
            raise self.error(token, f"{token.text}i stands for every letter case: list the spellings with |")
        if self.peek() in ("..", "...", "…"):
            self.take()
            return [self.choice(self.span(token, value(token), value(self.take())))]
        return [self.terminals(token, value(token))]

    def character_class(self, token: _Token, follows: bool) -> list[_Side]:
        inside = token.text[1:-1]
        if inside[0] == "^":
            raise self.error(
                token, f"the negated class {token.text} has no alphabet to draw from: list what is allowed"
            )
        if re.search(r"\\[dDwWsSp]|\[:\w+:", inside):
            raise self.error(
                token, f"{token.text} is a regular expression's shorthand: list the characters, as in [0-9]"
            )
        if re.fullmatch(_WEIGHT, inside):
            raise self.error(
                token, f"{token.text} is a weight, and EBNF has none: write plain rules, or drop the weights"
            )
        if inside.isalpha() and len(inside) > 2 and (self.has_options or len(set(inside)) < len(inside)):
            raise self.error(token, f"{inside} has no rule: mend its spelling, or list the characters with |")
        if re.fullmatch(r"[1-9]\d*", inside) and follows and self.peek() in ("", "|"):
            note = f"{token.text} is read as a class of digits, since EBNF has no weights: for those, write plain rules"
            self.notes.setdefault("[", f"{self.name}:{token.line}: {note}")

        parts = re.findall(_ESCAPE + r"|\#x[0-9A-Fa-f]+|.", inside)
        is_dash = [0 < k < len(parts) - 1 and part == "-" for k, part in enumerate(parts)]
        sides = []
        for k, (low, high) in enumerate(pairwise([*parts, ""])):
            if is_dash[k]:
                continue
            last = parts[k + 2] if high and is_dash[k + 1] else low
            sides += self.span(token, _unescaped(low), _unescaped(last))
        return list(dict.fromkeys(sides))


def read(text: str, name: str = "grammar") -> cfg.Grammar:
    """The root is GBNF's `root`, Lark's `start`, or else the first rule that reaches all the others."""
    try:
        reader = _Reader(re.sub(r"\r\n?", "\n", text), name)
    except RecursionError:
        raise cfg.GrammarError(f"{name}: its brackets are nested too deeply") from None
    rules = reader.rules
    if reader.start and reader.start not in rules:
        raise cfg.GrammarError(f"{name}: the start symbol {reader.start} has no rule")

    usual = {"::=": "root", ":": "start"}.get(reader.defines)
    start = reader.start or (usual if usual in rules else next(iter(rules)))
    g = cfg.Grammar(rules, start, name=name)
    if g.unreachable and not reader.start and start != usual:  # ISO's grammars are often written from the leaves up
        used = {b for a in rules for side in rules[a] for b in side if b != a}
        tops = [a for a in rules if a not in used] or [a for a in rules if a in reader.heads][-1:]
        other = cfg.Grammar(rules, tops[0], name=name)
        if not other.unreachable:
            reader.notes["root"] = f"{name}: the root is taken to be {tops[0]}: write %start {start} for the first rule"
            g = other
    for note in reader.notes.values():
        warnings.warn(note, stacklevel=2)
    return g
