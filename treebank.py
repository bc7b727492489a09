"""The rules of a Penn-style treebank, with their counts, for `cfg.Grammar`."""

import json
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    import cfg
else:
    from . import cfg

Rules = dict[str, dict[tuple[str, ...], float]]
_TRACE = re.compile(r"\*(T|ICH|EXP|RNR|PPA|NOT|OP|CL|U|PRO|pro|con|exp|arb|\?)\*(-\d+)?|\*-\d+")


@dataclass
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
        if not stack and re.match(
            r"\s*(#|\*x\*|%%|</?\w.*>\s*$|\(\(\)\)\s*$)", line
        ):  # comments, markup, a failed parse
            continue
        if not stack and (printed := re.match(r'\{"line": \d+, .*"tree": (null|"(\\.|[^"\\])*")', line)):
            line = json.loads(printed[1]) or ""  # a line from exact.py parse
        for token in pattern.findall(unicodedata.normalize("NFC", line)):
            if token == "(":
                stack.append(_Node(where, outermost=not stack))
            elif not stack:
                raise cfg.GrammarError(f"{where}: {token} stands outside any tree: expected bracketed trees")
            elif token == ")":
                nodes.append(stack.pop())
                if stack and nodes[-1].label is None:
                    raise cfg.GrammarError(f"{nodes[-1].where}: this bracket has no label: is one missing before it?")
                if stack:
                    stack[-1].children.append(nodes[-1])
            elif stack[-1].label is None and not stack[-1].children:
                stack[-1].label = re.sub(r"\\([()])", r"\1", token)
            else:
                stack[-1].children.append(re.sub(r"\\([()])", r"\1", token))
    if stack:
        raise cfg.GrammarError(f"{stack[0].where}: this tree is never closed")
    return nodes


def _read(name: str, lines: list[str]) -> list[_Node]:
    try:
        return _nodes(name, lines, escapes=True)
    except cfg.GrammarError:
        return _nodes(name, lines, escapes=False)  # (SYM \) holds a backslash


def _unwrap_words(nodes: list[_Node]) -> None:
    """(N (owls)) is (N owls). A bracket with one word in it is an empty constituent only if that is a label."""
    labels = {node.label for node in nodes if node.children}
    has_bare_words = any(node.words for node in nodes)
    for node in nodes:
        inside = [str(child.label) for child in node.subtrees if not child.children]
        if not inside or len(inside) < len(node.children) or node.label is None:
            continue
        if not has_bare_words or all(word not in labels and not word.isupper() for word in inside):
            node.children = list(inside)


def _drop_annotation(nodes: list[_Node]) -> set[int]:
    """Take out what is no part of a sentence. Returns the ids of the nodes that are gone."""
    wrappers = [node for node in nodes if node.outermost and node.label is None]
    notes = [child for node in wrappers for child in node.subtrees if child.label in ("ID", "METADATA")]
    is_historical = bool(notes)  # those corpora have no -NONE-, and write traces and empty words bare
    notes += [node for node in nodes if node.label == "-NONE-" or (is_historical and node.label == "CODE")]
    notes += [child for node in wrappers for child in node.subtrees if child.label == "CODE"]
    gone = set()
    for note in notes:  # the list grows
        gone.add(id(note))
        notes += note.subtrees

    def is_trace(node: _Node, word: str) -> bool:
        is_zero = word == "0" and not str(node.label).startswith(("NUM", "CD"))
        return bool(_TRACE.fullmatch(word)) or (is_historical and (word.startswith("*") or is_zero))

    for node in nodes:
        had_children = bool(node.children)
        node.children = [x for x in node.children if not (is_trace(node, x) if isinstance(x, str) else id(x) in gone)]
        if had_children and not node.children:
            gone.add(id(node))
    return gone


def count_rules(files: Mapping[str, Iterable[str]], words: bool = False) -> Rules:
    """Count the rules under ROOT. Traces, and constituents that hold nothing else, are dropped."""
    nodes = [node for name, lines in files.items() for node in _read(name, list(lines))]
    _unwrap_words(nodes)
    gone = _drop_annotation(nodes)

    leaves = [node for node in nodes if node.words]
    if leaves and all(re.match(r"\d+=.", node.words[0]) for node in leaves):
        raise cfg.GrammarError(
            f"{leaves[0].where}: numbered words mark discontinuous trees, which are not context-free"
        )

    # Where words stand beside subtrees there are no tags. The trees are then derivations, like those of exact.py parse.
    mixed = next((node for node in nodes if node.words and node.subtrees), None)
    if mixed and not words:
        cause = "words stand beside subtrees, so the terminals are words and not tags"
        warnings.warn(f"{mixed.where}: {cause}. If they should not, a bracket is missing", stacklevel=2)

    def terminal(word: str) -> str:
        return "'" + (word.replace("-LRB-", "(").replace("-RRB-", ")") if mixed else word)

    counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter, ROOT=Counter())
    names: dict[int, str] = {}  # each node that counts, as a symbol
    inner = {id(child) for node in nodes for child in node.subtrees}
    for node in nodes:
        if id(node) in gone or not (node.outermost or id(node) in inner):
            continue
        rhs = tuple(terminal(x) if isinstance(x, str) else names.get(id(x), "") for x in node.children)
        rhs = tuple(filter(None, rhs))
        if not rhs and not (mixed and node.label):
            continue
        name = "ROOT" if node.label in (None, "TOP") else symbol(str(node.label))
        if node.words and not words and not mixed:
            name = f"'{node.label}"
        elif (name, rhs) != ("ROOT", ("ROOT",)):
            counts[name][rhs] += 1
        names[id(node)] = name
        if node.outermost and name != "ROOT":
            counts["ROOT"][name,] += 1
    if not counts["ROOT"]:
        raise cfg.GrammarError(f"no trees found in {', '.join(files)}")
    return {a: dict(seen.most_common()) for a, seen in counts.items()}


def prune(rules: Rules, min_count: int, finishing: Callable[[Rules], set[str]]) -> Rules:
    """Drop the rare rules, then whatever can no longer finish or be reached."""
    rules = {a: {rhs: n for rhs, n in seen.items() if n >= min_count} for a, seen in rules.items()}
    alive = finishing(rules)
    if "ROOT" not in alive:
        raise cfg.GrammarError(f"no sentence can be made of rules seen {min_count} times: lower --min_count")
    kept: Rules = {}
    queue = ["ROOT"]
    for a in queue:
        if a not in kept:
            kept[a] = {rhs: n for rhs, n in rules[a].items() if all(b[0] == "'" or b in alive for b in rhs)}
            queue += [b for rhs in kept[a] for b in rhs if b[0] != "'"]
    return kept
