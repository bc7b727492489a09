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
import train
from nanocfg import cfg, checkpoint, judge

pytestmark = pytest.mark.usefixtures("no_pixels")


def scored(folder, *flags):
    sample.main(list(map(str, ["--ckpt", folder, "--num_samples", 3, *flags])))


def names(folder):
    return {path.relative_to(folder).as_posix() for path in contents(folder)} - {".lock"}


@pytest.mark.parametrize("flags", [[], ["--overwrite", "true"]])
def test_the_users_own_files_stay_until_they_are_in_the_way(flags, tmp_path, capsys):
    g = cfg.load("demo")
    (tmp_path / "hf").mkdir()
    for name in ("probe_notes.txt", "attention_fig3.pdf", "probe.json", "sample.txt", "._train.json", "hf/notes.txt"):
        (tmp_path / name).write_text("\n".join(map(g.decode, cfg.sample(g, 3))))
    (tmp_path / "mine.json").write_text('{"settings": {"lr": 1}}')
    before = contents(tmp_path)
    for steps in (2, 4):
        assert fit(tmp_path, "--train_file", tmp_path / "sample.txt", *flags, "--max_iters", steps).step == steps
    assert contents(tmp_path).items() >= before.items()
    scored(tmp_path)
    assert contents(tmp_path / "earlier/sample1") == {
        tmp_path / "earlier/sample1/sample.txt": before[tmp_path / "sample.txt"]
    }
    assert "the earlier sample.txt: now in" in capsys.readouterr().err


def test_another_trainers_checkpoint_and_log_are_kept(tmp_path):
    for name in ("log.jsonl", "ckpt.pt"):
        (tmp_path / name).write_text('{"loss": 1}')
    assert "no checkpoint of torch" in refused(tmp_path)
    fit(tmp_path, "--overwrite")
    assert list(contents(tmp_path / "earlier/run1").values()) == [b'{"loss": 1}'] * 2


def test_a_new_run_sends_the_old_one_to_earlier_with_its_results(tmp_path, capsys):
    fit(tmp_path, "--snapshot_interval", 2)
    scored(tmp_path)
    scored(tmp_path, "--block_size", 40)
    old = names(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert not fit(tmp_path, "--seed", 1, "--overwrite").snapshots()
    assert names(tmp_path / "earlier/run1") == old >= {"sample.json", "on_block40/sample.csv", "snapshots/step2.pt"}
    assert {name for name in names(tmp_path) if "/" not in name} == {
        "notes.txt",
        "model.py",
        "ckpt.pt",
        "log.jsonl",
        "log.png",
    }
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
        assert len({json.loads(path.read_text())["kl"] for path in (tmp_path / place).glob("**/sample.json")}) == 2


def test_the_results_of_an_earlier_release_take_along_their_own_stem(tmp_path):
    fit(tmp_path)
    (tmp_path / "sample.json").write_text('{"settings": {"ckpt": ["x"]}}')
    (tmp_path / ".nanocfg").mkdir()
    for name in ("sample.pdf", "sample_notes.png", "probe.txt", ".nanocfg/train.json"):
        (tmp_path / name).write_text("x")
    fit(tmp_path, "--overwrite")
    assert names(tmp_path / "earlier/run1") == {
        "ckpt.pt",
        "model.py",
        "log.jsonl",
        "log.png",
        "sample.json",
        "sample.pdf",
    }


def test_a_list_cannot_reach_outside_its_folder(tmp_path):
    fit(tmp_path / "run")
    (tmp_path / "mine.txt").write_text("mine")
    listed = {"settings": {"ckpt": []}, "files": ["../mine.txt", str(tmp_path / "mine.txt"), ".."]}
    (tmp_path / "run/sample.json").write_text(json.dumps(listed))
    scored(tmp_path / "run")
    assert (tmp_path / "mine.txt").exists() and names(tmp_path / "run/earlier") == {"sample1/sample.json"}


def test_a_comparison_goes_with_its_run(tmp_path):
    for name in "ab":
        fit(tmp_path / name)
    sample.main(["--ckpt", str(tmp_path / "a"), str(tmp_path / "b"), "--num_samples", "3"])
    fit(tmp_path / "a", "--overwrite")
    assert not list(tmp_path.glob("a/sample*")) and (tmp_path / "a/earlier/run1/sample_runs.csv").exists()


def test_another_runs_snapshots_join_no_curve_and_stay_where_they_are(tmp_path):
    other = fit(tmp_path / "other", "--snapshot_interval", 1)
    before = contents(tmp_path / "other")
    fit(tmp_path / "run")
    (tmp_path / "run/snapshots").symlink_to(tmp_path / "other/snapshots")
    scored(tmp_path / "other", "--block_size", 40, "--out_dir", tmp_path / "results")
    for name in ("results", "on_results"):
        (tmp_path / "run" / name).symlink_to(tmp_path / "results")
    results = contents(tmp_path / "results")
    assert not fit(tmp_path / "run", "--overwrite").snapshots() and len(other.snapshots()) == 4
    assert contents(tmp_path / "other") == before and contents(tmp_path / "results") == results


def test_linked_folders_on_other_disks(tmp_path, monkeypatch):
    def rename(source, target, real=os.rename):
        if "earlier" in str(target):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        real(source, target)

    (tmp_path / "run").mkdir()
    for name in ("snapshots", "earlier"):
        (tmp_path / name).mkdir()
        (tmp_path / "run" / name).symlink_to(tmp_path / name)
    monkeypatch.setattr(os, "rename", rename)
    fit(tmp_path / "run", "--snapshot_interval", 1)
    for seed in (0, 1):
        scored(tmp_path / "run", "--seed", seed)
    assert [path.name for path in fit(tmp_path / "run", "--overwrite", "--snapshot_interval", 4).snapshots()] == [
        "step4.pt"
    ]
    assert names(tmp_path / "snapshots") == {"step4.pt"}
    assert names(tmp_path / "earlier") >= {"sample1/sample.csv", "run1/sample.csv", "run1/snapshots/step1.pt"}


def test_a_copy_of_a_shipped_run_loses_its_snapshots_to_earlier(tmp_path):
    shutil.copytree(helpers.ROOT / "pretrained/plain_rel", tmp_path / "run")
    count = len(checkpoint.load(tmp_path / "run").snapshots())
    assert not fit(tmp_path / "run", "--overwrite").snapshots()
    assert len(checkpoint.load(tmp_path / "run/earlier/run1").snapshots()) == count > 3


@pytest.mark.slow
def test_edited_figures_and_logs_are_kept_and_the_same_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.undo()  # real figures
    flags = [*helpers.TINY, "--out_dir", str(tmp_path), "--figures", "svg", "--max_iters"]
    for steps in "23":
        train.main([*flags, steps])
    for kind in ("pdf", "pdf", "svg", "svg"):
        scored(tmp_path, "--figures", kind)
    assert sorted(path.name for path in (tmp_path / "earlier").iterdir()) == ["sample1", "step2_1"]

    for name in ("sample.svg", "log.svg", "log.jsonl"):
        (tmp_path / name).write_text("edited")
    scored(tmp_path, "--figures", "svg")
    train.main([*flags, "4"])
    assert list(contents(tmp_path / "earlier").values()).count(b"edited") == 3
    assert len((tmp_path / "log.jsonl").read_text().splitlines()) == 3


def test_a_finished_run_writes_nothing(tmp_path):
    fit(tmp_path)
    (tmp_path / "log.jsonl").write_text("edited")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    fit(tmp_path)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_file_that_a_flag_names_is_kept(trained, tmp_path):
    shutil.copy(trained / "ckpt.pt", tmp_path)
    shutil.copy(trained / "small.cfg", tmp_path)
    probe.main(f"--ckpt {tmp_path} --num_samples 5 --fit_samples 10 --masks diagonal --save {tmp_path}/ckpt.pt".split())
    cfg.main(f"sample --grammar {tmp_path}/small.cfg --tokens {tmp_path}/small.cfg".split())
    for kept in ("ckpt_1/ckpt.pt", "small_1/small.cfg"):
        assert (tmp_path / "earlier" / kept).read_bytes() == (trained / Path(kept).name).read_bytes()


def test_what_a_killed_command_left_goes_when_it_next_runs(tmp_path):
    fit(tmp_path)
    (tmp_path / ".ckpt.pt.123.partial").write_text("x")
    (tmp_path / ".sample.abc.partial").mkdir()
    (tmp_path / ".sample.abc.partial/sample.txt").write_text("x")
    fit(tmp_path, "--max_iters", 5)
    scored(tmp_path)
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.slow
def test_a_reader_that_leaves_costs_no_result(tmp_path):
    for name in "ab":
        fit(tmp_path / name)
    command = [sys.executable, helpers.ROOT / "sample.py", "--ckpt", "a", "b", "--num_samples", "3"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as job:
        job.stdout.close()
    assert job.returncode == 0 and all((tmp_path / x).exists() for x in ("b/sample.json", "a/sample_compare.txt"))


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


def test_results_that_cannot_be_put_in_place_are_not_thrown_away(tmp_path):
    (tmp_path / "x.png").write_text("mine")
    (tmp_path / "earlier").write_text("no folder")
    with pytest.raises(OSError, match="Take the new files from"), cfg.replacing(tmp_path, "x") as new:
        (new / "x.png").write_text("new")
    assert sorted(contents(tmp_path).values()) == [b"mine", b"new", b"no folder"]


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
