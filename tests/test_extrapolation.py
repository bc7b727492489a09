"""sample.py on runs with limited data, and out of distribution."""

import dataclasses
import json
import math
from unittest import mock

import helpers
import numpy as np
import pytest
import torch
from helpers import bracket_depth, fit, refused

import attention
import cfg
import exact
import patch
import probe
import robust
import sample
from nanocfg import checkpoint, conditional, data, judge, measures
from nanocfg.analysis import extrapolation

pytestmark = pytest.mark.usefixtures("no_pixels")


def scored(folder, *flags, within=""):
    sample.main(["--ckpt", str(folder), *map(str, flags)])
    return json.loads((folder / within / "sample.json").read_text())


@pytest.mark.slow
def test_a_model_that_has_memorised_a_file_gives_copies(tmp_path):
    g = cfg.load("demo")
    (tmp_path / "x").write_text("\r\n".join(map(g.decode, cfg.sample(g, 2))), "utf-8-sig")
    flags = ["--train_file", tmp_path / "x", "--max_iters", 200, "--canon", "AC", "--attention", "abs"]
    fit(tmp_path, *flags)
    (tmp_path / "x").write_text("1 2 3")
    assert "other training strings" in refused(tmp_path, *flags)
    r = scored(tmp_path, "--num_samples", 40, "--temperature", 0.2)["novelty"]
    assert r["model"]["copies"] > 30 and r["grammar"]["copies"] == 0
    assert r["model"]["new_subtrees"]["2"] < 0.1 and r["grammar"]["new_subtrees"]["2"] > 0.8

    (tmp_path / "x").write_text("1 2 3\n1 4 3")
    assert "x:2: 4 is no token" in refused(tmp_path / "bad", *flags)


def test_novelty_counts():
    g = cfg.parse("S -> A A\nA -> a | b | c")
    source = conditional.Source(g)
    seen = conditional.StringSet([g.encode("a b")])
    found = extrapolation.novelty(source, seen, [g.encode(x) for x in ("a b", "b a", "c a", "c")], 0)["model"]
    assert found["copies"] == 1 and found["new_subtrees"] == {2: pytest.approx(1 / 6)}


@pytest.mark.slow
def test_scores_inside_and_beyond_the_bounds(tmp_path, monkeypatch):
    run = fit(tmp_path, "--grammar", "brackets", "--max_length", 8, "--max_depth", 2, "--eval_samples", 5)
    r = scored(tmp_path, "--num_samples", 3)
    assert list(r["by_length"]) == [str(n) for n in range(2, 17, 2)] and list(r["by_depth"]) == list("1234")
    assert (tmp_path / "sample_depth.png").exists() and (tmp_path / "sample_length.png").exists()

    # A model that is exact up to depth 2, and deeper gives half of its probability away.
    def rows(run, strings):
        with np.errstate(divide="ignore"):
            return [
                np.log(p) - math.log(2) * (bracket_depth(run.g, x) > 2)
                for x, p in zip(strings, exact.next_rows(run.g, strings), strict=True)
            ]

    monkeypatch.setattr(judge, "log_rows", rows)
    assert [x["kl"] for x in extrapolation.by_depth(run, [2, 3], 5, 1.0, 0).values()] == pytest.approx([0, math.log(2)])


@pytest.mark.slow
def test_another_grammar_given_strings_and_a_longer_context(trained, tmp_path):
    run = checkpoint.load(trained)
    checkpoint.save(run, tmp_path / "ckpt.pt")
    (tmp_path / "other.cfg").write_text("S -> c b")
    r = scored(tmp_path, "--grammar", tmp_path / "other.cfg", "--num_samples", 5, within="on_other")
    string = run.g.encode("c b")
    assert r["kl"] == pytest.approx(-measures.log_probability(string, judge.log_rows(run, [string])[0]) / 3, rel=1e-5)
    assert "does not know" in helpers.refusal(sample.main, "--ckpt", tmp_path, "--grammar", "demo")

    (tmp_path / "x.txt").write_text(run.g.decode(cfg.sample(run.g, 1)[0]) + "\n\na a a\nz")
    assert scored(tmp_path, "--input", tmp_path / "x.txt", "--blank_lines", "skip", within="on_x")["kl_strings"] == 1
    valid, invalid, unknown = map(json.loads, (tmp_path / "on_x/sample_strings.jsonl").read_text().splitlines())
    assert valid["model_log2p"] == pytest.approx(valid["log2p"], abs=1) and not (tmp_path / "sample.json").exists()
    assert invalid["line"] == 3 and invalid["model_log2p"] < -10 and unknown["model_log2p"] is None

    longer = extrapolation.with_context(run, 300).gpt
    x = torch.randint(4, (1, 300))
    torch.testing.assert_close(longer(x)[:, :10], run.gpt(x[:, :10]), atol=1e-4, rtol=0)
    fit(tmp_path / "abs", "--attention", "abs")
    assert "has weights for a context" in helpers.refusal(sample.main, "--ckpt", tmp_path / "abs", "--block_size", 300)


def test_the_tables_test_on_what_is_new_in_one_way_only(tmp_path, monkeypatch):
    run = fit(tmp_path, "--grammar", "brackets", "--max_length", 12, "--max_depth", 2, "--train_strings", 32)
    monkeypatch.setattr(extrapolation, "_scores", lambda run, cases, *_: [string for string, _ in cases])
    (long,) = extrapolation.by_length(run, [10], 50, 1.0, 0).values()
    (deep,) = extrapolation.by_depth(run, [1], 50, 1.0, 0).values()
    assert all(bracket_depth(run.g, x) <= 2 and len(x) <= 12 and not run.seen.count(x) for x in long + deep)

    strings, _ = judge.test_strings(run, 50, np.random.default_rng(0))
    assert max(map(len, strings)) > 12 and not any(map(run.seen.count, strings))
    batch = data.Stream(run.g, run.vocabulary, 16, 64, packed=False, source=run.source).get_batch(0)
    assert len({tuple(x[:n].tolist()) for x, n in zip(batch.x, batch.lengths, strict=True)}) > 8


@pytest.mark.slow
def test_one_string_taken_many_times_has_no_error_bar(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> 'a' 'b' [0.6] | 'b' 'a' [0.3999] | 'a' 'a' 'b' [0.0001]")
    run = fit(tmp_path, "--grammar", tmp_path / "g", "--train_strings", 100)
    r = scored(tmp_path, "--num_samples", 500)
    rare = [run.g.encode("a a b")]
    kl = exact.divergence(exact.next_rows(run.g, rare)[0], judge.log_rows(run, rare)[0]).mean()
    out, err = capsys.readouterr()
    assert r["kl_strings"] > 1 and f"found {r['kl_strings']} of 500 test strings" in err
    assert r["kl"] == pytest.approx(kl, rel=1e-5) and r["kl_error"] is None and "± 0.00000" not in out


@pytest.mark.slow
def test_a_run_that_has_seen_every_string_can_be_analysed(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> A B | B A A\nA -> 1 2 | 2 2 1\nB -> 2 1 | 1 2 2")
    fit(tmp_path, "--grammar", tmp_path / "g", "--train_strings", 300, "--eval_samples", 0)
    r = scored(tmp_path, "--num_samples", 20)
    assert r["title"].endswith("tested on training strings") and r["title"] in capsys.readouterr().out
    assert (r["kl_strings"], r["novelty"]["grammar"]["new_subtrees"]) == (20, {"2": 0})


@pytest.mark.slow
def test_no_stage_tests_on_training_strings(tmp_path, monkeypatch):
    (tmp_path / "g").write_text("S -> A A\nA -> a b | b a | b b")
    (tmp_path / "x").write_text("a b a b\na b b a\nb b b b")
    run = fit(tmp_path, "--grammar", tmp_path / "g", "--train_file", tmp_path / "x")
    probe.main(f"--ckpt {tmp_path} --num_samples 50 --fit_samples 20 --save {tmp_path}/s.npz".split())
    assert not any(map(run.seen.count, np.load(tmp_path / "s.npz")["tokens"].reshape(50, 4)))
    prompts, _ = robust.prefixes(robust.Settings(cut=4), run)
    assert not any(map(run.seen.count, prompts["clean"]))

    read, pad = [], data.Vocabulary.pad
    monkeypatch.setattr(data.Vocabulary, "pad", lambda v, strings: read.extend(strings) or pad(v, strings))
    attention.measure(attention.Settings(num_samples=30, intervene_samples=0), run)
    assert read and not any(map(run.seen.count, read))
    monkeypatch.setattr(
        patch, "trials", lambda g, pairs, *_: read.extend(np.r_[p.receiver, p.continuation] for p in pairs) or []
    )
    read.clear()
    patch.measure(patch.Settings(num_samples=30), run)
    assert read and not any(map(run.seen.count, read))


def test_given_strings_that_were_trained_on_are_scored_apart(tmp_path):
    g = cfg.load("demo")
    strings = cfg.sample(g, 6)
    (tmp_path / "train").write_text("\n".join(map(g.decode, strings[:2])))
    (tmp_path / "test").write_text("\n".join(map(g.decode, strings)))
    run = fit(tmp_path, "--train_file", tmp_path / "train")
    r = scored(tmp_path, "--input", tmp_path / "test", within="on_test")
    kl = [
        exact.divergence(*x).mean() for x in zip(exact.next_rows(g, strings), judge.log_rows(run, strings), strict=True)
    ]
    found = helpers.values(tmp_path / "on_test/sample.json", "case", measure="kl")
    assert (
        found == pytest.approx({None: np.mean(kl[2:]), "on training strings": np.mean(kl[:2])}) and r["kl_strings"] == 4
    )


def test_a_heavy_tail_with_a_finite_set_is_tested_within_the_limit(tmp_path, monkeypatch):
    (tmp_path / "g").write_text("S -> S S [0.45] | 'a' [0.55]")
    fit(tmp_path, "--grammar", tmp_path / "g", "--train_strings", 5)
    monkeypatch.setattr(cfg, "MAX_CELLS", 30**2)
    with pytest.warns(UserWarning, match="over 30 tokens are left out"):
        assert scored(tmp_path, "--num_samples", 200)["kl_strings"] == 200


def test_a_withheld_rule_is_tested_where_it_is_met():
    """The model knows only the rule a b. It ends any prefix at 4 tokens, which is right only if that is whole."""
    known, whole = cfg.parse("S -> x x a b | x x c b"), cfg.parse("S -> x x a b | x x c b | x x a c a")
    run = helpers.run_of(known, helpers.random_gpt("rot"))

    def generate(prompts, *_):
        rows = [prompt + [5, *known.encode("x x a b")][len(prompt) :] + [0] for prompt in prompts]
        return rows, [0.0] * len(rows)

    run = dataclasses.replace(run, gpt=helpers.random_gpt("rot", vocab_size=6))
    run.gpt.generate = generate
    with mock.patch.object(cfg, "load", lambda *_: whole):
        result = sample.measure_elsewhere(
            [], sample.Settings(ckpt=("x",), grammar="whole", num_samples=90, cuts=(2,)), run
        )
    assert helpers.values(result.rows, "x", measure="accuracy") == {0: 1, 2: 1}
    (past,) = (row for row in result.rows if row.measure == "accuracy_past_known")
    assert past.value == 0 and 15 < past.n < 45 and "trained on grammar, judged by grammar" in result.title


@pytest.mark.slow
def test_another_grammar_or_context_is_not_taken_for_the_runs_own(tmp_path, capsys):
    fit(tmp_path, "--grammar", "brackets", "--max_length", 8, "--max_depth", 2)
    (tmp_path / "other").write_text("S -> '(' S ')' [1] | '[' ']' [2]")
    flags = ["--num_samples", 3, "--max_length", 12, "--depths", 1, 2, "--lengths", 4]
    r = scored(tmp_path, *flags, "--grammar", tmp_path / "other", within="on_other")
    assert list(r["by_depth"]) == ["1", "2"] and "max_depth" not in (tmp_path / "on_other/sample.csv").read_text()
    assert scored(tmp_path, *flags, "--block_size", 64, within="on_block64")["settings"]["block_size"] == 64
    assert "max_depth" in (tmp_path / "on_block64/sample.csv").read_text() and not (tmp_path / "sample.json").exists()


def test_a_length_that_no_string_has_is_refused_before_any_scoring(tmp_path, monkeypatch):
    fit(tmp_path, "--grammar", "brackets")
    monkeypatch.delattr(judge, "log_rows")
    assert "no string of 5 tokens" in helpers.refusal(sample.main, "--ckpt", tmp_path, "--lengths", 4, 5)
