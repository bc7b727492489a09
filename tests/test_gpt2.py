import pytest
import torch
import transformers

import cfg
import checkpoint
import gpt2
import train

import helpers


def test_terminals_become_gpt2_tokens():
    assert gpt2.vocabulary(cfg.load("demo")).ids == (50256, 16, 17, 18)
    assert gpt2.encoding().encode("Hello world") == [15496, 995]
    with pytest.raises(ValueError, match="'cfg3f' is 3 GPT-2 tokens"):
        gpt2.vocabulary(cfg.parse("S -> 'a' | 'cfg3f'"))


def test_gpt2_weights_give_equal_logits_and_start_a_run(tmp_path, monkeypatch):
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=96, initializer_range=0.3)
    ).eval()
    theirs.save_pretrained(tmp_path / "hf")
    ours, x = gpt2.pretrained(str(tmp_path / "hf")), torch.randint(50257, (2, 20))
    torch.testing.assert_close(ours(x), theirs(x).logits, atol=1e-4, rtol=0)
    monkeypatch.setattr(gpt2, "pretrained", lambda _: ours)
    flags = (
        "--init_from gpt2 --block_size 80 --max_iters 1 --batch_size 2 --eval_samples 2 --learning_rate 0 --muon_rate 0"
    )
    train.main([*flags.split(), "--out_dir", str(tmp_path)])
    run = checkpoint.load(tmp_path)
    torch.testing.assert_close(run.gpt(x), theirs(x).logits, atol=1e-4, rtol=0)
    assert run.vocabulary.bos == 50256 and run.log[0]["kl"] > 5


@pytest.mark.parametrize(("attention", "fraction"), [("abs", 1), ("rot", 0.25), ("rot", 0.7), ("rot", 1)])
@pytest.mark.parametrize(("bias", "activation"), [(True, "gelu_new"), (False, "relu2")])
def test_export(attention, fraction, bias, activation, tmp_path):
    gpt = helpers.random_gpt(attention, rotary_fraction=fraction, bias=bias, activation=activation)
    checkpoint.save(helpers.run_of(cfg.load("demo"), gpt), tmp_path / "ckpt.pt")
    gpt2.main(["--ckpt", str(tmp_path)])
    theirs, x = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), torch.randint(5, (2, 24))
    assert theirs.config.model_type == {"abs": "gpt2", "rot": "gpt_neox"}[attention]
    torch.testing.assert_close(theirs(x).logits, gpt(x))


@pytest.mark.parametrize("attention", ["abs", "rot"])
def test_export_of_untied_embeddings(attention, tmp_path):
    gpt = helpers.random_gpt(attention, tied=False)
    checkpoint.save(helpers.run_of(cfg.load("demo"), gpt), tmp_path / "ckpt.pt")
    gpt2.main(["--ckpt", str(tmp_path)])
    theirs, x = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), torch.randint(5, (2, 24))
    torch.testing.assert_close(theirs(x).logits, gpt(x))


@pytest.mark.parametrize(("attention", "canon", "cause"), [("rot", "A", "Canon"), ("rel", "", "rel attention")])
def test_what_has_no_equivalent_is_refused(attention, canon, cause, tmp_path):
    checkpoint.save(helpers.run_of(cfg.load("demo"), helpers.random_gpt(attention, canon=canon)), tmp_path / "ckpt.pt")
    assert cause in helpers.refusal(gpt2.main, "--ckpt", tmp_path) and not (tmp_path / "hf").exists()
