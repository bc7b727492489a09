"""The forms in which strings and rows can be given: each gives the same numbers, or a refusal that names the cause."""

import json

import helpers
import numpy as np
import pytest
import torch

import cfg
import exact
import sample
from nanocfg import judge, measures
from nanocfg.analysis import tables

pytestmark = pytest.mark.usefixtures("no_pixels")
NEST = "S -> 'up' S 'down' [0.25] | 'rest' [0.75]"
TINY = "S -> A B | B A A\nA -> 1 2 | 2 2 1\nB -> 2 1 | 1 2 2"


def forms(g, string, rng):
    """One string in every way that it may be given."""
    tokens = [g.columns[t] for t in string]
    found = [string.tolist(), tuple(string), torch.tensor(string), torch.tensor(string, dtype=torch.int16)]
    found += [string.astype(kind) for kind in (np.uint8, np.uint16, np.int32, np.uint64, float, object)]
    found += [tokens, np.array(tokens), np.array(tokens, object), g.decode(string), str(tokens)]
    if tokens:
        found += [separator.join(tokens) for separator in (",", ", ", "\t", "  ")]
    if tokens and max(map(len, g.tokens)) == 1:
        found += ["".join(tokens), "".join(token + rng.choice(["", " "]) for token in tokens)]
    return found


def some_grammar(seed):
    return [helpers.random_general, helpers.small_layered, lambda _: cfg.parse(NEST)][seed % 3](seed)


@pytest.mark.parametrize("seed", range(9))
def test_every_form_of_a_string_is_the_same_string(seed):
    g, rng = some_grammar(seed), np.random.default_rng(seed)
    for string in [*cfg.sample(g, 3, seed), rng.integers(1, len(g.columns), 4)]:
        given = forms(g, string, rng)
        assert [x.tolist() for x in cfg.encoded(g, given)] == [string.tolist()] * len(given)
        assert cfg.log2p(g, given) == pytest.approx(cfg.log2p(g, [string])[0])


@pytest.mark.parametrize("seed", range(6))
def test_a_scorecard_is_the_same_for_every_form(seed):
    g, rng = some_grammar(seed), np.random.default_rng(seed)
    true = cfg.sample(g, 12, seed)
    samples = [*true, *rng.integers(1, len(g.columns), (4, 3))]
    ended = rng.random(16) < 0.8
    logp = [np.log(0.9 * rows + 0.1 / len(g.columns)) for rows in exact.next_rows(g, true)]

    def results(samples, ended, true, logp):
        card = measures.Scorecard(g)
        errors = card.add_samples(samples, ended)
        card.add_rows(true, logp)
        return tables.plain([errors, card.results()])

    def mixed(strings):
        every = [forms(g, string, rng) for string in strings]
        return [options[rng.integers(len(options))] for options in every]

    expected = results(samples, ended, true, logp)
    assert expected[1]["accuracy"]["0"] == (ended & cfg.valid(g, samples)).mean()
    tensors = [torch.tensor(rows, requires_grad=True) for rows in logp]
    assert results(mixed(samples), ended.astype(int), mixed(true), tensors) == expected
    assert results(mixed(samples), torch.tensor(ended), mixed(true), [x.tolist() for x in logp]) == expected


@pytest.mark.parametrize("odd", [-1, 4, 1.5])
def test_every_call_refuses_an_id_that_is_no_token(odd):
    g = cfg.load("demo")
    run = helpers.run_of(g, helpers.random_gpt("rot"))
    by_grammar = [cfg.valid, cfg.log2p, exact.next_rows, exact.masked_rows, exact.parse, exact.parse_labels]
    by_grammar += [exact.posteriors, exact.substitutions, lambda g, strings: g.decode(strings[0])]
    calls = [lambda strings, call=call: call(g, strings) for call in by_grammar]
    calls += [run.vocabulary.pad, measures.Scorecard(g).add_samples, lambda strings: judge.log_rows(run, strings)]
    calls += [lambda strings: judge.complete(run, strings, 9, 1.0, np.random.default_rng(0))]
    calls += [lambda strings: measures.Scorecard(g).add_rows(strings, [np.zeros((3, 4))])]
    for call in calls:
        with pytest.raises(cfg.GrammarError, match=f"no token has the id {odd}, since they count from 1 to 3"):
            call([np.array([1, odd])])


def test_spaces_between_words_of_single_characters():
    g = cfg.parse("S -> 'a' 'b' '+' '1' '2' '=' 'c'")
    assert cfg.valid(g, ["ab+12=c", "ab + 12 = c", "a b + 1 2 = c", "ab + 13 = c"]).tolist() == [True] * 3 + [False]


def test_text_without_spaces_is_not_called_invalid(tmp_path):
    path = helpers.DATA / "files/text_of_literals.lark"
    lines = ["twice(hop)", "twice(twice(skip))", "hop"]
    (tmp_path / "x").write_text("\n".join(lines))
    assert "put spaces" in helpers.refusal(cfg.main, "check", "--grammar", path, "--input", tmp_path / "x")
    with pytest.raises(cfg.GrammarError, match="put spaces"):
        cfg.valid(cfg.load(path), lines * 2)
    assert cfg.valid(cfg.load(path), ["twice( hop )"] * 5 + ["hophop"]).tolist() == [True] * 5 + [False]


def scored(tmp_path, grammar, lines, *flags):
    (tmp_path / "g").write_text(grammar)
    (tmp_path / "x").write_text("\n".join(lines))
    sample.main(list(map(str, ["--grammar", tmp_path / "g", "--input", tmp_path / "x", "--out_dir", tmp_path, *flags])))
    return json.loads((tmp_path / "sample.json").read_text())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (lambda x, k: f"{x} <eos>", "'<eos>'"),
        (lambda x, k: x.replace(" ", "") + "</s>", "'</s>'"),
        (lambda x, k: f"<s> {x}", "'<s>'"),
        (lambda x, k: x + " <pad>" * (k % 8), "'<pad>'"),
        (lambda x, k: f"{x}\t{1 + k % 2}", "2 columns"),
        (lambda x, k: f"{x},{k % 2 == 0}", "2 columns"),
        (lambda x, k: f"{x} {k % 2 == 0}", "end with a symbol"),
        (lambda x, k: f"{k}: {x}", "begin with a symbol"),
        (lambda x, k: json.dumps({"id": k, "tokens": x.split()}), "JSON records"),
    ],
)
def test_samples_in_a_foreign_shape_are_refused_alike(line, cause, tmp_path):
    g = cfg.parse(TINY)
    lines = [line(g.decode(x), k) for k, x in enumerate(cfg.sample(g, 16))]
    assert cause in helpers.refusal(lambda _: scored(tmp_path, TINY, lines))
    with pytest.raises(cfg.GrammarError, match=cause):
        measures.Scorecard(g).add_samples(lines)


def test_ids_that_keep_eos_are_refused_and_a_few_strays_are_errors(tmp_path):
    g = cfg.parse(TINY)
    strings = cfg.sample(g, 10)
    with pytest.raises(cfg.GrammarError, match="10 of 10 samples have the id 0"):
        measures.Scorecard(g).add_samples([np.append(x, 0) for x in strings])
    lines = [g.decode(x) + " <s>" * (k < 3) for k, x in enumerate(strings)]
    assert scored(tmp_path, TINY, lines)["accuracy"] == {"0": 0.7}
    assert "docs/models.md" in helpers.refusal(
        lambda _: scored(tmp_path, TINY, ["number of parameters", *lines, "-" * 15])
    )


def test_rows_that_are_not_what_they_are_said_to_be(tmp_path):
    g = cfg.parse(NEST)
    lines = ["rest", "up rest down", "up up rest down down"]
    probs = [0.9 * rows + 0.025 for rows in exact.next_rows(g, lines)]
    right = np.array([np.pad(p, ((0, 6 - len(p)), (0, 0)), constant_values=0.25) for p in probs])
    left = np.array([np.roll(rows, 6 - len(p), 0) for rows, p in zip(right, probs, strict=True)])

    def from_file(**arrays):
        np.savez(tmp_path / "rows.npz", columns=g.columns, **arrays)
        return scored(tmp_path, NEST, lines, "--whose", "grammar", "--probs", tmp_path / "rows.npz")["kl"]

    kls = [
        np.mean([sum(p * np.log(p / (0.9 * p + 0.025)) for p in row if p) for row in x])
        for x in exact.next_rows(g, lines)
    ]
    assert from_file(probs=right) == pytest.approx(np.mean(kls))
    assert "pad on the right" in helpers.refusal(lambda _: from_file(probs=left))
    assert "pad on the right" in helpers.refusal(lambda _: from_file(logits=np.log(left)))
    assert "as `probs`" in helpers.refusal(lambda _: from_file(logits=np.concatenate(probs)))

    logp = [np.log(p) for p in probs]
    for rows, cause in (
        (probs, "log of probabilities"),
        ([x + 3 for x in logp], "log_softmax of logits"),
        ([x - 90 for x in logp], "log_softmax of logits"),
        ([x * np.nan for x in logp], "no natural-log probabilities"),
        ([np.log(rows[: len(p)]) for rows, p in zip(left, probs, strict=True)], "pad on the right"),
        (np.log(right), "without padding"),
    ):
        with pytest.raises(cfg.GrammarError, match=cause):
            measures.Scorecard(g).add_rows(lines, rows)
