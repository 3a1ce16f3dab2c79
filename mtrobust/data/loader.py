"""This rank's rows of each global batch."""

import os
import random
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from mtrobust.core.batch import Batch
from mtrobust.core.grid import Grid, Share
from mtrobust.data.order import BatchOrder
from mtrobust.data.sources import Source

__all__ = ["Loader", "fingerprint", "seed_for"]


def seed_for(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def _seed_augmentation(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def fingerprint(source: Source) -> dict[str, int]:
    if source.may_be_random:
        _seed_augmentation(0)
    return source.fingerprint()


@dataclass
class Loader(Dataset[Any]):
    """Item n is step n's rows. Random augmentation is seeded by step, so a resumed run sees the same data."""

    source: Source
    order: BatchOrder
    grid: Grid
    device: torch.device
    workers: int = 0

    def __getitem__(self, step: int) -> tuple[Any, Any, int]:
        rows = self.order.rows(step)
        own = self.grid.share(len(rows)).own
        if self.source.may_be_random:
            _seed_augmentation(seed_for(self.order.seed or 0, step, self.grid.rank, 1))
        return *self.source.fetch(rows.take(np.arange(own.start, own.stop), mode="wrap")), len(rows)

    def shuffled(self) -> "Loader":
        """The same rows in a random order that never changes, for tests on a sample."""
        return replace(self, order=BatchOrder(len(self.source), self.order.batch_size, 0))

    def batches(self, most: int | None = None) -> Iterator[tuple[Batch, Share]]:
        """One epoch, or its first batches, on the device."""
        for batch, share in self.host_batches(range(self.order.steps_per_epoch)[:most]):
            yield batch.to(self.device), share

    def host_batches(self, steps: range) -> Iterator[tuple[Batch, Share]]:
        items: Any = map(self.__getitem__, steps)
        if self.workers:
            pinned = self.device.type == "cuda"
            items = DataLoader(
                self,
                None,
                sampler=steps,
                num_workers=self.workers,
                pin_memory=pinned,
                worker_init_fn=_outlast_stop_signals,
            )
        for x, y, n_rows in items:
            batch, share = self.source.criterion.read(x, y), self.grid.share(n_rows)
            if share.own.stop > share.end:
                is_real = torch.arange(share.own.start, share.own.stop, device=batch.labelled.device) < share.end
                batch = replace(batch, labelled=batch.labelled & is_real[:, None])
            yield batch, share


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
