"""How much data does the Random Hierarchy Model take? One run for each size of training set.

    python -m examples.learning_curve

As in Cagnetta and Wyart (2024), the measure is the loss on a string's last token. Each level that a model learns
takes it down to the loss of an ideal predictor with a longer window.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from nanocfg import cfg, checkpoint, configurator, exact, judge, measures, train
from nanocfg.analysis import figures, tables
from nanocfg.grammar import families


@dataclass(frozen=True)
class Settings:
    symbols: int = 16  # v, at each level
    rules: int = 4  # m, for each symbol
    rule_length: int = 2  # s
    levels: int = 3  # L
    sizes: tuple[int, ...] = (32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)  # training strings
    out_dir: str = "out/rhm"  # for the runs and the figure
    seed: int = 0  # for the grammar and the runs
    figures: Literal["png", "pdf", "svg"] = "png"  # the format of the figure


def ideal_loss(g: cfg.Grammar, strings: list[np.ndarray], window: int) -> tuple[float, float]:
    """The entropy of the last token, given only the `window` tokens before it."""
    hidden = [np.concatenate([0 * x[: -1 - window], x[-1 - window : -1], [0]]) for x in strings]
    rows = np.array([found[-1] for found in exact.masked_rows(g, hidden)])
    return measures.mean_error(-exact.divergence(rows, np.zeros(1)))


def last_token_loss(run: checkpoint.Run, strings: list[np.ndarray]) -> tuple[float, float]:
    rows = judge.log_rows(run, strings)
    return measures.mean_error([-logp[-2, x[-1]] for x, logp in zip(strings, rows, strict=True)])


def best_run(s: Settings, grammar: Path, n: int) -> checkpoint.Run:
    """Train for some passes over n strings, and stop early: go back to the snapshot that did best on held-out ones."""
    interval = int(np.clip(n / 30, 25, 250))
    run = train.train(
        train.Settings(
            grammar=str(grammar),
            train_strings=n,
            seed=s.seed,
            out_dir=f"{s.out_dir}/{n}",
            n_layer=s.levels,
            canon="AC",
            dropout=0.2,  # without it, a small set is memorised before its lowest level is learned
            batch_size=64,
            max_iters=10 * interval,
            snapshot_interval=interval,
            eval_interval=10 * interval,
        )
    )
    assert run.source
    checks = run.source.held_out(1000, cfg.random_stream(s.seed, "early stopping"), run.seen)[0]
    return min(map(checkpoint.load, run.snapshots()), key=lambda snapshot: last_token_loss(snapshot, checks)[0])


def sweep(s: Settings) -> None:
    folder = Path(s.out_dir)
    folder.mkdir(parents=True, exist_ok=True)
    g = cfg.Grammar(families.random_hierarchy(s.symbols, s.rules, s.rule_length, s.levels, s.seed))
    (folder / "rhm.cfg").write_text(cfg.to_text(g), encoding="utf-8")

    windows = [s.rule_length**level - 1 for level in range(s.levels + 1)]
    ideal = {window: ideal_loss(g, cfg.sample(g, 2000, s.seed), window) for window in windows}
    losses = {}
    for n in s.sizes:
        run = best_run(s, folder / "rhm.cfg", n)
        assert run.source
        losses[n] = last_token_loss(run, run.source.held_out(4000, cfg.random_stream(s.seed, "test"), run.seen)[0])

    rows = [[f"ideal, from {window} tokens", "{:.3f} ± {:.3f}".format(*loss)] for window, loss in ideal.items()]
    rows += [[f"trained on {n} strings", "{:.3f} ± {:.3f}".format(*loss)] for n, loss in losses.items()]
    print(tables.aligned([["predictor", "loss on the last token, nats"], *rows]))
    tables.write_json(folder / "curve.json", {"settings": asdict(s), "ideal": ideal, "held_out": losses})
    title = f"Random Hierarchy Model: v = {s.symbols}, m = {s.rules}, s = {s.rule_length}, L = {s.levels}"
    with figures.Page(folder / f"curve.{s.figures}", title).grid((1, 1), (4.4, 2.8)) as ((ax,),):
        mean, error = np.array(list(losses.values())).T
        ax.errorbar(list(losses), mean, error, marker="o", color="black", label="the model, held out")
        for level, (window, (loss, _)) in enumerate(ideal.items()):
            ax.axhline(loss, color=f"C{level}", linestyle="--", label=f"ideal, from {window} tokens")
        figures.log_scale(ax, "x")
        ax.set(xlabel="training strings", ylabel="loss on the last token, nats", ylim=(0, None))
        figures.legend([ax])


if __name__ == "__main__":
    configurator.run(Settings, sweep)
