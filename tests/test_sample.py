"""Section 3's measures on the grammar itself, and on models with planted faults."""

import csv
import json
import re

import numpy as np
import pytest
import torch

import cfg
import checkpoint
import exact
import judge
import measures
import report
import plot
import sample

import helpers

G = cfg.load("demo")


def altered(old, new):
    text = cfg.to_text(G)
    assert old in text
    return cfg.parse(text.replace(old, new))


def score(strings, believed=G):
    card, true = measures.Scorecard(G), cfg.sample(G, 300, 7)
    errors = card.add_samples(strings, bits=-cfg.log2p(believed, strings))
    card.add_rows(true, helpers.exact_log_rows(believed, true))
    return card.results(), errors


def score_files(tmp_path, g, name, strings, **arrays):
    (tmp_path / "x.txt").write_text("\n".join(map(g.decode, strings)), encoding="utf-8")
    np.savez(tmp_path / "rows.npz", **arrays)
    sample.main(
        [
            "--grammar",
            name,
            "--input",
            str(tmp_path / "x.txt"),
            "--probs",
            str(tmp_path / "rows.npz"),
            "--out_dir",
            str(tmp_path),
        ]
    )
    return json.loads((tmp_path / "sample.json").read_text())


def test_the_grammar_as_a_model_is_perfect(tmp_path):
    g = cfg.load("cfg3b")
    strings = cfg.sample(g, 400, 5)
    r = score_files(
        tmp_path,
        g,
        "cfg3b",
        strings,
        columns=g.columns[::-1],
        probs=np.concatenate(exact.next_rows(g, strings))[:, ::-1],
    )
    assert r["accuracy"] == {"0": 1} and abs(r["kl"]) < 1e-12
    for side in ("model", "truth"):
        assert abs(r["entropy"][side]["mean"] - 169.25) < 3 * r["entropy"][side]["error"]
    assert all(0.7 < level["gap"] / level["chance"] < 1.4 for level in r["marginals"]["by_level"].values())


def test_padded_logits_with_a_column_to_spare(tmp_path):
    strings = cfg.sample(G, 5)
    logits = np.full((5, 80, 5), np.nan)
    for padded, rows in zip(logits, helpers.exact_log_rows(G, strings), strict=True):
        padded[: len(rows)] = np.c_[rows, np.zeros(len(rows))] + 3  # half of every row goes to BOS
    assert score_files(tmp_path, G, "demo", strings, columns=[*G.columns, "<bos>"], logits=logits)[
        "kl"
    ] == pytest.approx(np.log(2))
    flat = logits[~np.isnan(logits[..., 0])]
    for cause, arrays in (("sum to 1", {"probs": flat}), ("has shape", {"logits": flat[1:]}), ("either", {})):
        with pytest.raises(SystemExit, match=cause):
            score_files(tmp_path, G, "demo", strings, columns=[*G.columns, "<bos>"], **arrays)


def test_the_birthday_test_catches_a_memoriser():
    remembered = cfg.sample(G, 50, 1)
    r, _ = score([remembered[k] for k in np.random.default_rng(0).integers(50, size=1000)])
    (row,) = (row for row in r["birthday"] if (row["level"], row["to_level"]) == (1, 5))
    assert r["accuracy"][0] == 1 and row["model"]["distinct"] == 50 and row["truth"]["collisions"] == 0
    assert all(
        row["truth"]["distinct"] == len(G.rules[row["symbol"]])
        for row in r["birthday"]
        if row["to_level"] == row["level"] + 1
    )


def test_marginals_entropy_and_kl_catch_skewed_weights():
    skewed = altered("7 -> '3' '1' | '1' '2' '3'", "7 -> '3' '1' [4] | '1' '2' '3' [1]")
    r, _ = score(cfg.sample(skewed, 1000, 1), skewed)
    assert r["accuracy"][0] == 1 and r["kl"] > 10 * r["kl_error"] > 0
    assert r["entropy"]["truth"]["mean"] - r["entropy"]["model"]["mean"] > 5 * r["entropy"]["truth"]["error"]
    assert r["marginals"]["by_level"][4]["gap"] > 2 * r["marginals"]["by_level"][4]["chance"]


@pytest.mark.parametrize(("old", "new", "level"), [("S -> A B", "S -> A A", "2"), ("A -> C D", "A -> C C", "3")])
def test_kl_by_level_finds_a_wrong_rule(old, new, level):
    text = "S -> A B\nA -> C D\nB -> D C\nC -> a b | b a\nD -> c d | d c"
    g, wrong = cfg.parse(text), cfg.parse(text.replace(old, f"{old} [1] | {new[5:]} [9]"))
    card, strings = measures.Scorecard(g), cfg.sample(g, 50)
    card.add_rows(strings, helpers.exact_log_rows(wrong, strings))
    errors = card.add_samples(cfg.sample(wrong, 200))
    r = card.results()  # a level-l rule goes wrong just after one of its children, which ends at level l + 1
    assert [name for name, kl in r["kl_by_level"].items() if kl["mean"] > 1e-9] == [level]
    assert r["accuracy"][0] < 0.2 and {error["position"] for error in errors} == {5 if level == "2" else 3}


def test_kl_is_averaged_within_strings_first():
    g = cfg.parse("S -> 'a' | 'b' 'b' 'b'")
    card, strings = measures.Scorecard(g), [g.encode("a"), g.encode("bbb")]
    card.add_rows(strings, [np.log(np.full((len(x) + 1, 3), 1 / 3)) for x in strings])
    assert card.results()["kl"] == pytest.approx(
        ((np.log(1.5) + np.log(3)) / 2 + (np.log(1.5) + 3 * np.log(3)) / 4) / 2
    )


@pytest.mark.parametrize("last", [0, 3, 1])
def test_only_eos_ends_a_sample_well(last):
    g = cfg.parse("S -> 'a' | 'a' 'a' | 'b'")
    run = helpers.run_of(g, helpers.random_gpt("abs", vocab_size=4))
    run.gpt.lm_head.register_forward_hook(
        lambda _, __, logits: torch.full_like(logits, -99).index_fill(-1, torch.tensor(last), 0)
    )
    assert judge.complete(run, [g.encode("a")], 2, 1.0, np.random.default_rng(0)).correct(g).tolist() == [last == 0]


def test_wilson_interval():
    assert judge.interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4) and judge.interval(0, 10)[
        1
    ] == pytest.approx(0.2775, abs=1e-4)


def test_reports_on_runs(trained, tmp_path, capsys):
    sample.main(
        [
            "--ckpt",
            str(trained),
            str(trained / "snapshots/step200.pt"),
            "--num_samples",
            "200",
            "--edits",
            "--out_dir",
            str(tmp_path),
        ]
    )
    r, early = (json.loads(path.read_text()) for path in sorted(tmp_path.glob("*/sample.json")))
    assert (
        (r["step"], early["step"]) == (400, 200)
        and r["kl"] < early["kl"]
        and len(r["accuracy"]) == 2
        and min(r["accuracy"].values()) > 0.85
    )
    with open(tmp_path / "sample_compare.csv") as file:
        assert [float(row["kl"]) for row in csv.DictReader(file)] == [r["kl"], early["kl"]]
    assert len(list(tmp_path.rglob("*.png"))) == 7
    capsys.readouterr()
    sample.main(["--ckpt", str(trained), "--prompt", "a b", "--num_samples", "4"])
    assert [line[:3] for line in capsys.readouterr().out.splitlines()] == ["a b"] * 4
    assert "'z'" in helpers.refusal(sample.main, "--ckpt", trained, "--prompt", "a z")
    run = checkpoint.load(trained)
    samples = judge.complete(run, [np.zeros(0, int)] * 5, 40, 1.0, np.random.default_rng(0))
    spent = [
        -rows[np.arange(len(rows)), np.append(x, 0)].sum() / np.log(2)
        for x, rows in zip(samples.strings, judge.log_rows(run, samples.strings), strict=True)
    ]
    np.testing.assert_allclose(samples.bits, spent, atol=1e-3)


def test_symbols_stay_text(tmp_path):
    (tmp_path / "$x^$.cfg").write_text("S -> $\\bad$ $\\bad$\n$\\bad$ -> '$_$' | '=1+1' '\\'")
    (tmp_path / "x.txt").write_text("$_$ =1+1 \\\nnope")
    sample.main(
        ["--grammar", str(tmp_path / "$x^$.cfg"), "--input", str(tmp_path / "x.txt"), "--out_dir", str(tmp_path)]
    )
    assert (tmp_path / "sample_string.png").exists()  # as formulas these would not draw
    assert json.loads((tmp_path / "sample_errors.jsonl").read_text())["unknown"] == ["nope"]
    report.write_csv(tmp_path / "t.csv", [["=1+1", -1.5]])
    assert (tmp_path / "t.csv").read_text().strip() == "'=1+1,-1.5"


def test_the_manuals_example_of_a_fork():
    (code,) = re.findall(r"```python\n(.*?)```", (helpers.ROOT / "docs/analyses.md").read_text("utf-8"), re.S)
    exec(code, scope := {})
    assert 0 < scope["results"]["kl"] < 1 and 0 <= scope["results"]["accuracy"][0] <= 1


def test_long_words_in_a_tree_do_not_overlap(tmp_path):
    g = cfg.parse(
        "Sentence -> NounPhrase VerbPhrase\nNounPhrase -> Determiner CommonNoun\nVerbPhrase -> TransitiveVerb NounPhrase\n"
        "Determiner -> 'the'\nCommonNoun -> 'electroencephalographer'\nTransitiveVerb -> 'misunderstood'"
    )
    (tree,) = exact.parse(g, cfg.sample(g, 1))
    with plot.page(tmp_path / "tree.png", "title", (1, 1), (3, 1)) as ((ax,),):
        plot.tree(ax, ["Text", tree, tree, tree], g.decode(cfg.sample(g, 1)[0]).split() * 3)
    boxes = [text.get_window_extent() for text in ax.texts]
    assert len(boxes) == 43 and not any(a.overlaps(b) for k, a in enumerate(boxes) for b in boxes[:k])
