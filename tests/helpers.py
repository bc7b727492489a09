"""Slow and plain counterparts of the product, and small things to test it on."""

import contextlib
import math
import os
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import cfg
import exact
import model
import train
from nanocfg import checkpoint, data
from nanocfg.analysis import tables
from nanocfg.grammar import families
from nanocfg.training import logbook

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
VARIANTS = ["abs", "rel", "rot", "pos", "uni"]
TORCHRUN = "-m torch.distributed.run --nproc_per_node=2 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:0 --local_addr=127.0.0.1".split()
TINY = "--n_layer 1 --n_embd 32 --batch_size 4 --eval_samples 0 --dtype float32 --device cpu".split()


def outside(name):
    """A folder of other people's files, which the project does not carry."""
    path = Path(os.environ.get("NANOCFG_TEST_DATA", "/nonexistent")) / name
    if not path.is_dir():
        pytest.skip(f"set NANOCFG_TEST_DATA to a folder that holds {name}")
    return path


def script(*words, cwd=ROOT, **options):
    return subprocess.run(
        [sys.executable, *map(str, words)], cwd=cwd, capture_output=True, text=True, timeout=200, **options
    )


def refusal(main, *words):
    """The one line with which a stage refuses a command."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    assert str(stop.value.code).startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def values(rows, by, **wanted):
    """field -> value, for the wanted ones among these rows, or among those of a stage's JSON file."""
    rows = tables.read_rows(rows) if isinstance(rows, Path) else rows
    picked = tables.pick(rows, **{"who": "model"} | wanted)
    found = {getattr(row, by): row.value for row in picked}
    assert len(found) == len(picked)
    return found


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_checkout(folder):
    """All that a fork takes, but for the models."""
    left_out = shutil.ignore_patterns(".*", "out", "tests", "docs", "pretrained", "__pycache__")
    return shutil.copytree(ROOT, folder, ignore=left_out, dirs_exist_ok=True)


@contextlib.contextmanager
def after_step(when, action):
    """Inside, `action` gets AdamW's weights just after that optimizer's step number `when`."""

    def hook(optimizer, *_):
        if isinstance(optimizer, torch.optim.AdamW) and next(iter(optimizer.state.values()))["step"] == when:
            action([p for group in optimizer.param_groups for p in group["params"]])

    with register_optimizer_step_post_hook(hook):
        yield


def random_layered(seed):
    rng = np.random.default_rng(seed)
    rules = families.layered((1, 2, 2, 2), (2,), (1, 2, 2) if seed % 2 else (1, 2, 3), False, False, seed)
    return cfg.Grammar({a: {rhs: rng.integers(1, 4) / 1 for rhs in sides} for a, sides in rules.items()})


def random_general(seed):
    """Recursion, unary cycles, empty rules and long rules, all by chance."""
    rng = np.random.default_rng(seed)
    while True:
        rules = {
            a: {
                tuple(rng.choice(["S", "A", "B", "'a", "'b"], rng.choice([0, 1, 1, 2, 2, 3, 4])).tolist()): float(
                    rng.integers(1, 5)
                )
                for _ in range(3)
            }
            for a in "SAB"
        }
        if cfg.finishing(rules) == set("SAB") and (g := cfg.Grammar(rules)).growth < 0.85 and len(g.tokens) == 2:
            return g


def trees(g, a=None):
    """Every derivation of a grammar without recursion: (probability, for each token its path of (symbol, is last))."""
    a = a or g.start
    if a[0] == "'":
        return [(1.0, [((a[1:], True),)])]
    found = []
    for rhs, p in g.rules[a].items():
        parts = [(p, [])]
        for b in rhs:
            below = trees(g, b)
            parts = [(q * r, left + right) for q, left in parts for r, right in below]
        found += [(q, [((a, k == len(paths) - 1), *path) for k, path in enumerate(paths)]) for q, paths in parts]
    return found


def small_layered(seed):
    """A random layered grammar with few enough derivations to list."""
    while True:
        g = random_layered(seed)
        if g.length_range[1] <= 12:
            return g
        seed += 1001


def language(g):
    strings = defaultdict(float)
    for p, paths in trees(g):
        strings[tuple(g.ids[path[-1][0]] for path in paths)] += p
    return strings


def bounded_language(g, longest, prefixes=False):
    """P(string) for all strings up to a length, by iterating the rules to their fixed point.

    With `prefixes`, longer strings are cut to longest + 1 tokens and not dropped.
    """
    table = {"'" + t: {(g.ids[t],): 1.0} for t in g.terminals} | {a: {} for a in g.nonterminals}
    for _ in range(2000):
        change = 0
        for a in g.nonterminals:
            total = defaultdict(float)
            for rhs, p in g.rules[a].items():
                parts = {(): p}
                for b in rhs:
                    joined = defaultdict(float)
                    for x, q in parts.items():
                        for y, r in table[b].items():
                            if prefixes or len(x + y) <= longest:
                                joined[(x + y)[: longest + 1]] += q * r
                    parts = joined
                for x, q in parts.items():
                    total[x] += q
            change = max([change, *(1 - table[a].get(x, 0) / q for x, q in total.items())])
            table[a] = total
        if change < 1e-14:
            return table[g.start]
    raise AssertionError("no fixed point")


def rows_from(strings, prefix, columns):
    """Next-token rows from a table of strings, up to where the prefix becomes impossible."""
    rows = []
    for i in range(len(prefix) + 1):
        row = np.zeros(columns)
        for x, p in strings.items():
            if x[:i] == tuple(prefix[:i]):
                row[x[i] if len(x) > i else 0] += p
        if not row.sum():
            break
        rows.append(row / row.sum())
    return np.array(rows)


def bracket_depth(g, string):
    return np.cumsum([0, *((g.columns[t] in "([{") - (g.columns[t] in ")]}") for t in string)]).max()


def arrays(strings):
    return [np.array(x, dtype=np.int64) for x in strings]


def random_gpt(attention, **options):
    """A small model whose every weight matters."""
    torch.manual_seed(0)
    gpt = model.GPT(
        model.GPTConfig(**{"block_size": 24, "n_layer": 2, "n_head": 4, "n_embd": 32, "attention": attention} | options)
    )
    for p in gpt.parameters():
        p.data += 0.1 * torch.randn_like(p)
    return gpt.eval()


def run_of(g, gpt):
    return checkpoint.Run(g, data.Vocabulary.compact(g, not gpt.config.causal), gpt, {}, 0, [])


def exact_log_rows(g, strings):
    """A grammar's rows as a model's, with a little left for what it holds impossible, and uniform after that."""
    found = []
    for string, rows in zip(strings, exact.next_rows(g, strings), strict=True):
        full = np.full((len(string) + 1, len(g.columns)), -math.log(len(g.columns)))
        full[: len(rows)] = np.log(rows.clip(1e-12))
        found.append(full)
    return found


def fit(folder, *flags):
    """A tiny run. Most of its time would go on the log's figure, and on starting a process for exact targets."""
    with (
        mock.patch.object(logbook, "draw", lambda path, _: path.touch()),
        mock.patch.object(exact.Worker, "next_rows", lambda worker, strings: exact.next_rows(worker.g, strings)),
    ):
        train.main([*TINY, "--max_iters", "4", "--out_dir", str(folder), *map(str, flags)])
    return checkpoint.load(folder)


def refused(folder, *flags):
    """The one line with which `fit` is refused."""
    return refusal(lambda words: fit(folder, *words), *flags)
