"""Embeddings of the last few tokens, and the square root on each position's loss."""

import json
import math
import shutil

import pytest
import torch

import cfg
import checkpoint
import configurator
import data
import gpt2
import judge
import model
import report
import train

import helpers
from helpers import fit


def gpt_with_grams(**options):
    torch.manual_seed(0)
    gpt = model.GPT(model.GPTConfig(block_size=12, n_layer=1, n_head=2, n_embd=16, grams=3, **options)).eval()
    for weight in gpt.transformer.grams.parameters():
        torch.nn.init.normal_(weight)
    return gpt


def test_grams_start_as_the_model_without_them():
    idx = torch.randint(5, (2, 9))
    logits = []
    for grams in (1, 4):
        torch.manual_seed(0)
        logits.append(model.GPT(model.GPTConfig(n_layer=1, n_head=2, n_embd=16, grams=grams))(idx))
    assert torch.equal(*logits)


def test_each_run_of_tokens_has_its_own_row():
    gpt = gpt_with_grams(attention="rot")
    pairs, triples = gpt.transformer.grams.parameters()
    tokens = [4, 1, 3, 3, 2]
    embedded = next(gpt.states(torch.tensor([tokens])))[0]
    padded = [0, 0, *tokens]
    for t, found in enumerate(embedded):
        a, b, c = padded[t : t + 3]
        torch.testing.assert_close(
            found, gpt.transformer.wte.weight[c] + pairs[5 * c + b] + triples[25 * c + 5 * b + a]
        )


def test_cached_generation_has_the_probabilities_of_a_whole_pass():
    gpt = gpt_with_grams(attention="rot", canon="AC")
    prompts = [[4], [4, 1, 2, 3]] * 10
    rows, logp = gpt.generate(prompts, 30, stop=[0], generator=torch.Generator().manual_seed(0))
    assert min(map(len, rows)) < 12 < max(map(len, rows))  # rows are dropped, and the context moves on
    for prompt, row, found in zip(prompts, rows, logp, strict=True):
        whole = gpt.logits(torch.tensor([row]))[0].log_softmax(-1)
        assert found == pytest.approx(sum(whole[t - 1, row[t]].item() for t in range(len(prompt), len(row))), abs=1e-3)


def test_root_loss_is_the_formula_and_is_flat_at_the_truth():
    g = cfg.load("demo")
    vocabulary = data.Vocabulary.compact(g)
    columns = torch.tensor(vocabulary.ids)
    batch = data.Stream(g, vocabulary, 4, 200, packed=False, exact_targets=True).make(0)[0]

    even = torch.zeros(*batch.x.shape, vocabulary.size)
    kls = [sum(p * math.log(p * vocabulary.size) for p in row if p) for row in batch.rows.flatten(0, 1).tolist()]
    assert batch.root_loss(even, columns).item() == pytest.approx(sum(math.sqrt(kl + 0.001) for kl in kls), rel=1e-5)

    truth = torch.full_like(even, -40.0)
    truth[..., columns] = batch.rows.log().clamp(min=-40)
    batch.root_loss(truth.requires_grad_(), columns).backward()
    assert truth.grad.abs().max() < 1e-4


def test_root_loss_changes_the_step_but_not_what_is_logged(tmp_path):
    plain = fit(tmp_path / "plain", "--max_iters", 1)
    root = fit(tmp_path / "root", "--max_iters", 1, "--root_loss", "true")
    assert root.log[0]["train_loss"] == plain.log[0]["train_loss"]
    assert not torch.equal(root.gpt.transformer.h[0].mlp.c_fc.weight, plain.gpt.transformer.h[0].mlp.c_fc.weight)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--root_loss true --packed true", "--packed false"),
        ("--root_loss true --train_strings 10", "--exact_targets true"),
        ("--grams 8", "lower grams"),
        ("--grams 0", "grams"),
    ],
)
def test_refusals(flags, cause, tmp_path):
    assert cause in helpers.refusal(train.main, *helpers.TINY, "--out_dir", tmp_path, *flags.split())


def test_grams_go_on_to_the_same_tokens_only_and_are_not_exported(tmp_path):
    run = fit(tmp_path / "a", "--grams", 3)
    child = train.Settings(init_from=str(tmp_path / "a"))
    torch.testing.assert_close(train.new_run(child, cfg.load("cfg3b")).gpt.state_dict(), run.gpt.state_dict())
    with pytest.raises(configurator.Mistake, match="other tokens"):
        train.new_run(child, cfg.parse("S -> 'a' 'b' 'c'"))
    with pytest.raises(configurator.Mistake, match="no grams"):
        gpt2.convert(run.gpt, run.vocabulary)


def test_a_run_with_no_record_of_either_is_a_seed_of_todays_default(tmp_path):
    old, new = fit(tmp_path / "old"), fit(tmp_path / "new", "--seed", 1)
    del old.settings["grams"], old.settings["root_loss"]
    groups = report.groups([old, new, fit(tmp_path / "grams", "--grams", 2)])
    assert [(group.members, group.settings) for group in groups] == [([0, 1], {"grams": 1}), ([2], {"grams": 2})]


def test_a_format_3_checkpoint_opens_whole_and_resumes(tmp_path):
    shutil.copy(helpers.DATA / "format3.pt", tmp_path / "ckpt.pt")
    old = checkpoint.load(tmp_path)
    rows = judge.log_rows(old, [old.g.encode("3 1 2")])[0]
    assert rows.ravel() == pytest.approx(json.loads((helpers.DATA / "format3.json").read_text()), abs=1e-5)
    assert fit(tmp_path, "--grams", 3, "--n_embd", 8, "--max_iters", 6).log[0] == old.log[0]
    assert torch.load(tmp_path / "ckpt.pt")["format"] == 3
