"""The edits in docs/forking.md, applied to a copy and held against naive computations."""

import importlib.util
import json
import re
import sys

import helpers
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import model
from nanocfg import checkpoint, judge, muon

PAGE = (helpers.ROOT / "docs/forking.md").read_text("utf-8")


def blocks(heading, language="diff"):
    return re.findall(rf"```{language}\n(.*?)```", PAGE.split(f"## {heading}\n")[1].split("\n## ")[0], re.S)


def forked(folder, heading):
    """Apply a section's edits to a copy of the project. Returns that copy's model.py as a module."""
    helpers.copy_checkout(folder)
    for diff in blocks(heading):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] in signs) for signs in (" -", " +"))
        (path,) = (path for path in (folder / "model.py", folder / "train.py") if old in path.read_text("utf-8"))
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
    spec = importlib.util.spec_from_file_location(f"fork of {heading}", folder / "model.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def built(fork, attention, **options):
    """A small model of the fork whose every weight matters, and one of ours with the same weights."""
    torch.manual_seed(0)
    theirs = fork.GPT(fork.GPTConfig(5, 24, 3, 4, 32, attention, **options)).eval()
    for p in theirs.parameters():
        p.data += 0.1 * torch.randn_like(p)
    ours = model.GPT(model.GPTConfig(5, 24, 3, 4, 32, attention, **options)).eval()
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def assert_generates(gpt, forward):
    (row,), (logp,) = gpt.generate([[4, 1]], 24)
    expected = forward(torch.tensor([row]))[0].log_softmax(-1)[range(1, 23), row[2:]].sum()
    assert logp == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("attention", helpers.VARIANTS)
def test_every_route_obeys_a_window(attention, tmp_path):
    windowed, plain = built(forked(tmp_path, "A sliding window"), attention, canon="AB")

    def narrowed(_, weights):
        weights = weights.triu(-7)
        return weights / weights.sum(-1, keepdim=True)

    x = torch.randint(5, (2, 24))
    expected = plain(x, hook=narrowed)
    assert not torch.allclose(plain(x), expected, atol=0.01)
    torch.testing.assert_close(windowed(x), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(windowed(x, hook=lambda _, weights: weights), expected, atol=1e-4, rtol=0)
    with torch.autocast("cpu", torch.bfloat16):
        assert (windowed.train()(x) - expected).abs().mean() < (plain(x) - expected).abs().mean() / 3
    assert_generates(windowed.eval(), lambda idx: plain(idx, hook=narrowed))


@pytest.mark.parametrize("attention", helpers.VARIANTS)
def test_a_looped_block_is_three_layers_with_the_same_weights(attention, tmp_path):
    looped, unrolled = built(forked(tmp_path, "A looped block"), attention, canon="ABCD", grams=2)
    assert len(list(looped.parameters())) < len(list(unrolled.parameters())) / 2
    x, told = torch.randint(5, (2, 24)), []
    torch.testing.assert_close(looped(x, hook=lambda layer, w: told.append(layer) or w), unrolled(x), atol=1e-4, rtol=0)
    assert told == [0, 1, 2]
    assert_generates(looped, unrolled)


def gated(folder, heading, attention):
    """A fork's model, its first mixer, and what went into that and came out of it."""
    fork = forked(folder, heading)
    torch.manual_seed(0)
    gpt = fork.GPT(fork.GPTConfig(5, 24, 2, 4, 32, attention, canon="AB")).eval()
    for p in gpt.parameters():
        p.data += 0.1 * torch.randn_like(p)
    layer, seen = gpt.transformer.h[0].attn, []
    with layer.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output[0]])):
        gpt(torch.randint(5, (1, 24)))
    parts = layer.canon_b(layer.c_attn(seen[0]), None)[0].view(24, -1, 4, 8)  # (tokens, q k v, heads, size)
    return gpt, layer, parts, layer.c_gate(seen[0][0]).sigmoid(), seen[1]


def assert_generates_rows_of_several_lengths(gpt):
    rows, logp = gpt.generate([[4], [4, 1, 2]] * 8, 40, [0], 3.0, torch.Generator().manual_seed(0))
    assert len(set(map(len, rows))) > 3
    for row, given, found in zip(rows, [1, 3] * 8, logp, strict=True):
        expected = (gpt.logits(torch.tensor([row]))[0] / 3).log_softmax(-1)[range(given - 1, len(row) - 1), row[given:]]
        assert found == pytest.approx(expected.sum().item(), abs=1e-3)


@torch.no_grad()
def test_the_forgetting_gate_against_a_loop(tmp_path):
    gpt, layer, parts, f, output = gated(tmp_path, "A forgetting gate", "forget")
    q, k, v = parts.unbind(1)
    for j in range(24):
        weights = torch.stack([((q[j] * k[i]).sum(1) / 8**0.5).exp() * f[i + 1 : j + 1].prod(0) for i in range(j + 1)])
        mixed = (weights[..., None] * v[: j + 1]).sum(0) / weights.sum(0)[:, None]
        torch.testing.assert_close(layer.c_proj(mixed.flatten()), output[j], atol=1e-4, rtol=0)
    assert_generates_rows_of_several_lengths(gpt)


@torch.no_grad()
def test_the_recurrence_against_a_loop(tmp_path):
    gpt, layer, parts, f, output = gated(tmp_path, "A gated linear recurrence", "recur")
    h = torch.zeros(4, 8)
    for j in range(24):
        h = f[j, :, None] * h + (1 - f[j, :, None]) * parts[j, 0]
        torch.testing.assert_close(layer.c_proj(h.flatten()), output[j], atol=1e-4, rtol=0)
    assert_generates_rows_of_several_lengths(gpt)


def test_a_second_head_takes_no_output_layer_to_muon():
    gpt = helpers.random_gpt("rot", tied=False)
    gpt.second = torch.nn.Linear(32, 5)
    assert {gpt.lm_head.weight, gpt.second.weight} < set(muon.roles(gpt, 5, 24, 32)["tables"])


@pytest.mark.slow
def test_a_second_loss_under_two_processes_and_accumulation(tmp_path):
    fork = forked(tmp_path, "A second loss")
    assert sum(line[0] == "+" for diff in blocks("A second loss") for line in diff.splitlines()) <= 8
    flags = "--batch_size 7 --gradient_accumulation_steps 2 --max_iters 1 --muon_rate 0 --grad_clip 0 --figures svg"
    done = helpers.script("-E", *helpers.TORCHRUN, "train.py", *helpers.TINY, *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    saved = torch.load(tmp_path / "out/demo/ckpt.pt")

    # The same step, one string at a time.
    g = helpers.cfg.load("demo")
    stream = helpers.data.Stream(g, helpers.data.Vocabulary.compact(g), 7, 74, False, True, labels=True)
    torch.manual_seed(0)
    gpt = fork.GPT(fork.GPTConfig(**saved["config"]))
    batch, tree_loss = stream.get_batch(0), 0
    for x, rows, ancestors, n in zip(batch.x, batch.rows, batch.ancestors, batch.lengths, strict=True):
        *_, last = gpt.states(x[None, :n])
        second = F.cross_entropy(gpt.tree_head(last[0, 1:]), ancestors[1:n, 1], reduction="sum")
        first = -(rows[:n] * gpt.lm_head(last[0]).log_softmax(-1)[:, :4]).sum()
        ((first + 0.1 * second) / stream.scale).backward()
        tree_loss += second.item()
    assert saved["log"][0]["tree_loss"] == pytest.approx(tree_loss / batch.targets, rel=1e-5)
    assert "tree_loss" in (tmp_path / "out/demo/log.svg").read_text("utf-8")
    moments = sorted(state["exp_avg"].norm().item() for state in saved["optimizer"][0]["state"].values())
    assert moments == pytest.approx(sorted(0.1 * p.grad.norm().item() for p in gpt.parameters()), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heading", "name"),
    [("A new kind of attention", "alibi"), ("A forgetting gate", "forget"), ("A gated linear recurrence", "recur")],
)
def test_a_new_mixer_reaches_every_stage(heading, name, tmp_path):
    forked(tmp_path, heading)
    code = f"""
import attention, matplotlib.figure, patch, probe, robust, sample, train, view
matplotlib.figure.Figure.savefig = lambda _, path, **__: path.touch()  # most of the time
train.main([*{helpers.TINY}, "--max_iters", "3", "--attention", "{name}", "--dtype", "bfloat16"])
probe.main("--num_samples 20 --fit_samples 30 --layers last --masks diagonal".split())
view.main("--fit_samples 10 --mask diagonal".split())
for stage in (sample, robust, patch, attention):
    stage.main(["--num_samples", "3"])
"""
    done = helpers.script("-E", "-c", code, cwd=tmp_path)
    if name == "recur":
        assert done.stdout.count("recur on demo") == 5 and "no attention weights to read" in done.stderr, done.stderr
    else:
        assert done.returncode == 0 and done.stdout.count(f"{name} on demo") == 6, done.stderr


@pytest.mark.slow
def test_a_new_analysis_is_one_file(trained, tmp_path):
    helpers.copy_checkout(tmp_path)
    (code,) = blocks("A new analysis", "python")
    (tmp_path / "surprise.py").write_text(code, "utf-8")
    runs = [trained, helpers.fit(tmp_path / "other", "--snapshot_interval", 4).folder]
    done = helpers.script("-E", "surprise.py", "--ckpt", *runs, "--snapshots", "--out_dir", "to", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert all((tmp_path / "to" / name).exists() for name in ("surprise_compare.png", "2_other/surprise_snapshots.png"))

    run = checkpoint.load(runs[1])
    strings, labels = judge.draw(run.g, 200, helpers.cfg.random_stream(0, "test"))
    means = []
    for string, tree in zip(strings, labels, strict=True):
        idx = run.vocabulary.pad([string])
        nats = F.cross_entropy(run.gpt(idx)[0, 1:-1], idx[0, 2:], reduction="none")
        means.append(nats[tree.boundaries[1]].mean().item())
    assert helpers.values(tmp_path / "to/2_other/surprise.json", "level")[2] == pytest.approx(np.mean(means), rel=1e-4)
    assert json.loads((tmp_path / "to/2_other/surprise.json").read_text())["step"] == 4
