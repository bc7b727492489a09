import csv
import math
from collections import Counter

import helpers
import numpy as np
import pytest
import torch

import cfg
import exact
import model
import robust
from nanocfg import checkpoint, data, judge, measures
from nanocfg.analysis import ideal
from nanocfg.grammar import families

KINDS = ["terminal", "random_nt", "fixed_nt"]


def accuracies(s, run, who="model"):
    """prefix -> temperature -> accuracy."""
    rows = robust.measure(s, run).rows
    return {kind: helpers.values(rows, "x", who=who, case=kind) for kind in ("none", "clean", "corrupted")}


@pytest.mark.parametrize("repairs", [True, False])
def test_a_model_that_repairs_its_prefix_scores_100(repairs):
    g = cfg.parse(f"S -> {'a ' * 25} | {'b ' * 25}")
    run = helpers.run_of(g, helpers.random_gpt("rot"))

    def generate(prompts, *_):  # go on with the commonest token, or with the last
        tokens = [np.bincount(prompt[1:] or [1]).argmax() if repairs else (prompt[1:] or [1])[-1] for prompt in prompts]
        return [[*prompt, *[t] * (26 - len(prompt)), 0] for prompt, t in zip(prompts, tokens, strict=True)], [
            0.0
        ] * len(prompts)

    run.gpt.generate = generate
    accuracy = accuracies(robust.Settings(num_samples=1000, cut=19, temperatures=(1.0,)), run)
    assert accuracy["none"][1] == accuracy["clean"][1] == 1
    assert accuracy["corrupted"][1] == (1 if repairs else pytest.approx(1 - 0.15 / 2, abs=0.025))


# ----------------------------------------------------------------------------- the ideal predictor


def ideal_rows(g, string):
    """The row after each prefix, from the chart that grows."""
    predictor, cache = ideal.Predictor(g), model.Cache(0)
    logits = [predictor.next_logits(torch.tensor([[token]]), cache) for token in [len(g.columns), *string]]
    return torch.cat(logits).exp().numpy()[:, :-1]


def with_noisy_bags(g):
    """Each token is redrawn with chance 0.15."""
    bags = {}
    for t in g.terminals:
        shown = g.bags[t] if g.bags else {t: 1}
        bags[t] = {token: 0.85 * shown.get(token, 0) + 0.15 / len(g.tokens) for token in g.tokens}
    return cfg.Grammar(g.rules, g.start, bags)


def joint_rows(g, string):
    """P(each prefix, then each token), and 0 once the prefix is impossible."""
    joint = np.zeros((len(string) + 1, len(g.columns)))
    prefix = 1.0
    for i, row in enumerate(exact.next_rows(g, [string])[0]):
        joint[i] = prefix * row
        prefix = joint[i, string[i]] if i < len(string) else 0
    return joint


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("seed", "gamma", "bags"), [(0, 0.1, False), (1, 0.5, True), (2, 1.0, False), (3, 0.0, True)])
def test_ideal_rows_are_the_mixture_of_two_exact_ones(kind, seed, gamma, bags):
    g = helpers.random_layered(seed)
    if bags:
        g = cfg.Grammar(g.rules, g.start, families.bags(g.terminals, "overlap", 6, "rank", 0))
    noisy = with_noisy_bags(g) if kind == "terminal" else data.with_swaps(g, kind)
    rng = np.random.default_rng(seed)
    for string in cfg.sample(g, 2, rng) + (data.perturbed(g, kind, 3, rng) if gamma else []):
        joint = (1 - gamma) * joint_rows(g, string) + gamma * joint_rows(noisy, string)
        found = ideal_rows(data.training_grammar(g, kind, gamma), string)
        assert found == pytest.approx(joint / joint.sum(1, keepdims=True), abs=1e-12)


@pytest.mark.slow
def test_ideal_rows_on_cfg3b():
    g = cfg.load("cfg3b")
    (string,) = data.perturbed(g, "terminal", 1, np.random.default_rng(0))
    found = ideal_rows(data.training_grammar(g, "terminal", 1.0), string)
    assert found == pytest.approx(exact.next_rows(with_noisy_bags(g), [string])[0], abs=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_the_training_grammar_is_that_of_the_batches(kind):
    g = cfg.parse("S -> A B | B B\nA -> a a\nB -> b | a b")
    stream = data.Stream(g, data.Vocabulary.compact(g), 1, 8, perturb=kind, gamma=0.5)
    counts = Counter(tuple(string.tolist()) for string in stream.draw(20_000, np.random.default_rng(0)))
    source = data.training_grammar(g, kind, 0.5)
    for string, count in counts.items():
        p = joint_rows(source, np.array(string))[-1, 0]
        assert count / 20_000 == pytest.approx(p, abs=4 * (p / 20_000) ** 0.5)


def test_ideal_samples_are_drawn_with_their_true_probability():
    g = helpers.random_layered(1)
    source = data.training_grammar(g, "terminal", 0.3)
    run = checkpoint.Run(g, data.Vocabulary.compact(g), ideal.Predictor(source), {}, 0, [])
    samples = judge.complete(run, [np.zeros(0, int)] * 30, judge.length_limit(g), 1.0, np.random.default_rng(0))
    assert samples.ended.all() and len(set(map(len, samples.strings))) > 3  # so rows were dropped on the way
    assert measures.entropy(samples.logp) == pytest.approx(
        [-np.log2(joint_rows(source, x)[-1, 0]) for x in samples.strings], abs=1e-4
    )


def test_ideal_scores_against_a_calculation_by_hand():
    """After one token a, the string is a a a or, with a first token that is wrong, b b b."""
    g = cfg.parse("S -> a a a | b b b")
    s = robust.Settings(num_samples=4000, cut=1, noise=0.4, temperatures=(0.0, 1.0), ideal=True)
    run = helpers.run_of(g, helpers.random_gpt("rot", vocab_size=4))
    run.settings["gamma"] = 0.5
    found = accuracies(s, run, "ideal")
    prompts, _ = robust.prefixes(s, run)
    kept = np.mean(np.array(prompts["clean"]) == prompts["corrupted"])
    right, wrong = 0.925, 0.075
    stays = 0.5 + 0.5 * (right**3 + wrong**3)  # the next two tokens repeat the first
    turns = 0.5 * right * wrong  # both are the other token
    assert [found[kind][0] for kind in found] == [1, 1, kept]
    true = [stays, stays, kept * stays + (1 - kept) * turns]
    assert [found[kind][1] for kind in found] == pytest.approx(true, abs=0.015)


def test_clean_data_gives_no_score_for_prefixes_that_it_rules_out():
    s = robust.Settings(num_samples=200, cut=2, noise=0.4, temperatures=(1.0,), ideal=True)
    run = helpers.run_of(cfg.parse("S -> a a a | b b b"), helpers.random_gpt("rot", vocab_size=4))
    assert accuracies(s, run, "ideal") == {"none": {1: 1}, "clean": {1: 1}, "corrupted": {}}


# --------------------------------------------------------------------------------------- the stage


@pytest.mark.slow
def test_the_stage(trained, tmp_path, capsys):
    helpers.fit(tmp_path / "noisy", "config/robust_cpu.py", "--grammar", trained / "small.cfg")
    flags = f"--num_samples 50 --ideal true --figures svg --out_dir {tmp_path}".split()
    robust.main(["--ckpt", str(trained), str(tmp_path / "noisy"), *flags])
    clean, noisy = sorted(tmp_path.glob("*/robust.json"))
    assert (
        helpers.values(clean, "x", case="clean")[0.1] == helpers.values(clean, "x", case="clean", who="ideal")[1] == 1
    )
    assert helpers.values(noisy, "x", who="training_strings") == {1: pytest.approx(0.92, abs=0.01)}

    # The table and the CSV say what the JSON does.
    cells = [
        helpers.values(path, "x", case="none", who=who)[1] for path in (clean, noisy) for who in ("model", "ideal")
    ]
    rows = csv.DictReader((tmp_path / "robust_runs.csv").read_text("utf-8").splitlines())
    assert [float(row["value"]) for row in rows if (row["case"], row["x"]) == ("none", "1.0") and row["n"]] == cells
    assert f"{100 * cells[3]:.1f} (" in capsys.readouterr().out.split("Runs compared")[1]
    assert "a corrupted prefix" in (tmp_path / "robust_compare.svg").read_text("utf-8")


def test_the_ideal_predictor_needs_levels(tmp_path):
    helpers.fit(tmp_path, "--grammar", helpers.DATA / "dyck.pcfg", "--max_iters", 0)
    assert "needs a layered grammar" in helpers.refusal(robust.main, "--ckpt", tmp_path, "--ideal", "true")


@pytest.mark.slow
def test_robust_accuracy_has_its_true_size():
    """A real GPT that copies its last token with odds of e^(3 / temperature), and ends after 8 tokens."""
    g = cfg.parse(f"S -> {'a ' * 8} | {'b ' * 8}")
    gpt = helpers.random_gpt("abs", vocab_size=4, n_layer=1, n_embd=8, n_head=1, block_size=12)
    gpt.lm_head = torch.nn.Linear(8, 4, bias=False)
    for weight in gpt.parameters():
        weight.data.zero_()
    gpt.transformer.ln_f = torch.nn.Identity()
    gpt.transformer.wte.weight.data[:, :4] = torch.eye(4)
    gpt.transformer.wpe.weight.data[:, 4] = torch.where(torch.arange(12) < 8, -99.0, 99.0)
    gpt.lm_head.weight.data[:] = torch.tensor(
        [[0, 0, 0, 0, 1, 0, 0, 0], [0, 3, 0, 0, 0, 0, 0, 0], [0, 0, 3, 0, 0, 0, 0, 0], [-99] * 4 + [0] * 4]
    )

    s = robust.Settings(num_samples=6000, cut=4, noise=0.3, temperatures=(0.1, 1.0, 2.0))
    found = accuracies(s, helpers.run_of(g, gpt))
    for temperature in s.temperatures:
        copies = 1 / (1 + math.exp(-3 / temperature))
        first = 0.85 * copies + 0.15 * (1 - copies)  # the prefix's last token is wrong with chance noise / 2
        true = {"none": copies**7, "clean": copies**4, "corrupted": first * copies**3}
        assert {kind: found[kind][temperature] for kind in true} == pytest.approx(true, abs=0.02)
