"""A time limit for a command that may wait for another rank for ever."""

import os
import threading

from mtrobust.console import say

__all__ = ["Watchdog"]


class Watchdog:
    """Ends the process if its block takes too long, and names the `stage`."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.stage = seconds, "importing PyTorch"
        self._timer = threading.Timer(seconds, self._give_up)

    def __enter__(self) -> Watchdog:
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _give_up(self) -> None:
        rank = os.environ.get("RANK", "0")
        say(f"error: after {self.seconds:g} s, rank {rank} is still {self.stage}. --seconds allows more time")
        os._exit(1)  # no exception reaches a thread that waits in a collective call
