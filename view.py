"""One string: its tree, the exact next-token probabilities beside the model's, what a probe reads, and attention.

    python view.py --ckpt pretrained/plain_rel                  a string of the grammar
    python view.py --ckpt out/demo --string "3 1 2 1"           yours; it may be invalid, or a prefix
    python view.py --ckpt out/demo --error 3                    line 3 of the run's sample_errors.jsonl

It writes view.html, which opens from disk, and the same string as figures for a paper.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nanocfg import attention, cfg, checkpoint, configurator, exact, judge, measures, probe
from nanocfg.analysis import driver, figures, one_string, states, tables
from nanocfg.analysis.tables import Row, Table, pick

Array = np.ndarray
MAX_WEIGHTS = 20_000_000  # of attention on a page. Each takes 4/3 of a byte at most
LISTED = 5  # tokens in the readout of one row
LISTED_AT_AN_ERROR = 60


@dataclass(frozen=True)
class Settings(driver.Settings):
    string: configurator.Text | None = None  # its tokens, with spaces between; by default one is drawn from the grammar
    error: int | None = None  # or this line of sample_errors.jsonl, in the run's folder
    layers: tuple[str, ...] = ("last",)  # to probe: last, all, or numbers
    mask: probe.Mask = "full"  # the states that the probe reads
    fit_samples: int = 300  # strings to fit the probe on, at about 30 tokens of each
    num_samples: int = 30  # test strings, for its accuracy and to choose the head

    def __post_init__(self) -> None:
        super().__post_init__()
        configurator.require(self, "error", 1)
        configurator.require(self, "fit_samples num_samples", 10)
        if self.snapshots or (self.error and self.string is not None):
            raise configurator.Mistake("a page has one string and one step: give --string or --error, no --snapshots")


def chosen_string(s: Settings, run: checkpoint.Run) -> tuple[Array, bool, str]:
    """The string; whether it ended, as a sample that drew a special token did not; and what to call it."""
    if s.error:
        path = run.folder / "sample_errors.jsonl"
        lines = list(cfg.read_lines(path)) if path.exists() else []
        if s.error > len(lines):
            raise configurator.Mistake(f"{path} has no line {s.error}: sample.py writes one for each invalid sample")
        error = json.loads(lines[s.error - 1])
        ended = error.get("ended", error["cause"] != "special token or no end")
        return judge.typed_string(run.g, error["string"]), ended, f"invalid sample {s.error}"
    if s.string is not None:
        words = run.g.split(s.string)
        return judge.typed_string(run.g, s.string), True, f"the string “{' '.join(words[:8])}{' …' * (len(words) > 8)}”"
    drawn = judge.test_strings(run, 9, cfg.random_stream(s.seed, "view")).strings
    return sorted(drawn, key=len)[len(drawn) // 2], True, f"a test string of seed {s.seed}"  # of middling length


def verdict(string: Array, ended: bool, true: Array) -> tuple[int | None, str]:
    """The position of the impossible token, from 1, if there is one; and a sentence on the whole string."""
    n = len(string)
    if len(true) <= n:
        return len(true), f"Invalid: token {len(true)} of {n} is impossible after those before it."
    if not ended:
        return n + 1, f"Invalid: after {n} possible tokens, it drew a special token or reached the limit on length."
    if not true[-1, 0]:
        return n + 1, f"Invalid: these {n} tokens begin a valid string, but none can end here."
    return None, f"These {n} tokens are a valid string."


def readout(g: cfg.Grammar, row: Array, came: int | None, most: int) -> dict[str, Any]:
    """From a whole row: its likeliest tokens, how many more it allows, and the probability of what came.

    None for `came` is any token outside the grammar.
    """
    order = np.argsort(-row, kind="stable")[: np.count_nonzero(row)]
    likeliest = [(g.columns[t], row[t]) for t in order[:most]]
    outside = 1 - row.sum() if row.sum() < 1 - 1e-6 else 0.0
    return {"likeliest": likeliest, "more": len(order[most:]), "came": outside if came is None else row[came]}


def probabilities(g: cfg.Grammar, string: Array, ended: bool, true: Array, logp: Array) -> dict[str, Any]:
    """The verdict, both sets of rows as the panels show them, and each position's readout."""
    impossible, sentence = verdict(string, ended, true)
    readouts = []
    for k, (came, row) in enumerate(zip([*string, 0 if ended else None], np.exp(logp), strict=True)):
        found = {"model": readout(g, row, came, LISTED)}
        if k < len(true):
            found["grammar"] = readout(g, true[k], came, LISTED_AT_AN_ERROR if k + 1 == impossible else LISTED)
        readouts.append(found)

    lines, (grammar, model) = one_string.in_lines(g, [true, np.exp(logp)], 24)
    about = "A line is all the tokens that are in the same bags." if g.bags else ""
    page = {"impossible": impossible, "verdict": sentence, "readouts": readouts, "lines": lines, "aboutLines": about}
    return page | {"grammar": grammar.round(5), "model": model.round(5)}


def lacking(run: checkpoint.Run, string: Array, is_valid: bool) -> dict[str, str]:
    """For each panel that does not apply, why."""
    why = {}
    if not attention.has_weights(run):
        why["attention"] = f"{run.variant} shows no attention weights."
    if run.is_own and not hasattr(run.gpt.net, "states"):
        why["probe"] = f"{run.variant} shows no hidden states: it has no method `states`."
    if run.g.levels < 3:
        flat = f"{run.g.name} has no level between the root and the tokens"
        why = {
            "attention": f"{flat}, so no NT-ends to choose a head by.",
            "probe": f"{flat}, so nothing to read.",
        } | why
    if not len(string):
        why = dict.fromkeys(("tree", "attention", "probe"), "The string has no tokens.") | why
    return why if is_valid else why | {"tree": "An invalid string has none."}


def exact_side(g: cfg.Grammar, string: Array, ended: bool, possible: int) -> dict[str, Any]:
    """The likeliest tree and its labels. With no tree, the likeliest labels given the tokens so far, while there are any."""
    if ended and (trees := one_string.likeliest_tree(g, string)):
        labels = trees.labels(g)
        return {"tree": trees._asdict(), "ancestors": labels.symbols[1:-1], "deepest": labels.deepest}
    if not g.layered or g.levels < 3:
        return {"ancestors": [], "deepest": []}
    (p,) = exact.posteriors(g, [string[:possible]], prefix=True)
    ancestors, ends, _ = probe.best_guesses(g, p)
    return {"ancestors": ancestors + probe.first_symbols(g), "deepest": (g.levels - ends.sum(0)) * ends.any(0)}


def probe_side(
    s: Settings, run: checkpoint.Run, string: Array, test: judge.Examples, draw: probe.Draw
) -> tuple[list[Row], Any]:
    """The probe's accuracy on the test strings, and for each layer the ancestors that it reads in ours."""
    layers, _ = probe.named_layers(s.layers, run)
    fit = draw(s.fit_samples, "probe", 0)
    asked = probe.Settings(masks=(s.mask,), seed=s.seed)
    strings = [*test.strings, string]
    q = probe.by_level(run.g)
    guesses = list(probe.solved_guesses(asked, q, states.of_run(run), layers, fit, strings, 30 * s.fit_samples))
    read = {
        guess.layer: guess.ancestor + probe.first_symbols(run.g)
        for guess in guesses
        if guess.string == len(test.strings)
    }
    rows = probe.scored(q, [guess for guess in guesses if guess.string < len(test.strings)], test, "model")
    rows = [row._replace(case=None) for row in pick(rows, measure="ancestor")]
    accuracy = {layer: [row.value for row in pick(rows, layer=layer)] for layer in layers}
    return rows, [{"layer": layer, "read": read[layer], "accuracy": accuracy[layer]} for layer in layers]


@torch.inference_mode()
def attention_side(run: checkpoint.Run, string: Array, test: judge.Examples) -> tuple[list[Any], int, Array]:
    """The weights of the heads that fit, from the one that most favours NT-ends on; how many there are; and the links to draw."""
    weights = attention.weights_of(run)
    test = attention.cut_to(run.gpt.config.block_size - 1, test)
    _, arrays = attention.statistics(attention.Settings(), run.g, weights, test, "model")
    favour = np.nan_to_num(arrays["a"]["by_head"][..., 2]).mean(-1)  # (layers, heads) B at NT-ends, over the levels

    # A weight goes on the page as one byte of its square root, which is within 0.004 of it.
    j, i = np.tril_indices(len(string) + 1)
    ((_, layers),) = weights([string])
    codes = [(255 * A[0].clamp(0, 1).sqrt()).round().byte().cpu().numpy()[:, j, i] for A in layers]
    heads = []
    for layer, head in sorted(np.ndindex(favour.shape), key=lambda x: -favour[x])[: MAX_WEIGHTS // len(j)]:
        packed = base64.b64encode(zlib.compress(codes[layer][head].tobytes())).decode()
        heads.append({"layer": layer + 1, "head": head + 1, "favour": favour[layer, head], "weights": packed})
    by_distance = measures.added(np.zeros((*favour.shape, len(string))), arrays["by_distance"])  # 0 past the longest
    return heads, favour.size, attention.strongest_links(run, string, by_distance)


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    g = run.g
    string, ended, name = chosen_string(s, run)
    (true,) = exact.next_rows(g, [string])  # they stop at an impossible token
    (logp,) = judge.log_rows(run, [string])
    kl = exact.divergence(true, logp[: len(true)])
    result = driver.Result([Row("kl", x, x=k) for k, x in enumerate(kl.tolist(), 1)], {"string": g.decode(string)})
    result.title = f"{run.folder}: {driver.title_of(run)}; {name}"
    result.extras["rows"] = (g, string, logp)

    page: dict[str, Any] = {"title": result.title, "tokens": [g.columns[t] for t in string], "ended": ended, "kl": kl}
    page |= {"symbols": g.symbols, "root": g.root, "layered": g.layered, "colours": figures.LEVEL_COLOURS}
    page["levels"] = [tables.spelt(level) for level in measures.inner_levels(g)]
    page |= probabilities(g, string, ended, true, logp) | exact_side(g, string, ended, len(true) - 1)
    page["lacking"] = lacking(run, string, "tree" in page)

    test = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
    if "probe" not in page["lacking"]:
        draw, result.caveat = probe.drawing(probe.by_level(g), s.seed, [*test.strings, string])
        rows, page["probes"] = probe_side(s, run, string, test, draw)
        page |= {"mask": s.mask, "caveat": result.caveat}
        result.rows += rows
    if "attention" not in page["lacking"]:
        in_block = string[: run.gpt.config.block_size - 1]
        page["heads"], page["allHeads"], links = attention_side(run, in_block, test)
        page |= {"inBlock": len(in_block), "content": attention.sees_content(run.variant)}
        result.extras["links"] = (g, string, links)

    template = Path(one_string.__file__).with_name("view.html").read_text(encoding="utf-8")
    contents = json.dumps(tables.plain(page)).replace("<", "\\u003c")  # so that no token can end the script
    result.files["view.html"] = template.replace("PAGE_DATA", contents)
    result.notes.append("Open view.html, which is beside the tables, in a browser.")
    return result


def check(s: Settings, run: checkpoint.Run) -> None:
    chosen_string(s, run)
    if "best" in " ".join(s.layers):
        raise configurator.Mistake("give --layers as numbers, last or all: probe.py finds the best")


def accuracy(rows: list[Row]) -> list[Table]:
    return [Table("the probe's ancestors on test strings", pick(rows, measure="ancestor"), "%", 1)]


def draw(page: figures.Page, result: driver.Result) -> None:
    one_string.draw_rows(page, *result.extras["rows"])
    if "links" in result.extras:
        one_string.draw_links(page.also("_attention", "The strongest links of any head"), *result.extras["links"])


STAGE = driver.Stage("view", measure, accuracy, accuracy, draw=draw, check=check)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, STAGE.run, argv)


if __name__ == "__main__":
    main()
