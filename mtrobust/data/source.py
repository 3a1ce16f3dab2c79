"""What the trainer needs from a data set, whether it has rows by number or is a stream."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from mtrobust.core.batch import Batch
from mtrobust.core.grid import Grid, Share
from mtrobust.data.reader import Reader
from mtrobust.data.seeding import seed_for

__all__ = ["SAMPLE_ROWS", "Loaded", "Loading", "Source"]

SAMPLE_ROWS = 8


@dataclass(frozen=True)
class Loading:
    batch_size: int  # over all ranks
    grid: Grid
    device: torch.device
    workers: int = 0
    least_rows: int = 1  # on a rank, in training. BatchNorm needs two.


class Loaded(NamedTuple):
    """One rank's rows of a global batch, still on the host."""

    batch: Batch
    share: Share


class Source(ABC):
    """All ranks must draw batches together. If one cannot be loaded on any rank, all raise."""

    # Whether ranks on a sample axis each read all of their rows. Rows that are read together have one shape.
    reads_pooled = True

    def __init__(self, dataset: Any, reader: Reader, seed: int) -> None:
        self.dataset, self.reader, self.seed = dataset, reader, seed
        self.n_rows: int | None = len(dataset) if hasattr(dataset, "__len__") else None

    @abstractmethod
    def fingerprint(self, may_reread: bool) -> dict[str, Any]:
        """JSON by which to know the data again. What is random in it is `UNKNOWN`."""

    @abstractmethod
    def sample(self) -> Batch:
        """A few rows, the same in every job if that can be done."""

    @abstractmethod
    def training_batches(self, loading: Loading, start: int) -> Generator[Loaded]:
        """For ever, from batch number `start`."""

    @abstractmethod
    def one_pass(self, loading: Loading, most: int | None = None, shuffled: bool = False) -> Iterator[Loaded]:
        """Every row once, or the first `most` batches. `shuffled` asks for a random order that never changes."""

    def state_dict(self) -> Any:
        """What `start` does not tell."""
        return None

    def load_state_dict(self, state: Any) -> None:  # noqa: B027 (most have none)
        """Only rank 0 calls this."""

    def _seed(self, *numbers: int) -> int:
        return seed_for(*numbers, zlib.crc32((self.reader.name or "").encode()))

    def _loaded(self, x: Any, y: Any, share: Share) -> Loaded:
        batch, own = self.reader.layout.criterion.read(x, y), share.own
        if len(batch) > len(own):
            batch = batch[own.start - share.pooled.start : own.stop - share.pooled.start]
        return Loaded(batch.without_padding(share.end - own.start) if own.stop > share.end else batch, share)
