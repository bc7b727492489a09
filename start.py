"""Where a run starts from: fresh weights, another run's, or its own checkpoint. And what it must not lose."""

import math
import shutil
import zlib
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

if TYPE_CHECKING or not __package__:
    import adapter, cfg, checkpoint, conditional, configurator, data, families, gpt2, launch, lengths, model, report
else:
    from . import (
        adapter,
        cfg,
        checkpoint,
        conditional,
        configurator,
        data,
        families,
        gpt2,
        launch,
        lengths,
        model,
        report,
    )

Settings = Any  # those of train.py
SHAPES = {"tiny": (4, 4, 64), "paper": (12, 12, 768), "tiny uni": (4, 8, 64), "paper uni": (12, 8, 1024)}
FREE = """out_dir overwrite grammar bags train_file eval_interval eval_samples snapshot_interval gradient_accumulation_steps
data_workers device dtype compile""".split()  # what may differ on resuming; files are compared by their contents
STAGES = ("sample", "probe", "attention", "implicit", "robust", "patch")
_ANALYSES = [stage + ending for stage in STAGES for ending in (".json", ".png", "_*.png", "_compare.csv")]
_ANALYSES += ["sample_errors.jsonl", "sample_strings.jsonl", "probe_*.json", "on_*/sample*"]
RESULTS = ["log.jsonl", "log.png", "with_bags.cfg", "snapshots/step*.pt", *_ANALYSES]
_GPT_ONLY = ("attention", "rotary_fraction", "canon", "activation", "bias", "grams")
_KEPT = ("tied", "adam_eps")  # a run that has no record of these keeps their defaults, though its config now sets them

# --------------------------------------------------------------------------------------- a new run


def _config(s: Settings, g: cfg.Grammar) -> Any:
    """The architecture that the settings ask for, but for the size of its vocabulary."""
    layers, heads, width = SHAPES.get(f"{s.size} {s.attention}", SHAPES[s.size])
    longest = g.length_range[1]
    shape = {
        "vocab_size": 0,
        "block_size": s.block_size or (int(longest) + 2 if longest <= 4094 else 512),
        "n_layer": s.n_layer or layers,
        "n_head": s.n_head or heads,
        "n_embd": s.n_embd or width,
        "dropout": s.dropout,
    }
    if not s.model:
        options = {key: getattr(s, key) for key in _GPT_ONLY} | {"canon": s.canon.upper()}
        return model.GPTConfig(**shape, **options, causal=s.objective != "masked", tied=s.tied)

    if s.objective == "masked":
        raise configurator.Mistake("a model of your own predicts the next token: leave out --objective masked")
    if ignored := [key for key in (*_GPT_ONLY, "tied") if getattr(s, key) != getattr(type(s), key)]:
        report.say(f"note: {s.model} is not told of {', '.join(ignored)}")
    return adapter.Config(**shape)


def inherited(s: Settings, asked: Any, source: Any) -> Any:
    """The architecture of init_from. A setting that asks for another is refused, not ignored."""
    for key in ("n_layer", "n_head", "n_embd", *_GPT_ONLY):
        if not hasattr(source, key) or (key == "rotary_fraction" and source.attention != "rot"):
            continue
        kept = getattr(source, key)
        if getattr(s, key) not in (getattr(type(s), key), kept):
            raise configurator.Mistake(
                f"{s.init_from} has {key} {kept!r}, and init_from keeps the architecture: set --{key} to that"
            )
    if source.causal != asked.causal:
        raise configurator.Mistake(f"{s.init_from} was trained with the other --objective")

    attention = getattr(source, "attention", None)
    if attention in ("rot", "uni"):  # no weight depends on the context's length
        return replace(source, block_size=asked.block_size, dropout=s.dropout)
    size = s.block_size or source.block_size
    can_shorten = attention == "abs" and size < source.block_size
    if size != source.block_size and not can_shorten:
        raise configurator.Mistake(
            f"{s.init_from} has weights for a block_size of {source.block_size}: set --block_size to that"
        )
    return replace(source, block_size=size, dropout=s.dropout)


def _inherit_weights(run: checkpoint.Run, source: model.GPT, old: checkpoint.Run | None) -> None:
    """Copy the weights of `source`, which is GPT-2 or the model of the run `old`."""
    v = run.vocabulary
    weights = source.state_dict()
    if old and old.vocabulary.size != gpt2.END_OF_TEXT + 1:
        # A token that both grammars have keeps its embedding, and so do BOS and MASK.
        old_ids = dict(zip(old.g.columns, old.vocabulary.ids, strict=True))
        pairs = [(i, old_ids[token]) for token, i in zip(run.g.columns, v.ids, strict=True) if token in old_ids]
        pairs.append((v.bos, old.vocabulary.bos))
        if v.mask is not None and old.vocabulary.mask is not None:
            pairs.append((v.mask, old.vocabulary.mask))
        for name in ("transformer.wte.weight", "lm_head.weight"):
            table = run.gpt.state_dict()[name].clone()
            for new_id, old_id in pairs:
                table[new_id] = weights[name][old_id]
            weights[name] = table
    if source.config.attention == "abs":
        weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][: run.gpt.config.block_size]
    run.gpt.load_state_dict(weights)


def _corpus(s: Settings, g: cfg.Grammar) -> list[np.ndarray]:
    """The strings of train_file. They need not be valid, but must be made of the grammar's tokens."""
    strings = []
    tokens = 0
    for number, line, string in chain.from_iterable(cfg.read_strings(g, s.train_file) if s.train_file else ()):
        if not string.all():
            stranger = g.split(line)[string.argmin()]
            raise configurator.Mistake(
                f"{s.train_file}:{number}: {stranger} is no token of {g.name}: give its --grammar"
            )
        tokens += len(string) + 1
        if tokens > conditional.MAX_TRAINING_TOKENS:
            raise configurator.Mistake(f"{s.train_file} passes the limit of {conditional.MAX_TRAINING_TOKENS:,} tokens")
        strings.append(string)
    if s.train_file and not strings:
        raise configurator.Mistake(f"{s.train_file} holds no strings")
    return strings


def new_run(s: Settings, g: cfg.Grammar) -> checkpoint.Run:
    config = _config(s, g)

    # Find the weights to start from, if there are any.
    old, source = None, None
    if s.init_from in gpt2.NAMES:
        source = gpt2.pretrained(s.init_from)
    elif s.init_from not in ("scratch", "resume"):
        old = checkpoint.load(s.init_from, models=[s.model] if s.model else [])
        source = old.gpt
    own_class = s.model
    if source:
        own_class = getattr(source, "name", None)
        if s.model and s.model != own_class:
            raise configurator.Mistake(f"{s.init_from} is not a run of {s.model}, and init_from keeps the architecture")
        config = inherited(s, config, source.config)
        report.say(f"the architecture is that of {s.init_from}: {config}")

    # Choose the vocabulary.
    if s.tokenizer == "gpt2" or (source and source.config.vocab_size == gpt2.END_OF_TEXT + 1):
        if not config.causal:
            raise configurator.Mistake("GPT-2's vocabulary has no MASK token: an encoder needs --tokenizer compact")
        vocabulary = gpt2.vocabulary(g)
    else:
        vocabulary = data.Vocabulary.compact(g, masked=not config.causal)
    other_tokens = old and (old.g.columns, old.vocabulary) != (g.columns, vocabulary)
    if other_tokens and (own_class or config.grams > 1):
        cause = f"we cannot tell where {own_class} embeds them" if own_class else "its grams are made of those"
        raise configurator.Mistake(f"{s.init_from} has other tokens, and {cause}")
    config = replace(config, vocab_size=vocabulary.size)

    # Build the model.
    torch.manual_seed(s.seed)
    gpt = adapter.build(own_class, config) if own_class else model.GPT(config)
    corpus = _corpus(s, g)
    if invalid := int((~cfg.valid(g, corpus[:200])).sum()):
        report.say(f"note: {invalid} of the first {len(corpus[:200])} training strings are not valid under {g.name}")
    run = checkpoint.Run(g, vocabulary, gpt, asdict(s), step=0, log=[], job=launch.job(), corpus=corpus)
    if old:
        checksums = [zlib.crc32(p.detach().numpy().tobytes()) for p in old.gpt.parameters()]
        run.parent = f"{sum(checksums) % 2**32:08x}"
    if old and own_class:
        gpt.load_state_dict(old.gpt.state_dict())
    elif source:
        _inherit_weights(run, source, old)
    return run


# ---------------------------------------------------------------------------------------- resuming


def _grammar(s: Settings) -> cfg.Grammar:
    g = cfg.load(s.grammar, s.mean_length)
    if s.bags:
        bags = families.bags(g.terminals, s.bags, s.bag_tokens, s.bag_weights, s.bag_seed, cfg.read_lines)
        g = cfg.Grammar(g.rules, g.start, bags, g.name)
    return g


def _differences(s: Settings, g: cfg.Grammar, run: checkpoint.Run) -> list[str]:
    """Why these settings are not that run's. They may make it longer."""
    same = run.g == g
    if s.mean_length and (g.symbols, g.rhs, g.bags) == (run.g.symbols, run.g.rhs, run.g.bags):
        same = np.allclose(g.prob, run.g.prob, rtol=1e-5)  # a tilt's last digits depend on the machine
    found = [] if same else ["another grammar"]
    corpus = _corpus(s, g)
    if len(corpus) != len(run.corpus) or not all(map(np.array_equal, corpus, run.corpus)):
        found.append("other training strings")
    before = asdict(type(s)()) | run.settings
    for key, value in asdict(s).items():
        allowed = key in FREE or (key, value) == ("init_from", "resume") or (key == "max_iters" and value > before[key])
        if key in _KEPT and key not in run.settings:
            if value != before[key]:
                report.say(f"note: the run in {run.folder} keeps {key} {before[key]!r}")
        elif value != before[key] and not allowed:
            found.append(f"{key} {before[key]!r}, not {value!r}")
    if not found and run.optimizer is None and run.step < s.max_iters:
        found.append("weights only, which --init_from takes")
    return found


def open_run(s: Settings, folder: Path) -> checkpoint.Run:
    """The run in the folder if these settings made it, or a new one."""
    g = _grammar(s)
    discard = s.overwrite and s.init_from != "resume"
    is_there = (folder / "ckpt.pt").exists() or s.init_from == "resume"
    if not is_there or (discard and not launch.is_restart()):
        return new_run(s, g)

    run = checkpoint.load(folder.resolve(), models=[s.model] if s.model else [])
    differences = _differences(s, g, run)
    if discard:  # a job that is restarted goes on with its own run, unless it never got as far as saving it
        another_job = None not in (run.job, launch.job()) and run.job != launch.job()
        if differences or another_job or run.settings["max_iters"] != s.max_iters:
            return new_run(s, g)
    elif differences:
        raise configurator.Mistake(
            f"{folder} holds a different run ({'; '.join(differences)}): give another --out_dir, or --overwrite true"
        )
    return replace(run, folder=folder)


def require_short_strings(s: Settings, stream: data.Stream, steps: int) -> None:
    """Refuse a run that may well draw a string past the limit: it would draw the same one on every resume."""
    if stream.source and (stream.source.corpus or s.max_length):
        return
    g = stream.source.shallow if stream.source else stream.g
    strings_a_step = stream.tokens / (g.mean_length + 1)
    drawn = math.ceil(steps / stream.pool) * stream.pool * strings_a_step
    parsed = s.eval_samples + (steps * strings_a_step if s.exact_targets else 0)
    for count, limit in ((parsed, g.max_length), (drawn, cfg.MAX_LENGTH)):
        chance = -math.expm1(-count * lengths.tail(g, limit))
        if chance > 0.01:
            raise configurator.Mistake(
                f"{g.name} has a heavy tail: with a chance of {chance:.0%}, this run would draw a string past the limit "
                f"of {limit:,} tokens and could never finish. Give a --mean_length below its {stream.g.mean_length:.3g}, or a --max_length"
            )


# ---------------------------------------------------------------------------- what is in the folder


def _set_aside(folder: Path, patterns: list[str], name: str) -> None:
    target = folder / "earlier" / name
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    for path in paths:
        moved = target / path.relative_to(folder)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
    if paths:
        report.say(f"earlier results are now in {target}")


def clear(folder: Path, overwrite: bool) -> None:
    """Before a new run. What another left in the folder must not pass for this one's."""
    if overwrite:
        for pattern in RESULTS:
            for path in [*folder.glob(pattern), *folder.glob(f"earlier/step*/{pattern}")]:
                path.unlink()
    number = 1
    while (folder / "earlier" / f"run{number}").exists():
        number += 1
    _set_aside(folder, [*RESULTS, "hf/*", "earlier/step*/*"], f"run{number}")


def keep_copy(folder: Path, step: int) -> Path:
    """Copy the checkpoint, which is of this step, to where that step's results go."""
    kept = folder / "earlier" / f"step{step}" / "ckpt.pt"
    kept.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(folder / "ckpt.pt", kept))


class Keeper:
    """Decides whether the checkpoint on disk may be replaced, by the loss on one fixed batch."""

    def __init__(self, run: checkpoint.Run, stream: data.Stream) -> None:
        self.run = run
        rows = min(stream.batch_size, max(2, int(2000 * stream.batch_size / stream.tokens)))
        check = replace(stream, batch_size=rows, exact_targets=False, purpose="check")
        self.batch = check.make(0)[0].share(0, 1, run.gpt.device)
        self.step = run.step  # of the checkpoint on disk
        self.loss = self._loss()

    @torch.no_grad()
    def _loss(self) -> float:
        gpt = self.run.gpt
        batch = self.batch
        logits = gpt.eval()(batch.x, batch.lengths)
        gpt.train()
        targets = int((batch.y != data.IGNORE).sum())
        return float(batch.loss(logits)) / max(1, targets)

    def make_way(self) -> None:
        """Call before each save. It refuses weights that have exploded, and moves the old step's results away."""
        run = self.run
        if run.step == self.step:
            return
        loss = self._loss()
        rise = f"the loss went from {self.loss:.3g} at step {self.step} to {loss:.3g} at step {run.step}"
        guessing = math.log(run.vocabulary.size)
        if not loss <= 2 * max(guessing, self.loss):
            raise configurator.Mistake(f"{rise}; the checkpoint of step {self.step} is kept: lower the learning rate")
        if self.step and loss > 1.25 * self.loss + 0.1:  # it may yet recover
            report.say(f"note: {rise}, so the older checkpoint is kept as {keep_copy(run.folder, self.step)}")
        _set_aside(run.folder, [*_ANALYSES, "hf/*"], f"step{self.step}")
        self.step = run.step
        self.loss = loss
