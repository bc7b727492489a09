"""What released code computed, so that no rewrite changes a number unseen.

data/pinned holds a checkpoint of format 1 for each variant, stopped three steps from its end.
If a result must change, `PYTHONPATH=. python tests/test_pinned.py` records them all again.
"""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import helpers
import numpy as np
import pytest
import torch

import cfg
import exact
import sample
import train
from nanocfg import checkpoint, data, measures
from nanocfg.analysis import tables
from nanocfg.grammar import families

FOLDER = helpers.DATA / "pinned"


@torch.no_grad()
def outputs(name):
    gpt = checkpoint.load(FOLDER / f"{name}.pt").gpt
    idx = torch.tensor([[4, 3, 1, 2, 2, 1, 3, 3, 1, 2], [4, 1, 2, 3, 1, 1, 0, 0, 0, 0]])
    found = {"logits": gpt(idx, torch.tensor([10, 7])), "attention": gpt.attention_weights(idx[:1])[:, 0, :, -1]}
    if gpt.config.causal:
        found["samples"] = gpt.generate([[4], [4, 3, 1]], 40, [0], 1.0, torch.Generator().manual_seed(0))
    return found


def training(name):
    """The weights with which a run begins, and those with which the stored one ends."""
    settings = checkpoint.load(FOLDER / f"{name}.pt").settings
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(FOLDER / f"{name}.pt", Path(folder) / "ckpt.pt")
        s = train.Settings(**settings | {"out_dir": folder})
        runs = [train.new_run(s, cfg.load("demo")), train.train(s)]
    return [{key: w.abs().mean() for key, w in run.gpt.state_dict().items()} for run in runs]


def batches(vocabulary, **options):
    stream = data.Stream(cfg.load("demo"), vocabulary, 3, 24, seed=1, **options)
    return [list(stream.get_batch(2 * stream.pool + k, rank=1, world=2))[:4] for k in range(2)]


def grammar(path):
    g = cfg.load(path)
    strings, trees = cfg.sample_trees(g, 3, 1)
    found = [strings, list(trees.labels(g)), cfg.log2p(g, strings), exact.next_rows(g, strings[:1])]
    return [*found, exact.parse(g, strings[:1]), cfg.to_text(g), g.entropy, g.length_range]


def new_grammars():
    layered = [families.layered((1, 3, 10, 6), (2, 3), (2, 3), True, distinct, 3) for distinct in (False, True)]
    bags = families.bags("123", "overlap", 12, "rank", 0)
    return [*(cfg.to_text(cfg.Grammar(rules)) for rules in layered), bags]


def scorecard():
    g = cfg.load("demo")
    card, strings = measures.Scorecard(g, edits=True), cfg.sample(g, 6, 2)
    errors = card.add_samples([*strings, strings[0][:-1], strings[1][::-1]])
    card.add_rows(strings, [np.full((len(x) + 1, 4), np.log(0.25)) for x in strings])
    return (
        errors,
        {key: x for key, x in card.results().items() if key != "marginals"},
        card.results()["marginals"]["by_level"],
    )


def scored_file():
    """The keys of sample.json, with their values."""
    with tempfile.TemporaryDirectory() as folder:
        sample.main(f"--ckpt {helpers.ROOT}/pretrained/cfg3b --out_dir {folder} --device cpu --num_samples 4".split())
        r = json.loads((Path(folder) / "sample.json").read_text(encoding="utf-8"))
    return shortened({key: x for key, x in r.items() if key not in ("settings", "rows")})


def shortened(tree):
    if isinstance(tree, dict):
        return {key: shortened(x) for key, x in tree.items()}
    return [shortened(x) for x in tree[:: 1 + len(tree) // 4]] if isinstance(tree, list) else tree


COMPACT = data.Vocabulary(5, (0, 1, 2, 3), 4)
CASES = {
    **{f"{job.__name__} {v}": partial(job, v) for job in (outputs, training) for v in [*helpers.VARIANTS, "encoder"]},
    "packed": partial(batches, COMPACT, exact_targets=True),
    "whole strings": partial(batches, COMPACT, packed=False, exact_targets=True),
    "one separator": partial(batches, data.Vocabulary(10, (9, 2, 7, 5), 9)),
    "masked": partial(batches, data.Vocabulary(6, (0, 1, 2, 3), 4, 5), packed=False),
    "perturbed": partial(batches, COMPACT, perturb="random_nt", gamma=0.5),
    "layered": partial(grammar, "cfg3f_mini"),
    "general": partial(grammar, helpers.DATA / "arithmetic.pcfg"),
    "new grammars": new_grammars,
    "scorecard": scorecard,
    "sample.json": scored_file,
}


def assert_same(found, pinned):
    if isinstance(pinned, dict):
        assert found.keys() >= pinned.keys()
        for key in pinned:
            assert_same(found[key], pinned[key])
    elif isinstance(pinned, list):
        for pair in zip(found, pinned, strict=True):
            assert_same(*pair)
    elif isinstance(pinned, float):
        assert found == pytest.approx(pinned, rel=1e-4, abs=2e-5)
    else:
        assert found == pinned


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_as_released(case):
    pinned = json.loads((FOLDER / "results.json").read_text(encoding="utf-8"))
    assert_same(tables.plain(CASES[case]()), pinned[case])


if __name__ == "__main__":
    text = json.dumps(tables.plain({case: job() for case, job in CASES.items()}))
    rounded = json.loads(text, parse_float=lambda x: float(f"{float(x):.7g}"))
    lines = [f"{json.dumps(case)}: {json.dumps(x)}" for case, x in rounded.items()]
    (FOLDER / "results.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
