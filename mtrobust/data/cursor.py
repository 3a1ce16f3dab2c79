"""A place in an iterable data set, which starts again whenever it ends."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from mtrobust.core.packing import pack
from mtrobust.data.indexed import is_hugging_face
from mtrobust.data.seeding import GENERATORS, noting_generators, seed_generators
from mtrobust.errors import InputError

__all__ = ["Cursor"]

_END = object()


class Cursor:
    """Each row is read under a seed of its own, so that it is the same after a resume."""

    def __init__(self, dataset: Any, title: str, seed_of_epoch: Callable[[int], int], watched_rows: int) -> None:
        """Only the generators that the first `watched_rows` draw from are seeded after them, as seeding takes time."""
        self.dataset, self.title, self._seed_of_epoch = dataset, title, seed_of_epoch
        self._has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._is_hugging_face = is_hugging_face(dataset, "IterableDataset")
        self._first_state = copy.deepcopy(dataset.state_dict()) if self._has_state else None
        pack(self._first_state, {}, f"the state of {title}")  # refused now, and not at the first checkpoint
        self._generators: set[str] = set()
        self._rows_to_watch = watched_rows
        self._stream = copy.deepcopy(dataset) if self._is_hugging_face else dataset
        self._start(epoch=0)

    def own_state(self) -> Any:
        return copy.deepcopy(self._stream.state_dict()) if self._has_state else None

    def go_to(self, epoch: int, n_read: int = 0, own_state: Any = None) -> None:
        """By the stream's own state, or else by reading that many rows of the epoch."""
        if self._is_hugging_face:  # a loaded state changes it for every later pass, so only copies get one
            self._stream = copy.deepcopy(self.dataset)
        elif self._has_state:
            self._stream.load_state_dict(copy.deepcopy(self._first_state))
        self._start(epoch)
        if own_state is None:
            for _ in range(n_read):
                self._read()
        else:
            self._stream.load_state_dict(copy.deepcopy(own_state))
            self.n_read = n_read

    def rest_of_epoch(self) -> Iterator[Any]:
        while (row := self._read()) is not _END:
            yield row

    def next_row(self) -> Any:
        """Of the next epoch, if need be."""
        if (row := self._read()) is _END:
            self._start(self.epoch + 1)
            row = self._read()
        if row is _END:  # a stream with a state may stay at its end until it is given another
            self.go_to(self.epoch)
            row = self._read()
        if row is _END:
            raise InputError(f"{self.title} has run out, and cannot be read a second time")
        return row

    def _start(self, epoch: int) -> None:
        self.epoch, self.n_read, self._seed = epoch, 0, self._seed_of_epoch(epoch)
        self._rows: Iterator[Any] | None = None
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(epoch)

    def _read(self) -> Any:
        seed_generators(self._seed + self.n_read, GENERATORS if self._rows_to_watch else self._generators)
        if not self._rows_to_watch:
            return self._next()
        self._rows_to_watch -= 1
        with noting_generators(self._generators):
            return self._next()

    def _next(self) -> Any:
        if self._rows is None:
            self._rows = iter(self._stream)
        row = next(self._rows, _END)
        self.n_read += row is not _END
        return row
