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
    python train.py
    for stage in sample probe attention robust; do
        python $stage.py --ckpt out/demo
    done
    python - <<'PY'
import json

sample, probe, attention, robust = (json.load(open(f"out/demo/{stage}.json", encoding="utf-8")) for stage in ("sample", "probe", "attention", "robust"))
worst = {who: min(probe[who]["layers"][str(probe["layer"])]["full"]["ancestor"].values()) for who in ("model", "untrained")}
claims = ", ".join(f"({k}) {attention['verdicts'][k]}" for k in "abc")
print(f"""What the demo found:
  {sample["accuracy"]["0"]:.1%} of its samples are valid, at a KL of {sample["kl"]:.4f} nats a token.
  A linear probe reads at least {worst["model"]:.1%} of ancestors at every level ({worst["untrained"]:.1%} untrained).
  The paper's three claims on attention: {claims}.
  It completes {robust["accuracy"]["corrupted"]["0.1"]:.1%} of corrupted prefixes at temperature 0.1.
The figures are out/demo/*.png.""")
PY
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
    mypy ./*.py examples/*.py
    pytest "${@:2}"
    ;;
*)
    echo "usage: bash run.sh [paper | depth | test]" >&2
    exit 2
    ;;
esac
