"""Time to save. torchrun kills its ranks 30 s after SIGTERM or Ctrl-C, whatever grace time the site gives.

Only its own environment can change that. So where a save takes long, a small process pauses torchrun until a rank has
ended. That process runs this file as a script, and hears of signals on its standard input.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

__all__ = ["reprieving"]

_DEADLY = (signal.SIGTERM, signal.SIGINT)
_PAUSE_AFTER, _MOST_PAUSE = 20, 3600  # seconds


@contextmanager
def reprieving(launcher: psutil.Process) -> Iterator[None]:
    """For one rank of each node, in its main thread."""
    command = [sys.executable, "-P", __file__, str(launcher.pid), os.environ["LOCAL_WORLD_SIZE"]]
    helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    assert helper.stdin is not None
    # Python writes a signal's number here at once, even while the rank waits for another.
    os.set_blocking(helper.stdin.fileno(), False)
    previous = signal.set_wakeup_fd(helper.stdin.fileno(), warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        helper.stdin.close()


def _hold_back(launcher: psutil.Process, n_ranks: int) -> None:
    for number in (*_DEADLY, signal.SIGUSR1):  # SLURM sends them to every process of a job
        signal.signal(number, signal.SIG_IGN)
    while (heard := sys.stdin.buffer.read(1)) and heard[0] not in _DEADLY:
        pass
    if heard and _ranks_outlive(launcher, n_ranks, _PAUSE_AFTER):
        os.write(2, b"mtrobust: still saving; the launcher is paused until that is done\n")
        launcher.suspend()
        try:
            _ranks_outlive(launcher, n_ranks, _MOST_PAUSE)
        finally:
            launcher.resume()


def _ranks_outlive(launcher: psutil.Process, n_ranks: int, seconds: float) -> bool:
    """Once one has ended, the save is done or cannot be."""
    deadline = time.monotonic() + seconds
    while sum(rank.status() != psutil.STATUS_ZOMBIE for rank in launcher.children()) >= n_ranks:
        if time.monotonic() > deadline:
            return True
        time.sleep(0.2)
    return False


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _hold_back(psutil.Process(int(sys.argv[1])), int(sys.argv[2]))
