"""When a run ends: after its steps, within its minutes, or on a signal. All ranks read the same."""

import signal
import threading
import time
from typing import Any, Self

from ..infer.terminal import say
from . import ranks
from .checkpoint import Progress

STOPPING = (signal.SIGINT, signal.SIGTERM)
UNKNOWN = 10**6  # Steps, until the pace is known.


class Clock:
    def __init__(self, progress: Progress, steps: int, minutes: float | None, began: float) -> None:
        """With `minutes`, `steps` is how many the pace so far would fit into them."""
        self.progress, self.minutes, self.origin = progress, minutes, began - progress.seconds
        self.steps, self.signal, self._caught = steps, 0, 0
        self._handlers: dict[int, Any] = {}
        self._plan()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._catch) for number in STOPPING}
        return self

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _catch(self, number: int, _: Any) -> None:
        self._caught = number
        signal.signal(signal.SIGINT, self._handlers[signal.SIGINT])  # A second Ctrl-C does not wait.

    def tick(self) -> None:
        """After each step."""
        self.progress.seconds, caught, self.progress.closing = ranks.greatest(
            time.monotonic() - self.origin, self._caught, self.progress.closing
        )
        self.signal = int(caught)
        if self.progress.step == 1:
            self.progress.start_up = self.progress.seconds
        self._plan()

    def _plan(self) -> None:
        progress = self.progress
        if self.minutes and progress.step < 2:
            self.steps = UNKNOWN
        elif self.minutes:
            budget = 60 * self.minutes
            left = budget - (progress.closing or 0.05 * budget) - progress.seconds
            pace = (progress.seconds - progress.start_up) / (progress.step - 1)
            self.steps = progress.step + max(int(left / pace), 0)

    def stop_if_asked(self) -> None:
        """Once the state is saved."""
        if self.signal and not self.progress.finished:
            say(f"Saved at step {self.progress.step}: the same command with --resume goes on")
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)
