import json
import re
import weakref
import zlib

import helpers
import numpy as np
import pytest
import torch

import attention
import cfg
import model
import probe
import robust
import sample
import train
from nanocfg import checkpoint, judge
from nanocfg.analysis import states, tables

QUICK = "--num_samples 40 --fit_samples 60 --masks diagonal"


def stage(ckpt, folder, *flags):
    probe.main(["--ckpt", str(ckpt), "--out_dir", str(folder), *" ".join(flags).split()])
    return tables.read_rows(folder / "probe.json")


def drawing(g):
    return lambda n, purpose, index: judge.draw(g, n, cfg.random_stream(0, purpose, index))


def test_tally():
    s, b = np.array([[5, 5, 6, 6]]), np.array([[0, 1, 0, 1]], bool)
    ancestor = np.array([[5, 6, 6, 6]])
    hits, chances = probe.tally(s, b, ancestor, np.array([[True, True, True, False]]), ancestor * 0 + 7)[..., 0]
    assert dict(zip(probe.OF_LEVELS, hits / chances, strict=True)) == {
        "ancestor": 3 / 4,
        "ancestor_at_boundary": 0,
        "fitted_everywhere": 1 / 2,
        "boundary": 1 / 4,
        "precision": 1 / 3,
        "recall": 1 / 2,
    }


def test_the_baselines_of_a_known_grammar():
    """The first token says nothing of its ancestor, and the second says all."""
    g = cfg.parse("S -> A [3] | B [1]\nA -> x a\nB -> x b")
    test = judge.draw(g, 200, np.random.default_rng(0))
    share = np.mean([x[1] == g.ids["a"] for x in test.strings])
    rows = probe.baselines(probe.by_level(g), test, drawing(g))
    found = [row.value for row in tables.pick(rows, measure="ancestor")]
    assert found == pytest.approx([share, 1, (1 + share) / 2])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layers 3", "from 0 to 2"),
        ("--target beleif", "one of tree, symbols, belief, ending"),
        ("--target belief --masks full", "no --masks"),
        ("--batch_size 8", "add --solver adamw"),
        ("--max_iters 3001", "add --solver adamw"),
        ("--solver adamw --fit_samples 20", "--fit_samples is a setting of --solver lbfgs"),
    ],
)
def test_refusals_write_nothing(flags, cause, tmp_path):
    path = helpers.DATA / "pinned/rot.pt"
    depth = checkpoint.load(path).gpt.config.n_layer
    flags, cause = flags.replace("layers 3", f"layers {depth + 1}"), cause.replace("to 2", f"to {depth}")
    assert cause in helpers.refusal(probe.main, "--ckpt", path, "--out_dir", tmp_path, *flags.split())
    assert not list(tmp_path.iterdir())


# --------------------------------------------------------------------------------------- the stage


@pytest.mark.slow
def test_the_stage(trained, tmp_path, capsys):
    flags = "--masks full diagonal --snapshots true --num_samples 200 --fit_samples 1000 --figures pdf"
    r = stage(trained, tmp_path, flags, f"--save {tmp_path}/s.npz")
    top = {"measure": "ancestor", "level": 2, "layer": [2, None], "case": ["full", None]}
    found = helpers.values(r, "who", who=["model", "untrained", "margin", "ceiling"], **top)
    ours, twin = found["model"], found["untrained"]
    # The test strings are most of this small language, and no probe is fitted on them.
    assert ours == pytest.approx(found["ceiling"], abs=0.07) and found["margin"] == pytest.approx(ours - twin)

    # The screen and the tables hold those figures.
    out, err = capsys.readouterr()
    assert len(out.splitlines()) < 24 and f"{100 * ours:.1f} ± " in out and "needs about" in err
    assert f"{100 * twin:.1f} ± " in (tmp_path / "probe.txt").read_text(encoding="utf-8")
    by_tokens = helpers.values(r, "tokens", who="snapshot", **top)
    tokens = checkpoint.load(trained).tokens
    assert list(by_tokens) == pytest.approx([0, tokens / 2, tokens], abs=1)
    assert (by_tokens[0], by_tokens[tokens]) == (twin, ours)
    assert {path.stem for path in tmp_path.glob("*.pdf")} == {"probe", "probe_margin", "probe_snapshots"}

    saved, run = np.load(tmp_path / "s.npz"), checkpoint.load(trained)
    last = saved["tokens"][-saved["lengths"][-1] :]
    hidden = run.gpt.hidden(run.vocabulary.pad([last]), [2])[0, 0, 1:-1].detach()
    np.testing.assert_allclose(saved["hidden"][-len(last) :, 0], hidden, atol=1e-5)
    assert (saved["ancestors"][:, -1] == saved["tokens"]).all()


@pytest.mark.slow
def test_the_learned_probe_reads_what_the_solved_one_does(trained):
    run = checkpoint.load(trained)
    test = judge.draw(run.g, 200, np.random.default_rng(0))
    settings = (
        probe.Settings(fit_samples=500, masks=("diagonal",)),
        probe.Settings(
            solver="adamw", masks=("diagonal",), max_iters=300, batch_size=16, learning_rate=0.03, whiten=True
        ),
    )
    solved, learned = (
        probe.probed(s, probe.by_level(run.g), states.of_run(run), [2], test, drawing(run.g), "model") for s in settings
    )
    for key in ("ancestor", "ancestor_at_boundary", "boundary"):
        assert helpers.values(learned, "level", measure=key) == pytest.approx(
            helpers.values(solved, "level", measure=key), abs=0.03
        )


@pytest.mark.slow
def test_one_layers_states_are_freed_before_the_next_pass(trained, monkeypatch):
    run = checkpoint.load(trained)
    test = judge.draw(run.g, 20, np.random.default_rng(0))
    arguments = (
        probe.Settings(fit_samples=60, masks=("diagonal",)),
        probe.by_level(run.g),
        states.of_run(run),
        [1, 2],
        test,
        drawing(run.g),
        "model",
    )
    together = probe.probed(*arguments)
    held, unpadded = [], states.end_to_end

    def watching(*arguments):
        assert not any(kept() is not None for kept in held)
        found = unpadded(*arguments)
        held.extend(map(weakref.ref, found.values()))
        return found

    monkeypatch.setattr(states, "KEPT", 1)
    monkeypatch.setattr(states, "end_to_end", watching)
    assert tables.plain(probe.probed(*arguments)) == tables.plain(together) and len(held) == 2


def test_the_papers_size_needs_under_12_gb():
    with torch.device("meta"):
        gpt = model.GPT(model.GPTConfig(block_size=512, n_layer=12, n_head=12, n_embd=768))
    run = helpers.run_of(cfg.load("cfg3f"), gpt)
    run.batch_mb = 4000  # the default on a card of 16 GB
    assert probe.memory(probe.Settings(masks=("full",)), run, 2) / 1e9 == pytest.approx(11.3, abs=0.3)


@pytest.mark.slow
def test_an_encoder_is_probed_and_refused_elsewhere(trained, tmp_path, capsys):
    train.main(["config/encoder.py", *helpers.TINY, "--max_iters", "1", "--out_dir", str(tmp_path)])
    probe.main(["--ckpt", str(tmp_path), str(trained), "--out_dir", str(tmp_path), "--layers", "last", *QUICK.split()])
    out = capsys.readouterr().out
    assert "At masked tokens its KL is" in out and "encoder on demo" in out.split("Runs compared")[1]
    for other in (sample, attention, robust):
        assert "masked encoder" in helpers.refusal(other.main, "--ckpt", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--grammar parentheses --block_size 16", "--bags overlap"])
def test_every_stage_takes_grammars_without_levels_or_with_bags(flags, tmp_path):
    train.main([*helpers.TINY, "--max_iters", "30", "--out_dir", str(tmp_path), *flags.split()])
    for module, more in ((sample, []), (probe, ["--fit_samples", "40", "--layers", "last"]), (attention, [])):
        module.main(["--ckpt", str(tmp_path), "--num_samples", "30", *more])
        assert json.loads((tmp_path / f"{module.__name__}.json").read_text())["step"] == 30


# ---------------------------------------------------------------------------- other people's models

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.n_embd)
        self.rnn = nn.GRU(config.n_embd, config.n_embd, batch_first=True)
        self.head = nn.Linear(config.n_embd, config.vocab_size)

    def states(self, idx):
        x = self.embed(idx)
        yield x
        x = x + self.rnn(x.clone())[0]
        yield x

    def forward(self, idx):
        return self.head(list(self.states(idx))[-1])
"""


def own(folder, old="", new=""):
    """The results for that class, with one change to its text."""
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(NET.replace(old, new))
    helpers.fit(folder, "--model", f"{folder}/net.py:Net", "--max_iters", 1)
    return stage(folder, folder, QUICK, f"--layers all --figures svg --save {folder}/s.npz")


@pytest.mark.slow
def test_states_that_change_in_place_are_read_and_saved_as_others(tmp_path):
    plain, in_place = own(tmp_path / "a"), own(tmp_path / "b", "x = x + ", "x += ")
    assert tables.plain(in_place) == tables.plain(plain)
    assert len(set(helpers.values(plain, "layer", measure="ancestor", level=4).values())) == 2
    saved = np.load(tmp_path / "b/s.npz")
    embeddings = checkpoint.load(tmp_path / "b").gpt.net.embed.weight.detach()
    np.testing.assert_array_equal(saved["hidden"][:, 0], embeddings[saved["tokens"]])


@pytest.mark.slow
def test_a_model_with_no_twin_and_no_embeddings(tmp_path, capsys):
    loaded = "self.loaded = nn.Parameter(torch.arange(100.0).sin().view(10, 10))"
    old = "\n\n    def states(self, idx):\n        x = self.embed(idx)"
    with pytest.warns(UserWarning, match="layer 0 of Net depends on earlier tokens"):
        r = own(tmp_path, old, f"\n        {loaded}{old}.cumsum(1)")
    out, err = capsys.readouterr()
    assert (
        not tables.pick(r, who=["untrained", "margin"])
        and "untrained" not in out
        and err.count("no untrained twin") == 1
    )
    for name in ("probe.txt", "probe.csv", "probe.svg"):
        assert "untrained" not in (tmp_path / name).read_text(encoding="utf-8")


# ----------------------------------------------------------------------------------- planted labels

# Every token is x or y by a fair coin, so the text says nothing of the tree. A and B end at 1 token in 100.
HIDDEN = cfg.parse(
    f"""
    S -> A A | A B | B A | B B
    A -> {"C " * 10} | {"D " * 10}
    B -> {"C D " * 5} | {"D C " * 5}
    C -> {"'t' " * 10}
    D -> {"'t' " * 10}
    %bag 't' -> 'x' | 'y'
    """
)


def probed(signal, monkeypatch, tmp_path, *flags):
    """probe.py's results, for a model whose states are loud noise plus signal(labels, rng), in a random basis."""
    width, trees, draw = 16, {}, judge.draw
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(width, width)))[0]

    def noting(*arguments):
        examples = draw(*arguments)
        trees.update(zip(map(np.ndarray.tobytes, examples.strings), examples.labels, strict=True))
        return examples

    def planted(run, strings, layers):
        rows = []
        for string in strings:
            rng = np.random.default_rng(zlib.crc32(string.tobytes()))
            x = rng.normal(size=(len(string), width))
            if run.step and len(string) > 1:  # the untrained twin has the noise alone
                x[:, 0] = signal(trees[string.tobytes()], rng)
            rows.append(x @ basis)
        return torch.tensor(np.array([rows] * len(layers)), dtype=torch.float32), None

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    monkeypatch.setattr(judge, "draw", noting)
    monkeypatch.setattr(states, "padded", planted)
    run = helpers.run_of(HIDDEN, helpers.random_gpt("rot", n_layer=1, n_embd=width, n_head=2))
    run.step = 1
    checkpoint.save(run, tmp_path / "ckpt.pt")
    return stage(tmp_path, tmp_path, "--num_samples 400 --fit_samples 400 --layers last", *flags)


def is_a(labels):
    """+1 under A and -1 under B."""
    return np.where(labels.symbols[1] == HIDDEN.symbols.index("A"), 1.0, -1.0)


def nt2(r, who, measure):
    return list(helpers.values(r, "case", who=who, measure=measure, level=2).values())


@pytest.mark.slow
def test_labels_in_a_direction_1000_times_fainter_are_read(monkeypatch, tmp_path):
    r = probed(lambda labels, rng: 1e-3 * is_a(labels), monkeypatch, tmp_path)
    assert min(nt2(r, "model", "ancestor") + nt2(r, "model", "ancestor_at_boundary")) >= 0.99
    assert nt2(r, "untrained", "ancestor") == pytest.approx([0.5] * 3, abs=0.05)
    assert nt2(r, "margin", "ancestor")[2] == pytest.approx(0.5, abs=0.05)
    assert probe.shortfalls(tables.pick(r, who="model")) == []


@pytest.mark.slow
def test_labels_at_1_token_in_100_are_read(monkeypatch, tmp_path):
    def at_ends(labels, rng):  # elsewhere the same direction says the opposite, so a fit on all positions misleads
        assert labels.boundaries[1].mean() == 0.01
        return np.where(labels.boundaries[1], is_a(labels), rng.normal(-0.3 * is_a(labels)))

    r = probed(at_ends, monkeypatch, tmp_path)
    assert min(nt2(r, "model", "ancestor_at_boundary")) >= 0.99
    assert nt2(r, "model", "fitted_everywhere")[2] < 0.5


@pytest.mark.slow
def test_shuffled_labels_give_the_majority_class(monkeypatch, tmp_path):
    r = probed(lambda labels, rng: np.repeat(rng.choice([-1.0, 1.0], 2), 100), monkeypatch, tmp_path)
    for measure, tolerance in (("ancestor", 0.06), ("ancestor_at_boundary", 0.06), ("boundary", 0.005)):
        assert nt2(r, "model", measure) == pytest.approx(nt2(r, "majority", measure) * 3, abs=tolerance)


@pytest.mark.slow
def test_a_noisy_label_is_read_at_its_true_rate(monkeypatch, tmp_path):
    """One state at 1 standard deviation gives Phi(1), and three give Phi(sqrt 3)."""
    r = probed(lambda labels, rng: rng.normal(is_a(labels)), monkeypatch, tmp_path)
    full, three, one = nt2(r, "model", "ancestor")
    assert [one, three] == pytest.approx([0.8413, 0.9584], abs=0.01) and full > 0.98


def test_a_wider_mask_that_reads_less_is_reported():
    masks = ["full", "tridiagonal", "diagonal"]
    (note,) = probe.shortfalls(tables.grid("ancestor", [0.89, 0.7, 0.9], [0.01] * 3, case=masks, layer=1, level=2))
    assert note.endswith("model, layer 1, ancestor at NT2: tridiagonal is 20.0 below diagonal")


@pytest.mark.slow
def test_the_best_layer_is_the_one_that_holds_the_labels(trained):
    run = checkpoint.load(trained)
    hidden = run.gpt.hidden

    def noisy_but_for_layer_1(idx, layers, lengths):
        x = hidden(idx, layers, lengths)
        return torch.stack([x[k] if layer == 1 else torch.randn_like(x[k]) for k, layer in enumerate(layers)])

    run.gpt.hidden = noisy_but_for_layer_1
    assert probe.chosen_layers(probe.Settings(), run, probe.by_level(run.g), drawing(run.g)) == ([1, 2], 1)


# ---------------------------------------------------------------------------------- without levels


@pytest.mark.parametrize("name", ["brackets", "json", "agreement", "arithmetic"])
def test_spans_against_each_tokens_path(name):
    g = cfg.load(name)
    symbols = range(g.root, len(g.symbols))
    _, trees = cfg.sample_trees(g, 30, 0)
    spans = trees.spans(symbols)
    for leaf in np.flatnonzero(trees.symbol < g.root):
        path, at = [leaf], trees.start[leaf]
        while trees.parent[path[-1]] != path[-1]:
            path.append(trees.parent[path[-1]])
        for row, a in enumerate(symbols):
            nodes = [(trees.start[k], trees.end[k]) for k in path if trees.symbol[k] == a]
            new = [all(x[0] < start and end < x[1] for x in nodes[k + 1 :]) for k, (start, end) in enumerate(nodes)]
            assert spans.depths[row, at] == sum(new) and spans.ends[row, at] == any(end == at + 1 for _, end in nodes)


def test_what_the_token_gives_away_is_not_asked():
    q = probe.questions(None, cfg.load("agreement"))
    assert {"NP_sg", "ObjectRel", "PP"} <= set(q.names) and not {"S", "N_sg", "Vt_pl", "Prep"} & set(q.names)
    nested = probe.questions(None, cfg.parse("S -> a S b | c"))  # every token is inside an S
    assert (nested.names, nested.asked["inside"], nested.asked["depth"]) == (["S"], set(), {"S"})
    flat = probe.questions(None, cfg.parse("S -> a S | b"))
    assert flat.names == ["great-grandparent", "grandparent", "parent"]


def counting(g, knows):
    """States that hold the token and, if it `knows`, the depth of the brackets that it is in or is one of."""

    def hidden(strings, layers):
        for k, string in enumerate(strings):
            steps = np.array([(g.columns[t] in "([{") - (g.columns[t] in ")]}") for t in string])
            depth = (steps.cumsum() + (steps < 0)).clip(max=5) * knows
            yield [k], torch.tensor(np.hstack([np.eye(7)[string], np.eye(6)[depth]]))[None, None]

    return hidden


@pytest.mark.slow
@pytest.mark.parametrize("solver", [{"fit_samples": 300}, {"solver": "adamw", "max_iters": 200, "learning_rate": 0.1}])
def test_a_planted_depth_is_read_from_any_function(solver):
    g = cfg.load("brackets")
    found = {}
    for knows in (True, False):
        rows = probe.on_states(g, counting(g, knows), [3], num_samples=200, **solver)
        found[knows] = helpers.values(rows, "who", who=["model", "token_alone"], measure="depth", level="Pair")
    assert found[True]["model"] > 0.99 and found[False]["model"] == pytest.approx(found[False]["token_alone"], abs=0.03)
    assert found[False]["model"] < 0.6


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Not held out")
def test_states_of_the_wrong_form_are_refused():
    g = cfg.load("demo")
    v = helpers.data.Vocabulary.compact(g)
    with pytest.raises(ValueError, match="without the states of BOS and EOS"):
        probe.on_states(g, lambda x, _: [(range(len(x)), v.pad(x)[None, ..., None])], [0], num_samples=5)
    for settings, cause in (({"solver": "adam"}, "expected one of lbfgs"), ({"save": "x.npz"}, "takes no save")):
        with pytest.raises(ValueError, match=cause):
            probe.on_states(g, None, [0], **settings)
    with pytest.raises(ValueError, match="each string once"):
        probe.on_states(g, lambda x, _: [([0], v.pad(x[:1])[None, :, 1:-1, None])], [0], num_samples=5)


@pytest.mark.slow
def test_a_function_gets_the_rows_of_the_stage(trained, tmp_path, no_pixels):
    run = checkpoint.load(trained)
    staged = tables.pick(stage(trained, tmp_path, QUICK, "--layers 1"), who=["model", "majority", "ceiling"])
    rows = probe.on_states(run.g, states.of_run(run), [1], num_samples=40, fit_samples=60, masks=("diagonal",))
    assert [row.value for row in rows if row.who != "prefix_ceiling"] == [row.value for row in staged]


@pytest.mark.slow
def test_the_stage_says_when_a_question_is_empty(tmp_path, capsys, no_pixels):
    helpers.fit(tmp_path, "--grammar", helpers.DATA / "agreement.cfg", "--max_iters", 1, "--snapshot_interval", 1)
    flags = "--num_samples 100 --fit_samples 200 --layers last --masks diagonal"
    r = stage(tmp_path, tmp_path, flags, f"--snapshots true --save {tmp_path}/s.npz")
    out = capsys.readouterr().out
    assert "NP_sg" in out and "Nothing here shows learning" in out and "NT4" not in out
    assert tables.pick(r, who="snapshot", measure="inside", level="ObjGap")
    assert np.load(tmp_path / "s.npz")["ancestors"].shape[1] == 5

    stage(tmp_path, tmp_path, flags, "--target tree")
    out = capsys.readouterr().out
    assert re.search(r"\ngrandparent .*\nparent ", out) and "cannot show learning" in out


def test_a_twin_near_100_is_marked():
    rows = tables.grid("ancestor", [1, 1, 0.985, 0.97], [0.001] * 4, who=["model", "untrained"], level=[3, 2])
    *_, model, twin, note = tables.text([tables.Table("", rows, "%", 1)]).splitlines()
    assert "*" not in model and twin.split()[1:] == "98.5 ± 0.1 * 97.0 ± 0.1".split() and "cannot show learning" in note
