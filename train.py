"""Pre-train a GPT on fresh samples of a grammar. The same command again resumes the run.

    python train.py                                        the demo, into out/demo
    torchrun --nproc_per_node=8 train.py config/cfg3f.py   the paper's experiment

The defaults are a small model with exact targets and Muon; config/paper.py has the paper's.
"""

import json
import math
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

if TYPE_CHECKING or not __package__:
    import cfg, checkpoint, configurator, data, judge, launch, model, muon, report
else:
    from . import cfg, checkpoint, configurator, data, judge, launch, model, muon, report

_Variant: Any = Literal[tuple(model.VARIANTS)]


@dataclass(frozen=True)
class Settings:
    out_dir: str | None = None  # by default out/ and the grammar's name
    overwrite: bool = False  # discard the run that is in out_dir, and start again
    init_from: str = "scratch"  # or the weights of another run, of nanoGPT, or of a Transformers model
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
    max_iters: int = 2400  # steps; raise it to go on with a finished run; 0 only makes the run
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
    # these too may change when a run is resumed
    notation: str | None = None  # of the grammar file, where it could be read in two ways
    figures: report.Format = "png"  # the format of the log's figure
    wandb_log: bool = False  # also send the log to Weights & Biases
    wandb_project: str = "nanocfg"  # the project there
    wandb_run_name: str | None = None  # the run's name there; by default its folder's

    def __post_init__(self) -> None:
        configurator.require(self, "batch_size n_layer n_head n_embd eval_interval", 1)
        configurator.require(self, "gradient_accumulation_steps data_workers", 1)
        configurator.require(self, "seed bag_seed learning_rate muon_rate weight_decay grad_clip warmup_iters", 0)
        configurator.require(self, "max_iters eval_samples snapshot_interval", 0)
        configurator.require(self, "adam_eps", 1e-30)
        configurator.require(self, "grams", 1, 16)
        configurator.require(self, "mean_length", 0.001, cfg.MAX_LENGTH)
        configurator.require(self, "gamma rotary_fraction dropout muon_momentum beta1 beta2 decay_fraction", 0, 1)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)
        configurator.require(self, "train_strings max_length", 1)
        configurator.require(self, "max_depth", 0)

        # Settings that do not go together.
        limiting = ("train_file", "train_strings", "max_length", "max_depth")
        limits = [key for key in limiting if getattr(self, key) is not None]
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


SHAPES = {"tiny": (4, 4, 64), "paper": (12, 12, 768), "tiny uni": (4, 8, 64), "paper uni": (12, 8, 1024)}
__getattr__ = report._moved(
    start="inherited", checkpoint="STAGES RESULTS FREE", launch="processes deferred_signals pick_dtype"
)

# ------------------------------------------------------------------------------------ the whole run


def train(s: Settings) -> checkpoint.Run:
    folder = Path(s.out_dir or Path("out") / Path(s.grammar).stem.lower())
    with launch.sole_use(folder), launch.processes(s.device) as (device, rank, world):
        # The model, new or as it was saved; its data; and its optimizers.
        run = open_run(s, folder)
        if run.is_own:
            cfg._beside("adapter").check(run.gpt)
        run.gpt.to(device).train()
        shape = (s.batch_size, run.gpt.config.block_size, s.packed, bool(s.exact_targets))
        stream = data.Stream(run.g, run.vocabulary, *shape, s.perturb, s.gamma, s.seed, source=run.source)
        learner = Learner(s, run, stream.scale)

        # Whatever can be refused is refused now, before anything is written.
        _check(s, run, stream, rank, world)
        has_work = run.step < s.max_iters or bool(run.losses)  # losses are left if an evaluation was cut short
        evaluate = judge.evaluator(run, s.eval_samples if has_work and rank == 0 else 0, s.seed)

        if rank == 0:
            _begin(s, run, learner, world)
        if has_work:
            loop(s, run, learner, stream, rank, world, evaluate)
        launch.summed([0], device)  # nobody leaves before rank 0 has saved
        del learner  # DDP must let go of the process group before that ends

    if run.step < s.max_iters or (rank == 0 and run.losses):
        again = "the same command without --overwrite" if s.overwrite else "the same command"
        raise SystemExit(f"stopped and saved at step {run.step}: {again} resumes" if rank == 0 else 1)
    run.gpt.eval()
    return run


def loop(
    s: Settings,
    run: checkpoint.Run,
    learner: "Learner",
    stream: data.Stream,
    rank: int,
    world: int,
    evaluate: Callable[[], dict[str, float]] | None = None,
) -> None:
    """Train up to max_iters, or until a signal comes. Rank 0 alone evaluates and saves."""
    leads = rank == 0
    keeper = checkpoint.Keeper(run, stream)
    evaluate = evaluate or judge.evaluator(run, s.eval_samples if leads else 0, s.seed)

    def is_due(interval: int) -> bool:
        return leads and interval > 0 and (run.step % interval == 0 or run.step == s.max_iters)

    def save() -> None:
        keeper.make_way()  # weights that have exploded must not replace good ones
        write(run, learner)

    def log_scores() -> None:
        with launch.until_signal(signals):
            report.say(record(s, run, stream.tokens, evaluate))
            send_to_wandb(run.log[-1])

    with (
        launch._wandb(s, run, leads) as send_to_wandb,
        launch._progress(run.step, s.max_iters, learner.device, leads) as show_progress,
        launch.deferred_signals() as signals,
        closing(stream.batches(run.step, rank, world, s.data_workers, s.max_iters, lambda: bool(signals))) as batches,
    ):
        if run.losses and is_due(s.eval_interval):  # the run was stopped in this evaluation
            log_scores()
            save()

        while run.step < s.max_iters:
            # Get a batch. If any process has had a signal, all stop here.
            began = time.perf_counter()
            batch = next(batches, None)
            waited = time.perf_counter() - began
            (stop,) = launch.summed([len(signals)], learner.device)
            if stop or batch is None:
                break

            # Forward and backward, in as many pieces as memory needs.
            own_loss = torch.zeros((), device=learner.device)
            for piece in learner.pieces(batch, run.step):
                logits = learner.logits(piece)  # (B, T, vocab_size)
                loss, goal = learner.losses(piece, logits)
                learner.scaler.scale(goal).backward()
                own_loss += loss

            # Step, and keep the books.
            learner.update(run.step)
            run.losses.append(_summed_loss(float(own_loss) * stream.scale, batch, learner.device))
            seconds = time.perf_counter() - began
            run.step += 1
            run.seconds += seconds
            show_progress(waited, seconds)

            # Evaluate, and save.
            if is_due(s.snapshot_interval):
                checkpoint.save(replace(run, optimizer=None), run.folder / "snapshots" / f"step{run.step}.pt")
            if is_due(s.eval_interval) and not signals:
                if s.eval_samples:  # a job that is told to stop has only seconds left, so save first too
                    save()
                log_scores()
                save()

        if leads and run.losses:  # a signal came between two evaluations
            save()


# ---------------------------------------------------------------------------------------- one step


def schedule(s: Settings, step: int) -> float:
    """The share of the peak rates at a step, counted from 0."""
    rising = (step + 1) / max(1, s.warmup_iters)
    falling = (s.max_iters - step) / max(1, s.decay_fraction * s.max_iters)
    return min(1, rising, falling)


def _optimizers(s: Settings, gpt: model.LanguageModel, dtype: torch.dtype) -> list[Any]:
    """AdamW, and then Muon if it has any weights."""
    c = gpt.config
    roles = muon.roles(gpt, c.vocab_size, c.block_size, c.n_embd)
    hidden = [role for role in ("matrices", "filters") if roles[role]]
    for_muon = [{"params": roles[role], "filters": role == "filters"} for role in hidden if s.muon_rate]

    decayed = set(roles["tables"] if for_muon else roles["tables"] + roles["matrices"] + roles["filters"])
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
        self.dtype = launch.pick_dtype(s.dtype, self.device)
        self.columns = torch.tensor(run.vocabulary.ids, device=self.device)
        self.own = run.is_own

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

    def pieces(self, batch: data.Batch, step: int) -> Iterator[data.Batch]:
        """This process's share of a batch, a piece at a time. The processes exchange gradients during the last."""
        s = self.s
        if s.dropout or self.own:  # so that a resumed run drops the same units
            rank = dist.get_rank() if self.ddp else 0
            torch.manual_seed(int(data.random_stream(s.seed, f"dropout {rank}", step).integers(1 << 62)))
        parts = s.gradient_accumulation_steps
        for k in range(parts):
            with self.ddp.no_sync() if self.ddp and k < parts - 1 else nullcontext():
                yield batch.share(k, parts, self.device)

    def logits(self, piece: data.Batch) -> torch.Tensor:
        if self.s.compile and not self.s.packed:  # lengths vary: compile once for all, and not for the first alone
            torch._dynamo.maybe_mark_dynamic(piece.x, 1)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.forward(piece.x, piece.lengths)

    def losses(self, piece: data.Batch, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The cross-entropy, for the log; and what to minimise."""
        loss = piece.loss(logits, self.columns) / self.scale
        goal = piece.root_loss(logits, self.columns) / self.scale if self.s.root_loss else loss
        world = dist.get_world_size() if self.ddp else 1
        return loss.detach(), goal * world  # DDP takes the mean over processes, and we want the sum

    def update(self, step: int) -> None:
        """Clip the gradient, and follow it."""
        s = self.s
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        limit = s.grad_clip or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.gpt.parameters(), limit, foreach=self.device.type != "mps")

        if not self.scaler.is_enabled() or norm.isfinite():  # an overflow in float16 must stop both optimizers
            for optimizer, peak in zip(self.optimizers, (s.learning_rate, s.muon_rate), strict=False):
                for group in optimizer.param_groups:
                    group["lr"] = peak * schedule(s, step)
                optimizer.step()
        self.scaler.update()
        self.gpt.zero_grad()

    def step(self, batch: data.Batch, step: int) -> torch.Tensor:
        """All of that in one call, for a loop of your own. Returns this process's share of the loss."""
        total = torch.zeros((), device=self.device)
        for piece in self.pieces(batch, step):
            loss, goal = self.losses(piece, self.logits(piece))
            self.scaler.scale(goal).backward()
            total += loss
        self.update(step)
        return total


def _summed_loss(own_loss: float, batch: data.Batch, device: torch.device) -> tuple[float, float]:
    """A step's (loss, targets), over all processes."""
    loss, targets = launch.summed([own_loss, int((batch.y != data.IGNORE).sum())], device)
    if not math.isfinite(loss):
        raise configurator.Mistake(f"the loss is {loss}; the last checkpoint is kept: lower the learning rate")
    return loss, targets


# ----------------------------------------------------------------------------------------- the log

_LOSS, _KL = "loss, nats a token", "KL, nats a token"
_LEVEL_KL = re.compile(r"kl_(\d+)")
_LINES = {  # a key of the log -> its axis, label and colour
    "train_loss": (_LOSS, "training", "C0"),
    "loss": (_LOSS, "held out", "C1"),
    "floor": (_LOSS, "floor", "black"),
    "grammar_loss": (_LOSS, "the grammar's", "grey"),
    "kl": (_KL, "all tokens", "black"),
    "accuracy": ("share of valid samples", "", "C0"),
    "masked_accuracy": ("share of masked tokens right", "", "C0"),
}


def record(s: Settings, run: checkpoint.Run, tokens: float, evaluate: Callable[[], dict[str, float]]) -> str:
    """Add an evaluation to the run's log, and return it as a line to show."""
    checkpoint.require_finite(run)
    total, targets = np.sum(run.losses, 0).tolist()
    run.gpt.eval()
    scores = {"train_loss": total / max(1, targets), **evaluate()}  # a number that you add here is logged and drawn
    run.gpt.train()

    entry = {"step": run.step, "tokens": round(run.step * tokens), "seconds": round(run.seconds, 2)}
    run.log.append(entry | {key: float(x) for key, x in scores.items()})
    run.losses = []
    left = timedelta(seconds=round(run.seconds / run.step * (s.max_iters - run.step)))
    shown = [f"{key} {x:.4g}" for key, x in scores.items() if not _LEVEL_KL.fullmatch(key)]
    return f"step {run.step}/{s.max_iters}, {left} left: {', '.join(shown)}"


def write(run: checkpoint.Run, learner: Learner) -> None:
    """The checkpoint first. The log is written from it, so a killed run never repeats a line."""
    checkpoint.save(replace(run, optimizer=learner.state()), run.folder / "ckpt.pt")
    lines = [json.dumps(entry) + "\n" for entry in run.log]
    (run.folder / "log.jsonl").write_text("".join(lines), encoding="utf-8")
    if run.log and not run.losses:  # straight after an evaluation
        _draw_log(run.folder / f"log.{learner.s.figures}", f"{run.variant} on {run.g.name}", run.log)


def _draw_log(path: Path, title: str, log: Sequence[dict[str, Any]]) -> None:
    """A panel each for the loss, the KL and the accuracy, and one for every other number in the log."""
    keys = list(dict.fromkeys(key for entry in log for key, x in entry.items() if isinstance(x, int | float)))
    panels: dict[str, dict[str, dict[str, str]]] = {}  # the axis -> each line's key and style
    for key in keys:
        if level := _LEVEL_KL.fullmatch(key):
            panels.setdefault(_KL, {})[key] = report.level_style(level[1]) | {"label": f"after NT{level[1]}"}
        elif key not in ("step", "tokens", "seconds"):
            axis, label, colour = _LINES.get(key, (key, "", "C0"))
            panels.setdefault(axis, {})[key] = {"label": label, "color": colour}

    tokens = [entry.get("tokens", entry["step"]) for entry in log]
    columns = min(3, len(panels))
    with report.page(path, title, (math.ceil(len(panels) / columns), columns), (2.3, 2.2)) as axes:
        for ax in axes.flat[len(panels) :]:
            ax.axis("off")
        for ax, (axis, lines) in zip(axes.flat, panels.items(), strict=False):
            for key, style in lines.items():
                report.curve(ax, tokens, [entry.get(key) for entry in log], **style)
            ax.set_ylabel(axis)
            report.token_axis(ax)
            if axis == _KL:
                report.log_scale(ax, "y")
            if len(lines) > 1:
                ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, columnspacing=0.8, handlelength=1)


# ---------------------------------------------------------------------------- starting and resuming


def _architecture(s: Settings, g: cfg.Grammar, vocab_size: int) -> Any:
    """The model's config, as the settings ask for it."""
    layers, heads, width = SHAPES.get(f"{s.size} {s.attention}", SHAPES[s.size])
    longest = g.length_range[1]
    shape: dict[str, Any] = {
        "vocab_size": vocab_size,
        "block_size": s.block_size or (int(longest) + 2 if longest <= 4094 else 512),
        "n_layer": s.n_layer or layers,
        "n_head": s.n_head or heads,
        "n_embd": s.n_embd or width,
        "dropout": s.dropout,
    }
    options = {key: getattr(s, key) for key in ("attention", "rotary_fraction", "activation", "bias", "tied", "grams")}
    if s.model:
        return cfg._beside("start")._own_config(s, shape, [*options, "canon"])
    return model.GPTConfig(**shape, **options, canon=s.canon.upper(), causal=s.objective == "next")


def new_run(s: Settings, g: cfg.Grammar) -> checkpoint.Run:
    parent = None
    if s.init_from in ("scratch", "resume"):
        vocabulary = data.Vocabulary.compact(g, masked=s.objective == "masked")
        if s.tokenizer == "gpt2":
            vocabulary = cfg._beside("start")._gpt2_vocabulary(s, g)
        config = _architecture(s, g, vocabulary.size)
        torch.manual_seed(s.seed)
        gpt = cfg._beside("adapter").build(s.model, config) if s.model else model.GPT(config)
    else:
        vocabulary, gpt, parent = cfg._beside("start")._inherit(s, g, _architecture(s, g, 0))
    corpus = cfg._beside("start")._read_corpus(s.train_file, g) if s.train_file else []
    return checkpoint.Run(g, vocabulary, gpt, asdict(s), 0, [], job=launch.job(), corpus=corpus, parent=parent)


def open_run(s: Settings, folder: Path) -> checkpoint.Run:
    """The run in the folder if these settings made it, or a new one."""
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    if s.bags:
        dealing = (s.bags, s.bag_tokens, s.bag_weights, s.bag_seed)
        g = cfg.Grammar(g.rules, g.start, cfg._beside("families").bags(g.terminals, *dealing, cfg.read_lines), g.name)
    g.require_finite()

    run = checkpoint._to_resume(folder, s, g) or new_run(s, g)
    return replace(run, folder=folder)


def _check(s: Settings, run: checkpoint.Run, stream: data.Stream, rank: int, world: int) -> None:
    """Refuse a run that would fail once it had begun."""
    shares = world * s.gradient_accumulation_steps
    if s.batch_size < shares:
        cause = "the processes times gradient_accumulation_steps"
        raise configurator.Mistake(f"batch_size must be at least {shares}: {cause}")

    if run.step < s.max_iters:
        if run.g.length_range[1] > run.g.max_length and cfg._is_beside("start"):  # a fork can do without this check
            cfg._beside("start").require_short_strings(s, stream, s.max_iters - run.step)
        list(stream.batches(run.step, rank, world, until=run.step + 1))  # the first batch

    # This also makes rank 0 wait for the others' checks.
    if launch.summed([run.step], run.gpt.device) != [world * run.step]:
        raise configurator.Mistake(f"the nodes see different checkpoints in {run.folder}: put it on a shared disk")


def _begin(s: Settings, run: checkpoint.Run, learner: Learner, world: int) -> None:
    """Say what is to be trained, and make its folder ready."""
    size = sum(p.numel() for p in run.gpt.parameters())
    machine = f"{str(learner.dtype).removeprefix('torch.')} on {world} x {learner.device.type}"
    report.say(f"{run.folder}: {run.variant} on {run.g.name}, {size:,} parameters, {machine}")
    if run.optimizer is None and not run.step:
        checkpoint.clear(run.folder, s.overwrite)
    elif run.step < s.max_iters:
        report.say(f"resuming at step {run.step}")
    elif not run.losses:
        report.say("this run is already finished: raise --max_iters to go on")
        return

    if s.wandb_log and not run.wandb_id:
        run.wandb_id = uuid.uuid4().hex[:12]
    write(run, learner)
    if run.g.bags:  # for cfg.py and exact.py, which read no checkpoints
        (run.folder / "with_bags.cfg").write_text(cfg.to_text(run.g), encoding="utf-8")

    # A run that is made longer takes the longer run's schedule.
    planned = run.settings["max_iters"]
    if s.max_iters > planned and run.step:
        was = schedule(replace(s, max_iters=planned), run.step)
        rates = f"the rates go from {was:.0%} to {schedule(s, run.step):.0%} of their peak"
        kept = checkpoint.keep_copy(run.folder, run.step)
        report.say(f"max_iters rises from {planned} to {s.max_iters}, so {rates}. The run so far is kept as {kept}")
        run.extended.append((run.step, planned))
    run.settings["max_iters"] = s.max_iters


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, train, argv)


if __name__ == "__main__":
    main()
