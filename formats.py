"""Grammar files that are not in our own notation: weight-first rules, EBNF, and those that we can only name."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    import cfg, ebnf
else:
    from . import cfg, ebnf

_PLAIN = "S -> 'up' S 'down' [0.25]"
_FOREIGN = {  # a sign in some line -> what the file seems to be, and what to do
    r"^Grammar with \d+ productions": "what NLTK prints: make this line %start S",
    r"^\s*public <\w+>\s*=": "JSGF: keep the rules alone, with ::= for = and the words in quotes",
    r"^\s*%(%\s*$|token\b|left\b|union\b)": "yacc: keep the rules alone, without their actions, and quote the tokens",
    r"^\s*(lexer |parser )?grammar \w+;": "ANTLR: keep the rules alone, without this line and their actions",
    r"^\s*\[\w+\]\s*\|\|\|": f"cdec: write {_PLAIN}, with each weight as a probability and not its logarithm",
    r"->\s*\[.*\]\s*:\s*[\d.]": f"EarleyX: write {_PLAIN}, with quotes in place of each _",
    r"^\s*\w+\[[^\]]*[=+?-].*->|->[^'\"]*\w\[\w+=": "a feature grammar: make a symbol for each value, as in N_sg and N_pl",
    r'"origin"\s*:|^\s*\{?\s*"\w+"\s*:.*#\w+#': f"Tracery: write each expansion as a rule, as in {_PLAIN}",
    r"""^\s*(\w+\s*=\s*)?\{?\s*(?!.(all|idx|children).:)(["'])[^"']+\3\s*:\s*[\[({]""": (
        f"a Python or JSON dict of rules: write one rule a line, as in {_PLAIN}"
    ),
    r"^\s*[\w-]+\s*(<-|←)": "a PEG, whose ordered choice is not context-free: if order plays no part, write ::= and |",
    r"^\s*[\w-]+\s*=/|=.*\s%[xd]\d": 'ABNF: write | for /, x* for *x, and "a" for %x61',
    r"^\s*\(\s*\(?\s*[A-Z][\w-]*\s+[(\w]": "a treebank: make a grammar of it with cfg.py induce --input",
    r"^\s*(?i:start(_\w+)?)\s+\w+\s*$": "one that names its start symbol in another way: write %start S",
    r"^\s*[^\W\d]\w*(\s+[^\s=:>→|\"']+)+\s+[\d.]+\s*$": f"rules with no arrow and the weight last: write {_PLAIN}",
}

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?:/\d+)?"
_ARROW = r"(?:-->|->|→|::=)"
_WITH_ARROW = re.compile(
    rf"\s*\[?(?P<weight>{_NUMBER})\]?(?:\s*(?P<colon>:)\s*|\s+)(?P<lhs>\S+?)\s*{_ARROW}(?P<rhs>.*)"
)
_IN_COLUMNS = re.compile(rf"\s*(?P<weight>{_NUMBER})\s+(?P<lhs>\S+)(?P<rhs>.*)")

# ------------------------------------------------------------------------------------ weight first


def _nonterminal(word: str) -> str:
    """A name that our notation cannot hold bare, such as '' or NP|<DT>, goes in angle brackets."""
    found = cfg.TOKEN.fullmatch(word)
    is_bare = found and found.lastgroup == "bare" and len(cfg.TOKEN.findall(word)) == 1
    if is_bare and word not in ("ε", "ϵ", "[") and not word.startswith(("%", "//", "<")):
        return word
    if re.fullmatch(r"<[^<>|]+>", word):
        return word
    return "<" + word.translate(str.maketrans("<>|", "‹›¦")) + ">"


def _without_comment(line: str) -> tuple[str, str | None]:
    """A # begins a comment unless it is in a word, or in quotes."""
    found = re.search(r"(^|\s)#", line)
    return (line[: found.start()], line[found.end() :]) if found else (line, None)


def _weight_first(lines: list[str], name: str) -> cfg.Grammar | None:
    """Eisner's `1 S NP VP` in columns, Johnson's `1 S --> NP VP` and genlm's `0.5: S -> NP VP`. None for other files."""
    rows = []
    start = None
    for number, line in enumerate(lines, 1):
        text, comment = _without_comment(line)
        if directive := re.fullmatch(r"\s*%\s*start\s+(\S+)\s*", text):
            start = (_nonterminal(directive[1]), f"{name}:{number}")
        elif text.strip() and not text.lstrip().startswith("//"):
            rows.append((f"{name}:{number}", text, comment))
    if not rows:
        return None
    has_arrows = bool(re.search(_ARROW, rows[0][1]))
    pattern = _WITH_ARROW if has_arrows else _IN_COLUMNS
    matches = [pattern.fullmatch(text) for _, text, _ in rows]
    has_priors = re.match(rf"\s*({_NUMBER}\s+){{2,}}\S+\s*-->", rows[0][1])
    is_w3c = re.match(r"\s*\[\d+\]", rows[0][1])  # which numbers its rules
    if is_w3c or not (has_priors or any(matches if has_arrows else matches[:1])):
        return None
    if "-->" in rows[0][1]:  # Johnson's weight is 1 if it is left out, and further numbers are priors
        priors = re.compile(rf"^(\s*{_NUMBER})(\s+{_NUMBER})+(?=\s+\S+\s*-->)")
        if where := next((where for where, text, _ in rows if priors.match(text)), None):
            cfg._warn(f"{where}: the first number is read as the weight, and the others are left out")
        texts = [priors.sub(r"\1", text) for _, text, _ in rows]
        matches = [pattern.fullmatch(text) or pattern.fullmatch(f"1 {text}") for text in texts]
    heads = {found["lhs"] for found in matches if found}
    if not has_arrows and all(map(str.isdigit, heads)) and "\t" not in rows[0][1].strip():
        raise cfg.GrammarError(f"{rows[0][0]}: is the first number a weight? Put tabs between columns, or write arrows")

    written = []
    labelled = None  # the first line with a label
    for (where, text, comment), found in zip(rows, matches, strict=True):
        if not found:
            cut = "" if comment is None else ", and # begins a comment"
            example = "0.5 S -> A b" if has_arrows else "0.5 S A b"
            raise cfg.GrammarError(
                f"{where}: expected one weight and then a rule, as in {example}; got {text.strip()!r}{cut}"
            )
        words, *label = re.split(r"\s*\t\s*", found["rhs"].strip()) if not has_arrows else [found["rhs"]]
        if len(label) > 1 or heads & set(label):
            raise cfg.GrammarError(f"{where}: a fourth column is a label: put spaces, not tabs, within a right side")
        labelled = labelled or (where if label else None)
        if "//" in words.split()[1:-1]:
            cfg._warn(f"{where}: // is read as a terminal: a comment begins with #")
        if has_arrows and "|" in words.split() and "|" not in heads:
            raise cfg.GrammarError(f"{where}: one weight for several alternatives: give each a line, or write '|'")
        ((_, weight),) = cfg.alternatives([("weight", found["weight"])], where)
        written.append((found["lhs"], words.split(), weight, where, comment))

    if len(written) > 2 and [weight for _, _, weight, *_ in written] == list(range(1, len(written) + 1)):
        cfg._warn(f"{rows[0][0]}: 1, 2, 3 ... are read as weights: remove them if they only number the rules")
    if labelled and all(len(words) < 2 for _, words, *_ in written):
        cfg._warn(f"{labelled}: a fourth column is read as a label: put spaces, not tabs, within a right side")

    # Words stand as they are, 's and ? included. Quotes are quotes only round a whole word that has no rule.
    def is_quoted(word: str) -> bool:
        return word not in heads and len(word) > 2 and word[0] == word[-1] and word[0] in "'\""

    def symbol(word: str, where: str) -> str:
        if word in heads:
            return _nonterminal(word)
        if has_quotes and not is_quoted(word):
            raise cfg.GrammarError(f"{where}: {word} has no rule: mend its spelling, or quote it if it is a terminal")
        return "'" + (word[1:-1] if has_quotes else word)

    has_quotes = any(is_quoted(word) for _, words, *_ in written for word in words)
    rules = []
    for lhs, words, weight, where, comment in written:
        rhs = tuple(symbol(word, where) for word in words if word not in ("ε", "ϵ"))
        if words == [lhs]:  # a tag that is spelled like its word, as punctuation is
            rhs = ("'" + lhs,)
        rules.append(cfg._Rule(_nonterminal(lhs), rhs, weight, where, comment=comment))
    if not has_quotes:
        cfg._doubt_words(rules)

    # Each program has its own name for the root.
    used = {word for _, words, *_ in written for word in words}
    usual = [a for a in ("ROOT", "START", "TOP") if a in heads - used]
    if "S" in heads and has_arrows and matches[0] and matches[0]["colon"]:
        usual.append("S")
    return cfg._build(rules, start or ((usual[0], name) if usual else None), name)


# ---------------------------------------------------------------------------------- which is which


def _may_be_ebnf(text: str) -> bool:
    """It has terminals that EBNF can see, and something that plain rules lack."""
    weight = r"\[\s*(?!0\d)[-+−]?[\d.,][\d.,/%]*([eE][-+]?\d+)?\s*\]"
    quoted = r""""[^"\n]*"|'[^'\n]*'|‘[^’\n]*’|“[^”\n]*”"""
    code = re.sub(rf"({quoted}|\#x\w+)|\#.*", lambda found: "''" if found[1] else "", text)
    has_class = re.search(r"\[(\d\d+|[^\s\]]*\w-\w[^\s\]]*)\]", code) or re.search(r"::=.*\[[^\s\d\]<]+\]", code)
    if text.lstrip().startswith("{") or not ("''" in code or has_class):
        return False
    if not re.search(r"->|→|↦", code) or "::=" in code or re.search(r"^\s*[?!]?\w+\s*:", code, re.M):
        return not re.search(r"\[\s*(\d*\.\d+|\d+/\d+)\s*\]", code) or bool(
            re.search(r"[(?*+{]", re.sub(weight, "", code))
        )
    code = re.sub(weight, "", code)
    return bool(re.search(r"[(\[{?*+]", code)) and not re.search(r"[({]\s*[\d.]+%?\s*[)}]", code)


def read(text: str, name: str, error: cfg.GrammarError) -> cfg.Grammar:
    """The grammar in a text that `cfg.parse` refused with this error, or the error that says most about it."""
    lines = re.split(r"\r\n?|\n", text)
    if g := _weight_first(lines, name):
        return g
    if _may_be_ebnf(text):
        try:
            return ebnf.read(text, name)
        except cfg.GrammarError as other:
            error = other
    for sign, what in _FOREIGN.items():
        for number, line in enumerate(lines, 1):
            if re.search(sign, line[:1000]) and not line.lstrip().startswith(("#", "//")):
                raise cfg.GrammarError(f"{name}:{number}: this seems to be {what}")
    raise error
