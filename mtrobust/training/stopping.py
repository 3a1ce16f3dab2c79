"""Requests to stop: signals, and the file by which a batch script asks."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from mtrobust.training.machine import torchrun_process
from mtrobust.training.reprieve import reprieving

__all__ = ["BY_FILE", "StopRequests"]

BY_FILE = 1000  # above every signal's number
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_POLL_SECONDS = 0.25  # the file is on a shared file system


class StopRequests:
    """Unlike a signal, the file $MTROBUST_STOP_FILE is not missed by a process that is still starting."""

    def __init__(self, watches_file: bool) -> None:
        name = os.environ.get("MTROBUST_STOP_FILE")
        self._file = Path(name) if name and watches_file else None
        self._signal = 0
        self._signalled_at = self._polled_at = -_POLL_SECONDS

    @contextmanager
    def listening(self) -> Iterator[None]:
        may_listen = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, self._on_signal) for number in _SIGNALS if may_listen}
        launcher = torchrun_process() if may_listen and os.environ.get("LOCAL_RANK") == "0" else None
        try:
            with nullcontext() if launcher is None else reprieving(launcher):
                yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def pending(self) -> int:
        """BY_FILE, a signal's number, or 0."""
        if self._file is not None and (self._signal or time.monotonic() - self._polled_at > _POLL_SECONDS):
            self._polled_at = time.monotonic()
            if self._file.exists():
                return BY_FILE
        return self._signal

    def confirm_saved(self) -> None:
        """Tell the batch script that the run is saved and unfinished, which no exit status survives srun to say."""
        if self._file is not None:
            self._file.write_text("saved\n")

    def _on_signal(self, number: int, _: object) -> None:
        # Launchers pass on a signal that we also got ourselves; only a later Ctrl-C means "now".
        if number == signal.SIGINT == self._signal and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt
        if not self._signal:
            self._signal, self._signalled_at = number, time.monotonic()
