"""Writing in a thread, while training goes on."""

import threading
from collections.abc import Callable
from typing import Any

from mtrobust.core.ranks import Ranks
from mtrobust.training.launch import Launch
from mtrobust.training.snapshot import Snapshot

__all__ = ["Writer"]

Job = Callable[[Snapshot, Ranks], Any]  # it must fail on all ranks, or on none


class Writer:
    """Jobs are done in order, and none after one has failed. All ranks must make the same calls."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._latest: dict[str, threading.Thread] = {}  # of each kind
        self._undetached: list[Snapshot] = []
        self._error: Exception | None = None

    @property
    def has_failed(self) -> bool:
        """Ranks learn of it at different moments, so they must agree before they call `wait`."""
        return self._error is not None

    def write(self, kind: str, snapshot: Snapshot, job: Job, waits: bool) -> Any:
        """Returns the job's result if it `waits`. To bound the memory, it first waits for the last of its `kind`."""
        if waits:
            self.wait()
            return job(snapshot, self.launch)
        if kind in self._latest:
            self._latest.pop(kind).join()
        # As a daemon it does not hold up a second Ctrl-C.
        thread = threading.Thread(target=self._run, args=(list(self._latest.values()), snapshot, job), daemon=True)
        self._latest[kind] = thread
        self._undetached.append(snapshot)
        thread.start()
        return None

    def detach(self) -> None:
        """Call this before the weights or the optimiser's state change."""
        while self._undetached:
            self._undetached.pop().detach()

    def join(self) -> None:
        while self._latest:
            self._latest.popitem()[1].join()
        self._undetached.clear()

    def wait(self) -> None:
        """Until all is on disk."""
        self.join()
        if self._error is not None:
            raise self._error

    def _run(self, earlier: list[threading.Thread], snapshot: Snapshot, job: Job) -> None:
        for thread in earlier:
            thread.join()
        try:
            if self._error is None:
                job(snapshot, self.launch.in_background)
        except Exception as error:
            self._error = error
