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


@dataclass(frozen=True)
class Settings(driver.Settings):
    string: str | None = None  # its tokens, with spaces between; by default one is drawn from the grammar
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


def chosen_string(s: Settings, run: checkpoint.Run) -> tuple[Array, str]:
    """The string, and what to add to the title."""
    if s.error:
        path = run.folder / "sample_errors.jsonl"
        lines = list(cfg.read_lines(path)) if path.exists() else []
        if s.error > len(lines):
            raise configurator.Mistake(f"{path} has no line {s.error}: sample.py writes one for each invalid sample")
        error = json.loads(lines[s.error - 1])
        return judge.typed_string(run.g, error["string"]), f", invalid sample {s.error}: {error['cause']}"
    if s.string is not None:
        return judge.typed_string(run.g, s.string), ""
    drawn = judge.test_strings(run, 9, cfg.random_stream(s.seed, "view")).strings
    return sorted(drawn, key=len)[len(drawn) // 2], ""  # of middling length


def exact_side(g: cfg.Grammar, string: Array, possible: int) -> dict[str, Any]:
    """The likeliest tree and its labels. With no tree, the likeliest labels given the tokens so far, while there are any."""
    if trees := one_string.likeliest_tree(g, string):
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
def attention_side(run: checkpoint.Run, string: Array, test: judge.Examples) -> tuple[list[dict[str, Any]], Array]:
    """Each head's weights, from the head that most favours NT-ends on; and the links that attention.py would draw."""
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
    return heads, attention.strongest_links(run, string, by_distance)


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    g = run.g
    string, about = chosen_string(s, run)
    (true,) = exact.next_rows(g, [string])  # they stop at an impossible token
    (logp,) = judge.log_rows(run, [string])
    kl = exact.divergence(true, logp[: len(true)])
    result = driver.Result([Row("kl", x, x=k) for k, x in enumerate(kl.tolist(), 1)], {"string": g.decode(string)})
    result.extras["rows"] = (g, string, logp)

    shown = one_string.shown_columns(string, true, logp)
    page: dict[str, Any] = {"title": driver.title_of(run) + about, "mask": s.mask, "allColumns": len(g.columns)}
    page |= {"symbols": g.symbols, "root": g.root, "levels": g.levels, "colours": figures.LEVEL_COLOURS}
    page |= {"tokens": [g.columns[t] for t in string], "columns": [g.columns[t] for t in shown], "kl": kl.round(6)}
    page |= {"grammar": true[:, shown].round(5), "model": np.exp(logp[:, shown]).round(5)}
    page |= exact_side(g, string, len(true) - 1)

    # A model fills the panels that it can.
    if g.levels > 2 and len(string):
        test = judge.test_strings(run, s.num_samples, cfg.random_stream(s.seed, "test"))
        draw, caveat = probe.drawing(probe.by_level(g), s.seed, [*test.strings, string])
        if not run.is_own or hasattr(run.gpt.net, "states"):
            rows, page["probes"] = probe_side(s, run, string, test, draw)
            result.caveat = caveat
            page["title"] += f". {caveat}" if caveat else ""
            result.rows += rows
        if attention.has_weights(run):
            in_block = string[: run.gpt.config.block_size - 1]
            page["heads"], links = attention_side(run, in_block, test)
            c = run.gpt.config
            page |= {"allHeads": c.n_layer * c.n_head, "content": attention.sees_content(run.variant)}
            result.extras["links"] = (g, string, links)

    template = Path(one_string.__file__).with_name("view.html").read_text(encoding="utf-8")
    contents = json.dumps(tables.plain(page)).replace("<", "\\u003c")  # so that no token can end the script
    result.files["view.html"] = template.replace("PAGE_DATA", contents)
    result.notes.append("Open view.html in a browser.")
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
