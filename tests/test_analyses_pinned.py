"""The numbers of every analysis, on shipped models and few strings, so that no rewrite changes one unseen.

If a result must change, `PYTHONPATH=. python tests/test_analyses_pinned.py CASE ...` records those cases again.
"""

import contextlib
import csv
import importlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import helpers
import pytest
import torch

PINS = helpers.DATA / "pinned/analyses.json"
CASES = {  # the stage, the model, and the flags
    "sample": "sample cfg3b --num_samples 4 --lengths 200",
    "sample snapshots": "sample plain_rel --num_samples 2 --cuts 0 --max_length 30 --snapshots true",
    "probe": "probe cfg3b --num_samples 100 --fit_samples 150 --layers 2 --masks tridiagonal diagonal",
    "probe adamw": "probe cfg3b --num_samples 5 --solver adamw --max_iters 5 --batch_size 2 --layers 2 --masks full",
    "probe_belief": "probe cfg3b --target belief --num_samples 5 --fit_samples 10 --layers 2 6",
    "attention": "attention plain_rot --num_samples 3 --intervene_samples 2",
    "patch": "patch cfg3b --num_samples 3 --levels 5 --max_start 20",
    "robust": "robust plain_gamma50 --num_samples 6 --temperatures 0.1 1 --ideal true",
    "implicit": "implicit plain_bags",
}


def key_of(row):
    """What a row of a stage's CSV measures: its snapshot, who, measure, case, x, layer, head and level."""
    step = row["step"] if row["who"] == "snapshot" else ""
    return ",".join([step, *(row[key] for key in ("who", "measure", "case", "x", "layer", "head", "level"))])


def measured(case):
    """key -> [value, error], for all that is defined."""
    stage, name, *flags = CASES[case].split()
    spy = mock.patch.object(torch.Tensor, "backward", autospec=True, side_effect=torch.Tensor.backward)
    with tempfile.TemporaryDirectory() as folder, spy if "adamw" in flags else contextlib.nullcontext() as backward:
        run = ["--ckpt", str(helpers.ROOT / "pretrained" / name), "--out_dir", folder]
        importlib.import_module(stage).main(run + flags)
        with open(Path(folder, case.split()[0] + ".csv"), encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if row["value"]]
    if backward:  # after so few steps rounding can flip a guess, but hardly moves a loss
        return {f"{k},model,loss": [call.args[0].item()] for k, call in enumerate(backward.call_args_list)}
    return {key_of(row): [float(row[key]) for key in ("value", "error") if row.get(key)] for row in rows}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_as_released(case, monkeypatch, no_pixels):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)  # a GPU draws other samples
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    found = measured(case)
    share = 1e-2 if case == "probe adamw" else 1e-4  # Adam magnifies the rounding of gradients near 0
    for key, pinned in json.loads(PINS.read_text(encoding="utf-8"))[case].items():
        _, who, measure, *_ = key.split(",")
        is_solved = case == "probe" and who in ("model", "untrained", "margin")
        if is_solved and who != "model" and measure in ("precision", "recall"):  # a twin finds next to no boundaries
            continue
        within = 0.025 if is_solved else 2e-5  # a change in the last digit sends L-BFGS another way
        assert found[key] == pytest.approx(pinned, rel=share, abs=within), key


if __name__ == "__main__":
    pins = json.loads(PINS.read_text(encoding="utf-8"))
    for case in sys.argv[1:]:
        rows = list(measured(case).items())
        pins[case] = {key: [float(f"{x:.7g}") for x in values] for key, values in rows[:: 1 + len(rows) // 300 * 2]}
    lines = [f"{json.dumps(case)}: {json.dumps(rows)}" for case, rows in pins.items()]
    PINS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
