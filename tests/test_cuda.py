"""A real CUDA device against the CPU: `pytest -m cuda`."""

import copy

import helpers
import numpy as np
import pytest
import torch
import torch.distributed as dist

import attention
import cfg
import model
import patch
import probe
import robust
import sample
from nanocfg import checkpoint, data, judge, measures
from nanocfg.analysis import tables

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
MODELS = {name: ["--attention", name] for name in model.VARIANTS}
MODELS["canon"] = "--canon ABCD --grams 3 --root_loss true".split()
MODELS["encoder"] = "--attention rel --objective masked --exact_targets false".split()
MODELS["own"] = ["--model", f"{helpers.ROOT}/examples/lstm.py:LSTM"]
SHIPPED = helpers.ROOT / "pretrained/cfg3b_rel"


def losses(folder, *flags):
    """The training loss of each pair of steps."""
    run = helpers.fit(folder, "--max_iters", 12, "--eval_interval", 2, *flags)
    return [entry["train_loss"] for entry in run.log]


def on_both(stage, folder, flags, name=None):
    """A stage's rows on the CPU and on CUDA."""
    found = []
    for device in ("cpu", "cuda"):
        stage.main(["--ckpt", str(SHIPPED), "--out_dir", str(folder / device), "--device", device, *flags.split()])
        found.append(tables.read_rows(folder / device / f"{name or stage.__name__}.json"))
    return found


def assert_close(cpu, cuda, within, **wanted):
    cpu, cuda = ([row.value for row in tables.pick(rows, **wanted)] for rows in (cpu, cuda))
    assert cpu and cuda == pytest.approx(cpu, abs=within, rel=1e-3)


@pytest.mark.parametrize("variant", model.VARIANTS)
def test_loss_and_gradients(variant):
    g = cfg.load("demo")
    vocabulary = data.Vocabulary.compact(g)
    batch = data.Stream(g, vocabulary, 4, 64, exact_targets=True).get_batch(0)
    torch.manual_seed(0)
    gpt = model.GPT(model.GPTConfig(vocabulary.size, 64, 2, 4, 64, variant, canon="AC"))
    found = []
    for device in map(torch.device, ("cpu", "cuda")):
        net, piece = copy.deepcopy(gpt).to(device), batch.share(0, 1, device)
        loss = piece.loss(net(piece.x), torch.tensor(vocabulary.ids, device=device)) / piece.x.numel()
        loss.backward()
        found.append([loss.detach().cpu(), *(p.grad.cpu() for p in net.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_training_in_each_precision(name, tmp_path):
    cpu = losses(tmp_path / "cpu", *MODELS[name])
    for dtype, within in (("float32", 1e-3), ("bfloat16", 0.03)):
        cuda = losses(tmp_path / dtype, *MODELS[name], "--device", "cuda", "--dtype", dtype)
        assert cuda == pytest.approx(cpu, abs=within), dtype
    half = losses(tmp_path / "float16", *MODELS[name], "--device", "cuda", "--dtype", "float16")
    assert cpu[-1] - 0.05 < half[-1] < cpu[-3] + 0.05  # it may skip its first steps, while the loss scale falls


@pytest.mark.parametrize("variant", model.VARIANTS)
def test_compiled_training(variant, tmp_path):
    torch.compiler.reset()
    cpu = losses(tmp_path / "cpu", *MODELS[variant])
    cuda = losses(tmp_path / "cuda", *MODELS[variant], "--device", "cuda", "--compile", "true")
    assert cuda == pytest.approx(cpu, abs=1e-3)


def test_a_run_moves_between_devices(tmp_path):
    constant = ["--decay_fraction", 0]
    cpu = losses(tmp_path / "cpu", *constant)
    for steps, device in ((4, "cuda"), (8, "cpu"), (12, "cuda")):
        moved = losses(tmp_path / "moved", *constant, "--max_iters", steps, "--device", device)
    assert moved == pytest.approx(cpu, abs=1e-3)


def test_a_group_of_one_under_nccl(tmp_path):
    flags = ["--gradient_accumulation_steps", 2]
    cpu = losses(tmp_path / "cpu", *flags)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        cuda = losses(tmp_path / "cuda", *flags, "--device", "cuda")
    finally:
        dist.destroy_process_group()
    assert cuda == pytest.approx(cpu, abs=1e-3)


@pytest.mark.parametrize("variant", model.VARIANTS)
def test_generation_has_the_cpus_probabilities(variant):
    cpu, cuda = (checkpoint.load(helpers.ROOT / f"pretrained/plain_{variant}", device) for device in ("cpu", "cuda"))
    samples = judge.complete(cuda, [np.zeros(0, np.int64)] * 8, 432, 1.0, np.random.default_rng(0))
    logp = list(map(measures.log_probability, samples.strings, judge.log_rows(cpu, samples.strings)))
    assert samples.logp == pytest.approx(logp, abs=2e-3)
    assert samples.correct(cpu.g).sum() >= 7 or variant == "abs"


def test_sample(tmp_path):
    cpu, cuda = on_both(sample, tmp_path, "--num_samples 20")
    assert_close(cpu, cuda, 1e-6, measure=["kl", "kl_by_level"])
    assert min(helpers.values(cuda, "x", measure="accuracy").values()) >= 0.9


def test_robust_when_greedy(tmp_path):
    assert_close(*on_both(robust, tmp_path, "--num_samples 20 --temperatures 0"), 0.051)


def test_attention(tmp_path):
    assert_close(*on_both(attention, tmp_path, "--num_samples 10 --intervene_samples 2"), 1e-5)


def test_patch(tmp_path):
    assert_close(*on_both(patch, tmp_path, "--num_samples 10 --levels 5"), 1e-4, who="model")


@pytest.mark.parametrize("solver", ["--fit_samples 200", "--solver adamw --max_iters 30 --batch_size 4"])
def test_probe(solver, tmp_path):
    found = on_both(probe, tmp_path, f"--num_samples 50 --layers last --masks full {solver}")
    assert_close(*found, 0.02, measure="ancestor", who=["model", "untrained"])


def test_beliefs(tmp_path):
    found = on_both(probe, tmp_path, "--target belief --num_samples 20 --fit_samples 50", "probe_belief")
    assert_close(*found, 1e-3, measure="r2", who="model")
