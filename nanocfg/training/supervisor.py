"""All that keeps a run safe while the loop of train.py takes its steps: signals, saving, explosions and progress.

Rank 0 alone evaluates and writes. Here `s` is train.py's settings.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nanocfg import cfg, checkpoint, configurator, console, data, folders
from nanocfg.training import logbook, processes


class Supervisor(ExitStack):
    """Entering it makes the folder ready. Leaving it saves a run that was stopped by a signal."""

    def __init__(self, s: Any, run: checkpoint.Run, stream: data.Stream, optimizers: Sequence[Any]) -> None:
        """`optimizers` are all that has a state to save beside the model. They get the checkpoint's."""
        super().__init__()
        self.s = s
        self.run = run
        self.stream = stream
        self.optimizers = optimizers
        self.leads = processes.rank() == 0
        self.times: list[tuple[float, float]] = []  # for each step since this start: (waiting for data, in all)
        self.send: Callable[[], None] = lambda: None
        for optimizer, state in zip(optimizers, run.optimizer or [], strict=False):
            try:
                if state:  # a scaler that was off has none
                    optimizer.load_state_dict(state)
            except ValueError:
                cure = f"take its weights with --init_from {run.folder} and another --out_dir"
                raise configurator.Mistake(f"the saved optimizers hold other groups of weights: {cure}") from None

        # The loss on one fixed batch tells whether the checkpoint on disk may be replaced.
        rows = min(stream.batch_size, max(2, int(2000 * stream.batch_size / stream.tokens)))
        fixed = replace(stream, batch_size=rows, exact_targets=False, purpose="check")
        self.fixed_batch = fixed.get_batch(0).share(0, 1, run.gpt.device)
        self.saved_step = run.step
        self.saved_loss = self._fixed_loss()

    def __enter__(self) -> "Supervisor":
        s, run = self.s, self.run
        self.signals = self.enter_context(processes.deferred_signals())
        try:
            if self.leads:
                self._begin()
        except BaseException:
            self.close()
            raise
        self.bar = self.enter_context(tqdm(total=s.max_iters, initial=run.step, disable=None if self.leads else True))
        share = (processes.rank(), processes.count(), s.data_workers)
        batches = self.stream.batches(run.step, *share, s.max_iters, stopped=lambda: bool(self.signals))
        self.batches = self.enter_context(closing(batches))
        self.push(self._save_if_stopped)
        return self

    def _begin(self) -> None:
        s, run = self.s, self.run
        is_new = run.optimizer is None and not run.step
        old = run.folder / "ckpt.pt"
        if old.exists() and old.name not in folders.owned(run.folder, "train") and "format" in checkpoint.read(old):
            folders.adopt(run.folder, "train", old.name)  # it was copied here, but it says itself that it is ours
        names = ["ckpt.pt", "log.jsonl", f"log.{s.figures}"] + ["with_bags.cfg"] * bool(run.g.bags)
        folders.require_room(run.folder, "train", names)

        if is_new:
            folders.retire(run.folder)
        elif run.step < s.max_iters:
            console.say(f"resuming at step {run.step}")
        elif not run.sums:
            console.say("this run is already finished: raise --max_iters to go on")
        if s.wandb_log:
            self.send = self.enter_context(logbook.weights_and_biases(s, run))
            self.send()

        # A run that was killed may have left snapshots of steps that are now to be taken again.
        snapshots = [name for name in folders.owned(run.folder, "train") if name.startswith("snapshots/")]
        if ahead := [name for name in snapshots if run.folder / name not in run.snapshots()]:
            folders.set_aside(run.folder, ahead, folders.vacant(run.folder, "killed"))

        planned = run.settings["max_iters"]
        if s.max_iters > planned and run.step:
            cause = f"max_iters rises from {planned} to {s.max_iters}, so rates that had fallen rise again"
            console.say(f"{cause}. The run so far is kept as {self._keep_copy()}")
            run.extended.append((run.step, planned))
        run.settings["max_iters"] = s.max_iters
        if is_new or run.optimizer is not None:  # a published model stays as it is
            self._save()
        if run.g.bags:  # for cfg.py and exact.py, which read no checkpoints
            folders.write(folders.claim(run.folder, "train", "with_bags.cfg"), cfg.to_text(run.g).encode())

    # ------------------------------------------------------------------------------------ one step

    def next_batch(self) -> data.Batch | None:
        """This process's share of the next batch, or None if any process has had a signal."""
        self.began = time.perf_counter()
        batch = next(self.batches, None)
        self.waited = time.perf_counter() - self.began
        (signals,) = processes.summed([len(self.signals)], self.run.gpt.device)
        return None if signals else batch

    def pieces(self, batch: data.Batch, net: Any) -> Iterator[data.Batch]:
        """The batch on the device, a piece at a time. The processes exchange gradients only during the last."""
        s, run = self.s, self.run
        if s.dropout or run.is_own:  # so that a resumed run drops the same units
            torch.manual_seed(int(cfg.random_stream(s.seed, f"dropout {processes.rank()}", run.step).integers(1 << 62)))
        parts = s.gradient_accumulation_steps
        for k in range(parts):
            piece = batch.share(k, parts, run.gpt.device)
            if s.compile and not s.packed:  # lengths vary: compile once for all, and not for the first alone
                torch._dynamo.maybe_mark_dynamic(piece.x, 1)
            with net.no_sync() if k < parts - 1 and processes.count() > 1 else nullcontext():
                yield piece

    def end_step(self, batch: data.Batch, losses: dict[str, Any]) -> None:
        """Count the step, and add its summed losses to the log's. One that is not finite stops the run."""
        run = self.run
        sums = processes.summed([batch.targets, *(x.item() for x in losses.values())], run.gpt.device)
        for name, total in zip(["targets", *losses], sums, strict=True):
            if not math.isfinite(total):
                raise configurator.Mistake(f"{name} is {total}; the last checkpoint is kept: lower the learning rate")
            run.sums[name] = run.sums.get(name, 0) + total
        self.times.append((self.waited, time.perf_counter() - self.began))
        run.step += 1
        run.seconds += self.times[-1][1]
        self.bar.update()
        if self.leads and len(self.times) in (3, 100, 1000, 10_000):
            self._advise()

    def _time_left(self) -> timedelta:
        """At the pace of this machine, and not that of any earlier one. The first step is warm-up."""
        recent = [seconds for _, seconds in self.times[1:][-1000:] or self.times] or [self.run.seconds / self.run.step]
        return timedelta(seconds=round(sum(recent) / len(recent) * (self.s.max_iters - self.run.step)))

    def _advise(self) -> None:
        waited, seconds = map(sum, zip(*self.times[1:], strict=True))
        hours = self._time_left() / timedelta(hours=1)
        if len(self.times) == 3 and self.run.gpt.device.type == "cpu" and hours > 12:
            console.say(f"note: this run will take {hours:,.0f} hours on a CPU. config/cfg3f_cpu.py suits one")
        if len(self.times) > 3 and waited > max(1, 0.15 * seconds):
            advice = "raise --data_workers if cores are free"
            console.say(f"note: {waited / seconds:.0%} of the time goes on waiting for data: {advice}")

    # ------------------------------------------------------------------------ evaluating and saving

    def is_due(self, interval: int) -> bool:
        """Whether steps have been taken up to a multiple of the interval, or to the end."""
        run = self.run
        return self.leads and bool(interval and run.sums) and (run.step % interval == 0 or run.step == self.s.max_iters)

    def save_snapshot(self) -> None:
        path = folders.claim(self.run.folder, "train", f"snapshots/step{self.run.step}.pt")
        checkpoint.save(replace(self.run, optimizer=None), path)

    def log_and_save(self, scores: Callable[[], dict[str, Any]]) -> None:
        """Add a line to the log. A signal drops the evaluation, which the next start makes up for."""
        s, run = self.s, self.run
        if s.eval_samples:  # a job that is told to stop has only seconds left, so save first too
            self._save()
        if self.signals:
            return
        checkpoint.require_finite(run)
        found = None
        with processes.until_signal(self.signals):
            run.gpt.eval()
            found = {key: float(x) for key, x in scores().items()}
        run.gpt.train()
        if found is None:
            return

        tokens = round(run.step * self.stream.tokens)
        run.log.append({"step": run.step, "tokens": tokens, "seconds": round(run.seconds, 2)} | found)
        run.sums = {}
        shown = [f"{key} {x:.4g}" for key, x in found.items() if not logbook.LEVEL_KL.fullmatch(key)]
        console.say(f"step {run.step}/{s.max_iters}, {self._time_left()} left: {', '.join(shown)}")
        self.send()
        self._save()

    def _save_if_stopped(self, error: Any, *_: Any) -> None:
        if not error and self.leads and self.run.sums:
            self._save()

    def _save(self) -> None:
        run = self.run
        if run.step > self.saved_step:
            self._refuse_explosion()
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        checkpoint.save(replace(run, optimizer=states), folders.claim(run.folder, "train", "ckpt.pt"))
        logbook.write(run, self.s.figures)

    def _refuse_explosion(self) -> None:
        """Weights that have exploded must not replace good ones."""
        step, loss = self.run.step, self._fixed_loss()
        rise = f"the loss went from {self.saved_loss:.3g} at step {self.saved_step} to {loss:.3g} at step {step}"
        guessing = math.log(self.run.vocabulary.size)
        has_exploded = loss > 2 * max(guessing, self.saved_loss)
        if not math.isfinite(loss) or (has_exploded and self.saved_step):
            kept = f"the checkpoint of step {self.saved_step} is kept"
            raise configurator.Mistake(f"{rise}; {kept}: lower the learning rate")
        if has_exploded:  # step 0 can be made again, and without a warm-up the first steps do overshoot
            console.say(f"note: {rise}. If it stays high, lower the learning rate")
        if self.saved_step and loss > 1.25 * self.saved_loss + 0.1:  # it may yet recover
            console.say(f"note: {rise}, so the older checkpoint is kept as {self._keep_copy()}")
        self.saved_step = step
        self.saved_loss = loss

    @torch.no_grad()
    def _fixed_loss(self) -> float:
        batch = self.fixed_batch
        logits = self.run.gpt.eval()(batch.x, batch.lengths)
        self.run.gpt.train()
        return float(batch.loss(logits)) / max(1, batch.targets)

    def _keep_copy(self) -> Path:
        """Copy the checkpoint on disk to earlier/."""
        folder = self.run.folder
        kept = folder / f"earlier/step{self.saved_step}/ckpt.pt"
        if kept.exists():
            kept = folders.vacant(folder, f"step{self.saved_step}_") / "ckpt.pt"
        folders.claim(folder, "train", kept.relative_to(folder).as_posix())
        folders.write(kept, (folder / "ckpt.pt").read_bytes())
        return kept
