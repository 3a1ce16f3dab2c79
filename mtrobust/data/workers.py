"""Loading batches ahead of their steps, in other processes."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from mtrobust.data.source import Loading

__all__ = ["prefetched"]


@dataclass
class _Steps(Dataset[Any]):
    load: Callable[[int], Any]

    def __getitem__(self, step: int) -> Any:
        return self.load(step)


def prefetched(load: Callable[[int], Any], steps: Iterable[int], loading: Loading) -> Iterator[Any]:
    if not loading.workers:
        return map(load, steps)
    loader = DataLoader(
        _Steps(load),
        batch_size=None,
        sampler=steps,
        num_workers=loading.workers,
        multiprocessing_context="fork",  # other ways pickle the data set and `collate`, and run the script again
        pin_memory=loading.device.type == "cuda",
        worker_init_fn=_outlast_stop_signals,
    )
    return iter(loader)


def _outlast_stop_signals(_: int) -> None:
    """A scheduler signals every process. A worker that died of it would crash the trainer before it had saved."""
    parent = os.getppid()

    def on_terminate() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=on_terminate, daemon=True).start()
