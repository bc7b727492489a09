"""Pre-train a GPT on fresh samples of a grammar. The same command again resumes the run.

    python train.py                                        the demo, into out/demo
    torchrun --nproc_per_node=8 train.py config/cfg3f.py   the paper's experiment

The defaults are a small model with exact targets and Muon; config/paper.py has the paper's.
"""

import json
import math
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import adapter, cfg, checkpoint, configurator, data, figures, judge, launch, model, muon, report, start
else:
    from . import adapter, cfg, checkpoint, configurator, data, figures, judge, launch, model, muon, report, start

_Variant: Any = Literal[tuple(model.VARIANTS)]


@dataclass(frozen=True)
class Settings:
    out_dir: str | None = None  # by default out/ and the grammar's name
    overwrite: bool = False  # discard the run that is in out_dir, and start again
    init_from: str = "scratch"  # or gpt2, or another run: its weights and architecture, with a fresh optimizer
    seed: int = 0  # for the weights and the data
    # data
    grammar: str = "demo"  # a built-in name, or the path of a grammar file
    mean_length: float | None = None  # tilt the grammar's weights so that its strings have this mean length
    bags: str | None = None  # make the grammar implicit: disjoint, overlap, drawn, or a file of lines like `1: a b`
    bag_tokens: int = 300  # how many tokens to deal out
    bag_weights: Literal["uniform", "rank", "linear"] = "uniform"  # a bag's k-th token has weight 1, 1/k or k
    bag_seed: int = 0  # for dealing them, so that runs with different seeds share one language
    train_strings: int | None = None  # draw this many strings once, and train on those alone
    train_file: str | None = None  # or on the strings in this file
    max_length: int | None = None  # train only on strings of at most this many tokens
    max_depth: int | None = None  # and only on trees nested at most this deep, as S is in ( S )
    gamma: float = 0.0  # the fraction of training strings that are perturbed
    perturb: Literal["terminal", "random_nt", "fixed_nt"] = "terminal"  # and how
    tokenizer: Literal["compact", "gpt2"] = "compact"  # the grammar's tokens alone, or among GPT-2's 50,257
    packed: bool = False  # windows cut from strings laid end to end, as in the paper; otherwise whole strings
    batch_size: int = 16  # windows or strings in a step, over all processes
    block_size: int | None = None  # the context; by default it fits the longest string, or is 512 if there is none
    objective: Literal["next", "masked"] = "next"  # masked trains an encoder to fill in tokens
    exact_targets: bool | None = None  # learn the exact next-token row, not one token; on, unless the data is limited
    # model
    model: str | None = None  # your own in place of our GPT, as my_net.py:Net; see docs/models.md
    attention: _Variant = "rot"  # see model.py
    size: Literal["tiny", "paper"] = "tiny"  # layers, heads, width: 4, 4, 64 or 12, 12, 768; uni has 8 heads, and 1024
    n_layer: int | None = None  # overrides size
    n_head: int | None = None  # overrides size
    n_embd: int | None = None  # overrides size
    rotary_fraction: float = 1.0  # the part of each head that rot rotates
    canon: str = ""  # where Canon layers go, from ABCD; AC is a good choice
    activation: Literal["gelu", "gelu_new", "relu2"] = "relu2"  # in the MLP
    bias: bool = False  # in linear layers and norms
    dropout: float = 0.0  # on embeddings, attention weights and each block's outputs
    # optimizer
    max_iters: int = 2400  # steps; raise it to go on with a finished run
    learning_rate: float = 3e-3  # AdamW's peak rate
    muon_rate: float = 0.006  # Muon's peak rate, for the hidden matrices; 0 leaves them to AdamW
    muon_momentum: float = 0.9  # Muon's
    beta1: float = 0.9  # AdamW's
    beta2: float = 0.98  # AdamW's
    weight_decay: float = 0.0  # on linear layers and embeddings
    grad_clip: float = 1.0  # the gradient's greatest norm; 0 for no limit
    warmup_iters: int = 0  # steps over which the rates rise from 0
    decay_fraction: float = 0.7  # the last part of the run, over which they fall linearly to 0
    # these may change when a run is resumed
    eval_interval: int = 400  # steps between evaluations, each of which also saves the run
    eval_samples: int = 200  # strings for an evaluation; 0 only saves
    snapshot_interval: int = 0  # steps between copies of the weights in out_dir/snapshots; 0 for none
    gradient_accumulation_steps: int = 1  # pieces in which a process takes its share of a batch, to save memory
    data_workers: int = 1  # how many make batches at once, for each process
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto takes the best present
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the training passes; auto takes the fastest
    compile: bool = False  # use torch.compile
    # more of the model and the optimizer
    tied: bool = True  # the output layer shares the embeddings' weights
    adam_eps: float = 1e-8  # AdamW's epsilon
    grams: int = 1  # each position embeds its last 1, 2, ... and this many tokens; 5 suits the paper's grammars
    root_loss: bool = False  # learn from the square root of each position's KL; the log keeps the cross-entropy

    def __post_init__(self) -> None:
        configurator.require(self, "batch_size n_layer n_head n_embd max_iters eval_interval", 1)
        configurator.require(self, "gradient_accumulation_steps data_workers", 1)
        configurator.require(self, "seed bag_seed learning_rate muon_rate weight_decay grad_clip warmup_iters", 0)
        configurator.require(self, "eval_samples snapshot_interval", 0)
        configurator.require(self, "adam_eps", 1e-30)
        configurator.require(self, "grams", 1, 16)
        configurator.require(self, "mean_length", 0.001, cfg.MAX_LENGTH)
        configurator.require(self, "gamma rotary_fraction dropout muon_momentum beta1 beta2 decay_fraction", 0, 1)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)
        configurator.require(self, "train_strings max_length", 1)
        configurator.require(self, "max_depth", 0)

        limits = [
            key for key in ("train_file", "train_strings", "max_length", "max_depth") if getattr(self, key) is not None
        ]
        if limits and self.exact_targets:
            cause = "would tell the model of strings that it is not to see: set --exact_targets false"
            raise configurator.Mistake(f"with --{limits[0]}, the whole grammar's exact targets {cause}")
        if limits and (self.gamma or (self.train_file and limits[1:])):
            raise configurator.Mistake(f"--{limits[0]} does not go with --{'gamma' if self.gamma else limits[1]}")
        if self.exact_targets is None:
            object.__setattr__(self, "exact_targets", not limits)
        if self.root_loss and (self.packed or not self.exact_targets):
            cause = "it is least at the true probabilities only where the KL can reach 0"
            raise configurator.Mistake(f"--root_loss needs --exact_targets true and --packed false: {cause}")


# These live in start.py and launch.py, and are public here too.
new_run, inherited, open_run = start.new_run, start.inherited, start.open_run
SHAPES, FREE, STAGES, RESULTS = start.SHAPES, start.FREE, start.STAGES, start.RESULTS
processes, deferred_signals = launch.processes, launch.deferred_signals

# ---------------------------------------------------------------------------------------- one step


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")  # without it, 11 times slower
    return torch.bfloat16 if native else torch.float32


def schedule(s: Settings, step: int) -> float:
    """The share of the peak rates at a step, counted from 0."""
    rising = (step + 1) / max(1, s.warmup_iters)
    falling = (s.max_iters - step) / max(1, s.decay_fraction * s.max_iters)
    return min(1, rising, falling)


def _optimizers(s: Settings, gpt: model.LanguageModel, dtype: torch.dtype) -> list[Any]:
    """AdamW, and then Muon if it has any weights."""
    c = gpt.config
    roles = muon.roles(gpt, c.vocab_size, c.block_size, c.n_embd)
    for_muon = []
    if s.muon_rate:
        for_muon = [{"params": roles[role], "filters": role == "filters"} for role in ("matrices", "filters")]
        for_muon = [group for group in for_muon if group["params"]]

    decayed = set(roles["tables"] if s.muon_rate else roles["tables"] + roles["matrices"] + roles["filters"])
    for_adamw = [
        {"params": [p for p in gpt.parameters() if p in decayed], "weight_decay": s.weight_decay},
        {"params": roles["rest"], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(for_adamw, s.learning_rate, (s.beta1, s.beta2), s.adam_eps, fused=True)
    if not for_muon:
        return [adamw]
    dtype = torch.float32 if dtype == torch.float16 else dtype
    return [adamw, muon.Muon(for_muon, s.muon_rate, s.weight_decay, s.muon_momentum, dtype)]


class Learner:
    """A model with its optimizers, which takes steps. The summed loss is divided by `scale`."""

    def __init__(self, s: Settings, run: checkpoint.Run, scale: float) -> None:
        self.s = s
        self.scale = scale
        self.gpt = run.gpt
        self.device = run.gpt.device
        self.dtype = pick_dtype(s.dtype, self.device)
        self.columns = torch.tensor(run.vocabulary.ids, device=self.device)
        self.own = isinstance(run.gpt, adapter.Adapter)

        # The optimizers, as the checkpoint left them.
        self.optimizers = _optimizers(s, run.gpt, self.dtype)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        for part, state in zip([*self.optimizers, self.scaler], run.optimizer or [], strict=False):
            if state:  # a scaler that was off has none
                part.load_state_dict(state)

        # Our GPT uses all its weights and never changes a buffer. We cannot know that of anyone else's model.
        self.ddp = None
        if dist.is_initialized():
            self.ddp = DistributedDataParallel(run.gpt, find_unused_parameters=self.own)
            self.ddp.broadcast_buffers = self.own
        self.forward: Any = self.ddp or run.gpt
        if s.compile:
            launch.require_compiler(self.device)
            self.forward = torch.compile(self.forward)

    def state(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in [*self.optimizers, self.scaler]]

    def step(self, batch: data.Batch, step: int) -> torch.Tensor:
        """Learn from this process's share of a batch. Returns its share of the loss."""
        s = self.s
        world = dist.get_world_size() if self.ddp else 1
        if s.dropout or self.own:  # so that a resumed run drops the same units
            rank = dist.get_rank() if self.ddp else 0
            torch.manual_seed(int(data.random_stream(s.seed, f"dropout {rank}", step).integers(1 << 62)))

        # Add up the gradient, a piece at a time. The processes exchange it after the last.
        total = torch.zeros((), device=self.device)
        parts = s.gradient_accumulation_steps
        for k in range(parts):
            piece = batch.share(k, parts, self.device)
            if s.compile and not s.packed:  # lengths vary: compile once for all, and not for the first alone
                torch._dynamo.maybe_mark_dynamic(piece.x, 1)
            with self.ddp.no_sync() if self.ddp and k < parts - 1 else nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    logits = self.forward(piece.x, piece.lengths)  # (B, T, vocab_size)
                loss = piece.loss(logits, self.columns) / self.scale
                goal = piece.root_loss(logits, self.columns) / self.scale if s.root_loss else loss
                self.scaler.scale(goal * world).backward()  # DDP takes the mean over processes, and we want the sum
            total += loss.detach()

        # Clip it.
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        limit = s.grad_clip or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.gpt.parameters(), limit, foreach=self.device.type != "mps")

        # Follow it. An overflow in float16 must stop both optimizers.
        if not self.scaler.is_enabled() or norm.isfinite():
            for optimizer, peak in zip(self.optimizers, (s.learning_rate, s.muon_rate), strict=False):
                for group in optimizer.param_groups:
                    group["lr"] = peak * schedule(s, step)
                optimizer.step()
        self.scaler.update()
        self.gpt.zero_grad()
        return total


# --------------------------------------------------------------------------------------- the loop


def write(run: checkpoint.Run, learner: Learner) -> None:
    """The checkpoint first. The log is written from it, so a killed run never repeats a line."""
    checkpoint.save(replace(run, optimizer=learner.state()), run.folder / "ckpt.pt")
    lines = [json.dumps(entry) + "\n" for entry in run.log]
    (run.folder / "log.jsonl").write_text("".join(lines), encoding="utf-8")
    if run.log:
        figures.curves(run.folder / "log.png", f"{run.variant} on {run.g.name}", run.log)


def record(s: Settings, run: checkpoint.Run, tokens: float, evaluate: Callable[[], dict[str, float]]) -> str:
    """Add an evaluation to the run's log, and return it as a line to show."""
    checkpoint.require_finite(run)
    total, targets = np.sum(run.losses, 0).tolist()
    run.gpt.eval()
    scores = {"train_loss": total / max(1, targets), **evaluate()}
    run.gpt.train()
    run.log.append({"step": run.step, "tokens": round(run.step * tokens), "seconds": round(run.seconds, 2), **scores})
    run.losses = []
    left = timedelta(seconds=round(run.seconds / run.step * (s.max_iters - run.step)))
    return f"step {run.step}/{s.max_iters}, {left} left: " + ", ".join(f"{key} {x:.4g}" for key, x in scores.items())


def _advice(s: Settings, run: checkpoint.Run, times: list[tuple[float, float]]) -> str | None:
    """What the pace shows, from each step's (seconds of waiting for data, seconds in all). The first is warm-up."""
    if len(times) == 3 and run.gpt.device.type == "cpu":
        hours = min(whole for _, whole in times) * (s.max_iters - run.step) / 3600
        if hours > 3:
            return f"note: this run will take {hours:,.0f} hours on a CPU. config/cfg3b_cpu.py suits one"
    if len(times) in (100, 1000, 10_000):
        waited, whole = np.sum(times[1:], 0)
        if waited > 0.15 * whole and waited > 1:
            return f"note: {waited / whole:.0%} of the time goes on waiting for data: raise --data_workers if cores are free"
    return None


class _Clerk:
    """What rank 0 does between steps: show progress, take snapshots, save and evaluate."""

    def __init__(self, s: Settings, run: checkpoint.Run, learner: Learner, stream: data.Stream) -> None:
        self.s = s
        self.run = run
        self.learner = learner
        self.tokens = stream.tokens
        self.keeper = start.Keeper(run, stream)
        self.scores = judge.evaluator(run, s.eval_samples, s.seed) if s.eval_samples else dict
        self.bar = tqdm(total=s.max_iters, initial=run.step, disable=None, unit="step", smoothing=0.05)
        self.times: list[tuple[float, float]] = []

    def is_due(self, interval: int) -> bool:
        step = self.run.step
        return interval > 0 and (step % interval == 0 or step == self.s.max_iters)

    def save(self) -> None:
        self.keeper.make_way()
        write(self.run, self.learner)

    def evaluate_if_due(self, received: list[int]) -> None:
        if received or not self.run.losses or not self.is_due(self.s.eval_interval):
            return
        if self.s.eval_samples:  # a job that is told to stop has only seconds left, so save first
            self.save()
        with launch.until_signal(received):
            self.bar.write(record(self.s, self.run, self.tokens, self.scores), file=sys.stderr)
        self.save()

    def note_step(self, waited: float, seconds: float) -> None:
        run = self.run
        self.bar.update()
        self.times.append((waited, seconds))
        if advice := _advice(self.s, run, self.times):
            self.bar.write(advice, file=sys.stderr)
        if self.is_due(self.s.snapshot_interval):
            checkpoint.save(replace(run, optimizer=None), run.folder / "snapshots" / f"step{run.step}.pt")

    def finish(self) -> None:
        self.bar.close()
        if self.run.losses:  # a signal came between two evaluations
            self.save()


def loop(s: Settings, run: checkpoint.Run, learner: Learner, stream: data.Stream, rank: int, world: int) -> None:
    """Train up to max_iters, or until a signal comes."""
    clerk = _Clerk(s, run, learner, stream) if rank == 0 else None
    batches = stream.batches(run.step, rank, world, s.data_workers, s.max_iters, stopped=lambda: bool(received))
    with launch.deferred_signals() as received, closing(batches):
        if clerk:
            clerk.evaluate_if_due(received)  # one that was cut short

        while run.step < s.max_iters:
            # Get a batch. If any process has had a signal, all stop here.
            began = time.perf_counter()
            batch = next(batches, None)
            waited = time.perf_counter() - began
            (signals,) = launch.summed([len(received)], learner.device)
            if signals or batch is None:
                break

            # Learn from it.
            own_loss = float(learner.step(batch, run.step)) * stream.scale
            own_targets = int((batch.y != data.IGNORE).sum())
            loss, targets = launch.summed([own_loss, own_targets], learner.device)
            if not math.isfinite(loss):
                raise configurator.Mistake(f"the loss is {loss}; the last checkpoint is kept: lower the learning rate")

            # Keep the books.
            seconds = time.perf_counter() - began
            run.step += 1
            run.seconds += seconds
            run.losses.append((loss, targets))
            if clerk:
                clerk.note_step(waited, seconds)
                clerk.evaluate_if_due(received)

        if clerk:
            clerk.finish()


def _begin(s: Settings, run: checkpoint.Run, learner: Learner, world: int) -> None:
    """Say what is to be trained, and make its folder ready."""
    size = sum(p.numel() for p in run.gpt.parameters())
    machine = f"{str(learner.dtype).removeprefix('torch.')} on {world} x {learner.device.type}"
    report.say(f"{run.folder}: {run.variant} on {run.g.name}, {size:,} parameters, {machine}")
    if run.optimizer is None and not run.step:
        start.clear(run.folder, s.overwrite)
    elif run.step < s.max_iters:
        report.say(f"resuming at step {run.step}")
    elif not run.losses:
        report.say("this run is already finished: raise --max_iters to go on")
        return

    write(run, learner)
    if run.g.bags:  # for cfg.py and exact.py, which read no checkpoints
        (run.folder / "with_bags.cfg").write_text(cfg.to_text(run.g), encoding="utf-8")

    planned = run.settings["max_iters"]
    if s.max_iters > planned:
        was = schedule(replace(s, max_iters=planned), run.step)
        report.say(
            f"max_iters rises from {planned} to {s.max_iters}, and the schedule is now that of the longer run: "
            f"the rates go from {was:.0%} to {schedule(s, run.step):.0%} of their peak, and reach 0 at its end. "
            "If they had begun to fall, the result will differ from that of a run which was this long from the start. "
            f"The run as it stands is kept as {start.keep_copy(run.folder, run.step)}"
        )
        run.extended.append((run.step, planned))
        run.settings["max_iters"] = s.max_iters


def train(s: Settings) -> checkpoint.Run:
    folder = Path(s.out_dir or Path("out") / Path(s.grammar).stem.lower())
    with launch.sole_use(folder), launch.processes(s.device) as (device, rank, world):
        # Open the run and its data, and refuse now whatever would fail later.
        shares = world * s.gradient_accumulation_steps
        if s.batch_size < shares:
            raise configurator.Mistake(
                f"batch_size must be at least {shares}: the processes times gradient_accumulation_steps"
            )
        run = replace(start.open_run(s, folder), folder=folder)
        shape = (s.batch_size, run.gpt.config.block_size, s.packed, bool(s.exact_targets))
        stream = data.Stream(run.g, run.vocabulary, *shape, s.perturb, s.gamma, s.seed, source=run.source)
        if run.step < s.max_iters:
            start.require_short_strings(s, stream, s.max_iters - run.step)
        if isinstance(run.gpt, adapter.Adapter):
            adapter.check(run.gpt)
        if launch.summed([run.step], device) != [world * run.step]:
            raise configurator.Mistake(f"the nodes see different checkpoints in {folder}: put it on a shared disk")

        run.gpt.to(device).train()
        learner = Learner(s, run, stream.scale)
        if rank == 0:
            _begin(s, run, learner, world)
        if run.step < s.max_iters or run.losses:
            loop(s, run, learner, stream, rank, world)
        launch.summed([0], device)  # nobody leaves before rank 0 has saved

    if rank == 0 and (run.step < s.max_iters or run.losses):
        again = "the same command without --overwrite" if s.overwrite else "the same command"
        raise SystemExit(f"stopped and saved at step {run.step}: {again} resumes")
    if run.step < s.max_iters:
        raise SystemExit(1)
    run.gpt.eval()
    return run


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, train, argv)


if __name__ == "__main__":
    main()
