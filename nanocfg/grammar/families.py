"""New grammars from a seed: layered rules in the paper's families, and bags of tokens for implicit grammars."""

import math
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nanocfg import cfg

# What may be a remark, a quotation, a weight, or the punctuation of a list in a file of bags.
_NOTATION = re.compile(r"""(#|//).*|['‘].+['’]|.*\d*\.\d+|.*[:=]\d+|.*[][{}()|;%"“”].*""")


def layered(
    sizes: Sequence[int],
    degrees: Sequence[int],
    lengths: Sequence[int],
    distinct_rules: bool = True,
    distinct_symbols: bool = False,
    seed: int = 0,
) -> cfg.Rules:
    """Rules for `cfg.Grammar`, in which every symbol is used. Names count up from the terminals, as the authors' do."""
    if len(sizes) < 2 or sizes[0] != 1 or min([*sizes, *degrees, *lengths]) < 1 or not degrees or not lengths:
        raise cfg.GrammarError("give two sizes or more, from 1; sizes, degrees and rule lengths must be at least 1")
    if sum(sizes) * max(degrees) * max(lengths) > 1_000_000:
        raise cfg.GrammarError("these sizes, degrees and rule lengths pass the limit of a million symbols in all rules")
    rng = np.random.default_rng(seed)
    rules = {}
    names = [[str(sum(sizes[level + 1 :]) + k + 1) for k in range(size)] for level, size in enumerate(sizes)]
    names[-1] = ["'" + name for name in names[-1]]
    for level, (above, below) in enumerate(zip(names, names[1:], strict=False), 1):
        room = {n: math.perm(len(below), n) if distinct_symbols else len(below) ** n for n in lengths}
        fits = [d for d in degrees if d * (len(above) if distinct_rules else 1) <= sum(room.values())]
        if not fits:
            raise cfg.GrammarError(f"level {level} has only {sum(room.values())} distinct right sides: lower --degrees")
        for _ in range(100):
            drawn: cfg.Rules = {a: {} for a in above}
            unused = dict.fromkeys(rng.permutation(below).tolist())
            taken = dict[tuple[str, ...], float]()
            for a in above:
                degree = rng.choice(fits)
                taken = taken if distinct_rules else {}
                while len(drawn[a]) < degree:
                    rhs = rng.choice(below, rng.choice([n for n in lengths if room[n]]), not distinct_symbols).tolist()
                    if len(below) > 3 * len(above) or len(below) > 9:  # chance alone would leave some symbols out
                        fresh = [b for b, _ in zip(unused, rhs, strict=False)]
                        rhs = fresh + rhs[len(fresh) :]
                    if tuple(rhs) not in taken and not (distinct_symbols and len(set(rhs)) < len(rhs)):
                        drawn[a][tuple(rhs)] = taken[tuple(rhs)] = 1
                        for b in rhs:
                            unused.pop(b, None)
            if not unused:
                break
        else:
            raise cfg.GrammarError(f"level {level}'s rules cannot use all {len(below)} symbols below: raise --degrees")
        rules.update(drawn)
    return rules


def random_hierarchy(v: int, m: int, s: int, levels: int, seed: int = 0) -> cfg.Rules:
    """The Random Hierarchy Model (Cagnetta et al., 2024): v symbols a level, each with m rules of s symbols.

    No right side is used twice. Our root picks one of the v classes, so the grammar has `levels` + 2 levels.
    """
    if min(v, m, s, levels) < 1 or s > 30 or m > v ** (s - 1):
        raise cfg.GrammarError("a random hierarchy needs 1 <= m <= v^(s - 1), so that its right sides can differ")
    if v * levels >= cfg.MAX_NONTERMINALS or v**s > 2**62 or levels * math.log(s) > math.log(cfg.MAX_LENGTH):
        raise cfg.GrammarError(f"the limits are {cfg.MAX_NONTERMINALS:,} nonterminals and {cfg.MAX_LENGTH:,} tokens")
    rng = np.random.default_rng(seed)
    names = [[str(height * v + k + 1) for k in range(v)] for height in range(levels + 1)]  # from the terminals up
    names[0] = ["'" + name for name in names[0]]
    rules: cfg.Rules = {str((levels + 1) * v + 1): {(a,): 1 for a in names[-1]}}
    for height in range(levels, 0, -1):
        sides = rng.choice(v**s, (v, m), replace=False)  # each is a number of s digits in base v
        for a, numbers in zip(names[height], sides.tolist(), strict=True):
            rules[a] = {tuple(names[height - 1][n // v**place % v] for place in range(s)): 1 for n in numbers}
    return rules


def bags(terminals: Sequence[str], source: str, tokens: int, weights: str, seed: int) -> cfg.Bags:
    """Bags for `cfg.Grammar`, from a file with lines such as `1: cat dog`, or dealt out from the tokens w1, w2, ...

    With `disjoint` every token has one bag. With `overlap` it also joins each other bag with probability 1/4, which
    for three terminals puts half the tokens in each bag. `drawn` is the authors' overlap: a bag is 1.5 * tokens /
    terminals draws with replacement, so some tokens are in none.
    """
    found: dict[str, list[str]] = {}
    rng = np.random.default_rng(seed)
    if source in ("disjoint", "overlap", "drawn") and not len(terminals) <= tokens <= 60_000:
        raise cfg.GrammarError(f"bag_tokens must be between {len(terminals)}, one for each terminal, and 60,000")
    if source == "drawn":
        for terminal in terminals:
            draws = rng.integers(tokens, size=3 * tokens // (2 * len(terminals)))
            found[terminal] = [f"w{o + 1}" for o in np.unique(draws)]
    elif source in ("disjoint", "overlap"):
        home = rng.permutation(tokens) % len(terminals)
        for k, terminal in enumerate(terminals):
            inside = (home == k) | (rng.random(tokens) < (0.25 if source == "overlap" else 0))
            found[terminal] = [f"w{o + 1}" for o in rng.permutation(np.flatnonzero(inside))]
    else:
        for number, line in enumerate(cfg.read_lines(source), 1):
            line = unicodedata.normalize("NFC", line).strip()
            terminal, colon, rest = line[1:].partition(":")  # the terminal may itself be a colon
            terminal = (line[:1] + terminal).strip()
            if not line or (line[0] == "#" and terminal not in terminals):
                continue
            words = [part for word in rest.split() for part in word.split(",") if part]
            if not colon or terminal not in terminals or not words:
                raise cfg.GrammarError(f"{source}:{number}: expected a terminal and words, as in `{terminals[0]}: cat`")
            is_weighted = len(words) % 2 == 0 and all(word.isdigit() == (k % 2 == 1) for k, word in enumerate(words))
            is_signs = not any(map(str.isalnum, rest))  # as in `open: ( [ {`
            odd = next((word for word in words if _NOTATION.fullmatch(word)), words[-1] if is_weighted else None)
            if odd and not is_signs:
                cure = f"put the bags in the grammar's file, as in %bag '{terminal}' -> 'cat' [2] | 'dog' [1]"
                raise cfg.GrammarError(f"{source}:{number}: {odd} may be no token: list plain tokens alone, or {cure}")
            found.setdefault(terminal, []).extend(words)
        if not found:
            raise cfg.GrammarError(f"{source}: no bags found")
    weigh = {"rank": lambda k: 1 / k, "linear": lambda k: k}.get(weights, lambda k: 1)
    return {t: {o: weigh(k) for k, o in enumerate(dict.fromkeys(bag), 1)} for t, bag in found.items()}


def with_bags(g: cfg.Grammar, source: str, tokens: int, weights: str, seed: int) -> cfg.Grammar:
    """The implicit grammar with the rules of g, and those `bags`."""
    return cfg.Grammar(g.rules, g.start, bags(g.terminals, source, tokens, weights, seed), g.name)
