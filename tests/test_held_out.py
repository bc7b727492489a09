"""What is said to be held out, or new, is so."""

import json

import numpy as np
import pytest
from helpers import fit

import cfg
import probe
import sample
import view
from nanocfg import checkpoint, data, judge

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]
TINY = "S -> A B | B A A\nA -> 1 2 | 2 2 1\nB -> 2 1 | 1 2 2"


def test_a_test_set_is_in_no_training_file_new_or_old(tmp_path, capsys):
    g = cfg.load("demo")
    cfg.main(["prepare", "--num_samples", "2000", "--out_dir", str(tmp_path)])
    cfg.main(["sample", "--num_samples", "300"])
    test = set(capsys.readouterr().out.splitlines())
    assert len(test) == 300
    for name in ("train.bin", "val.bin"):
        ids = np.fromfile(tmp_path / name, np.uint16)
        assert not test & {g.decode(x[1:-1]) for x in np.split(ids, 1 + np.flatnonzero(ids == 0))[:-1]}
    as_prepared_by_version_0_2 = cfg.sample(g, int(50_000 / (g.mean_length + 1)), 0)
    assert not test & set(map(g.decode, as_prepared_by_version_0_2))


def given(folder, lines, capsys):
    (folder / "x.txt").write_text("\n".join(lines))
    capsys.readouterr()
    sample.main(["--ckpt", str(folder), "--input", str(folder / "x.txt"), "--num_samples", "4"])
    return list(
        map(json.loads, (folder / "on_x/sample_strings.jsonl").read_text().splitlines())
    ), capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", ["", "--gamma 0.5 --exact_targets false", "--max_length 5", "--packed true --block_size 16"]
)
def test_expected_draws_are_those_of_the_batches(flags, tmp_path, capsys):
    (tmp_path / "g").write_text(TINY)
    run = fit(tmp_path / "run", "--grammar", tmp_path / "g", "--batch_size", 2000, "--max_iters", 8, *flags.split())
    lines = ["1 2 2 1", "2 1 1 2 1 2", "1 1 2 1"]
    found, said = given(tmp_path / "run", lines, capsys)
    assert "new" not in said and "expected to have drawn" in said and found[0]["trained_on"] is None

    s = run.settings
    stream = data.Stream(
        run.g, run.vocabulary, 2000, run.gpt.config.block_size, s["packed"], gamma=s["gamma"], source=run.source
    )
    text = ""
    for batch in stream.batches(until=8):
        rows = [" ".join(map(str, x[:n].tolist())) for x, n in zip(batch.x, batch.lengths, strict=True)]
        text += " " + (" " if s["packed"] else " 0 ").join(rows)
    for line, verdict in zip(lines, found, strict=True):
        expected = verdict["expected_draws"]
        assert text.count(f"3 {line} 0") == pytest.approx(expected, abs=4 * expected**0.5)
    assert found[0]["expected_draws"] > 100


@pytest.mark.parametrize("then", ["--train_strings 7 --seed 1", "--seed 1"])
def test_init_from_remembers_every_earlier_training_set(then, tmp_path, capsys):
    first = fit(tmp_path / "a", "--train_strings", 50)
    fit(tmp_path / "b", "--init_from", tmp_path / "a", "--grammar", "cfg3f_mini")
    fit(tmp_path / "c", "--init_from", tmp_path / "b", *then.split())
    found, _ = given(tmp_path / "c", list(map(first.g.decode, first.source.corpus)), capsys)
    assert [x["trained_on"] for x in found] == [True] * 50
    assert sum(x["expected_draws"] for x in found) == pytest.approx(16, rel=1e-3)


def test_test_strings_are_outside_an_earlier_training_set(tmp_path):
    (tmp_path / "g").write_text(TINY)
    first = fit(tmp_path / "a", "--grammar", tmp_path / "g", "--train_strings", 6)
    run = fit(tmp_path / "b", "--grammar", tmp_path / "g", "--init_from", tmp_path / "a", "--eval_samples", 10)
    test = judge.test_strings(run, 100, np.random.default_rng(0)).strings
    assert len(test) == 100 and not set(map(tuple, test)) & set(map(tuple, first.source.corpus))


def test_nothing_is_called_new_after_training_that_is_not_recorded(tmp_path, capsys):
    fit(tmp_path / "a", "--train_strings", 5)
    run = fit(tmp_path / "b", "--init_from", tmp_path / "a", "--train_strings", 5, "--seed", 1)
    run.before = []  # as in formats 1 to 5
    checkpoint.save(run, tmp_path / "b/ckpt.pt")
    (found,), said = given(tmp_path / "b", [run.g.decode(cfg.sample(run.g, 1)[0])], capsys)
    assert found["trained_on"] is None and "was trained on is not recorded" in said


@pytest.mark.parametrize(
    ("main", "flags"),
    [
        (probe.main, "--fit_samples 60 --masks diagonal"),
        (probe.main, "--solver adamw --max_iters 3 --masks diagonal --layers last"),
        (probe.main, "--target belief --fit_samples 60"),
        (view.main, "--fit_samples 60"),
    ],
)
def test_no_probe_is_fitted_on_a_test_string(main, flags, trained, tmp_path, monkeypatch, capsys):
    draws = []
    draw = judge.draw
    monkeypatch.setattr(judge, "draw", lambda *arguments: draws.append(draw(*arguments)) or draws[-1])
    main(["--ckpt", str(trained), "--out_dir", str(tmp_path), "--num_samples", "100", *flags.split()])
    assert "Not held out" not in capsys.readouterr().out

    g = checkpoint.load(trained).g
    test = list(map(tuple, cfg.sample(g, 100, cfg.random_stream(0, "test"))))
    sets = [list(map(tuple, x.strings)) for x in draws]
    fitted = {x for strings in sets[sets.index(test) + 1 :] for x in strings}
    assert len(fitted) > 30 and not fitted & set(test)
    assert set(test) & set(map(tuple, cfg.sample(g, 60, cfg.random_stream(0, "probe"))))  # by chance they would meet


def test_a_language_too_small_for_that_says_so_beside_the_scores(tmp_path, capsys):
    (tmp_path / "g").write_text(TINY)
    for name in "ab":
        fit(tmp_path / name, "--grammar", tmp_path / "g")
    flags = (
        f"--ckpt {tmp_path}/a {tmp_path}/b --out_dir {tmp_path}/o --num_samples 200 --fit_samples 50 --masks diagonal"
    )
    probe.main(flags.split())
    assert capsys.readouterr().out.count("Not held out") == 3
    assert all(
        "Not held out" in path.read_text() for path in (tmp_path / "o/probe_compare.txt", tmp_path / "o/1_a/probe.txt")
    )
