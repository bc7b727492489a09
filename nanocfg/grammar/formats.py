"""Grammar files that cfg.py is not sure of. `read`, at the end, decides the notation once for the whole file."""

import json
import re
import warnings
from collections import Counter, defaultdict
from itertools import takewhile, zip_longest

from nanocfg import cfg
from nanocfg.grammar import ebnf

# ------------------------------------------------------------------------------------------ doubts

_IF_TERMINALS = "If whatever has no rule is a terminal, give --notation plain, or quote the terminals"

# In a file without quotes, whatever has no rule is a terminal. These would be so too, but may well be notation.
_SIGNS = {
    r"[\w)\]}>][*+?](?=[\s|)]|$)(?<!\+\+)|\) [*+?]\s*$": "a repetition, which is read if the terminals are quoted",
    r"(?<!\S)[({]\w\S*|\S*\w[)}](?!\S)|\[[^\s\d\].,+−-][^\s\]]*\]": "a group or class, which is read if the terminals are quoted",
    r"(?<!\S)(/\*|\(\*|//\s*[^\W\dA-Z]\w*(?=\s+\w|\s*$))": "a comment, which begins with #",
    r"(?<=\|)\s*(\.\.\.?|…)\s*\||(?<!\S)(\w\.\.\w|[aA]-[zZ]|[01]-9)(?!\S)": "a range, which must be written out with |",
    r"^\s*[\d.]+:(?=[^\W\d])": "a weight, which needs a space after it",
}
_EMPTY = re.compile(r"(?i)[<\\%$_*]*(eps|epsilon|varepsilon|[λ𝜀𝜖ɛєԑ∈∊∅])[>$_*]*|[<\\%](empty|lambda)>?")
_MAYBE_EMPTY = re.compile(r"(?i)empty|lambda|nil|null|none|nothing|[&_^]")
_NUMERAL = re.compile(r"[(<{@:]?(p=)?(?P<number>-?(\d+\.?\d*|\.\d+)([eE]-?\d+)?(/\d+|%)?)[)>}]?")
_LOOSE_WEIGHT = re.compile(r"[({]?(0?\.\d+|1\.0+)[)}]?")  # a probability without its square brackets


def _doubt_signs(line: cfg.Line, defined: set[str]) -> None:
    words = line.text.split()
    opening = [x for x in words if re.match(r"\(\w", x)]  # as in the numbered brackets (1 S )1
    paired = {w for x in opening for y in (f"){x[1:]}", f"{x[1:]})") if y in words for w in (x, y)}
    for sign, meaning in _SIGNS.items():
        for found in re.finditer(sign, line.text):
            word = next(w[0] for w in re.finditer(r"\S+", line.text) if w.end() > found.start())
            if found[0].endswith(":") or word not in defined | paired:
                raise cfg.GrammarError(f"{line.where}: {word} may be {meaning}. {_IF_TERMINALS}")

    # Spaced brackets are terminals, but in these two cases more often meant as EBNF.
    spans_a_bar = re.search(r" [(\[{] [^|()\[\]{}]+ \| [^()\[\]{}]+ [)\]}]", line.text)
    if spans_a_bar or ("::=" in words and re.search(r" [\[{] .*[\w>] [\]}]", line.text)):
        raise cfg.GrammarError(f"{line.where}: are these brackets terminals or EBNF? {_IF_TERMINALS}")


def _spelling(word: str) -> str:
    """NP and X1 are spelt A, Noun is Aaa, x is a, and 12 is 0."""
    kinds = "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else "" for c in word)
    return re.sub(r"(?<=A)A+|(?<=aa)a+|(?<=.)0+", "", kinds)


def _doubt_lost_terminals(rules: list[cfg.Rule], comments: dict[str, str]) -> None:
    """Terminals without quotes that we would not see at all: one that is spelt like its symbol, or stands after a #."""
    words = {b.removeprefix("'") for rule in rules for b in (rule.lhs, *rule.rhs)}
    for lhs, rhs, _, where in rules:
        if rhs == (lhs,):
            raise cfg.GrammarError(f"{where}: {lhs} has a rule, so this is a loop. Drop it, or quote the terminals")
    for where, comment in comments.items():
        if set(comment.split()) <= words | {"#"} or "|" in comment.split():
            raise cfg.GrammarError(f"{where}: # begins a comment, but may be a terminal here: quote the terminals")


def _doubt_words(rules: list[cfg.Rule]) -> None:
    """Terminals without quotes that may be the empty string or a mistyped nonterminal."""
    defined = {rule.lhs for rule in rules}
    places = {b.removeprefix("'"): rule.where for rule in rules for b in rule.rhs if b not in defined}
    words = defined.union(places)
    for _, rhs, _, where in rules:
        alone = rhs[0].removeprefix("'") if len(rhs) == 1 and rhs[0] not in defined else ""
        if _EMPTY.fullmatch(alone) or _MAYBE_EMPTY.fullmatch(alone) or (alone == "e" and not words & {"d", "f", "i"}):
            raise cfg.GrammarError(f"{where}: is {alone} the empty string? Write ε for that. {_IF_TERMINALS}")

    spellings = {_spelling(a) for a in defined if a[0] != "<"}
    terminals = [b for b in places if _spelling(b)]  # signs say nothing either way
    alike = [b for b in terminals if _spelling(b) in spellings]
    if 0 < 2 * len(alike) <= len(terminals):
        cause = "has no rule, but is spelt like the symbols that have one: mend its spelling"
        raise cfg.GrammarError(f"{places[alike[0]]}: {' or '.join(alike[:5])} {cause}. {_IF_TERMINALS}")


def _doubt_weights(rules: list[cfg.Rule], comments: dict[str, str], defined: set[str]) -> None:
    """Numbers that may be weights, in rules that have none."""

    def number(b: str) -> str:
        found = _NUMERAL.fullmatch(b) if b not in defined else None
        return found["number"] if found else ""

    by_symbol = defaultdict(list)
    for rule in rules:
        if rule.weight is None:
            by_symbol[rule.lhs].append(rule)
    is_word = any(number(b) for rule in rules for b in (rule.rhs[:-1] or rule.rhs))  # a number where no weight can be
    advice = "Write a weight last and in brackets, as in [0.3]"
    for own in by_symbol.values():
        numbered = len(own) > 1 and all(len(rule.rhs) > 1 and number(rule.rhs[-1]) for rule in own)
        for _, rhs, _, where in own:
            for b in filter(number, (rhs[0], rhs[-1]) if len(rhs) > 1 else ()):
                if _LOOSE_WEIGHT.fullmatch(number(b)) or b.endswith("%") or (numbered and not b.isdigit()):
                    raise cfg.GrammarError(f"{where}: is {b} a weight? {advice}. {_IF_TERMINALS}")
            remark = number(comments.get(where, "").strip())
            if remark and (len(own) > 1 or not remark.isdigit()):
                raise cfg.GrammarError(f"{where}: is # {remark} a weight? {advice}, or put a word in the comment")
        if numbered and not is_word:
            raise cfg.GrammarError(f"{own[0].where}: is {own[0].rhs[-1]} a weight? {advice}. {_IF_TERMINALS}")


def _doubt_ebnf(lines: list[cfg.Line], rules: list[cfg.Rule]) -> None:
    """Plain rules that show a sign of GBNF or of W3C's EBNF: a root, a character code or a class of digits."""
    numbers = [word for line in lines for kind, word in line.tokens if kind == "weight"]
    sizes = Counter(rule.lhs for rule in rules)
    is_quoted = all(b[0] == "'" or b in sizes for rule in rules for b in rule.rhs)
    is_bnf = "::=" in lines[0].text and all(map(str.isdigit, numbers))
    has_codes = any(re.match(r"x[0-9A-Fa-f]+\b", line.comment or "") for line in lines)
    has_signs = "root" in sizes or (rules[0].lhs[0] != "<" and any(len(digits) > 1 for digits in numbers))
    is_idle = any((weight or 0) >= 10 and not rhs and sizes[a] == 1 for a, rhs, weight, _ in rules)  # bit -> [12]
    if (is_bnf and (has_codes or (is_quoted and has_signs))) or is_idle or any(re.match(r"0\d", x) for x in numbers):
        raise cfg.GrammarError(f"{lines[0].where}: two readings: quote the terminals of EBNF, or give --notation nltk")


# ------------------------------------------------------------------------ variants of our notation


def _tidied(lines: list[cfg.Line]) -> tuple[list[cfg.Line], bool]:
    """The lines with continued ones joined, and without any // remark or closing ; and whether they quote terminals."""
    lines = [x for x in lines if not x.text.lstrip().startswith("//") or [t[0] for t in x.tokens[1:2]] == ["arrow"]]
    heads = {line.tokens[0][1] for line in lines}

    def opens(line: cfg.Line) -> bool:  # a rule or a directive
        return line.tokens[0][1].startswith("%") or "arrow" in [kind for kind, _ in line.tokens[1:]]

    def before_remark(tokens: cfg.Tokens) -> cfg.Tokens:
        return list(takewhile(lambda token: not token[1].startswith("//") or token[1] in heads, tokens))

    def drop_last_sign(tokens: cfg.Tokens) -> None:
        kind, word = tokens.pop()
        tokens += [(kind, word[:-1])] if word[:-1] else []

    quotes = in_bag = False
    for line in lines:
        in_bag = line.tokens[0][1] == "%bag" if opens(line) else in_bag
        quotes |= not in_bag and any(kind == "quoted" and len(word) > 2 for kind, word in before_remark(line.tokens))

    # Where terminals are quoted, a bare // or \ or ; can only be notation.
    joined: list[cfg.Line] = []
    for line in lines:
        line = line._replace(tokens=before_remark(line.tokens)) if quotes else line
        above = joined[-1].tokens if joined and not opens(line) else [("", "")]
        has_bar = line.tokens[0][0] == "bar"
        if has_bar and above[-1][0] == "arrow":
            raise cfg.GrammarError(f"{line.where}: the arrow above would be an empty rule: drop this |, or write ε")
        is_word = above[-1][1] in heads or (has_bar and not quotes and above[-2:-1] == [("bar", "|")])
        if above[-1][1].endswith("\\") and not is_word:
            drop_last_sign(above)
        elif has_bar or above[-1][0] not in ("bar", "arrow"):
            joined.append(line)
            continue
        joined[-1] = cfg.Line(joined[-1].where, above + line.tokens, f"{joined[-1].text} {line.text}", line.comment)

    ends = [line.tokens for line, below in zip_longest(joined, joined[1:]) if not below or opens(below)]
    ends = [tokens for tokens in ends if tokens[0][1] not in ("%", "%start")]
    for mark in "\\;":
        marked = [t for t in ends if t and t[-1][0] == "bare" and t[-1][1].endswith(mark) and t[-1][1] not in heads]
        if mark == ";" and marked and len(marked) == len(ends) and not quotes:
            raise cfg.GrammarError(f"{joined[0].where}: does ; end each rule? Drop it, or quote the terminals")
        for tokens in marked if quotes and (mark != ";" or len(marked) == len(ends)) else ():
            drop_last_sign(tokens)
    return [line for line in joined if line.tokens], quotes


def _with_arrows(text: str, name: str, notation: str | None) -> cfg.Grammar:
    """Rules with arrows and bars. Signs of EBNF are refused unless the notation is given, and `plain` doubts no word."""
    lines, quotes = _tidied(cfg.tokenised(text, name))
    if glued := next((line for line in lines if re.match(r"\s*[^\s|'\"]+\|<", line.text)), None):
        raise cfg.GrammarError(f"{glued.where}: | parts alternatives, so no name holds it: write NP_A for NP|<A>")
    written, start = cfg.written_rules(lines)
    rules = [rule for rule in written if rule.lhs[0] != "'"]  # without the bags
    defined = {rule.lhs for rule in rules}
    comments = {line.where: line.comment for line in lines if line.comment is not None}
    if notation == "plain":
        _doubt_lost_terminals(rules, {} if quotes else comments)
        return cfg.build(written, start, name)

    if rules and not notation:
        _doubt_ebnf(lines, rules)
    _doubt_weights(rules, comments, defined)
    for line in () if quotes else lines:
        _doubt_signs(line, defined)

    letters = all(len(a) == 1 for a in defined)
    for b, where in ((b, rule.where) for rule in rules for b in rule.rhs if b[0] != "'" and b not in defined):
        if quotes or (rules[0].lhs[0] == "<" and b[0] + b[-1] == "<>"):
            cure = "write ε for the empty string" if _EMPTY.fullmatch(b) else "mend its spelling"
            raise cfg.GrammarError(f"{where}: {b} has no rule: {cure}. {_IF_TERMINALS}")
        parts = filter(str.isupper, b) if letters else re.findall(r"<[^<>]+>|\w+", b) + re.findall(r"\w+", b)
        if defined.intersection(parts) and not _EMPTY.fullmatch(b):  # aSb, (Expr), +<sum>
            raise cfg.GrammarError(f"{where}: is {b} one terminal? Put spaces between symbols. {_IF_TERMINALS}")
    if not quotes:
        _doubt_lost_terminals(rules, comments)
        _doubt_words(rules)
    g = cfg.build(written, start, name)
    if g.unreachable and not quotes and not start:
        cause = f"{g.start} never reaches {g.unreachable[0]}, so a terminal may be its name misspelt"
        raise cfg.GrammarError(f"{lines[0].where}: {cause}: mend that, or name the root with %start. {_IF_TERMINALS}")
    return g


def _parse_json(text: str, name: str) -> cfg.Grammar:
    """Read the authors' JSON: `all[level][k].children` index the next level, and `idx` names the symbols."""
    try:
        spec = json.loads(text)
        names = [dict(enumerate(map(int, level))) for level in spec["idx"]]
        lines = []
        for level in range(spec["depth"]):
            quote = "'" if level == spec["depth"] - 1 else ""
            for a, node in zip(names[level].values(), spec["all"][level], strict=True):
                for rule in node["children"]:
                    lines.append(f"{a} -> " + " ".join(f"{quote}{names[level + 1][c]}{quote}" for c in rule))
    except json.JSONDecodeError as error:
        raise cfg.GrammarError(f"{name}:{error.lineno}: not valid JSON: {error.msg}") from None
    except (LookupError, TypeError, ValueError, OverflowError):
        raise cfg.GrammarError(f"{name}:1: JSON of the wrong shape: expected the authors' depth, idx and all") from None
    return cfg.parse("\n".join(lines), name)


# ------------------------------------------------------------------------------------ weight first

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?:/\d+)?"
_ARROW = r"(?:-->|->|→|::=)"
_WITH_ARROW = re.compile(rf"\s*\[?(?P<weight>{_NUMBER})\]?(?:\s*:\s*|\s+)(?P<lhs>\S+?)\s*{_ARROW}(?P<rhs>.*)")
_IN_COLUMNS = re.compile(rf"\s*(?P<weight>{_NUMBER})\s+(?P<lhs>\S+)(?P<rhs>.*)")


def _nonterminal(word: str) -> str:
    """A name that our notation cannot hold bare, such as '' or NP|<DT>, goes in angle brackets."""
    is_bare = [found.lastgroup for found in cfg.TOKEN.finditer(word)] == ["bare"] and word not in ("ε", "ϵ", "[")
    if (is_bare and not word.startswith(("%", "//", "<"))) or re.fullmatch(r"<[^<>|]+>", word):
        return word
    return "<" + word.translate(str.maketrans("<>|", "‹›¦")) + ">"


def _weight_first(lines: list[str], name: str, notation: str | None) -> cfg.Grammar | None:
    """Eisner's `1 S NP VP` in columns, Johnson's `1 S --> NP VP` and genlm's `0.5: S -> NP VP`. None for other files."""
    rows = []
    comments: dict[str, str] = {}
    start = None
    for number, line in enumerate(lines, 1):
        where = f"{name}:{number}"
        text, *comment = re.split(r"(?:^|\s)#", line, maxsplit=1)  # not a # within a word, or in quotes
        if directive := re.fullmatch(r"\s*%\s*start\s+(\S+)\s*", text):
            start = (_nonterminal(directive[1]), where)
        elif text.strip() and not text.lstrip().startswith("//"):
            rows.append((where, text))
            comments |= {where: comment[0]} if comment else {}
    if not rows:
        return None
    has_arrows = bool(re.search(_ARROW, rows[0][1]))
    pattern = _WITH_ARROW if has_arrows else _IN_COLUMNS
    matches = [pattern.fullmatch(text) for _, text in rows]
    has_priors = re.match(rf"\s*({_NUMBER}\s+){{2,}}\S+\s*-->", rows[0][1])
    is_w3c = re.match(r"\s*\[\d+\]", rows[0][1])  # which numbers its rules
    if is_w3c or not (has_priors or any(matches if has_arrows else matches[:1])):
        return None
    if "-->" in rows[0][1]:  # Johnson's weight is 1 if it is left out, and further numbers are priors
        priors = re.compile(rf"^(\s*{_NUMBER})(\s+{_NUMBER})+(?=\s+\S+\s*-->)")
        if places := [where for where, text in rows if priors.match(text)]:
            warnings.warn(f"{places[0]}: the first number is the weight, and the others are left out", stacklevel=2)
        texts = [priors.sub(r"\1", text) for _, text in rows]
        matches = [pattern.fullmatch(text) or pattern.fullmatch(f"1 {text}") for text in texts]
    heads = {found["lhs"] for found in matches if found}
    if not has_arrows and all(map(str.isdigit, heads)) and "\t" not in rows[0][1].strip():
        raise cfg.GrammarError(f"{rows[0][0]}: is the first number a weight? Put tabs between columns, or write arrows")

    written = []
    for (where, text), found in zip(rows, matches, strict=True):
        if not found:
            cut = ", and # begins a comment" if where in comments else ""
            raise cfg.GrammarError(f"{where}: expected one weight and then a rule; got {text.strip()!r}{cut}")
        words, *label = re.split(r"\s*\t\s*", found["rhs"].strip()) if not has_arrows else [found["rhs"]]
        if len(label) > 1 or heads & set(label):
            raise cfg.GrammarError(f"{where}: a fourth column is a label: put spaces, not tabs, within a right side")
        if "//" in words.split()[1:-1]:
            raise cfg.GrammarError(f"{where}: is // a terminal? A comment begins with #, or else quote the terminals")
        if has_arrows and "|" in words.split() and "|" not in heads:
            raise cfg.GrammarError(f"{where}: one weight for several alternatives: give each a line, or write '|'")
        ((_, weight),) = cfg.alternatives([("weight", found["weight"])], where)
        written.append((found["lhs"], words.split(), weight, where))

    if len(written) > 2 and all(found and found["weight"].rstrip(".") == str(k) for k, found in enumerate(matches, 1)):
        raise cfg.GrammarError(f"{rows[0][0]}: do 1, 2, 3 ... only number the rules? Remove them, or write 1.0")
    labelled = [where for where, text in rows if not has_arrows and "\t" in text.strip().split(None, 2)[-1]]
    if labelled and all(len(words) < 2 for _, words, *_ in written):
        raise cfg.GrammarError(f"{labelled[0]}: a fourth column would be a label: put spaces within a right side")

    # Words stand as they are, 's and ? included. Quotes are quotes only round a whole word that has no rule.
    used = {word for _, words, *_ in written for word in words} - {"ε", "ϵ"}
    quoted = {word for word in used - heads if len(word) > 2 and word[0] == word[-1] and word[0] in "'\""}
    symbols = {word: "'" + word for word in used} if notation == "plain" or not quoted else {}
    symbols |= {word: "'" + word[1:-1] for word in quoted}
    symbols |= {a: _nonterminal(a) for a in heads}
    rules = []
    for lhs, words, weight, where in written:
        if lost := [word for word in words if word in used and word not in symbols]:
            raise cfg.GrammarError(f"{where}: {lost[0]} has no rule: mend its spelling. {_IF_TERMINALS}")
        rhs = tuple(symbols[word] for word in words if word in used)
        if words == [lhs]:  # a tag that is spelled like its word, as punctuation is
            rhs = ("'" + lhs,)
        rules.append(cfg.Rule(symbols[lhs], rhs, weight, where))
    if not quoted:
        _doubt_lost_terminals(rules, comments)
    if not quoted and notation != "plain":
        _doubt_words(rules)

    # Each program has its own name for the root.
    usual = [a for a in ("ROOT", "START", "TOP") if a in heads - used]
    if "S" in heads and has_arrows and re.match(rf"\s*\[?{_NUMBER}\]?\s*:", rows[0][1]):  # genlm
        usual.append("S")
    return cfg.build(rules, start or ((usual[0], name) if usual else None), name)


# ---------------------------------------------------------------------------------- which is which

_PLAIN = "S -> 'up' S 'down' [0.25]"
_ANTLR = f"ANTLR, whose labels, lazy repetitions and lexer we do not read: write its rules as in {_PLAIN}"
_FOREIGN = {  # a sign in some line -> what the file seems to be, and what to do
    r"^Grammar with \d+ productions": "what NLTK prints: make this line %start S",
    r"^\s*public <\w+>\s*=": "JSGF: keep the rules alone, with ::= for = and the words in quotes",
    r"^\s*%(%\s*$|token\b|left\b|union\b)": "yacc: keep the rules alone, without their actions, and quote the tokens",
    r"^\s*(lexer |parser )?grammar \w+;": _ANTLR,
    r"^\s*\[\w+\]\s*\|\|\|": f"cdec: write {_PLAIN}, with each weight as a probability and not its logarithm",
    r"->\s*\[.*\]\s*:\s*[\d.]": f"EarleyX: write {_PLAIN}, with quotes in place of each _",
    r"^\s*\w+\[[^\]]*[=+?-].*->|->[^'\"]*\w\[\w+=": "a feature grammar: make a symbol for each value, as in N_sg and N_pl",
    r'"origin"\s*:|^\s*\{?\s*"\w+"\s*:.*#\w+#': f"Tracery: write each expansion as a rule, as in {_PLAIN}",
    r"""^\s*(\w+\s*=\s*)?\{?\s*(?!.(all|idx|children).:)(["'])[^"']+\3\s*:\s*[\[({]""": f"a Python or JSON dict of rules: write one rule a line, as in {_PLAIN}",
    r"^\s*[\w-]+\s*(<-|←)": "a PEG, whose ordered choice is not context-free: if order plays no part, write ::= and |",
    r"^\s*[\w-]+\s*=/|=.*\s%[xd]\d": 'ABNF: write | for /, x* for *x, and "a" for %x61',
    r"^\s*(?i:start(_\w+)?)\s+\w+\s*$": "one that names its start symbol in another way: write %start S",
    r"^\s*[^\W\d]\w*(\s+[^\s=:>→|\"']+)+\s+[\d.]+\s*$": f"rules with no arrow and the weight last: write {_PLAIN}",
}


def _may_be_ebnf(text: str) -> bool:
    """It has terminals that EBNF can see, and something that plain rules lack."""
    weight = r"\[\s*(?!0\d)[-+−]?[\d.,][\d.,/%]*([eE][-+]?\d+)?\s*\]"
    quoted = r""""[^"\n]*"|'[^'\n]*'|‘[^’\n]*’|“[^”\n]*”"""
    code = re.sub(rf"({quoted}|\#x\w+)|\#.*", lambda found: "''" if found[1] else "", text)
    has_class = re.search(r"\[(\d\d+|[^\s\]]*\w-[\w\\#][^\s\]]*)\]|::=.*\[[^\s\d\]<]+\]|::=.*\[\w*[^\W\d]\w*\]", code)
    has_signs = re.search(r"[(?*+{]", re.sub(weight, "", code))
    if "''" not in code and not has_class:
        return False
    if not re.search(r"->|→|↦", code) or re.search(r"::=|^\s*[?!]?\w+\s*:", code, re.M):
        return bool(has_signs) or not re.search(r"\[\s*(\d*\.\d+|\d+/\d+)\s*\]", code)
    return bool(has_signs or "[" in re.sub(weight, "", code)) and not re.search(r"[({]\s*[\d.]+%?\s*[)}]", code)


def _unnamed(text: str, name: str, notation: str | None) -> cfg.Grammar:
    """The grammar in a text whose notation was not given, or is `plain`, which may have arrows or columns."""
    if re.match(r'\s*(\{\s*["}]|\[\s*[\[{"\]])', text):
        return _parse_json(text, name)
    try:
        return _with_arrows(text, name, notation)
    except cfg.GrammarError:
        if g := _weight_first(text.split("\n"), name, notation):
            return g
        if notation or not _may_be_ebnf(text):
            raise
    return ebnf.read(text, name)


def read(text: str, name: str, notation: str | None = None) -> cfg.Grammar:
    """The grammar in a text. A file in a notation that we do not read is refused by that notation's name."""
    notation = notation and notation.lower()
    if notation == "antlr":
        raise cfg.GrammarError(f"{name}:1: this is {_ANTLR}")
    if notation == "nltk":
        return _with_arrows(text, name, notation)
    if notation and notation != "plain":
        return ebnf.read(text, name, notation)
    try:
        return _unnamed(text, name, notation)
    except cfg.GrammarError:
        lines = [(number, line[:1000]) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        lines = [(number, line) for number, line in lines if not line.lstrip().startswith(("#", "//"))]
        if re.match(r"\s*\(\s*\(?\s*[A-Z][\w-]*\s+[(\w]", " ".join(line for _, line in lines[:3])):
            cure = "make a grammar of it with cfg.py induce --input"
            raise cfg.GrammarError(f"{name}:{lines[0][0]}: this seems to be a treebank: {cure}") from None
        for sign, what in _FOREIGN.items():
            for number, line in lines:
                if re.search(sign, line):
                    raise cfg.GrammarError(f"{name}:{number}: this seems to be {what}") from None
        raise
