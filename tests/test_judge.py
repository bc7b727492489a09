"""The scores of the log, on models whose probabilities are known."""

import math

import helpers
import pytest
import torch

import cfg
from nanocfg import checkpoint, data, judge, measures

RARE = "S -> 'a' 'b' [0.6] | 'b' 'a' [0.3999] | 'a' 'a' 'b' [0.0001]"


def guessing(g, **settings):
    """A run that gives EOS, BOS and each token the same chance."""
    gpt = helpers.random_gpt("rot", vocab_size=len(g.columns) + 1, n_layer=1)
    gpt.lm_head.weight.data.zero_()
    return checkpoint.Run(g, data.Vocabulary.compact(g), gpt, {"seed": 0, **settings}, 0, [])


def test_the_scores_of_a_model_that_guesses():
    g = cfg.parse("S -> A B\nA -> C C\nB -> D C\nC -> a a | b b\nD -> a b")
    scores = judge.evaluator(guessing(g), 20, 0)()
    floor = 3 * math.log(2) / 9  # three of the nine predictions are of a coin
    expected = {"loss": math.log(4), "floor": floor, "kl": math.log(4) - floor, "accuracy": 0}
    expected |= {"kl_2": math.log(4), "kl_3": math.log(2)}  # D follows A for sure; a coin follows the first C, and D
    assert scores == pytest.approx(expected)


def test_kl_by_level_is_the_same_in_the_log_and_in_sample():
    run = helpers.run_of(cfg.load("demo"), helpers.random_gpt("rot"))
    strings, trees = cfg.sample_trees(run.g, 5, cfg.random_stream(0, "evaluate"))
    card = measures.Scorecard(run.g)
    card.add_rows(strings, judge.log_rows(run, strings), trees.labels(run.g).split(trees.lengths))
    expected = {f"kl_{level}": x["mean"] for level, x in card.results()["kl_by_level"].items() if level.isdigit()}
    scores = judge.evaluator(run, 5, 0)()
    assert {key: x for key, x in scores.items() if key.startswith("kl_")} == pytest.approx(expected)


def test_accuracy_is_the_chance_of_a_valid_string():
    scores = judge.evaluator(guessing(cfg.parse("S -> a | b")), 2000, 0)()
    assert scores["accuracy"] == pytest.approx(2 / 4 * 1 / 4, abs=0.025)


@pytest.mark.slow
def test_where_one_rare_string_is_all_that_can_be_held_out(capsys):
    scores = judge.evaluator(guessing(cfg.parse(RARE), train_strings=100), 500, 0)()
    assert "covers 99.99% of draws; different strings held out: 1\n" in capsys.readouterr().err

    # A model could give that string everything. Accuracy is on all 500 samples, however few strings are held out.
    assert scores.pop("accuracy") == pytest.approx(2 / 4**3 + 1 / 4**4, abs=0.025)
    assert scores == pytest.approx({"loss": math.log(4), "floor": 0, "grammar_loss": -math.log(0.0001) / 4}, abs=1e-6)


def test_the_floor_is_that_of_the_strings_outside_the_training_set():
    run = guessing(cfg.parse("S -> a | b | c | d | e"))
    run.corpus = [run.g.encode(x) for x in "ab"]
    scores = judge.evaluator(run, 50, 0)()
    assert (scores["floor"], scores["grammar_loss"]) == pytest.approx((math.log(3) / 2, math.log(5) / 2))


def test_batches_grow_with_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("H100", (), {"total_memory": 80e9}))
    row = 8 * 12 * 768 * 512  # the paper's model's keys and values
    assert judge.at_once(row, torch.device("cuda")) > 500 and judge.at_once(row, torch.device("cuda"), 100) == 2
