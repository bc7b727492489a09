"""sample.py on runs, and on files from other models."""

import json
import re

import helpers
import numpy as np
import pytest
import torch

import cfg
import exact
import sample
from nanocfg import checkpoint, data, judge, measures

G = cfg.load("demo")


def score_files(tmp_path, g, name, strings, whose="grammar", **arrays):
    (tmp_path / "x.txt").write_text("\n".join(map(g.decode, strings)), encoding="utf-8")
    np.savez(tmp_path / "rows.npz", **arrays)
    files = ["--input", tmp_path / "x.txt", "--probs", tmp_path / "rows.npz", "--out_dir", tmp_path, "--whose", whose]
    sample.main(["--grammar", name, *map(str, files)])
    return json.loads((tmp_path / "sample.json").read_text())


@pytest.mark.slow
def test_the_grammar_as_a_model_is_perfect(tmp_path):
    g = cfg.load("cfg3b")
    strings = cfg.sample(g, 400, 5)
    arrays = {"columns": g.columns[::-1], "probs": np.concatenate(exact.next_rows(g, strings))[:, ::-1]}
    r = score_files(tmp_path, g, "cfg3b", strings, **arrays)
    assert abs(r["kl"]) < 1e-12 and r["accuracy"] == {} and r["entropy"]["model"]["mean"] is None
    r = score_files(tmp_path, g, "cfg3b", strings, "model", **arrays)
    assert r["accuracy"] == {"0": 1} and r["kl"] is None
    for side in ("model", "truth"):
        assert abs(r["entropy"][side]["mean"] - 169.25) < 3 * r["entropy"][side]["error"]
    assert all(0.7 < level["gap"] / level["chance"] < 1.4 for level in r["marginals"]["by_level"].values())


@pytest.mark.slow
def test_padded_logits_with_a_column_to_spare(tmp_path):
    strings = cfg.sample(G, 5)
    logits = np.full((5, 80, 5), np.nan)
    for padded, rows in zip(logits, helpers.exact_log_rows(G, strings), strict=True):
        padded[: len(rows)] = np.c_[rows, np.zeros(len(rows))] + 3  # half of every row goes to BOS
    assert score_files(tmp_path, G, "demo", strings, columns=[*G.columns, "<bos>"], logits=logits)[
        "kl"
    ] == pytest.approx(np.log(2))
    flat = logits[~np.isnan(logits[..., 0])]
    for cause, arrays in (
        ("sum to 1", {"probs": flat}),
        (r"is \(268, 5\), not \(269, 5\)", {"logits": flat[1:]}),
        ("either", {}),
    ):
        with pytest.raises(SystemExit, match=cause):
            score_files(tmp_path, G, "demo", strings, columns=[*G.columns, "<bos>"], **arrays)


@pytest.mark.parametrize("last", [0, 3, 1])
def test_only_eos_ends_a_sample_well(last):
    g = cfg.parse("S -> 'a' | 'a' 'a' | 'b'")
    run = helpers.run_of(g, helpers.random_gpt("abs", vocab_size=4))
    run.gpt.lm_head.register_forward_hook(
        lambda _, __, logits: torch.full_like(logits, -99).index_fill(-1, torch.tensor(last), 0)
    )
    assert judge.complete(run, [g.encode("a")], 2, 1.0, np.random.default_rng(0)).correct(g).tolist() == [last == 0]


@pytest.mark.slow
def test_symbols_stay_text(tmp_path):
    (tmp_path / "$x^$.cfg").write_text("S -> $\\bad$ $\\bad$\n$\\bad$ -> '$_$' | '=1+1' '\\'")
    (tmp_path / "x.txt").write_text("$_$ =1+1 \\\nnope")
    sample.main(
        ["--grammar", str(tmp_path / "$x^$.cfg"), "--input", str(tmp_path / "x.txt"), "--out_dir", str(tmp_path)]
    )
    assert (tmp_path / "sample_string.png").exists()  # as formulas these would not draw
    assert json.loads((tmp_path / "sample_errors.jsonl").read_text())["unknown"] == ["nope"]


@pytest.mark.slow
def test_a_run_and_its_snapshots_get_the_kl_of_a_naive_sum(trained, tmp_path, capsys):
    sample.main(f"--ckpt {trained} --num_samples 50 --snapshots true --figures svg --out_dir {tmp_path}".split())
    r = json.loads((tmp_path / "sample.json").read_text())
    run = checkpoint.load(trained)
    strings, _ = cfg.sample_trees(run.g, 50, cfg.random_stream(0, "test", 0))

    @torch.no_grad()
    def kl(other):
        found = []
        for string, true in zip(strings, exact.next_rows(run.g, strings), strict=True):
            logp = other.gpt(run.vocabulary.pad([string])[:, :-1])[0].log_softmax(-1)[:, run.vocabulary.ids]
            found.append((np.log(true.clip(1e-300)) - logp.numpy()).ravel() @ true.ravel() / len(true))
        return np.mean(found)

    expected = [kl(run.untrained()), kl(checkpoint.load(trained / "snapshots/step200.pt")), kl(run)]
    assert [x["step"] for x in r["snapshots"]] == [0, 200, 400]
    assert [x["kl"] for x in r["snapshots"]] == pytest.approx(expected, rel=1e-3)
    assert [x["tokens"] for x in r["snapshots"]] == [0, *(line["tokens"] for line in run.log)]
    assert r["kl"] == pytest.approx(expected[-1], rel=1e-3)

    by_step = helpers.values(tmp_path / "sample.json", "step", who="snapshot", measure="kl_by_level", level=2)
    assert by_step == {x["step"]: x["kl_by_level"]["2"]["mean"] for x in r["snapshots"]}
    assert "NT2" in (tmp_path / "sample_snapshots.svg").read_text()
    assert len(capsys.readouterr().out.splitlines()) <= 20


@pytest.mark.slow
def test_accuracy_counts_the_samples_that_are_shown(trained, tmp_path, capsys):
    sample.main(f"--ckpt {trained} --num_samples 40 --show 40 --temperature 3 --edits --out_dir {tmp_path}".split())
    r = json.loads((tmp_path / "sample.json").read_text())
    g = checkpoint.load(trained).g
    shown = [
        line.partition(" ") for line in capsys.readouterr().out.splitlines() if re.match("(in)?valid +[abcε ]*$", line)
    ]
    in_language = [tuple(g.encode(text)) in helpers.language(g) for verdict, _, text in shown if verdict == "valid"]
    assert len(shown) == 40 and 0 < len(in_language) < 40 and all(in_language)
    assert r["accuracy"]["0"] == len(in_language) / 40
    assert len((tmp_path / "sample_errors.jsonl").read_text().splitlines()) == 40 - len(in_language)


@pytest.mark.slow
def test_prompts_and_the_bits_of_samples(trained, capsys):
    sample.main(["--ckpt", str(trained), "--prompt", "a b", "--num_samples", "4"])
    assert [line[:3] for line in capsys.readouterr().out.splitlines()] == ["a b"] * 4
    assert "'z'" in helpers.refusal(sample.main, "--ckpt", trained, "--prompt", "a z")

    run = checkpoint.load(trained)
    samples = judge.complete(run, [np.zeros(0, int)] * 5, 40, 1.0, np.random.default_rng(0))
    for string, bits, rows in zip(
        samples.strings, measures.entropy(samples.logp), judge.log_rows(run, samples.strings), strict=True
    ):
        assert bits == pytest.approx(-rows[np.arange(len(rows)), np.append(string, 0)].sum() / np.log(2), abs=1e-3)


def test_what_is_in_doubt_about_a_file_is_asked(tmp_path):
    (tmp_path / "g").write_text("S -> 'a' 'b'")
    (tmp_path / "x").write_text("a b\n\n\na b\n")
    flags = ["--grammar", tmp_path / "g", "--input", tmp_path / "x", "--out_dir", tmp_path]
    assert "--whose" in helpers.refusal(sample.main, *flags, "--probs", "rows.npz")
    assert "x:2: the line is blank" in helpers.refusal(sample.main, *flags)
    assert "x:2: the line is blank" in helpers.refused(tmp_path / "run", *flags[:2], "--train_file", tmp_path / "x")
    sample.main([*map(str, flags), "--blank_lines", "empty"])
    assert json.loads((tmp_path / "sample.json").read_text())["accuracy"] == {"0": 0.5}


def test_a_token_outside_the_grammar_is_named():
    run = helpers.run_of(G, helpers.random_gpt("rot", vocab_size=9))
    run.vocabulary = data.Vocabulary(9, (0, 1, 2, 3), 4)
    run.gpt.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(7), 99))
    notes = sample.measure(sample.Settings(num_samples=6), run).notes
    assert "6 samples drew a token outside the grammar: most often id 7 (6)" in notes


# ------------------------------------------------------------------------------------ any function


@pytest.mark.slow
def test_a_function_gets_the_scores_of_the_stage(trained):
    run = checkpoint.load(trained)
    staged = sample.measure(sample.Settings(num_samples=100), run).details
    found = sample.on_logits(run.g, lambda idx: run.gpt(idx), num_samples=100, device="cpu")
    assert [found["kl"], found["kl_2"]] == pytest.approx([staged["kl"], staged["kl_by_level"]["2"]["mean"]], rel=1e-4)
    assert found["accuracy"] == pytest.approx(staged["accuracy"][0], abs=0.02) and found["accuracy"] > 0.9
    assert found["entropy"] == pytest.approx(found["grammar_entropy"], rel=0.1)


def test_a_hook_leaves_training_as_it_was():
    g = cfg.parse("S -> a S b | c")
    net = helpers.random_gpt("rot", vocab_size=64, dropout=0.5, n_layer=1).train()  # its vocabulary is rounded up
    net.transformer.ln_f.eval()
    state = torch.get_rng_state()
    first, second = (sample.on_logits(g, net, block_size=24, num_samples=20) for _ in range(2))
    assert first["kl"] == second["kl"] > 1 and torch.equal(state, torch.get_rng_state())
    assert net.training and not net.transformer.ln_f.training and all(p.grad is None for p in net.parameters())

    for function, cause in [
        (lambda idx: net(idx), "turn dropout off"),
        (lambda idx: (net.eval()(idx), None), "logits alone"),
        (lambda idx: net(idx).softmax(-1), "returns probabilities"),
        (lambda idx: net(idx.flip(1)).flip(1), "see the future"),
    ]:
        with pytest.raises(ValueError, match=cause):
            sample.on_logits(g, function, block_size=24, num_samples=20, device="cpu")
