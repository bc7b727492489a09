"""How a run is going: the sums of its losses, its pace, and the lines that show them.

To read a number from a GPU makes the host wait for it. So a step only notes its tensors, and `look` reads several steps'.
"""

import math
import sys
import time
from collections import defaultdict
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from nanocfg import checkpoint, configurator, console
from nanocfg.training import processes

_EARLY = (2, 10)  # steps after a start at which a line comes, whatever the interval


class Progress:
    def __init__(self, run: checkpoint.Run, tokens: float, max_iters: int, log_interval: int, compiles: bool) -> None:
        self.run = run
        self.tokens = tokens  # in a step
        self.max_iters = max_iters
        self.log_interval = log_interval
        self.compiles = compiles
        self.first_step = run.step
        self.bar = tqdm(total=max_iters, initial=run.step, disable=None if processes.rank() == 0 else True)

        self.unread: list[tuple[int, dict[str, Tensor]]] = []  # each step's count of targets, and its losses
        self.stride = 1  # steps from one look to the next
        self.began = 0.0  # the first of those steps
        self.graphs = 0  # how many torch.compile had made by then
        self.timed: list[tuple[int, float]] = []  # (steps, seconds) between looks, without warm-up and compiling
        self.waited = 0.0  # seconds for data, since the last advice
        self.unadvised = 0.0  # and in all
        self.recent: dict[str, float] = defaultdict(float)  # the sums since the last line

    def _graphs(self) -> int:
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] if self.compiles else 0

    def begin_step(self) -> None:
        if not self.unread:
            self.began = time.perf_counter()
            self.graphs = self._graphs()

    def end_step(self, targets: int, losses: dict[str, Tensor]) -> None:
        self.unread.append((targets, losses))
        self.run.step += 1
        self.bar.update()

    def look(self) -> None:
        """Add the unread steps of all processes to the run's sums. A loss that is not finite stops the run."""
        if not self.unread:
            return
        run, steps = self.run, len(self.unread)
        names = [name for _, losses in self.unread for name in losses] + ["targets"] * steps
        values = torch.stack([x.float() for _, losses in self.unread for x in losses.values()]).tolist()
        values += [targets for targets, _ in self.unread]
        self.unread = []
        *totals, seconds = processes.summed([*values, time.perf_counter() - self.began], run.gpt.device)
        for name, total in zip(names, totals, strict=True):
            if not math.isfinite(total):
                raise configurator.Mistake(f"{name} is {total}; the last checkpoint is kept: lower the learning rate")
            run.sums[name] = run.sums.get(name, 0) + total
            self.recent[name] += total

        # Look again in about a second, or in 10 steps. All processes have the same mean time, and so agree on that.
        seconds /= processes.count()
        self.stride = int(min(10, max(1, steps / max(seconds, 1e-9))))
        run.seconds += seconds
        if run.step - steps > self.first_step and self._graphs() == self.graphs:
            self.timed = [*self.timed[-199:], (steps, seconds)]
            self._advise(seconds)
        else:
            self.waited = 0.0

    @property
    def pace(self) -> float | None:
        """Seconds a step on this machine, and not on any earlier one."""
        if not self.timed:
            return None
        return sum(seconds for _, seconds in self.timed) / sum(steps for steps, _ in self.timed)

    def position(self) -> str:
        step = f"step {self.run.step}/{self.max_iters}"
        if self.pace is None:
            return step
        return f"{step}, {timedelta(seconds=round(self.pace * (self.max_iters - self.run.step)))} left"

    def _advise(self, seconds: float) -> None:
        if processes.rank() or self.pace is None:
            return
        hours = self.pace * (self.max_iters - self.run.step) / 3600
        if len(self.timed) == 2 and self.run.gpt.device.type == "cpu" and hours > 12:
            console.say(f"note: this run will take {hours:,.0f} hours on a CPU. config/cfg3f_cpu.py suits one")
        self.unadvised += seconds
        if self.run.step - self.first_step >= 100 and self.waited > max(1, 0.15 * self.unadvised):
            advice = "raise --data_workers if cores are free"
            console.say(f"note: {self.waited / self.unadvised:.0%} of the time goes on waiting for data: {advice}")
            self.unadvised = math.inf  # once is enough

    @property
    def line_is_due(self) -> bool:
        is_early = self.run.step - self.first_step in _EARLY
        return bool(self.log_interval) and (is_early or self.run.step % self.log_interval == 0)

    def line(self, rate: float, norm: float) -> dict[str, Any]:
        """Just after a look: say how the last steps went, unless a terminal has the bar. Returns the same as numbers."""
        loss = self.recent["train_loss"] / max(1, self.recent["targets"])
        self.recent.clear()
        found = {"step": self.run.step, "recent_loss": loss, "learning_rate": rate, "grad_norm": norm}
        text = f"{self.position()}: loss {loss:.4f}, rate {rate:.3g}, gradient norm {norm:.3g}"
        if self.pace:
            found["tokens_per_second"] = self.tokens / self.pace
            found["seconds_left"] = self.pace * (self.max_iters - self.run.step)
            text += f", {self.tokens / self.pace:,.0f} tokens/s"
        if not sys.stderr.isatty():
            console.say(text)
        return found
