"""Strings of one length or depth, against enumeration; and what a finite set holds out."""

import json
import math
import shutil
import zlib
from collections import Counter

import helpers
import numpy as np
import pytest
import torch
from helpers import bracket_depth, fit

import cfg
import configurator
import train
from nanocfg import checkpoint, conditional, data
from nanocfg.grammar import lengths


def assert_drawn_from(strings, chances):
    counts, n = Counter(tuple(x.tolist()) for x in strings), len(strings)
    assert counts.keys() <= {x for x, p in chances.items() if p}
    for x, p in chances.items():
        assert abs(counts[x] - n * p) <= 5 * math.sqrt(n * p * (1 - p)) + 2


def all_strings(g, sizes):
    strings = [1 + np.array(x, int) for n in sizes for x in np.ndindex(*[len(g.tokens)] * n)]
    return dict(zip((tuple(x.tolist()) for x in strings), 2 ** cfg.log2p(g, strings), strict=True))


@pytest.mark.parametrize(
    "g",
    [
        *map(helpers.random_general, range(4)),
        cfg.parse("S -> A A | A\nA -> a | b | a b"),
        cfg.parse("S -> S S [2] | a [1] | b S [1] | ε [1]"),
        cfg.load(helpers.DATA / "unary_cycle.pcfg"),
    ],
)
def test_strings_of_one_length_against_enumeration(g):
    sampler = conditional.ByLength(g, 4)
    for n in range(5):
        chances = all_strings(g, [n])
        assert np.exp(sampler.log_chances[n]) == pytest.approx(sum(chances.values()), rel=1e-9)
        if any(chances.values()):
            assert_drawn_from(sampler.sample([n] * 4000, n), cfg.normalised(chances))


@pytest.mark.slow
def test_a_rare_length_of_an_endless_grammar(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> S S | '(' S ')' | '(' ')'")
    cfg.main(f"sample --grammar {tmp_path}/g --length 300 --num_samples 3".split())
    g = cfg.load(tmp_path / "g")
    strings = [g.encode(line) for line in capsys.readouterr().out.splitlines()]
    assert [len(x) for x in strings] == [300] * 3 and cfg.valid(g, strings).all()
    assert "no string of 3 tokens" in helpers.refusal(cfg.main, "sample", "--grammar", tmp_path / "g", "--length", 3)


@pytest.mark.parametrize("text", ["S -> ( S ) S [2] | ε [3]", "S -> S S [1] | ( S ) [2] | ε [3]"])
def test_bounds_against_enumeration(text):
    g = cfg.parse(text)
    chances = all_strings(g, range(9))
    source = conditional.Source(g, max_length=8, max_depth=2)
    allowed = cfg.normalised({x: p * (bracket_depth(g, x) <= 2) for x, p in chances.items()})
    assert_drawn_from(source.fresh(10_000, np.random.default_rng(0)), allowed)
    assert 2 ** source.log2p(helpers.arrays(allowed)) == pytest.approx(list(allowed.values()))

    deep = conditional.with_depth(g, 3, exactly=True)
    found = all_strings(deep, range(9))
    assert cfg.normalised(found) == pytest.approx(
        cfg.normalised({x: p * (bracket_depth(g, x) == 3) for x, p in chances.items()})
    )


@pytest.mark.parametrize(
    ("name", "depth"), [("brackets", 1), ("brackets", 40), ("arithmetic", 0), ("arithmetic", 6), ("json", 6)]
)
def test_depth_is_the_nesting_of_brackets(name, depth):
    g = cfg.load(name)
    strings, cuts = conditional.of_depth(g, depth, 20)
    for string, cut in zip(strings, cuts, strict=True):
        assert bracket_depth(g, string) == bracket_depth(g, string[:cut]) == depth
        assert not depth or bracket_depth(g, string[: cut - 1]) < depth
    assert cfg.valid(g, [min(strings, key=len)]).all()
    assert name != "json" or all(json.loads(g.decode(x)) is not None for x in strings)


@pytest.mark.slow
def test_a_training_set_is_all_that_is_seen_and_none_of_what_is_tested(tmp_path):
    flags = ["--grammar", "brackets", "--train_strings", 30, "--eval_samples", 20, "--decay_fraction", 0]
    fit(tmp_path, *flags, "--max_iters", 2)
    run, whole = fit(tmp_path, *flags), fit(tmp_path / "whole", *flags)
    torch.testing.assert_close(run.gpt.state_dict(), whole.gpt.state_dict(), atol=0, rtol=0)
    assert run.settings["exact_targets"] is False and run.log[-1]["loss"] == whole.log[-1]["loss"]

    corpus = {tuple(x.tolist()) for x in run.source.corpus}
    stream = data.Stream(run.g, run.vocabulary, 4, 512, packed=False, source=run.source)
    shares = [batch for rank in (0, 1) for batch in stream.batches(0, rank, 2, until=stream.pool)]
    assert {tuple(x[1:n].tolist()) for batch in shares for x, n in zip(batch.x, batch.lengths, strict=True)} == corpus
    assert not corpus & {tuple(x.tolist()) for x in run.source.held_out(500, np.random.default_rng(0), run.seen)[0]}
    assert configurator.parse(train.Settings, []).exact_targets is True


@pytest.mark.parametrize(
    "text",
    [
        "S -> '(' T [1] | ε [1]\nT -> S ')'",
        "S -> T ')' [1] | ε [1]\nT -> '(' S",
        "S -> L T [1] | ε [1]\nT -> U R\nU -> S\nL -> '('\nR -> ')'",
        "S -> '(' T [1] | ε [2]\nT -> S U\nU -> ')' S",
        "S -> Pair S [1] | ε [2]\nPair -> '(' T\nT -> S ')'",
        "S -> S Pair [1] | ε [2]\nPair -> T ')'\nT -> '(' S",
        "S -> '(' R ')' R [1] | ε [1]\nR -> '(' R ')' R [1] | ε [2]",
        "S -> S S [1] | '(' T [2] | ε [4]\nT -> S ')'",
        "S -> '(' T [2] | '[' U [1] | S 'x' [1] | 'x' S [1] | ε [6]\nT -> S ')'\nU -> S ']'",
    ],
)
def test_depth_is_the_same_however_the_rules_are_split(text):
    g = cfg.parse(text)
    for depth in (0, 1, 3):
        strings, cuts = conditional.of_depth(g, depth, 100)
        assert {bracket_depth(g, x) for x in strings} == {depth}
        assert {bracket_depth(g, x[:cut]) for x, cut in zip(strings, cuts, strict=True)} == {depth}


def test_depth_is_centre_embedding_and_neither_lists_nor_tail_recursion():
    g = cfg.load(helpers.DATA / "agreement.cfg")
    depths = {
        "a cat that chases a dog near some girls that see the boy sleeps": 0,
        "a cat that some girls near a dog see sleeps": 1,
        "a cat that some girls that a dog chases see sees a boy": 2,
    }
    for line, depth in depths.items():
        fits = [conditional.Source(g, max_depth=most).log2p([g.encode(line)])[0] > -np.inf for most in range(3)]
        assert fits.index(True) == depth
    assert conditional.about_depth(g).endswith("ObjGap -> *NP_pl* Vt_pl; ObjGap -> *NP_sg* Vt_sg")
    for text in ("S -> a S [1] | S b [1] | c [3]", "S -> a B c\nB -> b | b b"):
        with pytest.raises(cfg.GrammarError, match="never nests"):
            conditional.Source(cfg.parse(text), max_depth=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "checksum"),
    [
        ("json", "--grammar json --max_length 30 --train_strings 20", 3271862569),
        ("depth", f"--grammar {helpers.DATA}/agreement.cfg --max_depth 1 --train_strings 300", 2457210516),
    ],
)
def test_a_run_of_format_5_keeps_its_grammar_its_depth_and_its_training_set(name, flags, checksum, tmp_path, no_pixels):
    """The checksums are of the training sets as that release drew them."""
    shutil.copy(helpers.DATA / f"format5_{name}.pt", tmp_path / "ckpt.pt")
    before = checkpoint.load(tmp_path)
    flags = [*flags.split(), "--n_embd", 8, "--n_head", 2]
    fit(tmp_path, *flags, "--max_iters", 3)
    resumed, new = fit(tmp_path, *flags), fit(tmp_path / "new", *flags)
    for run in (before, resumed):
        assert zlib.crc32("\n".join(map(run.g.decode, run.source.corpus)).encode()) == checksum
    assert resumed.step == 4 and resumed.source.shallow == before.source.shallow != new.source.shallow


DYCK = "S -> ε [0.51]\n" + "".join(f"S -> '({k}' S '){k}' S [{0.49 / 64}]\n" for k in range(64))


@pytest.mark.slow
def test_a_heavy_tail_is_bounded_for_other_trainers(tmp_path):
    (tmp_path / "g").write_text(DYCK)
    g = cfg.load(tmp_path / "g")
    cfg.main(f"prepare --grammar {tmp_path}/g --max_length 200 --num_samples 20000 --out_dir {tmp_path}".split())
    stream = data.Stream(g, data.Vocabulary.compact(g), 64, 4096, max_length=200)
    chances = np.exp(conditional.ByLength(g, 200).log_chances)
    for ids in (np.fromfile(tmp_path / "train.bin", np.uint16), stream.get_batch(13).x.numpy().ravel()):
        sizes = np.diff(np.flatnonzero(ids == 0)) - 2
        assert 190 <= sizes.max() <= 200
        assert sizes.mean() == pytest.approx(chances @ np.arange(201) / chances.sum(), rel=0.06)


@pytest.mark.parametrize(
    "text",
    [
        "S -> a S [3] | b S [3] | ε [2]",
        "S -> a S [1] | b S S [9] | ε [2]",  # it has no mean length
        "S -> a S b S [0.4999] | ε [0.5001]",  # a rare tree is too large to draw
        "S -> A A [1] | A A A A A [200]\nA -> a | b b",  # few strings fit
        "S -> A A A\nA -> a | b b",
    ],
)
def test_max_length_keeps_the_odds(text, tmp_path, capsys):
    (tmp_path / "g").write_text(text)
    g = cfg.parse(text)
    cfg.main(f"sample --grammar {tmp_path}/g --max_length 4 --num_samples 4000".split())
    strings = cfg.encoded(g, capsys.readouterr().out.splitlines())
    assert len(strings) == 4000
    assert_drawn_from(strings, cfg.normalised(all_strings(g, range(5))))


@pytest.mark.parametrize("name", [path.stem for path in sorted((helpers.ROOT / "grammars").glob("*.cfg"))])
def test_no_built_in_grammar_has_a_tail_too_heavy_for_the_default_run(name):
    g, s = cfg.load(name), train.Settings()
    assert (s.max_iters * s.batch_size + s.eval_samples) * lengths.tail(g, g.max_length) < 0.001
