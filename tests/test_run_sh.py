"""run.sh, with a stand-in for Python that notes each call."""

import os
import shutil
import subprocess

import helpers
import pytest

PYTHON = """#!/usr/bin/env bash
echo "$0 $*" >> calls
case "$*" in
-c*) exit "$TOO_OLD" ;;
"-m venv .venv") mkdir -p ".venv/$BIN" && cp "$0" ".venv/$BIN/python" && touch ".venv/$BIN/$PIP" ;;
"-m pip show"*) test -e torch ;;
*torch==*) touch torch ;;
esac
"""


def run_sh(folder, *words, **system):
    shutil.copy(helpers.ROOT / "run.sh", folder)
    (folder / "python").write_text(PYTHON)
    (folder / "python").chmod(0o755)
    (folder / "calls").write_text("")
    env = os.environ | {"PYTHON": str(folder / "python"), "TOO_OLD": "0", "BIN": "bin", "PIP": "pip"} | system
    done = subprocess.run(["bash", "run.sh", *words], cwd=folder, env=env, capture_output=True, text=True)
    return done, (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize("system", [{"BIN": "bin"}, {"BIN": "Scripts", "PIP": "pip.exe"}])
def test_it_installs_into_the_venv_alone_and_pins_torch_only_once(system, tmp_path):
    done, calls = run_sh(tmp_path, **system)
    installs = [call for call in calls if "pip install" in call]
    assert done.returncode == 0 and "torch==" in installs[0]
    assert all(call.startswith(f"{tmp_path}/.venv/{system['BIN']}/python ") for call in installs)
    _, calls = run_sh(tmp_path, **system)
    assert not any("torch==" in call or "-m venv" in call for call in calls)
    assert "torch==" not in (helpers.ROOT / "requirements.txt").read_text()


def test_an_old_python_is_refused_and_leaves_no_venv(tmp_path):
    done, _ = run_sh(tmp_path, TOO_OLD="1")
    assert done.returncode == 1 and "is not Python 3.11 or later" in done.stderr and not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("job", [[], ["paper"], ["depth"]])
def test_flags_reach_every_script(job, tmp_path):
    _, calls = run_sh(tmp_path, *job, "--device", "cpu")
    scripts = [call for call in calls if ".py " in call or "examples.paper" in call]
    assert scripts and all(call.endswith("--device cpu") for call in scripts)
