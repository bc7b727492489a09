"""Pre-train a GPT on fresh samples of a grammar. The same command again resumes the run.

    python train.py                                        the demo, into out/demo
    torchrun --nproc_per_node=8 train.py config/cfg3f.py   the paper's experiment

The defaults are a small model with exact targets and Muon; config/paper.py has the paper's.
To change the loss or the step, edit `loop`. docs/forking.md has examples.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nanocfg import (
    cfg,
    checkpoint,
    conditional,
    configurator,
    console,
    contract,
    data,
    devices,
    judge,
    measures,
    model,
    muon,
)
from nanocfg.grammar import families
from nanocfg.training import processes, resume, supervisor

Variant: Any = Literal[tuple(model.VARIANTS)]


@dataclass(frozen=True)
class Settings:
    # The run
    out_dir: str | None = None  # by default out/ and the grammar's name
    overwrite: bool = False  # send the run that is in out_dir to its earlier/, and start again
    init_from: str = "scratch"  # or the weights of another run, of nanoGPT, or of a Transformers model
    ids: tuple[str, ...] = ()  # those of the model of init_from, as in BOS=4 EOS=5 1=0; or cfg.py prepare's folder
    seed: int = 0  # for the weights and the data
    max_iters: int = 2400  # steps; raise it to go on with a finished run; 0 only makes the run

    # The grammar
    grammar: str = "demo"  # a built-in name, or the path of a grammar file
    notation: str | None = None  # of the grammar file, where it could be read in two ways
    mean_length: float | None = None  # tilt the grammar's weights so that its strings have this mean length
    bags: str | None = None  # make the grammar implicit: disjoint, overlap, drawn, or a file of lines like `1: a b`
    bag_tokens: int = 300  # how many tokens to deal out
    bag_weights: Literal["uniform", "rank", "linear"] = "uniform"  # a bag's k-th token has weight 1, 1/k or k
    bag_seed: int = 0  # for dealing them, so that runs with different seeds share one language

    # The data
    train_strings: int | None = None  # draw this many strings once, and train on those alone
    train_file: str | None = None  # or on the strings in this file
    blank_lines: Literal["refuse", "empty", "skip"] = "refuse"  # in that file: they may be empty strings
    max_length: int | None = None  # train only on strings of at most this many tokens
    max_depth: int | None = None  # and only on trees nested at most this deep, as S is in ( S )
    gamma: float = 0.0  # the fraction of training strings that are perturbed
    perturb: Literal["terminal", "random_nt", "fixed_nt"] = "terminal"  # and how
    tokenizer: Literal["compact", "gpt2"] = "compact"  # the grammar's tokens alone, or among GPT-2's 50,257
    packed: bool = False  # windows cut from strings laid end to end, as in the paper; otherwise whole strings
    batch_size: int = 16  # windows or strings in a step, over all processes
    block_size: int | None = None  # the context; by default it fits the longest string; past 4,094 it is 512

    # The model
    model: str | None = None  # your own in place of our GPT, as my_net.py:Net; see docs/models.md
    attention: Variant = "rot"  # how a head weighs the tokens; see model.py
    size: Literal["tiny", "paper"] = "tiny"  # 4 layers of width 64, or 12 of 768; see SHAPES in train.py
    n_layer: int | None = None  # overrides size
    n_head: int | None = None  # overrides size
    n_embd: int | None = None  # overrides size
    rotary_fraction: float = 1.0  # the part of each head that rot rotates
    canon: str = ""  # where Canon layers go, from ABCD; AC is a good choice
    grams: int = 1  # each position embeds its last 1, 2, ... and this many tokens; 5 suits the paper's grammars
    activation: Literal["gelu", "gelu_new", "relu2"] = "relu2"  # in the MLP
    bias: bool = False  # in linear layers and norms
    tied: bool = True  # the output layer shares the embeddings' weights
    dropout: float = 0.0  # on embeddings, each block's outputs, and attention weights except uni's

    # The loss
    objective: Literal["next", "masked"] = "next"  # masked trains an encoder to fill in tokens
    exact_targets: bool | None = None  # learn the true probabilities; on by default, unless that gives data away
    root_loss: bool = False  # learn from the square root of each position's KL; the log keeps the cross-entropy

    # The optimizers
    learning_rate: float = 3e-3  # AdamW's peak rate
    beta1: float = 0.9  # AdamW's
    beta2: float = 0.98  # AdamW's
    adam_eps: float = 1e-8  # AdamW's epsilon
    muon_rate: float = 0.006  # Muon's peak rate, for the hidden matrices; 0 leaves them to AdamW
    muon_momentum: float = 0.9  # Muon's
    weight_decay: float = 0.0  # on linear layers and embeddings
    grad_clip: float = 1.0  # the gradient's greatest norm; 0 for no limit
    warmup_iters: int = 0  # steps over which the rates rise from 0
    decay_fraction: float = 0.7  # the last part of the run, over which they fall linearly to 0

    # The log (these may change when a run is resumed)
    log_interval: int = 100  # steps between lines of progress, where no terminal shows the bar; 0 for none
    eval_interval: int = 400  # steps between evaluations, each of which also saves the run
    eval_samples: int = 200  # strings for an evaluation; 0 only saves
    snapshot_interval: int = 0  # steps between copies of the weights in out_dir/snapshots; 0 for none
    figures: Literal["png", "pdf", "svg"] = "png"  # the format of the log's figure
    wandb_log: bool = False  # also send the log to Weights & Biases
    wandb_project: str | None = None  # the project there; by default WANDB_PROJECT, or nanocfg
    wandb_run_name: str | None = None  # the run's name there; by default WANDB_NAME, or its folder's

    # The machine (and so may these)
    device: str = "auto"  # cpu, cuda, cuda:1 or mps; auto takes cuda if it is there
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the training passes; auto takes the fastest
    compile: bool = False  # use torch.compile
    gradient_accumulation_steps: int = 1  # pieces in which a process takes its share of a batch, to save memory
    data_workers: int = 1  # how many make batches at once, for each process

    def __post_init__(self) -> None:
        configurator.require(self, "seed bag_seed max_iters max_depth warmup_iters eval_samples snapshot_interval", 0)
        configurator.require(self, "log_interval learning_rate muon_rate weight_decay grad_clip", 0)
        configurator.require(self, "batch_size n_layer n_head n_embd train_strings max_length", 1)
        configurator.require(self, "eval_interval gradient_accumulation_steps data_workers", 1)
        configurator.require(self, "gamma rotary_fraction dropout decay_fraction", 0, 1)
        configurator.require(self, "beta1 beta2 muon_momentum", 0, 0.999999)
        configurator.require(self, "adam_eps", 1e-30)
        configurator.require(self, "grams", 1, 16)
        configurator.require(self, "mean_length", 0.001, cfg.MAX_LENGTH)
        configurator.require(self, "block_size", 2, cfg.MAX_LENGTH + 2)

        # Exact targets would give away the strings that limited data holds back, and which tokens share a bag.
        limiting = ("train_file", "train_strings", "max_length", "max_depth")
        limits = [key for key in limiting if getattr(self, key) is not None]
        if self.exact_targets is None:
            exact = not (limits or self.bags or self.gamma or self.objective == "masked")
            object.__setattr__(self, "exact_targets", exact)

        # Settings that do not go together.
        if limits and self.exact_targets:
            cause = "would tell the model of strings that it is not to see: set --exact_targets false"
            raise configurator.Mistake(f"with --{limits[0]}, the whole grammar's exact targets {cause}")
        if limits and (self.gamma or (self.train_file and limits[1:])):
            raise configurator.Mistake(f"--{limits[0]} does not go with --{'gamma' if self.gamma else limits[1]}")
        if self.root_loss and (self.packed or not self.exact_targets):
            cause = "it is least at the true probabilities only where the KL can reach 0"
            raise configurator.Mistake(f"--root_loss needs --exact_targets true and --packed false: {cause}")


# --------------------------------------------------------------------- the model and its optimizers

WORKED_OUT = {"vocab_size", "block_size", "n_layer", "n_head", "n_embd", "dropout", "causal"}  # for every model
OF_OUR_GPT = {key for key in vars(model.GPTConfig) if hasattr(Settings, key)}
SHAPES = {"tiny": (4, 4, 64), "paper": (12, 12, 768), "tiny uni": (4, 8, 64), "paper uni": (12, 8, 1024)}


def settings_for(words: Sequence[str]) -> type[Settings]:
    """Settings, and a flag for each further field of the model's config: GPTConfig, or that of the class of --model."""
    name = configurator.peek(Settings, words, "model")
    kind, is_like_ours = model.GPTConfig, True
    if name:
        from nanocfg.training import own_model

        cls, _ = own_model.find_class(name)
        kind, is_like_ours = own_model.config_class(cls), hasattr(cls, "next_logits")
    keys = [field.name for field in fields(kind) if field.name not in WORKED_OUT]
    if taken := [key for key in keys if hasattr(Settings, key) and key not in OF_OUR_GPT]:
        raise configurator.Mistake(
            f"{kind.__name__} has a field {taken[0]}, which means something else here: rename it"
        )

    # Our GPT, or a fork of it, takes the defaults above. Any other class keeps its own.
    return configurator.extended(Settings, kind, [key for key in keys if not (is_like_ours and key in OF_OUR_GPT)])


def new_run(s: Settings, g: cfg.Grammar) -> checkpoint.Run:
    """A model at step 0, with its vocabulary."""
    vocabulary = data.Vocabulary.compact(g, masked=s.objective == "masked")
    n_layer, n_head, n_embd = SHAPES.get(f"{s.size} {s.attention}", SHAPES[s.size])
    longest = g.length_range[1]

    # A setting reaches the model by having the name of a field of GPTConfig. Some must first be worked out.
    config = {key: x for key, x in asdict(s).items() if key in OF_OUR_GPT or not hasattr(Settings, key)}
    config |= {
        "vocab_size": vocabulary.size,
        "block_size": s.block_size or (int(longest) + 2 if longest <= 4094 else 512),
        "n_layer": s.n_layer or n_layer,
        "n_head": s.n_head or n_head,
        "n_embd": s.n_embd or n_embd,
        "canon": s.canon.upper(),
        "causal": s.objective == "next",
    }

    if not (s.model or s.ids or s.tokenizer != "compact" or s.init_from != "scratch"):
        torch.manual_seed(s.seed)
        return checkpoint.Run(g, vocabulary, model.GPT(model.GPTConfig(**config)), asdict(s), step=0, log=[])

    # Other weights, or another class, may not be what was asked for. The run records what is true.
    from nanocfg.training import inherit

    typed = configurator.typed(s)
    run = inherit.new_run(
        inherit.Origin(s.init_from, s.model, s.ids, s.tokenizer, s.block_size, s.seed), g, config, typed
    )
    true = inherit.true_settings(run, asdict(s), asdict(type(s)()), typed, config)
    return replace(run, settings=asdict(s) | true, kept=sorted(true))


def new_optimizers(s: Settings, gpt: model.LanguageModel, dtype: torch.dtype) -> list[Any]:
    """AdamW, and then Muon if it is to have the hidden matrices."""
    c = gpt.config
    roles = muon.roles(gpt, c.vocab_size, c.block_size, c.n_embd)
    hidden = roles["matrices"] + roles["filters"]
    has_muon = bool(s.muon_rate and hidden)

    decayed = set(roles["tables"] if has_muon else roles["tables"] + hidden)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in gpt.parameters() if p in decayed], "weight_decay": s.weight_decay},
        {"params": roles["rest"], "weight_decay": 0.0},  # biases, gains and Canon layers
    ]
    adamw = torch.optim.AdamW(groups, s.learning_rate, (s.beta1, s.beta2), s.adam_eps, fused=True)
    if not has_muon:
        return [adamw]
    groups = [{"params": roles[role], "filters": role == "filters"} for role in ("matrices", "filters") if roles[role]]
    dtype = torch.float32 if dtype == torch.float16 else dtype
    return [adamw, muon.Muon(groups, s.muon_rate, s.weight_decay, s.muon_momentum, dtype)]


def schedule(s: Settings, step: int) -> float:
    """The share of the peak rates at a step, counted from 0."""
    rising = (step + 1) / max(1, s.warmup_iters)
    falling = (s.max_iters - step) / max(1, s.decay_fraction * s.max_iters)
    return min(1, rising, falling)


# ---------------------------------------------------------------------------------------- the loop


def loop(s: Settings, run: checkpoint.Run, stream: data.Stream, evaluate: Callable[[], dict[str, float]]) -> None:
    """Train up to max_iters, or until a signal comes."""
    gpt = run.gpt
    rank, world = processes.rank(), processes.count()
    shared: Any = gpt
    if world > 1:  # a backward pass then averages the gradients. Someone else's model may leave some weights unused
        shared = DistributedDataParallel(gpt, find_unused_parameters=run.is_own)
        shared.broadcast_buffers = run.is_own  # ours never change
    net = torch.compile(shared) if s.compile else shared

    # The weights stay in float32, and the passes may take less. In float16 the loss is scaled, against underflow.
    dtype = devices.pick_dtype(s.dtype, gpt)
    autocast = torch.autocast(gpt.device.type, dtype, enabled=dtype != torch.float32)
    scaler = torch.amp.GradScaler(gpt.device.type, enabled=dtype == torch.float16)
    optimizers = new_optimizers(s, gpt, dtype)

    # Losses are sums over tokens. We divide by the mean number in a batch, since its own would favour short strings.
    scale = stream.scale / world  # gradients are averaged over the processes
    columns = torch.tensor(run.vocabulary.ids, device=gpt.device)  # the model's ids for EOS and the grammar's tokens

    plan = supervisor.Plan(*(getattr(s, key) for key in supervisor.Plan._fields))
    with supervisor.Supervisor(plan, run, stream, [*optimizers, scaler]) as job:
        if job.is_due(s.eval_interval):  # the run was stopped in this evaluation
            job.log_and_save(lambda: record(run, evaluate))

        for step in range(run.step, s.max_iters):
            batch = job.next_batch() if job.all_go_on() else None
            if batch is None:  # a signal has come
                break

            # A resumed run must drop the same units as an unbroken one.
            torch.manual_seed(int(cfg.random_stream(s.seed, f"dropout {rank}", step).integers(1 << 62)))

            # Forward and backward, in as many pieces as memory needs. The processes exchange gradients in the last.
            logged: Any = Counter()
            pieces = s.gradient_accumulation_steps
            for k in range(pieces):
                piece = batch.share(k, pieces, gpt.device)
                if s.compile and not s.packed:  # lengths vary: compile once for all, and not for the first alone
                    torch._dynamo.maybe_mark_dynamic(piece.x, 1)
                with shared.no_sync() if world > 1 and k < pieces - 1 else nullcontext():
                    with autocast:
                        logits = net(piece.x, piece.lengths)  # (B, T, vocab_size)
                    loss = piece.loss(logits, columns)  # the cross-entropy
                    logged["train_loss"] += loss.detach()
                    if s.root_loss:
                        loss = piece.root_loss(logits, columns)
                    # A second loss goes here: add it to `loss`, and to `logged` under a name of its own.
                    scaler.scale(loss / scale).backward()

            # Clip, and step.
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(gpt.parameters(), s.grad_clip or math.inf)
            has_overflowed = scaler.is_enabled() and not norm.isfinite()  # then both optimizers skip the step
            for optimizer, peak in zip(optimizers, (s.learning_rate, s.muon_rate), strict=False):
                for group in optimizer.param_groups:
                    group["lr"] = peak * schedule(s, step)
                if not has_overflowed:
                    optimizer.step()
            scaler.update()
            gpt.zero_grad()
            job.end_step(batch, logged, norm)

            # Evaluate, and save.
            if job.is_due(s.snapshot_interval):
                job.save_snapshot()
            if job.is_due(s.eval_interval):
                job.log_and_save(lambda: record(run, evaluate))


def record(run: checkpoint.Run, evaluate: Callable[[], dict[str, float]]) -> dict[str, Any]:
    """One line of the log: each training loss, per token since the last line, and the scores on fresh strings."""
    targets = max(1, run.sums["targets"])
    scores = {name: total / targets for name, total in run.sums.items() if name != "targets"}
    scores |= evaluate()  # a number that you add here is logged and drawn
    return scores


# ----------------------------------------------------------------------------------- the whole run


def open_run(s: Settings, folder: Path) -> checkpoint.Run:
    """The run that these settings ask for: as it was saved in the folder, or new."""
    g = cfg.load(s.grammar, s.mean_length, s.notation)
    if s.bags:
        g = families.with_bags(g, s.bags, s.bag_tokens, s.bag_weights, s.bag_seed)
    g.require_finite()
    corpus = resume.read_corpus(s.train_file, g, s.blank_lines) if s.train_file else []
    asked = resume.Request(g, corpus, asdict(s), asdict(type(s)()), configurator.typed(s), lambda: new_run(s, g))
    return resume.open_run(folder, asked, s.overwrite, [s.model] if s.model else [])


def announce(s: Settings, run: checkpoint.Run, dtype: torch.dtype) -> None:
    """What is about to be trained, and what to expect of it."""
    size = sum(p.numel() for p in run.gpt.parameters())
    machine = f"{str(dtype).removeprefix('torch.')} on {processes.count()} x {run.gpt.device.type}"
    console.say(f"{run.folder}: {run.variant} on {run.g.name}, {size:,} parameters, {machine}")
    if paper := measures.in_the_paper(run.g, run.variant):
        scores = f"{paper[0]:.1%} valid samples and a KL of {paper[1]:.5f}"
        console.say(f"the paper's {run.variant}, at its full size and after 4.9B tokens, has {scores}")
    if s.max_depth is not None:
        console.say(conditional.about_depth(run.g, run.settings.get("old_depth", False)))
    if s.snapshot_interval:
        count = math.ceil(s.max_iters / s.snapshot_interval)
        console.say(f"snapshots: {count}, which will take {count * 4 * size / 1e6:,.1f} MB of disk")
    if s.compile:
        console.say("the first steps compile the model, which takes minutes")


def train(s: Settings) -> checkpoint.Run:
    checkpoint.require_no_stray_model(s)
    folder = Path(s.out_dir or Path("out") / Path(s.grammar).stem.lower())
    if s.batch_size < (shares := processes.launched() * s.gradient_accumulation_steps):
        cause = "the processes times gradient_accumulation_steps"
        raise configurator.Mistake(f"batch_size must be at least {shares}: {cause}")

    # Under torchrun, join the other processes. They wait while rank 0 evaluates, hence the patience.
    device = processes.own_device(s.device)
    if processes.launched() > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=1))
    leads = processes.rank() == 0
    less_memory = "raise --gradient_accumulation_steps, which leaves the experiment as it is"

    with processes.leaving_together(device), processes.sole_use(folder), devices.if_out_of_memory(less_memory):
        # The model, new or as it was saved. Some settings may be the run's own, as the shape is after --init_from.
        run = open_run(s, folder)
        run.gpt.to(device).train()
        s = replace(s, **{key: run.settings[key] for key in run.kept})

        # The data. A batch depends on the seed and the step alone, so a resumed run sees what an unbroken one would.
        stream = data.Stream(
            run.g,
            run.vocabulary,
            s.batch_size,
            run.gpt.config.block_size,
            packed=s.packed,
            exact_targets=bool(s.exact_targets),
            perturb=s.perturb,
            gamma=s.gamma,
            seed=s.seed,
            source=run.source,
            labels=False,  # True gives each batch its trees
        )

        # Whatever can be refused is refused now, before anything is written.
        dtype = devices.pick_dtype(s.dtype, run.gpt)
        if s.compile:
            devices.require_compiler(device)
        resume.check(run, stream, s.max_iters - run.step, s.eval_samples, s.data_workers, dtype)
        has_work = run.step < s.max_iters or bool(run.sums)  # sums are left if an evaluation was cut short
        evaluate = judge.evaluator(run, s.eval_samples if leads and has_work else 0, s.seed)
        resume.note_code(run, contract.code_hash(__file__, run.gpt.file), has_work)

        if has_work or run.is_new:
            if leads:
                announce(s, run, dtype)
            loop(s, run, stream, evaluate)
        elif leads:
            console.say(f"{folder}: this run is already finished: raise --max_iters to go on")

    if run.step < s.max_iters or (leads and run.sums):
        again = "the same command without --overwrite" if s.overwrite else "the same command"
        raise SystemExit(f"stopped and saved at step {run.step}: {again} resumes" if leads else 1)
    run.gpt.eval()
    return run


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(settings_for, train, argv)


if __name__ == "__main__":
    main()
