"""No command loses a file, and no old result passes for a new one."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import helpers
import pytest
from helpers import contents, fit, refused

import probe
import sample
from nanocfg import cfg, checkpoint, folders, judge

pytestmark = pytest.mark.usefixtures("no_pixels")


def scored(folder, *flags):
    sample.main(list(map(str, ["--ckpt", folder, "--num_samples", 3, *flags])))


def names(folder):
    return {path.relative_to(folder).as_posix() for path in contents(folder) if ".nanocfg" not in path.parts} - {
        ".lock"
    }


@pytest.mark.parametrize("flags", [[], ["--overwrite", "true"]])
def test_the_users_own_files_stay_whatever_they_are_called(flags, tmp_path):
    g = cfg.load("demo")
    for name in ("probe_notes.txt", "attention_fig3.pdf", "probe.json", "sample.txt"):
        (tmp_path / name).write_text("\n".join(map(g.decode, cfg.sample(g, 3))))
    before = contents(tmp_path)
    for steps in (2, 4):
        assert fit(tmp_path, "--train_file", tmp_path / "sample.txt", *flags, "--max_iters", steps).step == steps
    assert "sample.txt is not a file of ours" in helpers.refusal(lambda _: scored(tmp_path))
    assert contents(tmp_path).items() >= before.items()


def test_a_checkpoint_or_a_log_of_another_trainer_is_not_replaced(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"loss": 1}')
    assert "log.jsonl is not a file of ours" in refused(tmp_path, "--overwrite")
    (tmp_path / "log.jsonl").rename(tmp_path / "ckpt.pt")
    assert "no checkpoint of torch" in refused(tmp_path, "--overwrite") and names(tmp_path) == {"ckpt.pt"}


def test_a_new_run_sends_the_old_one_to_earlier_with_its_results(tmp_path, capsys):
    fit(tmp_path, "--snapshot_interval", 2)
    scored(tmp_path)
    scored(tmp_path, "--block_size", 40)
    old = names(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert not fit(tmp_path, "--seed", 1, "--overwrite").snapshots()
    assert names(tmp_path / "earlier/run1") == old >= {"sample.json", "on_block40/sample.csv", "snapshots/step2.pt"}
    assert {name for name in names(tmp_path) if "/" not in name} == {"notes.txt", "ckpt.pt", "log.jsonl", "log.png"}
    assert checkpoint.load(tmp_path / "earlier/run1").settings["seed"] == 0 and " MB, " in capsys.readouterr().err


def test_training_leaves_an_analysis_alone(tmp_path):
    fit(tmp_path, "--eval_interval", 1)
    scored(tmp_path)
    before = {path: text for path, text in contents(tmp_path).items() if path.name.startswith("sample")}
    fit(tmp_path, "--eval_interval", 1, "--max_iters", 7)
    assert contents(tmp_path).items() >= before.items()
    scored(tmp_path)
    steps = [json.loads((tmp_path / place / "sample.json").read_text())["step"] for place in ("earlier/sample1", ".")]
    assert steps == [4, 7]


def test_results_with_other_settings_are_kept_together_and_the_same_ones_are_replaced(tmp_path):
    fit(tmp_path, "--n_layer", 2)
    flags = f"--ckpt {tmp_path} --num_samples 5 --fit_samples 10 --masks diagonal --layers".split()
    for _ in range(2):
        probe.main([*flags, "all"])
    first = {name for name in names(tmp_path) if name.startswith("probe")}
    assert "probe_layers.png" in first and not (tmp_path / "earlier").exists()
    probe.main([*flags, "last"])
    assert names(tmp_path / "earlier/probe1") == first and not (tmp_path / "probe_layers.png").exists()


def test_two_inputs_of_one_name_and_two_snapshots_keep_their_results(tmp_path):
    run = fit(tmp_path, "--snapshot_interval", 2)
    for seed, name in enumerate("xy"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.txt").write_text(run.g.decode(cfg.sample(run.g, 1, seed)[0]))
        scored(tmp_path, "--input", tmp_path / name / "test.txt")
        scored(run.snapshots()[seed])
    for place in ("on_test", "snapshots"):
        assert (
            len(
                {
                    json.loads(path.read_text())["kl"]
                    for path in (tmp_path / place).glob("**/sample.json")
                    if ".nanocfg" not in path.parts
                }
            )
            == 2
        )


def test_a_folder_from_before_the_records_gets_them_from_exact_names(tmp_path):
    fit(tmp_path, "--snapshot_interval", 4)
    shutil.rmtree(tmp_path / ".nanocfg")
    (tmp_path / "sample.json").write_text('{"settings": {}}')
    for name in ("sample_marginals.pdf", "sample_notes.png", "probe.txt", "snapshots/step4_best.pt"):
        (tmp_path / name).write_text("x")
    fit(tmp_path, "--overwrite")
    ours = {"ckpt.pt", "log.jsonl", "log.png", "snapshots/step4.pt", "sample.json", "sample_marginals.pdf"}
    assert names(tmp_path / "earlier/run1") == ours


def test_a_record_cannot_reach_outside_its_folder(tmp_path):
    fit(tmp_path / "run")
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "run/.nanocfg/sample.json").write_text(json.dumps(["../mine.txt", str(tmp_path / "mine.txt")]))
    scored(tmp_path / "run")
    assert (tmp_path / "mine.txt").exists()


def test_a_log_that_a_kill_left_short_is_made_whole(tmp_path):
    fit(tmp_path, "--eval_interval", 2)
    whole = (tmp_path / "log.jsonl").read_text()
    (tmp_path / "log.jsonl").write_text(whole.splitlines(True)[0])
    fit(tmp_path, "--eval_interval", 2)
    assert (tmp_path / "log.jsonl").read_text() == whole


def test_a_full_disk_leaves_the_old_results_whole(tmp_path, monkeypatch):
    def full(path, *_, **__):
        path.write_bytes(b"{")
        raise OSError(errno.ENOSPC, "No space left on device")

    fit(tmp_path)
    scored(tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(Path, "write_text", full)
    assert "No space left" in helpers.refusal(lambda _: scored(tmp_path, "--seed", 1)) and contents(tmp_path) == before


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    fit(tmp_path)
    monkeypatch.delattr(judge, "log_rows")
    assert "cannot write to" in helpers.refusal(lambda _: scored(tmp_path, "--out_dir", tmp_path / "log.jsonl/x"))


def test_a_late_clash_with_a_users_file_loses_neither(tmp_path):
    (tmp_path / "x_more.png").write_text("mine")
    with pytest.raises(ValueError, match="new results are in"), folders.replacing(tmp_path, "x") as new:
        (new / "x_more.png").write_text("new")
    assert sorted(contents(tmp_path).values()) == [b"mine", b"new"]


@pytest.mark.slow
def test_a_node_that_joins_an_elastic_job_does_not_make_it_start_again(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nnodes=1:2 --rdzv_backend=c10d --rdzv_endpoint=127.0.0.1:{port} --rdzv_id=j"
    options = "--local_addr=127.0.0.1 --rdzv_conf=last_call_timeout=1 train.py --overwrite true --max_iters 1e6"
    command = [sys.executable, *torchrun.split(), *options.split(), *helpers.TINY, "--out_dir", tmp_path / "run"]

    def wait_for(text):
        for _ in range(1500):
            if text in (tmp_path / "output").read_text():
                return
            time.sleep(0.1)
        raise AssertionError((tmp_path / "output").read_text())

    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # else the workers find stale addresses
    nodes = []
    with open(tmp_path / "output", "a") as output:
        try:
            for text in ("step 50/", "resuming at step"):
                words = [*command, "--eval_interval", "50"]
                nodes.append(subprocess.Popen(words, cwd=helpers.ROOT, stderr=output, env=env))
                wait_for(text)
        finally:
            for node in nodes:
                os.kill(node.pid, signal.SIGTERM)
            for node in nodes:
                node.wait(100)
    assert "on 2 x cpu" in (tmp_path / "output").read_text() and not (tmp_path / "run/earlier/run1").exists()
