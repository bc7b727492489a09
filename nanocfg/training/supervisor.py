"""All that keeps a run safe while the loop of train.py takes its steps: signals, saving, and explosions.

Rank 0 alone evaluates and writes.
"""

import math
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nanocfg import cfg, checkpoint, configurator, console, data, folders, model
from nanocfg.training import logbook, processes, progress


class Plan(NamedTuple):
    """Each is the setting of that name in train.py."""

    max_iters: int
    eval_interval: int
    log_interval: int
    snapshot_interval: int
    figures: str
    data_workers: int
    compile: bool
    wandb_log: bool
    wandb_project: str | None
    wandb_run_name: str | None


class Supervisor(ExitStack):
    """Entering it makes the folder ready. Leaving it saves a run that was stopped by a signal."""

    def __init__(self, plan: Plan, run: checkpoint.Run, stream: data.Stream, optimizers: Sequence[Any]) -> None:
        """`optimizers` are all that has a state to save beside the model, AdamW first. They get the checkpoint's."""
        super().__init__()
        self.plan = plan
        self.run = run
        self.stream = stream
        self.optimizers = optimizers
        self.leads = processes.rank() == 0
        self.send: Callable[[dict[str, Any]], None] = lambda line: None  # to Weights & Biases
        self.line: dict[str, Any] = {}  # of progress, while it waits for the evaluation of its step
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
        plan, run = self.plan, self.run
        self.signals = self.enter_context(processes.deferred_signals())
        try:
            if self.leads:
                self._begin()
        except BaseException:
            self.close()
            raise
        self.progress = progress.Progress(run, self.stream.tokens, plan.max_iters, plan.log_interval, plan.compile)
        self.callback(self.progress.bar.close)

        # A lone process may give up waiting for data. One of several must take every step that the others take.
        def gives_up() -> bool:
            return bool(self.signals) and processes.count() == 1

        share = (processes.rank(), processes.count(), plan.data_workers)
        self.batches = self.enter_context(closing(self.stream.batches(run.step, *share, plan.max_iters, gives_up)))
        self.push(self._save_if_stopped)
        return self

    def _begin(self) -> None:
        plan, run = self.plan, self.run
        folders.require_writable(run.folder)
        snapshots = checkpoint.snapshots_in(run.folder)
        if run.is_new:
            folders.retire(run.folder, list(snapshots.values()), checkpoint.has_copy_of_model(run.folder))
        else:
            console.say(f"resuming at step {run.step}")
            # A run that was killed may have left snapshots of steps that are now to be taken again.
            if ahead := [f"snapshots/{path.name}" for step, path in snapshots.items() if step > run.step]:
                kept = cfg.set_aside(run.folder, ahead, "killed")
                console.say(f"the snapshots of later steps are now in {kept}")

        planned = run.settings["max_iters"]
        if plan.max_iters > planned and run.step:
            cause = f"max_iters rises from {planned} to {plan.max_iters}, so rates that had fallen rise again"
            console.say(f"{cause}. The run so far is kept as {self._keep_copy()}")
            run.extended.append((run.step, planned))
        run.settings["max_iters"] = plan.max_iters
        if plan.wandb_log:
            self.send = self.enter_context(logbook.weights_and_biases(run, plan.wandb_project, plan.wandb_run_name))
            self.send({})

        # From now on the log is replaced in place. First keep any that is not the checkpoint's, such as an edited one.
        with cfg.replacing(run.folder, "log") as new:
            logbook.write(run, new, plan.figures)
            if run.g.bags:  # for cfg.py and exact.py, which read no checkpoints
                (new / "with_bags.cfg").write_text(cfg.to_text(run.g), encoding="utf-8")
        if not run.is_own:  # as plain text, which is run only if someone gives it to --model
            with cfg.replacing(run.folder, "model") as new:
                shutil.copyfile(model.__file__, new / "model.py")
        self._save()

    # ------------------------------------------------------------------------------------ one step

    def all_go_on(self) -> bool:
        """False once any process has had a signal. They tell each other only after a look, to save waiting."""
        if self.progress.unread and processes.count() > 1:
            return True
        return processes.summed([len(self.signals)], self.run.gpt.device) == [0]

    def next_batch(self) -> data.Batch | None:
        """This process's share of the next batch, or None if a signal has ended the wait for it."""
        self.progress.begin_step()
        began = time.perf_counter()
        batch = next(self.batches, None)
        self.progress.waited += time.perf_counter() - began
        return batch

    def end_step(self, batch: data.Batch, losses: dict[str, torch.Tensor], norm: torch.Tensor) -> None:
        """Count the step. Every few steps, the processes add up their summed losses for the log."""
        plan, counted = self.plan, self.progress
        counted.end_step(batch.targets, losses)
        has_news = counted.line_is_due or self._is_at(plan.eval_interval) or self._is_at(plan.snapshot_interval)
        if has_news or len(counted.unread) >= counted.stride:
            counted.look()
        if self.leads and counted.line_is_due:
            self.line = counted.line(self.optimizers[0].param_groups[0]["lr"], norm.item())
            if not self._is_at(plan.eval_interval):
                self.send(self.line)

    # ------------------------------------------------------------------------ evaluating and saving

    def _is_at(self, interval: int) -> bool:
        return bool(interval) and (self.run.step % interval == 0 or self.run.step == self.plan.max_iters)

    def is_due(self, interval: int) -> bool:
        """For rank 0: whether steps have been taken up to a multiple of the interval, or to the end."""
        return self.leads and bool(self.run.sums) and self._is_at(interval)

    def save_snapshot(self) -> None:
        with cfg.replacing(self.run.folder / "snapshots", "snapshot") as new:
            checkpoint.save(replace(self.run, optimizer=None), new / f"step{self.run.step}.pt")

    def log_and_save(self, scores: Callable[[], dict[str, Any]]) -> None:
        """Add a line to the log. A signal or an error drops the evaluation, which the next start makes up for."""
        run = self.run
        if self.signals:
            return
        self._refuse_explosion()
        found = None
        try:
            with processes.until_signal(self.signals):
                run.gpt.eval()
                found = {key: float(x) for key, x in scores().items()}
        except Exception:
            self._save()
            raise
        run.gpt.train()
        if found is None:
            return

        tokens = round(run.step * self.stream.tokens)
        run.log.append({"step": run.step, "tokens": tokens, "seconds": round(run.seconds, 2)} | found)
        run.sums = {}
        shown = [f"{key} {x:.4g}" for key, x in found.items() if not logbook.LEVEL_KL.fullmatch(key)]
        console.say(f"{self.progress.position()}: {', '.join(shown)}")
        self.send(self.line if self.line.get("step") == run.step else {})
        logbook.write(run, run.folder, self.plan.figures)  # first: a run whose checkpoint is finished writes no more
        self._save()

    def _save_if_stopped(self, error: Any, *_: Any) -> None:
        if error:
            return
        self.progress.look()
        if self.leads and self.run.sums:
            self._refuse_explosion()
            self._save()

    def _save(self) -> None:
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        checkpoint.save(replace(self.run, optimizer=states), self.run.folder / "ckpt.pt")

    def _refuse_explosion(self) -> None:
        """Before a save: weights that have exploded must not replace good ones."""
        if self.run.step == self.saved_step:
            return
        step, loss = self.run.step, self._fixed_loss()
        rise = f"the loss went from {self.saved_loss:.3g} at step {self.saved_step} to {loss:.3g} at step {step}"
        guessing = math.log(self.run.vocabulary.size)
        has_exploded = loss > 2 * max(guessing, self.saved_loss)
        if not math.isfinite(loss) or (has_exploded and self.saved_step):
            kept = f"the checkpoint of step {self.saved_step} is kept"
            raise configurator.Mistake(f"{rise}; {kept}: {checkpoint.DIVERGED}")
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
        kept = cfg.vacant(self.run.folder, f"step{self.saved_step}_") / "ckpt.pt"
        folders.write_in_place(kept, (self.run.folder / "ckpt.pt").read_bytes())
        return kept
