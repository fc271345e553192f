"""What a person watching the run sees: a live display on a terminal, and a plain line per step anywhere."""

from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from harness.jobs.eval_journal import JournaledWorkers
from harness.jobs.outcome import is_solved
from harness.runtime import activity


def format_line(line: dict[str, Any], steps: int) -> str:
    words = [f"step {line['step']}/{steps}"]
    ks = [name for name in line if name.startswith("rollout/pass@")]
    seats = {name: name.split("/")[2] + " {:.3f}" for name in line if name.startswith("rollout/agent/")}
    shown = {
        "rollout/reward_mean": "reward {:.3f}",
        **(seats if len(seats) > 1 else {}),  # In a zero-sum game, their mean says nothing.
        **{name: name.removeprefix("rollout/") + " {:.2f}" for name in ks[:1] + ks[-1:]},
        "rollout/failed_rate": "failed {:.0%}",
        "train/teacher_kl": "teacher KL {:.3f}",
        "train/logprob_gap": "gap {:.1e}",
        "time/tokens_per_s": "{:.0f} tokens/s",
        "time/step": "{:.1f} s",
        "train/idle_share": "idle: trainer {:.0%}",
        "engine/idle_share": "engine {:.0%}",
        "engine/cache_hit_rate": "cache hits {:.0%}",
    }
    if "rollout/failed_rate" not in line:  # A supervised step.
        shown = {"train/loss": "loss {:.3f}", "time/step": shown["time/step"]}
    words += [form.format(line[name]) for name, form in shown.items() if name in line]
    if line.get("train/skipped"):
        words.append("skipped: all passed" if is_solved(line) else "skipped")
    words += [f"{name} {line[name]:.3f}" for name in line if name.startswith("eval/") and name.endswith("/pass@1")]
    return "  ".join(words)


class Progress:
    def __init__(self, steps: int, done: int, rollouts: JournaledWorkers | None = None) -> None:
        """An eval has no steps, and shows its `rollouts` instead."""
        self.doing = "starting"
        self._steps = steps
        self._done = done
        self._rollouts = rollouts
        console = Console()
        self._live: Live | None = None
        if console.file.isatty():
            self._live = Live(console=console, get_renderable=self._render, transient=True)
            self._live.start()

    def _render(self) -> Group:
        waits = activity.summary()
        if rollouts := self._rollouts:
            done, total, status = rollouts.done, rollouts.total, rollouts.status()
        else:
            done, total, status = self._done, self._steps, f"step {self._done}/{self._steps}  {self.doing}"
        status += f"  waiting for {waits}" if waits else ""
        return Group(ProgressBar(max(total, 1), done, width=60), Text(), Text(status))

    def show(self, line: dict[str, Any]) -> None:
        self._done = max(self._done, line["step"])  # An eval may end after later steps.
        if self._steps:  # An eval has none, and prints a report of its own.
            print(format_line(line, self._steps), flush=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
