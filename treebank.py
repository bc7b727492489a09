"""The rules of a Penn-style treebank, with their counts, for `cfg.Grammar`."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

Rules = dict[str, dict[tuple[str, ...], float]]


def symbol(label: str) -> str:
    """NP-SBJ=1 is NP. A label that the grammar notation cannot hold bare, such as , or '', goes in angle brackets."""
    name = label if label.startswith("-") else re.split(r"(?<=.)[-=|]", label)[0]
    return name if re.fullmatch(r"\w+", name) and name != "ε" else "<" + re.sub("[<>|]", "_", name) + ">"


def count_rules(files: Mapping[str, Iterable[str]], words: bool = False) -> Rules:
    """Count the rules under ROOT. Traces, and constituents that hold nothing else, are dropped."""
    counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter, ROOT=Counter())
    for name, lines in files.items():
        stack: list[tuple[int, list[str], list[str]]] = []  # open brackets: (line, label and word, children)
        for number, line in enumerate(lines, 1):
            if not stack and line.lstrip().startswith(("#", "*x*")):  # comments between trees
                continue
            for token in re.findall(r"[()]|[^\s()]+", unicodedata.normalize("NFC", line)):
                if token == "(":
                    stack.append((number, [], []))
                elif not stack:
                    raise ValueError(f"{name}:{number}: {token} stands outside any tree: expected bracketed trees")
                elif token != ")":
                    stack[-1][1].append(token)
                else:
                    opened, texts, children = stack.pop()
                    if len(texts) > (1 if children else 2) or (stack and not texts):
                        raise ValueError(
                            f"{name}:{opened}: expected (LABEL subtrees) or (TAG word): is a bracket missing?"
                        )
                    label = texts[0] if texts else "ROOT"
                    if label == "-NONE-" or (len(texts) < 2 and not children):
                        continue
                    node = "ROOT" if label == "TOP" else symbol(label)
                    if children or words:
                        if children != ["ROOT"] or node != "ROOT":
                            counts[node][tuple(children or ["'" + texts[1]])] += 1
                    else:
                        node = "'" + label
                    if stack:
                        stack[-1][2].append(node)
                    elif node != "ROOT":
                        counts["ROOT"][node,] += 1
        if stack:
            raise ValueError(f"{name}:{stack[0][0]}: this tree is never closed")
    if not counts["ROOT"]:
        raise ValueError(f"no trees found in {', '.join(files)}")
    return {a: dict(seen.most_common()) for a, seen in counts.items()}


def prune(rules: Rules, min_count: int, finishing: Callable[[Rules], set[str]]) -> Rules:
    """Drop the rare rules, then whatever can no longer finish or be reached."""
    rules = {a: {rhs: n for rhs, n in seen.items() if n >= min_count} for a, seen in rules.items()}
    alive = finishing(rules)
    if "ROOT" not in alive:
        raise ValueError(f"no sentence can be made of rules seen {min_count} times: lower --min_count")
    kept: Rules = {}
    queue = ["ROOT"]
    for a in queue:
        if a not in kept:
            kept[a] = {rhs: n for rhs, n in rules[a].items() if all(b[0] == "'" or b in alive for b in rhs)}
            queue += [b for rhs in kept[a] for b in rhs if b[0] != "'"]
    return kept
