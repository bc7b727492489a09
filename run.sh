#!/usr/bin/env bash
# bash run.sh        install, train the demo and run every analysis on it
# bash run.sh paper  install, then draw the paper's figures from the models in pretrained/
# bash run.sh depth  install, then train three architectures on shallow brackets and test them on deep ones
# bash run.sh test   install, then run ruff, mypy and pytest
set -euo pipefail
cd "$(dirname "$0")"

install() {
    [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
    export PATH="$PWD/.venv/bin:$PATH"
    echo "installing $1 into .venv" >&2
    python -m pip install --quiet --requirement "$1"
}

case "${1:-demo}" in
demo)
    install requirements.txt
    printf '\n== Train a small GPT on strings of the grammar "demo"\n'
    python train.py
    printf '\n== Are its samples valid, and its probabilities right?\n'
    python sample.py --ckpt out/demo
    printf '\n== Can the tree be read from its hidden states?\n'
    python probe.py --ckpt out/demo
    printf '\n== Does its attention follow the tree?\n'
    python attention.py --ckpt out/demo
    printf '\n== Can it complete a prefix that has errors?\n'
    python robust.py --ckpt out/demo
    ;;
paper)
    install requirements.txt
    python -m examples.paper "${@:2}"
    ;;
depth)
    install requirements.txt
    for seed in 0 1; do
        python train.py config/depth.py --seed $seed --out_dir out/depth/rot$seed
        python train.py config/depth.py --seed $seed --out_dir out/depth/abs$seed --attention abs
        python train.py config/depth.py --seed $seed --out_dir out/depth/lstm$seed --model examples/lstm.py:LSTM
    done
    python sample.py --ckpt out/depth/{rot,abs,lstm}{0,1} --num_samples 200 --out_dir out/depth/results
    ;;
test)
    install tests/requirements.txt
    ruff check .
    ruff format --check .
    mypy ./*.py nanocfg examples/*.py
    OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal "${@:2}"
    ;;
*)
    echo "usage: bash run.sh [paper | depth | test]" >&2
    exit 2
    ;;
esac
