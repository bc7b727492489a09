#!/usr/bin/env bash
# bash run.sh        install, train a small model and run the analyses on it, into out/quick
# bash run.sh paper  install, then draw the paper's figures from the models in pretrained/
# bash run.sh depth  install, then train three architectures on shallow brackets and test them on deep ones
# bash run.sh test   install, then run ruff, mypy and pytest
# Flags that follow, such as --device cpu, go to every script (or to pytest). PYTHON names the Python to use.
set -euo pipefail
cd "$(dirname "$0")"

require_version() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' && return
    echo "error: $1 is not Python 3.11 or later: $2" >&2
    exit 1
}

install() {
    if [ ! -e .venv/bin/pip ] && [ ! -e .venv/Scripts/pip.exe ]; then
        require_version "${PYTHON:-python3}" "name one, as in PYTHON=python3.12 bash run.sh"
        "${PYTHON:-python3}" -m venv .venv
    fi
    local bin="$PWD/.venv/bin"
    if [ -d .venv/Scripts ]; then # Windows
        bin="$PWD/.venv/Scripts"
    fi
    require_version "$bin/python" "remove .venv"
    export PATH="$bin:$PATH"

    # The tested torch goes only into a .venv that has none, so a build that you have chosen stays.
    echo "installing $1 into .venv" >&2
    python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet torch==2.13.0
    python -m pip install --quiet --requirement "$1"
}

job=demo
if [[ $# -gt 0 && $1 != -* ]]; then
    job=$1
    shift
fi

case $job in
demo)
    install requirements.txt
    printf '\n== Train a small GPT on strings of the grammar "demo"\n'
    python train.py config/quick.py "$@"
    printf '\n== Are its samples valid, and its probabilities right?\n'
    python sample.py --ckpt out/quick --num_samples 500 "$@"
    printf '\n== Can the tree be read from its hidden states?\n'
    python probe.py --ckpt out/quick --layers last --num_samples 300 --fit_samples 600 "$@"
    printf '\n== Does its attention follow the tree?\n'
    python attention.py --ckpt out/quick --num_samples 300 --intervene_samples 60 "$@"
    printf '\n== Can it complete a prefix that has errors?\n'
    python robust.py --ckpt out/quick --num_samples 200 "$@"
    printf '\n== One string, in out/quick/view.html\n'
    python view.py --ckpt out/quick "$@"
    ;;
paper)
    install requirements.txt
    python -m examples.paper "$@"
    ;;
depth)
    install requirements.txt
    python sweep.py config/depth.py --seed 0 1 --num_samples 200 --attention rot abs "$@"
    python sweep.py config/depth.py --seed 0 1 --num_samples 200 --model examples/lstm.py:LSTM "$@"
    python sample.py --ckpt out/depth/*seed=? --num_samples 200 --out_dir out/depth/results "$@"
    ;;
test)
    install tests/requirements.txt
    ruff check .
    ruff format --check .
    mypy ./*.py nanocfg examples/*.py
    OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
    ;;
*)
    echo "usage: bash run.sh [paper | depth | test] [flags]" >&2
    exit 2
    ;;
esac
