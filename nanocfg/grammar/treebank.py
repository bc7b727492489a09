"""The rules of a Penn-style treebank, with their counts, for `cfg.Grammar`."""

import json
import re
import sys
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nanocfg import cfg

Rules = cfg.Rules
_SKIPPED = re.compile(r"\s*(#|\*x\*|%%|</?\w.*>\s*$|\(\(\)\)\s*$)")  # comments, markup, a failed parse
_TRACE = re.compile(r"\*(T|ICH|EXP|RNR|PPA|NOT|OP|CL|U|PRO|pro|con|exp|arb|\?)\*(-\d+)?|\*-\d+")


@dataclass(eq=False)
class _Node:
    where: str
    label: str | None = None  # the outermost bracket may have none
    children: "list[_Node | str]" = field(default_factory=list)  # subtrees and words
    outermost: bool = False

    @property
    def words(self) -> list[str]:
        return [child for child in self.children if isinstance(child, str)]

    @property
    def subtrees(self) -> "list[_Node]":
        return [child for child in self.children if isinstance(child, _Node)]


def symbol(label: str) -> str:
    """NP-SBJ=1 is NP. A label that the grammar notation cannot hold bare, such as , or '', goes in angle brackets."""
    if re.fullmatch(r"<[^<>|]+>", label):
        return label
    if "<" in label[1:]:  # NLTK's NP|<A-N> and NP^<S> are symbols of their own
        return "<" + label.translate(str.maketrans("<>|", "‹›¦")) + ">"
    name = label if label.startswith("-") else re.split(r"(?<=.)[-=|]", label)[0]
    return name if re.fullmatch(r"\w+", name) and name != "ε" else "<" + re.sub("[<>|]", "_", name) + ">"


def _nodes(name: str, lines: list[str], escapes: bool) -> list[_Node]:
    """A file's nodes, each after those below it. With `escapes`, a bracket after a backslash is part of a word."""
    pattern = re.compile(r"(?:\\[()]|[^\s()])+|[()]" if escapes else r"[^\s()]+|[()]")
    nodes: list[_Node] = []
    stack: list[_Node] = []
    in_header = False
    for number, line in enumerate(lines, 1):
        where = f"{name}:{number}"
        if not stack and (in_header or line.lstrip().startswith(("/*", "/~*"))):  # CorpusSearch's
            in_header = not line.rstrip().endswith(("*/", "*~/"))
            continue
        if not stack and _SKIPPED.match(line):
            continue
        if not stack and (printed := re.match(r'\{"line": \d+, .*"tree": (null|"(\\.|[^"\\])*")', line)):
            line = json.loads(printed[1]) or ""  # a line from exact.py parse
        for token in pattern.findall(unicodedata.normalize("NFC", line)):
            if token == "(":
                stack.append(_Node(where, outermost=not stack))
            elif not stack:
                raise cfg.GrammarError(f"{where}: {token} stands outside any tree: give bracketed trees alone")
            elif token == ")":
                nodes.append(stack.pop())
                if stack and nodes[-1].label is None:
                    raise cfg.GrammarError(f"{nodes[-1].where}: this bracket has no label: is it empty, or unpaired?")
                if stack:
                    stack[-1].children.append(nodes[-1])
            elif stack[-1].label is None and not stack[-1].children:
                stack[-1].label = re.sub(r"\\([()])", r"\1", token)
            else:
                stack[-1].children.append(re.sub(r"\\([()])", r"\1", token))
    if stack:
        raise cfg.GrammarError(f"{stack[0].where}: this tree is never closed")
    return nodes


def _unwrap_words(nodes: list[_Node]) -> None:
    """(N (owls)) is (N owls). If most words stand in such brackets, then so do those of (N (barn owls))."""
    phrases = {node.label for node in nodes if node.subtrees}
    labels = {node.label for node in nodes if node.children}
    has_bare_words = any(node.words for node in nodes)
    lone = [node for node in nodes if not node.children]  # each is a word, or an empty constituent
    words = {x for x in lone if not has_bare_words or (x.label not in labels and not str(x.label).isupper())}
    holders = [node for node in nodes if node.label and node.subtrees and not node.words]
    innermost = [node for node in nodes if not node.subtrees]
    if 2 * sum(words.issuperset(node.subtrees) for node in holders) >= len(innermost):
        words.update(node for node in innermost if node.label not in phrases)
    for node in holders:
        if words.issuperset(node.subtrees):
            node.children = [word for x in node.subtrees for word in (str(x.label), *x.words)]


def _drop_annotation(nodes: list[_Node], dropped: Counter[str]) -> list[_Node]:
    """The nodes that are part of a sentence, without any children that are not."""
    beside = [child for node in nodes if node.label is None for child in node.subtrees]  # in an outermost bracket
    is_historical = any(node.label in ("ID", "METADATA") for node in beside)  # they write traces and empty words bare
    notes = [node for node in beside if node.label in ("ID", "METADATA", "META", "CODE")]
    notes += [node for node in nodes if node.label == "-NONE-" or (is_historical and node.label == "CODE")]
    dropped.update(str(note.label) for note in dict.fromkeys(notes))
    for note in notes:  # the list grows
        notes += note.subtrees
    gone = set(notes)
    phrases = {symbol(node.label) for node in nodes if node.label and node.subtrees}
    is_mixed = any(node.words and node.subtrees for node in nodes)

    def is_trace(label: str, word: str) -> bool:
        is_zero = word == "0" and not label.startswith(("NUM", "CD"))
        is_phrase = not is_mixed and symbol(label) in phrases and (label != symbol(label) or word == "*")  # NP-SBJ
        return bool(_TRACE.fullmatch(word)) or ((is_historical or is_phrase) and (word.startswith("*") or is_zero))

    for node in (node for node in nodes if node.children and node not in gone):
        traces = [word for word in node.words if is_trace(str(node.label), word)]
        dropped.update("trace" for _ in traces)
        node.children = [x for x in node.children if x not in gone and x not in traces]
        if not node.children:
            gone.add(node)
    return [node for node in nodes if node not in gone]


def count_rules(files: Mapping[str, Iterable[str]], words: bool = False, dropped: Counter[str] | None = None) -> Rules:
    """Count the rules under ROOT. Traces, notes and empty brackets are left out, and tallied in `dropped`."""
    dropped = Counter() if dropped is None else dropped
    nodes = []
    for name, lines in zip(files, map(list, files.values()), strict=True):
        try:
            nodes += _nodes(name, lines, escapes=True)
        except cfg.GrammarError:
            nodes += _nodes(name, lines, escapes=False)  # (SYM \) holds a backslash
    _unwrap_words(nodes)
    inner = {child for node in nodes for child in node.subtrees}
    nodes = _drop_annotation([node for node in nodes if node.outermost or node in inner], dropped)
    leaves = [node for node in nodes if node.words]
    if leaves and all(re.match(r"\d+=.", node.words[0]) for node in leaves):
        raise cfg.GrammarError(f"{leaves[0].where}: numbered words mark discontinuous trees, which no CFG has")

    # Where words stand beside subtrees there are no tags. The trees are then derivations, like those of exact.py parse.
    mixed = next((node for node in leaves if node.subtrees), None)
    if mixed and not words:
        cause = f"{mixed.words[0]} stands beside ({mixed.subtrees[0].label} ...), where tags cannot be the terminals"
        cure = "Remove any lemmas and roles, mend a bracket, or give --words true"
        raise cfg.GrammarError(f"{mixed.where}: {cause}. {cure}")
    if empty := [node for node in nodes if node.label and not node.children and not mixed]:
        dropped.update(f"empty {node.label}" for node in empty)
        warnings.warn(f"{empty[0].where}: ({empty[0].label}) has no word, and is dropped", stacklevel=2)

    counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter, ROOT=Counter())
    names: dict[_Node, str] = {}  # each node that counts, as a symbol
    for node in nodes:
        parts = ["'" + x if isinstance(x, str) else names.get(x, "") for x in node.children]
        rhs = tuple(b.replace("-LRB-", "(").replace("-RRB-", ")") if mixed and b[0] == "'" else b for b in parts if b)
        if not rhs and not (mixed and node.label):
            continue
        name = "ROOT" if node.label in (None, "TOP") else symbol(str(node.label))
        if node.words and not words:
            name = f"'{node.label}"
        elif (name, rhs) != ("ROOT", ("ROOT",)):
            counts[name][rhs] += 1
        names[node] = name
        if node.outermost and name != "ROOT":
            counts["ROOT"][name,] += 1
    if not counts["ROOT"]:
        raise cfg.GrammarError(f"no trees found in {', '.join(files)}")
    return {a: dict(seen.most_common()) for a, seen in counts.items()}


def prune(rules: Rules, min_count: int) -> Rules:
    """Drop the rare rules, then whatever can no longer finish or be reached."""
    rules = {a: {rhs: n for rhs, n in seen.items() if n >= min_count} for a, seen in rules.items()}
    alive = cfg.finishing(rules)
    if "ROOT" not in alive:
        raise cfg.GrammarError(f"no sentence can be made of rules seen {min_count} times: lower --min_count")
    kept: Rules = {}
    queue = ["ROOT"]
    for a in queue:
        if a not in kept:
            kept[a] = {rhs: n for rhs, n in rules[a].items() if all(b[0] == "'" or b in alive for b in rhs)}
            queue += [b for rhs in kept[a] for b in rhs if b[0] != "'"]
    return kept


def induce(paths: Sequence[str], words: bool, min_count: int) -> cfg.Grammar:
    """The grammar of these files' trees. Corpora differ in many small ways, so it also says what it found."""
    dropped: Counter[str] = Counter()
    counts = count_rules({path: cfg.read_lines(path) for path in paths}, words, dropped)
    g = cfg.Grammar(prune(counts, min_count))
    dropped["rare rule"] = sum(map(len, counts.values())) - len(g.rhs)
    seen = Counter(b[1:] for a in counts for rhs, n in counts[a].items() for b in rhs * int(n) if b[0] == "'")
    ranked = seen.most_common()
    sizes = f"{len(g.rhs):,} rules, {len(g.nonterminals):,} nonterminals and {len(g.terminals):,} terminals"
    print(f"{sum(counts['ROOT'].values()):,} trees give {sizes}", file=sys.stderr)
    for title, part in ("commonest", ranked[:8]), ("rarest", ranked[::-1][:8]), ("dropped", (+dropped).most_common(8)):
        print(f"{title}: {', '.join(f'{name} ({n:,})' for name, n in part) or 'nothing'}", file=sys.stderr)

    # Tags are few, are spelt alike, and do not name phrases.
    has_capitals = next((t.isupper() for t, _ in ranked if t.isalpha()), False)
    odd = [t for t in seen if (has_capitals and t.isalpha() and not t.isupper()) or symbol(t) in counts]
    once = [t for t in seen if seen[t] == 1]
    if not words and (odd := odd or (once if len(once) > max(50, len(seen) / 2) else [])):
        cause = f"{len(odd):,} of the {len(seen):,} terminals do not look like tags"
        warnings.warn(f"{cause}: see how the trees write {' '.join(odd[:8])}", stacklevel=2)
    return g
