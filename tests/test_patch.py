"""Patching and masked tokens, against enumeration and against models whose answers are known."""

import csv
import json

import helpers
import numpy as np
import pytest
import torch

import cfg
import exact
import patch
from nanocfg import checkpoint, data, judge
from nanocfg.training import own_model

# The first subtree's symbol shows only in its first token, and decides the token after it.
CARRY = cfg.parse("S -> A X | B Y\nA -> a p q | a q q\nB -> b p q | b q q\nX -> x\nY -> y")


class Carrier(torch.nn.Module):
    """Layer 1 copies the first token to the subtree's last, and the output reads only that. Its rows are exact."""

    def __init__(self, config):
        super().__init__()
        self.size = config.vocab_size
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def states(self, idx):
        x = torch.nn.functional.one_hot(idx, self.size).float()
        yield x
        x = x.clone()
        x[:, 3:4] = x[:, 1:2]
        yield x

    def forward(self, idx):
        *_, x = self.states(idx)
        logits = torch.zeros_like(x)
        for seen, next_token in (("a", CARRY.ids["x"]), ("b", CARRY.ids["y"]), ("x", 0), ("y", 0)):
            logits[..., next_token] += 40 * x[..., CARRY.ids[seen]]
        return logits


def own_run(g, cls):
    v = data.Vocabulary.compact(g)
    config = own_model.Config(v.size, 200, 1, 1, v.size)
    return checkpoint.Run(g, v, own_model.Wrapper(cls, config, "test.py:Net"), {}, 0, [])


def by_layer(rows, measure, place, **wanted):
    return list(helpers.values(rows, "layer", measure=measure, case=place, **wanted).values())


def test_patching_finds_where_a_known_model_keeps_the_symbol():
    rows = patch.measure(patch.Settings(num_samples=20), own_run(CARRY, Carrier))
    expected = {"last token": [0, 1], "last two": [0, 1], "the rest": [1, 0], "all of it": [1, 1]}
    assert np.isnan(by_layer(rows, "moved", "before it")).all()  # nothing stands before these subtrees
    for place, moved in expected.items():
        assert by_layer(rows, "moved", place) == pytest.approx(moved, abs=1e-6)
        assert by_layer(rows, "added_kl", place) == pytest.approx([0, 0], abs=1e-6)


def test_a_model_that_leans_on_the_wrong_token_shows_added_kl():
    class Leaning(Carrier):
        def forward(self, idx):
            *_, x = self.states(idx)
            logits = super().forward(idx)
            logits[:, 3:4] *= x[:, 2:3, [CARRY.ids["p"]]]  # it gives up unless the second token is p
            return logits

    run = own_run(CARRY, Leaning)
    pairs = [p for p in patch.minimal_pairs(CARRY, 2, 40, True) if p.receiver[1] == CARRY.ids["p"]]
    rows = patch.scores(patch.tally(run, patch.trials(CARRY, pairs, 1), True), True)
    added = {place: by_layer(rows, "added_kl", place) for place in patch.PLACES}
    assert added["last two"][1] == pytest.approx(np.log(run.vocabulary.size), abs=1e-5) and added["last token"][1] == 0


@pytest.mark.parametrize("same", [True, False])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_pairs_and_their_rows_against_enumeration(seed, same, trained):
    g = helpers.small_layered(seed) if seed else checkpoint.load(trained).g
    language = helpers.language(g)
    pairs = [pair for level in range(2, g.levels) for pair in patch.minimal_pairs(g, level, 8, same, seed)]
    assert pairs or seed
    for pair, receiver, donor, receiver_rows, donor_rows in patch.trials(g, pairs, 4):
        start, end = pair.start, len(pair.donor)
        assert (receiver[:start] == donor[:start]).all() and (receiver[end:] == donor[end:]).all()
        assert (receiver != donor).any() and (pair.symbols[0] == pair.symbols[1]) == same
        for string, symbol, rows in zip((receiver, donor), pair.symbols, (receiver_rows, donor_rows), strict=True):
            subtree = cfg.Grammar(g.rules, symbol)
            assert cfg.valid(subtree, [subtree.encode(g.decode(string[start:end]))])[0]
            assert rows == pytest.approx(np.array(helpers.rows_from(language, tuple(string), len(g.columns)))[end:])


@pytest.mark.parametrize("variant", helpers.VARIANTS)
def test_all_of_the_donors_states_give_the_donors_logits(variant):
    gpt = helpers.random_gpt(variant, canon="AC")
    receiver, donor = torch.randint(4, (2, 3, 9))
    seen = []
    with torch.no_grad():
        assert torch.equal(gpt.edited(donor, lambda _, x: seen.append(x)), gpt(donor))
        for target, state in enumerate(seen):
            logits = gpt.edited(receiver, lambda layer, x: state if layer == target else None)  # noqa: B023
            torch.testing.assert_close(logits, gpt(donor))


class InPlace(torch.nn.Module):
    """Each layer adds to the stream in place, from the running mean of the positions so far."""

    def __init__(self, config):
        super().__init__()
        self.embed = torch.nn.Embedding(config.vocab_size, 8)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))
        self.head = torch.nn.Linear(8, config.vocab_size)

    def update(self, layer, x):
        return self.layers[layer](x.cumsum(-2) / torch.arange(1, x.size(-2) + 1)[:, None]).tanh()

    def states(self, idx):
        x = self.embed(idx)
        yield x
        for layer in range(2):
            x += self.update(layer, x)
            yield x

    def forward(self, idx):
        *_, x = self.states(idx)
        return self.head(x)


@torch.no_grad()
def test_a_model_that_adds_in_place_against_patching_by_hand():
    torch.manual_seed(0)
    run = own_run(CARRY, InPlace)
    net = run.gpt.net
    patch.check(patch.Settings(), run)
    some = patch.trials(CARRY, patch.minimal_pairs(CARRY, 2, 6, False), 3)

    def by_hand(trial, target, tokens):
        ours, theirs = (net.embed(torch.tensor([run.vocabulary.bos, *x])) for x in (trial.receiver, trial.donor))
        for layer in range(3):
            if layer == target:
                ours[tokens] = theirs[tokens]
            if layer < 2:
                ours, theirs = ours + net.update(layer, ours), theirs + net.update(layer, theirs)
        return net.head(ours).softmax(-1)[3:, :-1].numpy()  # the subtree is tokens 1 to 3

    found = {
        place: by_layer(patch.scores(patch.tally(run, some, False), False), "moved", place) for place in patch.PLACES
    }
    ways = [trial.donor_rows - trial.receiver_rows for trial in some]
    for place, tokens in (("last token", [3]), ("the rest", [1]), ("all of it", [1, 2, 3])):
        for layer in range(3):
            moves = [by_hand(trial, layer, tokens) - by_hand(trial, layer, []) for trial in some]
            share = (np.concatenate(moves) * np.concatenate(ways)).sum() / (np.concatenate(ways) ** 2).sum()
            assert found[place][layer] == pytest.approx(share, abs=1e-7)
    assert np.abs(np.diff(found["last token"])).min() > 1e-5


@pytest.mark.slow
def test_a_model_with_no_twin_and_no_embeddings(tmp_path, capsys, monkeypatch):
    class Loaded(InPlace):
        def __init__(self, config):
            super().__init__(config)
            self.fixed = torch.nn.Parameter(torch.arange(100.0).sin().view(10, 10))  # as if read from a file

        def states(self, idx):
            *_, x = super().states(idx)
            yield x

    monkeypatch.setattr(checkpoint, "load", lambda *_, **__: own_run(CARRY, Loaded))
    with pytest.warns(UserWarning, match="layer 0 of Net depends on earlier tokens"):
        patch.main(["--num_samples", "5", "--out_dir", str(tmp_path), "--figures", "svg"])
    assert capsys.readouterr().err.count("no untrained twin") == 1
    for kind in ("txt", "csv", "svg"):
        assert "untrained" not in (tmp_path / f"patch.{kind}").read_text(encoding="utf-8")


@pytest.mark.slow
def test_several_runs_and_their_tidy_table(trained, tmp_path, capsys):
    flags = ["--ckpt", trained / "snapshots/step200.pt", trained, "--num_samples", 10, "--out_dir", tmp_path]
    assert "no level 4" in helpers.refusal(patch.main, *flags, "--levels", 3, 4) and not list(tmp_path.iterdir())
    patch.main(list(map(str, flags)))
    (last,) = tmp_path.glob("2_*/patch.json")
    moved = by_layer(last, "moved", "last token", level=3)
    wanted = {"step": "400", "who": "model", "measure": "moved", "level": "3", "case": "last token"}
    with open(tmp_path / "patch_runs.csv", encoding="utf-8") as file:
        assert [float(row["value"]) for row in csv.DictReader(file) if wanted.items() <= row.items()] == moved
    assert (
        f"{max(moved):.2f} ±" in capsys.readouterr().out.split("compared")[1]
        and (tmp_path / "patch_compare.png").exists()
    )


@pytest.mark.slow
def test_the_commands(trained, tmp_path, capsys):
    patch.main(["--ckpt", str(trained), "--num_samples", "30", "--out_dir", str(tmp_path)])
    path = tmp_path / "patch.json"
    ours, twin = (by_layer(path, "moved", "all of it", level=3, who=who)[0] for who in ("model", "untrained"))
    assert ours > 0.9 > 0.2 > twin and by_layer(path, "moved", "before it", level=3) == [0, 0, 0]
    assert (tmp_path / "patch.png").exists() and "nan" not in capsys.readouterr().out


def test_without_levels_and_with_other_models(tmp_path):
    helpers.fit(tmp_path, "--grammar", "parentheses", "--model", "examples/lstm.py:LSTM")
    patch.main(["--ckpt", str(tmp_path), "--num_samples", "5"])
    assert ",added_kl," in (tmp_path / "patch.csv").read_text()

    class Bypassing(Carrier):
        def states(self, idx):
            return (x.clone() for x in super().states(idx))

        def forward(self, idx):
            return list(self.states(idx))[-1]

    with pytest.raises(ValueError, match="state 0 .* does not decide"):
        patch.check(patch.Settings(), own_run(CARRY, Bypassing))


@pytest.mark.parametrize("bags", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        cfg.to_text(helpers.small_layered(1)),
        "S -> a S b [1] | S c [1] | a [1] | ε [3]",
        "S -> A B [1] | a [2]\nA -> S [1] | b a [1]\nB -> S b [1] | b [1] | a S a [1]",
        *(cfg.to_text(helpers.random_general(seed)) for seed in (1, 4)),
    ],
)
def test_masked_tokens_against_enumeration(text, bags):
    g = cfg.parse(text)
    if bags:
        g = cfg.Grammar(g.rules, bags={t: {"u": 1 + k, "v": 2} for k, t in enumerate(g.terminals)})
    rng = np.random.default_rng(0)
    strings = [np.where(rng.random(len(x)) < 0.3, 0, x) for x in cfg.sample(g, 30) if len(x) < 16]
    assert sum((x == 0).sum() > 1 for x in strings)
    for string, rows in zip(strings, exact.masked_rows(g, strings), strict=True):
        places = np.flatnonzero(string == 0)
        fillings = [1 + np.array(filling, int) for filling in np.ndindex(*[len(g.tokens)] * len(places))]
        filled = np.tile(string, (len(fillings), 1))
        filled[:, places] = fillings
        p = 2 ** cfg.log2p(g, list(filled))
        expected = [np.bincount(filled[:, i], p / p.sum(), len(g.columns)) for i in places]
        assert rows.ravel() == pytest.approx(np.ravel(expected), abs=1e-9)


def test_the_masked_command(tmp_path, capsys):
    (tmp_path / "g").write_text("S -> a b [3] | a c [1] | b b [4]")
    (tmp_path / "x").write_text("a <mask>\n<mask> a")
    exact.main(["masked", "--grammar", str(tmp_path / "g"), "--input", str(tmp_path / "x")])
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert (
        first["positions"] == [2]
        and first["probs"][0] == pytest.approx([0, 0, 0.75, 0.25])
        and not any(second["probs"][0])
    )


def test_an_encoder_that_guesses_has_the_kl_of_guessing(tmp_path):
    run = helpers.fit(tmp_path, "--objective", "masked", "--exact_targets", "false", "--eval_samples", 4)
    assert run.log[-1]["kl"] > 0.5
    run.gpt.lm_head.weight.data.zero_()
    scores = judge.masked_scorer(run, 20, 0)()
    assert scores["kl"] + scores["masked_floor"] == pytest.approx(np.log(run.vocabulary.size), abs=1e-5)
