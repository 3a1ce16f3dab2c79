"""Data sets with a length and rows by number."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtrobust.core.batch import Batch, map_tensors, refill, slices, tensors_in
from mtrobust.core.grid import Grid, Share
from mtrobust.core.sketch import UNKNOWN, Sketch, are_near, pattern
from mtrobust.data.order import BatchOrder
from mtrobust.data.reader import Reader
from mtrobust.data.seeding import noting_generators, seed_generators
from mtrobust.data.source import SAMPLE_ROWS, Loaded, Loading, Source
from mtrobust.data.workers import prefetched
lazy from mtrobust.data.arrow_source import stored_columns

__all__ = ["BatchedSource", "EncodedSource", "IndexedSource", "TensorSource", "is_hugging_face"]

_WATCHED_ROWS = 32  # for which generators they draw from
_BUCKETS = 64
_BLOCK_VALUES = 2**20


def is_hugging_face(dataset: Any, class_name: str) -> bool:
    # Whoever holds such a data set has imported the library; nobody else should wait for it.
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(dataset, getattr(datasets, class_name))


class IndexedSource(Source):
    """Each row is an item of the user's, and may be random, as with augmentation."""

    n_rows: int
    sketched_rows = 256

    def __init__(self, dataset: Any, reader: Reader, seed: int) -> None:
        super().__init__(dataset, reader, seed)
        self._generators: set[str] = set()  # those that rows draw from
        self._unsteady: set[str] = set()  # the parts that differ between two seeded reads

    def fetch(self, rows: np.ndarray, row_seeds: Iterable[int] = (), batch_seed: int = 0) -> tuple[Any, Any]:
        """With a seed for each row, augmentation does not depend on which rank or worker loads it."""
        seed_generators(batch_seed)
        if not (self._generators and row_seeds):
            return self.reader.read_rows(self.items(rows.tolist()))
        items = []
        for row, seed in zip(rows.tolist(), row_seeds, strict=True):
            seed_generators(seed, self._generators)
            items += self.items([row])
        seed_generators(batch_seed)
        return self.reader.read_rows(items)

    def fingerprint(self, may_reread: bool) -> dict[str, Any]:
        seed_generators(0)
        with noting_generators(self._generators):
            self.items(self.spaced_rows(_WATCHED_ROWS).tolist())
        first, again = self._sketches(), self._sketches()
        self._unsteady = {part for part in first if not are_near(first[part], again.get(part, UNKNOWN))}
        return {"rows": self.n_rows, **first, **dict.fromkeys(self._unsteady, UNKNOWN), **self._column_sketches()}

    def sample(self) -> Batch:
        x, y = self.fetch(np.resize(self.spaced_rows(SAMPLE_ROWS), SAMPLE_ROWS))
        tensors = [
            _made_up(tensor) if part in self._unsteady else tensor
            for part, nested in self._parts(x, y).items()
            for tensor in tensors_in(nested)
        ]
        return self.reader.layout.criterion.read(*refill((x, y), tensors))

    def training_batches(self, loading: Loading, start: int) -> Generator[Loaded]:
        order = BatchOrder(self.n_rows, loading.batch_size, self.seed, loading.least_rows)
        return self._batches(loading, order, itertools.count(start))

    def one_pass(self, loading: Loading, most: int | None = None, shuffled: bool = False) -> Iterator[Loaded]:
        order = BatchOrder(self.n_rows, loading.batch_size, 0 if shuffled else None)
        return self._batches(loading, order, range(order.steps_per_epoch)[:most])

    def spaced_rows(self, most: int) -> np.ndarray:
        return np.linspace(0, self.n_rows - 1, min(self.n_rows, most)).round().astype(np.int64)

    def _batches(self, loading: Loading, order: BatchOrder, steps: Iterable[int]) -> Generator[Loaded]:
        items = prefetched(partial(self._load, loading.grid, order), steps, loading)
        while True:
            with loading.grid.ranks.together():
                item = next(items, None)
                loaded = None if item is None else self._loaded(*item)
            if loaded is None:
                return
            yield loaded

    def _load(self, grid: Grid, order: BatchOrder, step: int) -> tuple[Any, Any, Share]:
        rows = order.rows(step)
        share = grid.share(len(rows), order.least_rows)
        positions = share.pooled if self.reads_pooled else share.own
        own = rows.take(np.arange(positions.start, positions.stop), mode="wrap")
        if not self.reads_pooled:
            return *self.fetch(own), share
        seed = self._seed(order.seed or 0, step)
        return *self.fetch(own, [seed + position for position in positions], seed - 1 - positions.start), share

    def items(self, rows: list[int]) -> list[Any]:
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(rows)
        return [self.dataset[row] for row in rows]

    def _parts(self, x: Any, y: Any) -> dict[str, Any]:
        if isinstance(y, Tensor):
            return {"inputs": x, "targets": y}
        names = self.reader.layout.criterion.names
        return {"inputs": x, **{f"targets of {name}": target for name, target in zip(names, y, strict=True)}}

    def _sketches(self) -> dict[str, Any]:
        """Of evenly spaced rows."""
        rows = self.spaced_rows(self.sketched_rows)
        sketches: dict[str, Sketch] = defaultdict(partial(Sketch, min(_BUCKETS, len(rows))))
        for block in slices(len(rows), self._rows_at_once()):
            for part, nested in self._parts(*self.fetch(rows[block], batch_seed=block.start)).items():
                for tensor in tensors_in(nested):
                    sketches[part].add(tensor, block.start)
        return {part: sketch.to_json() for part, sketch in sketches.items()}

    def _rows_at_once(self) -> int:
        return SAMPLE_ROWS

    def _column_sketches(self) -> dict[str, Any]:
        """Of all rows, in the columns that are cheap to read."""
        sketches = {}
        for name, blocks in self._stored_columns().items():
            sketch, start = Sketch(_BUCKETS), 0
            for block in blocks:
                sketch.add(block, start)
                start += len(block)
            sketches[name] = sketch.to_json()
        return sketches

    def _stored_columns(self) -> dict[str, Iterable[Tensor]]:
        if not is_hugging_face(self.dataset, "Dataset"):
            return {}
        return stored_columns(self.dataset, self.reader.target_columns(self.dataset.column_names).values())


class BatchedSource(IndexedSource):
    """Gives many rows at once, of one shape, and the same on every call."""

    reads_pooled = False
    sketched_rows = 2**15

    def fingerprint(self, may_reread: bool) -> dict[str, Any]:
        return {"rows": self.n_rows, **self._sketches(), **self._column_sketches()}

    def _rows_at_once(self) -> int:
        return _BLOCK_VALUES // sum(tensor[0].numel() for tensor in tensors_in(self.sample()))


class TensorSource(BatchedSource):
    sketched_rows = sys.maxsize

    def fetch(self, rows: np.ndarray, row_seeds: Iterable[int] = (), batch_seed: int = 0) -> tuple[Any, Any]:
        index = torch.from_numpy(rows)
        return self.reader.read(map_tensors(lambda t: t.index_select(0, index.to(t.device)), self.dataset.tensors))


class EncodedSource(BatchedSource):
    def fetch(self, rows: np.ndarray, row_seeds: Iterable[int] = (), batch_seed: int = 0) -> tuple[Any, Any]:
        return self.reader.read(self.dataset.batch(rows))

    def _stored_columns(self) -> dict[str, Iterable[Tensor]]:
        return {"cells": self.dataset.stored_blocks()}


def _made_up(tensor: Tensor) -> Tensor:
    """Values from 0 to 1 suit nearly any input or target."""
    return pattern(tensor.shape).to(tensor) if tensor.is_floating_point() else torch.ones_like(tensor)
