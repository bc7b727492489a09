"""Pre-train a GPT on fresh samples of a grammar. The same command again resumes the run.

    python train.py                                        the demo, into out/demo
    torchrun --nproc_per_node=8 train.py config/cfg3f.py   the paper's experiment

The defaults are a small model with exact targets and Muon; config/paper.py has the paper's.
"""

import json
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from tqdm import tqdm

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, families, figures, gpt2, judge, model, muon, report
else:
    from . import cfg, checkpoint, configurator, data, families, figures, gpt2, judge, model, muon, report


@dataclass(frozen=True)
class Settings:
    out_dir: str | None = None  # by default out/ and the grammar's name
    overwrite: bool = False  # discard the run that is in out_dir, and start again
    init_from: str = "scratch"  # or gpt2, or another run: its weights and architecture, with a fresh optimizer
    seed: int = 0  # for the weights and the data
    # data
    grammar: str = "demo"  # a built-in name, or the path of a grammar file
    bags: str | None = None  # make the grammar implicit: disjoint, overlap, or a file with lines such as `1: cat dog`
    bag_tokens: int = 300  # how many tokens to deal out
    bag_weights: Literal["uniform", "rank"] = "uniform"  # rank draws a bag's k-th token with weight 1/k
    bag_seed: int = 0  # for dealing them, so that runs with different seeds share one language
    gamma: float = 0.0  # the fraction of training strings that are perturbed
    perturb: Literal["terminal", "random_nt", "fixed_nt"] = "terminal"  # and how
    tokenizer: Literal["compact", "gpt2"] = "compact"  # the grammar's tokens alone, or among GPT-2's 50,257
    packed: bool = False  # windows cut from strings laid end to end, as in the paper; otherwise whole strings
    batch_size: int = 16  # windows or strings in a step, over all processes
    block_size: int | None = None  # the context; by default it fits the longest string, or is 512 if there is none
    objective: Literal["next", "masked"] = "next"  # masked trains an encoder to fill in tokens
    exact_targets: bool = True  # learn the grammar's exact next-token row, not the one sampled token
    # model
    attention: Literal["abs", "rel", "rot", "pos", "uni"] = "rot"  # see model.py
    size: Literal["tiny", "paper"] = (
        "tiny"  # layers, heads, width: 4, 4, 64 or 12, 12, 768; uni has 8 heads, of width 64 or 1024
    )
    n_layer: int | None = None  # overrides size
    n_head: int | None = None  # overrides size
    n_embd: int | None = None  # overrides size
    rotary_fraction: float = 1.0  # the part of each head that rot rotates
    canon: str = ""  # where Canon layers go, from ABCD; AC is a good choice
    activation: Literal["gelu", "gelu_new", "relu2"] = "relu2"  # in the MLP
    bias: bool = False  # in linear layers and norms
    dropout: float = 0.0  # on embeddings, attention weights and each block's outputs
    # optimizer
    max_iters: int = 2400  # steps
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
    data_workers: int = 1  # threads that make batches, in each process
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto takes the best present
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the training passes; auto takes the fastest
    compile: bool = False  # use torch.compile

    def __post_init__(self) -> None:
        configurator.require(
            self, "batch_size n_layer n_head n_embd max_iters eval_interval gradient_accumulation_steps data_workers", 1
        )
        configurator.require(
            self,
            "seed bag_seed learning_rate muon_rate weight_decay grad_clip warmup_iters eval_samples snapshot_interval",
            0,
        )
        configurator.require(self, "gamma rotary_fraction dropout muon_momentum beta1 beta2 decay_fraction", 0, 1)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)


SHAPES = {"tiny": (4, 4, 64), "paper": (12, 12, 768), "tiny uni": (4, 8, 64), "paper uni": (12, 8, 1024)}
FREE = """out_dir overwrite grammar bags eval_interval eval_samples snapshot_interval gradient_accumulation_steps
data_workers device dtype compile""".split()  # what may differ on resuming; the grammar is compared by its rules
STAGES = ("sample", "probe", "attention", "implicit", "robust")
RESULTS = ["log.jsonl", "log.png", "with_bags.cfg", "sample_errors.jsonl", "sample_compare.csv", "snapshots/step*.pt"]
RESULTS += [stage + ending for stage in STAGES for ending in (".json", ".png", "_*.png")]

# ---------------------------------------------------------------------------------- starting a run


def new_run(s: Settings, g: cfg.Grammar) -> checkpoint.Run:
    masked, longest = s.objective == "masked", g.length_range[1]
    layers, heads, width = SHAPES.get(f"{s.size} {s.attention}", SHAPES[s.size])
    config = model.GPTConfig(
        block_size=s.block_size or (int(longest) + 2 if longest <= 4094 else 512),
        n_layer=s.n_layer or layers, n_head=s.n_head or heads, n_embd=s.n_embd or width,
        attention=s.attention, rotary_fraction=s.rotary_fraction, canon=s.canon.upper(),
        activation=s.activation, dropout=s.dropout, bias=s.bias, causal=not masked,
    )  # fmt: skip
    old = None if s.init_from in ("scratch", "resume", *gpt2.NAMES) else checkpoint.load(s.init_from)
    source = old.gpt if old else gpt2.pretrained(s.init_from) if s.init_from in gpt2.NAMES else None
    wide = s.tokenizer == "gpt2" or (source is not None and source.config.vocab_size == gpt2.END_OF_TEXT + 1)
    if wide and masked:
        raise ValueError("GPT-2's vocabulary has no MASK token: an encoder needs --tokenizer compact")
    v = gpt2.vocabulary(g) if wide else data.Vocabulary.compact(g, masked)
    if source:
        config = inherited(s, config, source.config)
        report.say(f"the architecture is that of {s.init_from}: {config}")
    torch.manual_seed(s.seed)
    gpt = model.GPT(replace(config, vocab_size=v.size))
    if source:
        weights = source.state_dict()
        if old and not (wide and old.vocabulary.size == v.size):  # a token that both grammars have keeps its embedding
            known = dict(zip([*old.g.columns, None], [*old.vocabulary.ids, old.vocabulary.bos], strict=True))
            pairs = [
                (i, known[token])
                for token, i in zip([*g.columns, None], [*v.ids, v.bos], strict=True)
                if token in known
            ]
            embedding = gpt.lm_head.weight.detach().clone()
            for i, j in pairs + ([(-1, -1)] if masked else []):
                embedding[i] = weights["lm_head.weight"][j]
            weights["lm_head.weight"] = weights["transformer.wte.weight"] = embedding
        if config.attention == "abs":
            weights["transformer.wpe.weight"] = weights["transformer.wpe.weight"][: config.block_size]
        gpt.load_state_dict(weights)
    return checkpoint.Run(g, v, gpt, asdict(s), 0, [])


def inherited(s: Settings, asked: model.GPTConfig, source: model.GPTConfig) -> model.GPTConfig:
    """The architecture of init_from. A setting that asks for another is refused, not ignored."""
    for key in ("attention", "n_layer", "n_head", "n_embd", "rotary_fraction", "canon", "activation", "bias"):
        unused = key == "rotary_fraction" and source.attention != "rot"
        if getattr(s, key) not in (getattr(Settings, key), getattr(source, key)) and not unused:
            raise ValueError(
                f"{s.init_from} has {key} {getattr(source, key)!r}, and init_from keeps the architecture: set --{key} to that"
            )
    if source.causal != asked.causal:
        raise ValueError(f"{s.init_from} was trained with the other --objective")
    if source.attention in ("rot", "uni"):  # no weight depends on the context's length
        return replace(source, block_size=asked.block_size, dropout=s.dropout)
    size = s.block_size or source.block_size
    if size > source.block_size or (size < source.block_size and source.attention != "abs"):
        raise ValueError(f"{s.init_from} has weights for a block_size of {source.block_size}: set --block_size to that")
    return replace(source, block_size=size, dropout=s.dropout)


def open_run(s: Settings, folder: Path) -> checkpoint.Run:
    """The run in the folder if these settings made it, or a new one."""
    g = cfg.load(s.grammar)
    if s.bags:
        g = cfg.Grammar(
            g.rules,
            g.start,
            families.bags(g.terminals, s.bags, s.bag_tokens, s.bag_weights, s.bag_seed, cfg.read_lines),
            g.name,
        )
    if s.init_from != "resume" and (s.overwrite or not (folder / "ckpt.pt").exists()):
        return new_run(s, g)
    run = checkpoint.load(folder)
    before = asdict(Settings()) | run.settings
    changes = ["another grammar"] if run.g != g else []
    for key, value in asdict(s).items():
        if key not in FREE and value != before[key] and (key, value) != ("init_from", "resume"):
            changes.append(f"{key} {before[key]!r}, not {value!r}")
    if changes or (run.optimizer is None and run.step < s.max_iters):
        raise ValueError(
            f"{folder} holds a different run ({'; '.join(changes) or 'weights only'}): give another --out_dir, or --overwrite true"
        )
    return run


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
    return min(1, (step + 1) / max(1, s.warmup_iters), (s.max_iters - step) / max(1, s.decay_fraction * s.max_iters))


class Learner:
    """A model with its optimizers, which takes steps."""

    def __init__(self, s: Settings, run: checkpoint.Run, scale: float) -> None:
        self.s, self.gpt, self.scale, self.device = s, run.gpt, scale, run.gpt.device
        self.dtype, self.columns = (
            pick_dtype(s.dtype, self.device),
            torch.tensor(run.vocabulary.ids, device=self.device),
        )
        hidden, decayed, rest = (list[torch.Tensor]() for _ in range(3))
        for name, p in run.gpt.named_parameters():
            if p.dim() < 2 or "canon" in name or "by_distance" in name:
                rest.append(p)
            else:
                (hidden if s.muon_rate and ".h." in name else decayed).append(p)
        groups = [{"params": decayed, "weight_decay": s.weight_decay}, {"params": rest, "weight_decay": 0.0}]
        self.optimizers: list[Any] = [torch.optim.AdamW(groups, s.learning_rate, (s.beta1, s.beta2), fused=True)]
        if hidden:
            self.optimizers.append(
                muon.Muon(
                    hidden,
                    s.muon_rate,
                    s.weight_decay,
                    s.muon_momentum,
                    torch.float32 if self.dtype == torch.float16 else self.dtype,
                )
            )
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        for part, state in zip([*self.optimizers, self.scaler], run.optimizer or [], strict=False):
            if state:  # a scaler that was off has none
                part.load_state_dict(state)
        self.ddp = torch.nn.parallel.DistributedDataParallel(run.gpt) if dist.is_initialized() else None
        self.forward: Any = torch.compile(self.ddp or run.gpt) if s.compile else self.ddp or run.gpt

    def state(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in [*self.optimizers, self.scaler]]

    def step(self, batch: data.Batch, step: int) -> torch.Tensor:
        """Learn from this process's share of a batch. Returns its share of the loss."""
        s, parts, total = self.s, self.s.gradient_accumulation_steps, torch.zeros((), device=self.device)
        world, rank = (dist.get_world_size(), dist.get_rank()) if self.ddp else (1, 0)
        if s.dropout:  # so that a resumed run drops the same units
            torch.manual_seed(int(data.random_stream(s.seed, f"dropout {rank}", step).integers(1 << 62)))
        for k in range(parts):
            piece = batch.share(k, parts, self.device)
            with self.ddp.no_sync() if self.ddp and k < parts - 1 else nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    logits = self.forward(piece.x, piece.lengths)
                loss = piece.loss(logits, self.columns) / self.scale
                self.scaler.scale(loss * world).backward()  # DDP takes the mean over processes, and we want the sum
            total += loss.detach()
        for optimizer, rate in zip(self.optimizers, (s.learning_rate, s.muon_rate), strict=False):
            self.scaler.unscale_(optimizer)
            for group in optimizer.param_groups:
                group["lr"] = rate * schedule(s, step)
        norm = torch.nn.utils.clip_grad_norm_(
            self.gpt.parameters(), s.grad_clip or math.inf, foreach=self.device.type != "mps"
        )
        if not self.scaler.is_enabled() or norm.isfinite():  # an overflow in float16 must stop both optimizers
            for optimizer in self.optimizers:
                optimizer.step()
        self.scaler.update()
        self.gpt.zero_grad()
        return total


# --------------------------------------------------------------------------------------- the loop


@contextmanager
def processes(name: str) -> Iterator[tuple[torch.device, int, int]]:
    """Join torchrun's other processes, if there are any. Yields (device, rank, their number)."""
    device, world = checkpoint.pick_device(name), int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:
        yield device, 0, 1
        return
    if device.type == "cuda":
        device = checkpoint.pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    device = device if device.type == "cuda" else torch.device("cpu")  # MPS cannot take part
    patience = timedelta(hours=1)  # the others wait while rank 0 evaluates
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
    try:
        yield device, dist.get_rank(), world
    finally:
        dist.destroy_process_group()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM in a list, so that the step can end and the run be saved."""
    received: list[int] = []
    before = {
        kind: signal.signal(kind, lambda number, _: received.append(number)) for kind in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield received
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)


def write(run: checkpoint.Run, learner: Learner) -> None:
    """The checkpoint first. The log is written from it, so a killed run never repeats a line."""
    checkpoint.save(replace(run, optimizer=learner.state()), run.folder / "ckpt.pt")
    (run.folder / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in run.log), encoding="utf-8")
    if run.log:
        figures.curves(run.folder / "log.png", f"{run.variant} on {run.g.name}", run.log)


def record(s: Settings, run: checkpoint.Run, tokens: float, evaluate: Callable[[], dict[str, float]]) -> str:
    """Add an evaluation to the run's log, and return it as a line to show."""
    checkpoint.require_finite(run)
    run.gpt.eval()
    total, targets = np.sum(run.losses, 0).tolist()
    scores = {"train_loss": total / max(1, targets), **evaluate()}
    run.gpt.train()
    run.log.append({"step": run.step, "tokens": round(run.step * tokens), "seconds": round(run.seconds, 2), **scores})
    run.losses = []
    left = timedelta(seconds=round(run.seconds / run.step * (s.max_iters - run.step)))
    return f"step {run.step}/{s.max_iters}, {left} left: " + ", ".join(f"{key} {x:.4g}" for key, x in scores.items())


def loop(s: Settings, run: checkpoint.Run, learner: Learner, stream: data.Stream, rank: int, world: int) -> None:
    evaluate = judge.evaluator(run, s.eval_samples, s.seed) if rank == 0 and s.eval_samples else dict
    bar = tqdm(total=s.max_iters, initial=run.step, disable=True if rank else None, unit="step", smoothing=0.05)
    with bar, deferred_signals() as received, closing(stream.batches(run.step, rank, world, s.data_workers)) as batches:
        while run.step < s.max_iters:
            began = time.perf_counter()
            batch = next(batches)
            loss = learner.step(batch, run.step) * stream.scale
            counts = [int((batch.y != data.IGNORE).sum()), len(received)]  # all must stop at the same step
            shared = torch.cat([loss[None], loss.new_tensor(counts)])
            if world > 1:
                dist.all_reduce(shared)
            value, targets, stop = shared.tolist()
            if not math.isfinite(value):
                raise ValueError(f"the loss is {value}; the last good checkpoint is kept: lower the learning rate")
            run.step, run.seconds = run.step + 1, run.seconds + time.perf_counter() - began
            run.losses.append((value, targets))
            bar.update()
            if rank == 0:
                due, snap = (
                    k and (run.step % k == 0 or run.step == s.max_iters) for k in (s.eval_interval, s.snapshot_interval)
                )
                try:
                    if due:
                        bar.write(record(s, run, stream.tokens, evaluate), file=sys.stderr)
                    if snap:
                        checkpoint.save(replace(run, optimizer=None), run.folder / "snapshots" / f"step{run.step}.pt")
                finally:  # an evaluation that fails must not cost the steps before it
                    if due or stop:
                        write(run, learner)
            if stop:
                again = "the same command without --overwrite" if s.overwrite else "the same command"
                raise SystemExit(1 if rank else f"stopped and saved at step {run.step}: {again} resumes")


def train(s: Settings) -> checkpoint.Run:
    folder = Path(s.out_dir or Path("out") / Path(s.grammar).stem.lower())
    with processes(s.device) as (device, rank, world):
        if s.batch_size < (shares := world * s.gradient_accumulation_steps):
            raise ValueError(f"batch_size must be at least {shares}: the processes times gradient_accumulation_steps")
        run = replace(open_run(s, folder), folder=folder)
        shape = (s.batch_size, run.gpt.config.block_size, s.packed)
        stream = data.Stream(run.g, run.vocabulary, *shape, s.exact_targets, s.perturb, s.gamma, s.seed)
        if world > 1:
            steps: list[Any] = [None] * world
            dist.all_gather_object(steps, run.step)
            if len(set(steps)) > 1:
                raise ValueError(f"the nodes see different checkpoints in {folder}: put it on a shared disk")
        run.gpt.to(device).train()
        learner = Learner(s, run, stream.scale)
        if rank == 0:
            size, dtype = sum(p.numel() for p in run.gpt.parameters()), str(learner.dtype).removeprefix("torch.")
            report.say(
                f"{folder}: {run.variant} on {run.g.name}, {size:,} parameters, {dtype} on {world} x {device.type}"
            )
            if run.step:
                report.say(f"resuming at step {run.step}" if run.step < s.max_iters else "this run is already finished")
            elif s.overwrite:  # the old run's results must not pass for the new one's
                for stale in [path for pattern in RESULTS for path in folder.glob(pattern)]:
                    stale.unlink()
            write(run, learner)
            if run.g.bags:  # for cfg.py and exact.py, which read no checkpoints
                (folder / "with_bags.cfg").write_text(cfg.to_text(run.g), encoding="utf-8")
        if run.step < s.max_iters:
            loop(s, run, learner, stream, rank, world)
    run.gpt.eval()
    return run


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, train, argv)


if __name__ == "__main__":
    main()
