"""Runs from before an edit to model.py or train.py. Each command runs in a copy of the project."""

import json
import shutil

import helpers
import numpy as np
import pytest
import torch
from helpers import fit
from test_forking import forked

import probe
import sample
from nanocfg import checkpoint, contract, judge
from nanocfg.analysis import compare, tables

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_pixels")]
TWO_LAYERS = ["--n_layer", 2, "--max_iters", 30]
NORM = ("nn.LayerNorm(config.n_embd, bias=config.bias)", "nn.RMSNorm(config.n_embd)")
DRIVER = """
import importlib, json, sys, matplotlib.figure
matplotlib.figure.Figure.savefig = lambda _, path, **__: path.touch()
refusals = []
for stage, *words in json.loads(sys.argv[1]):
    try:
        importlib.import_module(stage).main(words)
        refusals.append(None)
    except SystemExit as stop:
        refusals.append(stop.code)
print(json.dumps(refusals))
"""


def edited(folder, old, new, name="model.py"):
    if not (folder / name).exists():
        helpers.copy_checkout(folder)
    text = (folder / name).read_text("utf-8")
    assert old in text
    (folder / name).write_text(text.replace(old, new), "utf-8")
    return folder


def within(fork, *commands):
    """Each command's refusal, or None; and all that they said."""
    done = helpers.script("-E", "-c", DRIVER, json.dumps([list(map(str, x)) for x in commands]), cwd=fork)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stdout + done.stderr


def training(folder, *flags):
    return ["train", *helpers.TINY, *TWO_LAYERS, "--out_dir", folder, *flags]


@pytest.fixture
def before(tmp_path):
    return fit(tmp_path / "before", *TWO_LAYERS, "--snapshot_interval", 15).folder


@pytest.mark.parametrize("edit", ["the norm", "A sliding window", "a wide window", "A looped block"])
def test_an_old_run_is_refused_and_then_opened_by_its_copy(edit, before, tmp_path):
    fork = tmp_path / "fork"
    if edit == "the norm":
        edited(fork, *NORM)
    else:
        forked(fork, "A sliding window" if edit == "a wide window" else edit)
    if edit == "a wide window":
        edited(fork, "abs() < 8", "abs() < 60")

    scoring = ["--ckpt", str(before), "--num_samples", "40", "--batch_mb", "1", "--snapshots", "--out_dir"]
    shipped = shutil.copytree(helpers.ROOT / "pretrained/plain_rot", tmp_path / "shipped")
    own_copy = ["--model", f"{before}/model.py:GPT"]
    refusals, _ = within(
        fork,
        ["sample", *scoring, tmp_path / "no"],
        training(before, "--max_iters", 40),
        ["sample", "--ckpt", shipped],
        ["sample", *scoring, tmp_path / "after", *own_copy],
    )
    assert all(x.endswith(f"--model {before}/model.py:GPT") for x in refusals[:2]), refusals
    assert "behind a field of GPTConfig" in refusals[2] and refusals[3] is None

    sample.main([*scoring, str(tmp_path / "plain")])
    plain, after = (json.loads((tmp_path / name / "sample.json").read_text()) for name in ("plain", "after"))
    assert after["variant"] == "rot" and after["kl"] == plain["kl"]
    assert after["entropy"] == plain["entropy"] and after["length_counts"] == plain["length_counts"]  # the same samples
    assert [x["kl"] for x in after["snapshots"]] == [x["kl"] for x in plain["snapshots"]]  # the twin's too


def test_an_old_run_resumes_by_its_copy_and_stays_a_run_of_our_gpt(before, tmp_path):
    shutil.copytree(before, tmp_path / "whole")
    refusals, _ = within(
        edited(tmp_path / "fork", *NORM), training(before, "--max_iters", 35, "--model", f"{before}/model.py:GPT")
    )
    resumed, whole = checkpoint.load(before), fit(tmp_path / "whole", *TWO_LAYERS, "--max_iters", 35)
    assert refusals == [None] and not resumed.is_own and resumed.code == whole.code
    torch.testing.assert_close(resumed.gpt.state_dict(), whole.gpt.state_dict())


def test_an_old_encoder_is_probed_by_its_copy(tmp_path):
    folder = fit(tmp_path / "encoder", "config/encoder.py").folder
    flags = f"--ckpt {folder} --num_samples 20 --fit_samples 20 --layers last --masks diagonal --out_dir".split()
    probe.main([*flags, str(tmp_path / "plain")])
    within(edited(tmp_path / "fork", *NORM), ["probe", *flags, tmp_path / "after", "--model", f"{folder}/model.py:GPT"])
    plain, after = (tables.plain(tables.read_rows(tmp_path / name / "probe.json")) for name in ("plain", "after"))
    assert after == plain


def test_a_comparison_names_what_differs(before, tmp_path):
    fork = tmp_path / "fork"
    forked(fork, "A forgetting gate")
    edited(fork, *NORM)
    runs = [before, tmp_path / "norm", tmp_path / "gate"]
    refusals, said = within(
        fork,
        training(runs[1], "--seed", 1),
        training(runs[2], "--attention", "forget", "--n_head", 2),
        ["sample", "--ckpt", *runs, "--num_samples", 4, "--model", f"{before}/model.py:GPT"],
    )
    assert refusals == [None] * 3 and "seeds" not in said
    assert all(
        x in said for x in (f"rot, n_head=4, {before}", f"rot, n_head=4, {runs[1]}", f"forget, n_head=2, {runs[2]}")
    )


def test_comments_and_new_settings_change_nothing_but_the_hash_sees_the_loop(before, tmp_path):
    fork = edited(tmp_path / "fork", '"""One GPT', '# A remark.\n"""Our GPT')
    refusals, said = within(fork, training(tmp_path / "comment", "--seed", 1), training(before))
    assert refusals == [None] * 2 and "another train.py" not in said

    edited(fork, "loss / scale", "2 * loss / scale", "train.py")
    shutil.copytree(before, tmp_path / "longer")
    commands = [
        training(tmp_path / "loop", "--seed", 2),
        training(before),
        training(tmp_path / "longer", "--max_iters", 31),
    ]
    refusals, said = within(fork, *commands)
    assert refusals == [None] * 3 and said.count("another train.py") == 2 and "already finished" in said
    runs = [checkpoint.load(tmp_path / name) for name in ("before", "comment", "loop", "longer")]
    assert [group.members for group in compare.groups(runs)] == [[0, 1], [2], [3]]
    assert runs[3].code == runs[0].code + runs[2].code


def test_a_field_of_the_config_is_a_flag(before, tmp_path):
    forked(tmp_path / "fork", "A new setting")
    shipped = ["sample", "--ckpt", helpers.ROOT / "pretrained/cfg3b", "--prompt", "1", "--num_samples", 1]
    both = ["sample", "--ckpt", before, tmp_path / "rms", "--num_samples", 4]
    refusals, said = within(
        tmp_path / "fork", training(tmp_path / "rms", "--rms_norm"), training(before), shipped, both
    )
    assert refusals == [None] * 4 and "rms_norm=False" in said and "rms_norm=True" in said


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("log_f = now.cache.append(log_f)", "pass", "must come from the cache"),
        ("return (i <= j) |", "return (i <= j + 1) |", "can see the future"),
        ("x = x + self.attn(h, now)", "x = x + self.attn(h, now) + 0.1 * h.roll(-1, 1)", "can see the future"),
    ],
)
def test_a_faulty_edit_is_refused_before_training(old, new, cause, tmp_path):
    forked(tmp_path / "fork", "A forgetting gate")
    (refusal,), _ = within(edited(tmp_path / "fork", old, new), training(tmp_path / "run", "--attention", "forget"))
    assert cause in refusal and not (tmp_path / "run").exists()


def test_an_edit_to_the_cached_step_alone_is_refused_on_opening(before, tmp_path):
    fork = edited(
        tmp_path / "fork", "self._rotate(q, past), self._rotate(k, past)", "self._rotate(q, 0), self._rotate(k, 0)"
    )
    (refusal,), _ = within(fork, ["sample", "--ckpt", before])
    assert "a cached step gives other logits" in refusal


def test_a_fingerprint_holds_in_float16_and_for_every_shipped_model(trained, tmp_path):
    checkpoint.save(checkpoint.load(trained), tmp_path / "ckpt.pt", half=True)
    assert contract.mismatch(checkpoint.load(tmp_path).gpt, torch.load(trained / "ckpt.pt")["fingerprint"]) < 0.1
    known = torch.load(helpers.ROOT / "nanocfg/shipped.pt")
    for path in helpers.ROOT.glob("pretrained/**/*.pt"):
        saved = torch.load(path)
        expected = saved.get("fingerprint") or known[contract.checksum(saved["model"].values())]
        assert contract.mismatch(checkpoint.load(path).gpt, expected) < 0.5  # with room for another machine


def test_an_older_run_gains_a_record_when_it_is_saved(tmp_path):
    shutil.copy(helpers.DATA / "format5.pt", tmp_path / "ckpt.pt")
    run = fit(tmp_path, "--n_embd", 8)
    assert run.code[0] == "unrecorded" and len(run.code) == 2 and "fingerprint" in torch.load(tmp_path / "ckpt.pt")
    assert (tmp_path / "model.py").read_bytes() == (helpers.ROOT / "model.py").read_bytes()


def test_a_new_run_moves_the_copy_but_not_a_model_py_of_the_users(before, tmp_path):
    fit(before, "--overwrite", "--model", "examples/lstm.py:LSTM")
    assert (before / "earlier/run1/model.py").exists() and not (before / "model.py").exists()
    shutil.copy(helpers.ROOT / "examples/lstm.py", before / "model.py")
    assert fit(before, "--overwrite", "--model", f"{before}/model.py:LSTM").variant == "LSTM"


def test_a_format_6_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format6.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path)
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format6.json").read_text()), abs=1e-5)
    assert len(old.seen) == 3 and old.id and np.isclose(old.before[0].draws, 8)
    run = fit(tmp_path, "--init_from", "resume", "--n_embd", 8, "--max_iters", 6)
    assert (run.step, run.id, len(run.seen)) == (6, old.id, 3)
