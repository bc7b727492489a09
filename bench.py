"""Speed and peak memory, at the usual size and at ten times it, beside the authors' code and nanoGPT if given.
The DP is also timed beside genlm-grammar, if that is installed.

    python bench.py [--authors path/to/PhysicsLM4] [--nanogpt path/to/nanoGPT] [--only check rows]
    python bench.py --only learn [--nanogpt path/to/nanoGPT]    the time to learn the demo; nanoGPT takes an hour
    python bench.py --only commands                             each stage as a whole command

Every measurement has a process of its own, which our training steps share with nanoGPT's.
Run it on a quiet machine, under Linux or macOS.
"""

import importlib.util
import io
import json
import multiprocessing
import os
import random
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from nanocfg import ROOT, cfg, configurator, exact

Work = Literal["sample", "labels", "check", "rows", "dp", "step", "generate", "pace", "learn", "commands"]


@dataclass(frozen=True)
class Settings:
    only: tuple[Work, ...] = ("sample", "labels", "check", "rows", "dp", "step", "generate", "pace")  # what to time
    authors: str | None = None  # a checkout of facebookresearch/PhysicsLM4; it needs xlsxwriter
    nanogpt: str | None = None  # a checkout of karpathy/nanoGPT
    grammar: str = "cfg3f"  # one of the authors' nine, if they are timed too
    num_samples: int = 4000  # strings at the usual size; generation takes 1 in 125 of them
    n_layer: int = 4  # of the models that are timed
    n_head: int = 8  # of the models that are timed
    n_embd: int = 128  # of the models that are timed
    block_size: int = 256  # tokens in a sequence of a training step
    batch_size: int = 8  # sequences in a training step
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "float32"  # of the training steps
    device: str = "auto"  # cpu, cuda or mps
    our_steps: tuple[int, ...] = (300, 400, 500, 600, 800, 1200)  # the runs that `learn` tries, until one reaches 99%
    sampled_steps: tuple[int, ...] = (1000, 2000, 3000)  # the same from sampled tokens, as nanoGPT learns
    their_steps: tuple[int, ...] = (11_000, 22_000, 44_000)  # and nanoGPT's

    def __post_init__(self) -> None:
        configurator.require(self, "n_layer n_head n_embd block_size batch_size our_steps sampled_steps their_steps", 1)
        if self.num_samples < 100 or self.num_samples % 100:
            raise configurator.Mistake("--num_samples must be a multiple of 100")


Timing = tuple[float, float]  # (seconds, units of work done)


def timed(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _run(*words: object, **options: Any) -> None:
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, check=False, **options)
    if done.returncode:
        raise configurator.Mistake(f"{words[0]} failed: {done.stderr.strip().splitlines()[-1]}")


def peer(checkout: Any, file: str) -> Any:
    """The module in the file of this name that is nearest the top of a checkout."""
    path = min(Path(checkout).rglob(file), key=lambda found: len(found.parts), default=None)
    if path is None:
        raise configurator.Mistake(f"no {file} under {checkout}")
    try:
        return SimpleNamespace(**runpy.run_path(str(path)))
    except ImportError as error:
        raise configurator.Mistake(f"{path} needs {error.name}: install it") from None


# ---------------------------------------------------------------------------------------- grammars


def grammar_work(s: Settings, work: str, n: int) -> Timing:
    """Sampling counts tokens. The DP counts strings, and `check` is the whole command, from its start."""
    g = cfg.load(s.grammar)
    rng = np.random.default_rng(0)
    if work == "sample":
        return sum(timed(lambda: cfg.sample(g, 100, rng)) for _ in range(n // 100)), n * g.mean_length
    if work == "labels":
        return sum(
            timed(lambda: cfg.sample_trees(g, 100, rng)[1].labels(g)) for _ in range(n // 100)
        ), n * g.mean_length
    chunks = (cfg.sample(g, min(2000, n - done), rng) for done in range(0, n, 2000))
    if work == "rows":
        return sum(timed(partial(exact.next_rows, g, strings)) for strings in chunks), n
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.writelines(g.decode(string) + "\n" for strings in chunks for string in strings)
        file.flush()
        return timed(lambda: _run(ROOT / "cfg.py", "check", "--grammar", s.grammar, "--input", file.name)), n


def authors_work(s: Settings, work: str) -> Timing:
    """Their sampler, and their DPs on the three of 200 samples that are nearest the mean length."""
    module = peer(s.authors, "data_cfg.py")
    rng = random.Random(0)
    mean = cfg.load(s.grammar).mean_length
    theirs = module.CFG_Config.from_graph(Path(module.__file__).parent / "configs" / f"{s.grammar}.json")
    if work in ("sample", "labels"):
        draw = theirs.generate_onedata_pure if work == "sample" else theirs.generate_onedata
        return sum(timed(lambda: draw(rng)) for _ in range(s.num_samples)), s.num_samples * mean
    strings = sorted((theirs.generate_onedata_pure(rng) for _ in range(200)), key=lambda x: abs(len(x) - mean))[:3]
    if work == "check":
        return timed(lambda: [theirs.solve_dp_noneq_fast(x, no_debug=True) for x in strings]), 3
    return timed(lambda: [theirs.solve_dp_prob_highprecision(x, debug=False) for x in strings]), 3


def dp_milliseconds(s: Settings) -> dict[str, list[float]]:
    """For a string's probability and for its rows: ours in a batch, ours on one string at a time, and genlm-grammar's."""
    g = cfg.load(s.grammar)
    strings = cfg.sample(g, 200)

    def as_they_grow(g: cfg.Grammar, strings: cfg.Strings) -> None:
        for i in range(max(map(len, strings)) + 1):
            exact.next_rows(g, [x[:i] for x in strings if len(x) >= i])

    found = {}
    for name, call in (("probability", cfg.log2p), ("rows", exact.next_rows), ("rows, token by token", as_they_grow)):
        call(g, strings[:1])  # the grammar's tables are made once, as the peer's are
        found[name] = [timed(partial(call, g, strings)), sum(timed(partial(call, g, [x])) for x in strings)]

    if importlib.util.find_spec("genlm"):
        from genlm.grammar import CFG, Float
        from genlm.grammar.parse import earley

        theirs = CFG(Float, g.start, {"'" + t for t in g.terminals})
        for a, sides in g.rules.items():
            for rhs, p in sides.items():
                theirs.add(p, a, *rhs)
        parser, predictor = earley.Earley(theirs), earley.EarleyLM(theirs)
        found["probability"].append(0.0)
        found["rows"].append(0.0)
        for string in strings:
            words = tuple("'" + g.columns[t] for t in string)
            found["probability"][-1] += timed(partial(parser, words))
            found["rows"][-1] += sum(timed(partial(predictor.p_next, words[:i])) for i in range(len(words) + 1))
            parser.clear_cache()
            predictor.clear_cache()
        found["rows, token by token"].append(found["rows"][-1])  # it knows no other way
    return {name: [1000 * x / len(strings) for x in seconds] for name, seconds in found.items()}


# ------------------------------------------------------------------------------------------ models


def _model(s: Settings, variant: str) -> tuple[Any, Callable[[], float], int]:
    """One of our variants, or nanoGPT of the same shape; a function that takes an AdamW step; and BOS."""
    import torch  # here, so that the grammars' memory is measured without it

    from nanocfg import data, devices, model

    device, g = devices.pick(s.device), cfg.load(s.grammar)
    v = data.Vocabulary.compact(g)
    stream = data.Stream(g, v, s.batch_size, s.block_size)
    batch = stream.get_batch(0).share(0, 1, device)
    shape: dict[str, Any] = {key: getattr(s, key) for key in ("n_layer", "n_head", "n_embd", "block_size")}
    if variant == "nanoGPT":
        module = peer(s.nanogpt, "model.py")
        gpt = module.GPT(module.GPTConfig(vocab_size=v.size, bias=False, **shape)).to(device)
        optimizer = gpt.configure_optimizers(0.0, 3e-3, (0.9, 0.98), device.type)
    else:
        gpt = model.GPT(model.GPTConfig(v.size, attention=variant, bias=False, **shape)).to(device)
        optimizer = torch.optim.AdamW(gpt.parameters(), 3e-3, (0.9, 0.98), weight_decay=0.0, fused=True)
    dtype = devices.pick_dtype(s.dtype, gpt)

    def step() -> float:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            if variant == "nanoGPT":
                _, loss = gpt(batch.x, batch.y)
            else:
                loss = batch.loss(gpt(batch.x)) / stream.scale
        loss.backward()
        torch.nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return gpt, step, v.bos


def generation(s: Settings, variant: str, n: int) -> Timing:
    """n strings of 250 tokens, in batches of the usual size."""
    gpt, _, bos = _model(s, variant)
    if variant == "nanoGPT":
        prompts = gpt.lm_head.weight.new_full((n, 1), bos).long()
        return timed(lambda: gpt.eval().generate(prompts, 250).tolist()), n * 250
    size = max(1, s.num_samples // 125)
    return timed(lambda: gpt.eval().generate([[bos]] * n, 251, batch_size=size)), n * 250


def pace(s: Settings, name: str) -> tuple[float, float]:
    """Microseconds a token on a shipped model, as sample.py runs it: in a forward pass, and generated."""
    from nanocfg import checkpoint, judge

    run = checkpoint.load(f"pretrained/{name}", s.device)
    true = cfg.sample(run.g, s.num_samples // 20)
    forward = timed(lambda: judge.log_rows(run, true))
    began = time.perf_counter()
    own = judge.complete(
        run, [true[0][:0]] * (s.num_samples // 8), judge.length_limit(run.g), 1.0, np.random.default_rng(0)
    )
    generated = time.perf_counter() - began
    return 1e6 * forward / sum(len(x) + 1 for x in true), 1e6 * generated / sum(len(x) + 1 for x in own.strings)


def steps(s: Settings, variants: Sequence[str], n: int) -> list[Timing]:
    """n steps of each. They take turns, since a machine's pace can drift by more than they differ."""
    models = [_model(s, variant) for variant in variants]
    seconds = [[timed(step) for _, step, _ in models] for _ in range(3 + n)]
    return [(n * median, n * s.batch_size * s.block_size) for median in np.median(seconds[3:], 0)]


# ----------------------------------------------------------------------------------- time to learn

# nanoGPT has the demo's shape, and a context that holds its longest string. These are the best settings that we tried.
_THEIR_FLAGS = """--n_layer=4 --n_head=4 --n_embd=64 --block_size=72 --batch_size=12 --gradient_accumulation_steps=1
--learning_rate=2e-3 --min_lr=0.0 --warmup_iters=500 --beta2=0.98 --weight_decay=0.0 --eval_iters=1 --log_interval=1000
--device=cpu --dtype=float32 --compile=False""".split()


def _cpu_seconds(*words: object, cwd: str | None = None) -> float:
    """What a whole Python command takes, on one thread."""
    before = os.times()
    _run(*words, cwd=cwd, env=os.environ | {"OMP_NUM_THREADS": "1"})
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def _train_ours(s: Settings, n: int, folder: Path, is_exact: bool) -> float:
    config = ROOT / "config/demo_fast.py"
    flags = f"--max_iters {n} --eval_interval {n} --eval_samples 0 --device cpu --dtype float32".split()
    flags += [f"--exact_targets={is_exact}", f"--root_loss={is_exact}"]
    return _cpu_seconds(ROOT / "train.py", config, *flags, "--out_dir", folder / "run")


def _train_theirs(s: Settings, n: int, folder: Path) -> float:
    """nanoGPT's own train.py, on more strings than it has time to read. Making them is not timed."""
    _run(ROOT / "cfg.py", "prepare", "--grammar", "demo", "--num_samples", 20 * n, "--out_dir", folder / "data")
    flags = [f"--{key}={n}" for key in ("max_iters", "lr_decay_iters", "eval_interval")]
    flags += [f"--dataset={folder / 'data'}", f"--out_dir={folder}"]
    seconds = _cpu_seconds("train.py", *_THEIR_FLAGS, *flags, cwd=s.nanogpt)
    _run(ROOT / "train.py", "--init_from", folder, "--max_iters", 0, "--out_dir", folder / "run")
    return seconds


def _time_to_learn(s: Settings) -> None:
    """Ever longer runs on the demo, each from scratch with a whole schedule, and each judged on 2,000 samples."""
    learners: dict[str, Any] = {
        "ours, exact targets": (partial(_train_ours, is_exact=True), s.our_steps),
        "ours, sampled tokens": (partial(_train_ours, is_exact=False), s.sampled_steps),
    }
    if s.nanogpt:
        learners["nanoGPT"] = (_train_theirs, s.their_steps)

    _show("time to learn", "steps", "CPU seconds", "valid samples, %")
    for name, (learn, lengths) in learners.items():
        for n in sorted(lengths):
            with tempfile.TemporaryDirectory() as folder:
                seconds = learn(s, n, Path(folder))
                _run(ROOT / "sample.py", "--ckpt", Path(folder, "run"), "--num_samples", 2000, "--cuts", 0)
                valid = 100 * json.loads(Path(folder, "run", "sample.json").read_bytes())["accuracy"]["0"]
            _show(name, n, f"{seconds:.0f}", f"{valid:.2f}")
            if valid >= 99:
                break


# ---------------------------------------------------------------------------------- whole commands

COMMANDS = ["train.py config/quick.py"]
COMMANDS += [f"{stage}.py --ckpt out/quick" for stage in ("sample", "probe", "attention", "patch", "robust", "view")]
COMMANDS += [f"{stage}.py --ckpt pretrained/cfg3f" for stage in ("sample", "probe", "view")]


def _time_commands() -> None:
    _show("CPU seconds", "peak MB", "command")
    with tempfile.TemporaryDirectory() as folder:
        for command in COMMANDS:
            script, *flags = command.split()
            seconds, peak = apart(partial(_cpu_seconds, cwd=folder), ROOT / script, *flags)
            _show(f"{seconds:.0f}", f"{peak:.0f}", command)


# --------------------------------------------------------------------------------------- the table


def _with_memory(job: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    import resource  # late: Windows lacks it

    sys.stdout = io.StringIO()  # peers print as they please
    found = job(*arguments)
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return found, peak / (1e6 if sys.platform == "darwin" else 1e3)


def apart(job: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """What a job returns in a process of its own, and that process's peak megabytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_with_memory, job, *arguments).result()


def row(s: Settings, work: str, variant: str) -> None:
    """Our work at two sizes, and then beside the peer's."""
    if work == "step":
        ((small,), low), ((large,), high) = (apart(steps, s, [variant], n) for n in (3, 30))
        ours, theirs = apart(steps, s, [variant, "nanoGPT"], 30)[0] if s.nanogpt else (large, None)
    elif work == "generate":
        n = max(1, s.num_samples // 125)
        (small, low), (large, high) = (apart(generation, s, variant, size) for size in (n, 10 * n))
        ours, theirs = small, s.nanogpt and apart(generation, s, "nanoGPT", n)[0]
    else:
        (small, low), (large, high) = (apart(grammar_work, s, work, n) for n in (s.num_samples, 10 * s.num_samples))
        ours, theirs = large, s.authors and apart(authors_work, s, work)[0]

    rate = ours[1] / ours[0]
    unit = "strings" if work in ("check", "rows") else "tokens"
    sizes = [f"{small[0]:.2f}, {large[0]:.2f}", f"{low:.0f}, {high:.0f}"]
    beside = [f"{theirs[1] / theirs[0]:,.2f}", f"{rate * theirs[0] / theirs[1]:,.2f}"] if theirs else []
    _show(f"{work} {variant}", f"{rate:,.0f} {unit}/s", *sizes, *beside)


def _show(*cells: object) -> None:
    print("".join(f"{cell!s:22}" for cell in cells).rstrip(), flush=True)


def bench(s: Settings) -> None:
    if rates := [work for work in s.only if work not in ("dp", "pace", "learn", "commands")]:
        _show("work", "rate", "seconds at 1x, 10x", "peak MB at 1x, 10x", "peer's rate", "ratio")
    for work in rates:
        for variant in {"step": ["abs", "rel", "rot", "pos", "uni"], "generate": ["abs"]}.get(work, [""]):
            row(s, work, variant)

    if "dp" in s.only:
        _show("ms a string", "in a batch", "one at a time", "genlm-grammar")
        for name, times in apart(dp_milliseconds, s)[0].items():
            _show(name, *(f"{x:.2f}" for x in times))
    if "pace" in s.only:
        _show("microseconds a token", "in a forward pass", "generated", "ratio", "peak MB")
        for name in ("cfg3f", "plain_rot", "plain_rel"):
            (forward, generated), peak = apart(pace, s, name)
            _show(name, f"{forward:.0f}", f"{generated:.0f}", f"{generated / forward:.2f}", f"{peak:.0f}")
    if "learn" in s.only:
        _time_to_learn(s)
    if "commands" in s.only:
        _time_commands()


def main(argv: Sequence[str] | None = None) -> None:
    configurator.run(Settings, bench, argv)


if __name__ == "__main__":
    main()
