"""sample.py on runs with limited data, and out of distribution."""

import json
import math

import numpy as np
import pytest
import torch

import cfg
import checkpoint
import conditional
import data
import exact
import generalise
import judge
import sample

import helpers
from helpers import bracket_depth, fit, refused


@pytest.fixture(autouse=True)
def no_pixels(monkeypatch):
    """Laying a figure out takes most of the time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, path, **__: path.touch())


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
    source.corpus = [g.encode("a b")]
    found = generalise.novelty(source, [g.encode(x) for x in ("a b", "b a", "c a", "c")], 0)["model"]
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
    assert [x["kl"] for x in generalise.by_depth(run, [2, 3], 5, 1.0, 0).values()] == pytest.approx([0, math.log(2)])


@pytest.mark.slow
def test_another_grammar_given_strings_and_a_longer_context(trained, tmp_path):
    run = checkpoint.load(trained)
    checkpoint.save(run, tmp_path / "ckpt.pt")
    (tmp_path / "other.cfg").write_text("S -> c b")
    r = scored(tmp_path, "--grammar", tmp_path / "other.cfg", "--num_samples", 5, within="on_other")
    string = run.g.encode("c b")
    assert r["kl"] == pytest.approx(judge.nats(string, judge.log_rows(run, [string])[0]) / 3, rel=1e-5)
    assert "does not know" in helpers.refusal(sample.main, "--ckpt", tmp_path, "--grammar", "demo")

    (tmp_path / "x.txt").write_text(run.g.decode(cfg.sample(run.g, 1)[0]) + "\n\na a a\nz")
    assert scored(tmp_path, "--input", tmp_path / "x.txt", within="on_x")["kl_strings"] == 1
    valid, invalid, unknown = map(json.loads, (tmp_path / "on_x/sample_strings.jsonl").read_text().splitlines())
    assert valid["model_log2p"] == pytest.approx(valid["log2p"], abs=1) and not (tmp_path / "sample.json").exists()
    assert invalid["line"] == 3 and invalid["model_log2p"] < -10 and unknown["model_log2p"] is None

    longer = generalise.with_context(run, 300).gpt
    x = torch.randint(4, (1, 300))
    torch.testing.assert_close(longer(x)[:, :10], run.gpt(x[:, :10]), atol=1e-4, rtol=0)
    fit(tmp_path / "abs", "--attention", "abs")
    assert "has weights for a context" in helpers.refusal(sample.main, "--ckpt", tmp_path / "abs", "--block_size", 300)


def test_the_tables_test_on_what_is_new_in_one_way_only(tmp_path, monkeypatch):
    run = fit(tmp_path, "--grammar", "brackets", "--max_length", 12, "--max_depth", 2, "--train_strings", 32)
    monkeypatch.setattr(generalise, "_scores", lambda run, strings, *_: strings)
    (long,) = generalise.by_length(run, [10], 50, 1.0, 0).values()
    (deep,) = generalise.by_depth(run, [1], 50, 1.0, 0).values()
    assert all(bracket_depth(run.g, x) <= 2 and len(x) <= 12 and not run.source.is_copy(x) for x in long + deep)

    ((_, strings, _),) = sample._test_strings(sample.Settings(num_samples=50), run, [])
    assert max(map(len, strings)) > 12 and not any(map(run.source.is_copy, strings))
    batch = data.Stream(run.g, run.vocabulary, 16, 64, packed=False, source=run.source).make(0)[0]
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
    assert "found 0 of 20 test strings" in capsys.readouterr().err
    assert (r["kl"], r["kl_strings"], r["novelty"]["grammar"]["new_subtrees"]) == (None, 0, {"2": 0})


@pytest.mark.slow
def test_another_grammar_or_context_is_not_taken_for_the_runs_own(tmp_path, capsys):
    fit(tmp_path, "--grammar", "brackets", "--max_length", 8, "--max_depth", 2)
    (tmp_path / "other").write_text("S -> '(' S ')' [1] | '[' ']' [2]")
    flags = ["--num_samples", 3, "--max_length", 12, "--depths", 1, 2, "--lengths", 4]
    r = scored(tmp_path, *flags, "--grammar", tmp_path / "other", within="on_other")
    assert list(r["by_depth"]) == ["1", "2"] and "trained on" not in capsys.readouterr().out
    assert scored(tmp_path, *flags, "--block_size", 64, within="on_block64")["settings"]["block_size"] == 64
    assert "trained on" in capsys.readouterr().out and not (tmp_path / "sample.json").exists()


def test_a_length_that_no_string_has_is_refused_before_any_scoring(tmp_path, monkeypatch):
    fit(tmp_path, "--grammar", "brackets")
    monkeypatch.delattr(judge, "log_rows")
    assert "no string of 5 tokens" in helpers.refusal(sample.main, "--ckpt", tmp_path, "--lengths", 4, 5)
