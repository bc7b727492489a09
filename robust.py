"""Can a model finish a prefix that has errors in it, and does training on perturbed strings help?

    python robust.py --ckpt out/clean out/gamma0.1 out/gamma0.5 --ideal true

A completion is right if the clean prefix followed by it is in the language.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from nanocfg import cfg, checkpoint, configurator, console, data, exact, judge, measures
from nanocfg.analysis import driver, ideal
from nanocfg.analysis.tables import Row, Table, pick

Array = np.ndarray


@dataclass(frozen=True)
class Settings(driver.Settings):
    num_samples: int = 500  # for each kind of prefix and each temperature
    cut: int | None = None  # the prefix's length; by default 50, or less on a short grammar
    noise: float = 0.15  # the chance that a token of a corrupted prefix is redrawn
    temperatures: tuple[float, ...] = (0.1, 0.2, 1.0)  # of generation
    ideal: bool = False  # also score the exact predictor of each run's training data, on the same prefixes

    def __post_init__(self) -> None:
        super().__post_init__()
        configurator.require(self, "num_samples cut", 1)
        configurator.require(self, "temperatures", 0)
        configurator.require(self, "noise", 0, 1)


def prefixes(s: Settings, run: checkpoint.Run) -> tuple[dict[str, list[Array]], np.random.Generator]:
    """The prefixes of each kind, and the random stream that goes on from them."""
    rng = cfg.random_stream(s.seed, "robust")
    cut = s.cut or judge.default_cut(run.g)
    clean = [string[:cut] for string in judge.test_strings(run, s.num_samples, rng).strings]
    corrupted = [data.randomise(prefix, run.g, s.noise, rng) for prefix in clean]
    return {"none": [prefix[:0] for prefix in clean], "clean": clean, "corrupted": corrupted}, rng


def accuracy(
    s: Settings, run: checkpoint.Run, prompts: dict[str, list[Array]], rng: np.random.Generator, who: str
) -> list[Row]:
    """Figure 8: for each kind of prefix and each temperature, the share of completions that are right."""
    limit = judge.length_limit(run.g)
    rows = []
    for kind, temperature in console.progress(product(prompts, s.temperatures), who):
        samples = judge.complete(run, prompts[kind], limit, temperature, rng)
        restored = []  # each completion after the clean prefix
        for prefix, prompt, string in zip(prompts["clean"], prompts[kind], samples.strings, strict=True):
            restored.append(np.concatenate([prefix[: len(prompt)], string[len(prompt) :]]))
        hits = int(samples._replace(strings=restored).correct(run.g).sum())
        rows.append(Row("accuracy", who=who, case=kind, x=temperature, **measures.share(hits, len(restored))))
    return rows


def measure(s: Settings, run: checkpoint.Run) -> driver.Result:
    g = run.g
    gamma, perturb = run.settings.get("gamma", 0.0), run.settings.get("perturb", "terminal")
    prompts, rng = prefixes(s, run)
    result = driver.Result(accuracy(s, run, prompts, rng, "model"), {"gamma": gamma, "perturb": perturb})
    if run.is_snapshot:
        return result
    result.title = driver.title_of(run) + (f", with {perturb} errors at γ = {gamma:g}" if gamma else "")
    unchanged = np.mean(list(map(np.array_equal, prompts["clean"], prompts["corrupted"])))
    cut = s.cut or judge.default_cut(g)
    result.notes.append(
        f"Prefixes have {cut} tokens; {unchanged:.1%} of the corrupted ones came through unchanged, and they count."
    )

    # With no prefix at temperature 1, a model should be as valid as its data. An error can leave a string valid.
    if gamma:
        still_valid = cfg.valid(g, data.perturbed(g, perturb, 2000, rng)).mean()
        result.rows.append(Row("accuracy", 1 - gamma * (1 - still_valid), who="training_strings", case="none", x=1.0))

    # The ideal predictor gets the same prefixes. It has nothing to say after one that its data rules out.
    if s.ideal:
        source = data.training_grammar(g, perturb, gamma)
        prompts, rng = prefixes(s, run)
        rows = exact.next_rows(source, prompts["corrupted"])  # they stop where a prefix becomes impossible
        if impossible := np.mean([len(found) <= len(x) for found, x in zip(rows, prompts["corrupted"], strict=True)]):
            del prompts["corrupted"]
            result.notes.append(f"The ideal predictor has no score on those: {impossible:.1%} are impossible.")
        predictor = replace(run, gpt=ideal.Predictor(source), vocabulary=data.Vocabulary.compact(g))
        result.rows += accuracy(s, predictor, prompts, rng, "ideal")
    return result


def check(s: Settings, run: checkpoint.Run) -> None:
    if s.ideal and not run.g.layered:
        raise configurator.Mistake(f"the ideal predictor needs a layered grammar, unlike {run.g.name}: drop --ideal")


def by_prefix(rows: list[Row]) -> list[Table]:
    titles = {"none": "no prefix", "clean": "a clean prefix", "corrupted": "a corrupted prefix"}
    return [Table(f"accuracy after {x}", pick(rows, case=kind), "%", 1, "x", "τ =") for kind, x in titles.items()]


STAGE = driver.Stage("robust", measure, by_prefix, by_prefix, check=check)


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, STAGE.run, argv)


if __name__ == "__main__":
    main()
