"""Iterable data sets. Rank 0 alone reads one and deals its rows, so none is lost or doubled even if it is random."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

from mtrobust.console import say
from mtrobust.core.batch import Batch, tensors_in
from mtrobust.core.sketch import UNKNOWN, Sketch, are_near
from mtrobust.data.cursor import Cursor
from mtrobust.data.reader import Reader
from mtrobust.data.seeding import seed_generators
from mtrobust.data.source import SAMPLE_ROWS, Loaded, Loading, Source
from mtrobust.errors import InputError

__all__ = ["StreamSource"]

_SKETCHED_ROWS = 32


class _Mark(NamedTuple):
    """A place from which the stream can go on."""

    epoch: int
    n_read: int  # in that epoch
    own_state: Any  # the stream's, or None
    next_rows: dict[str, Any]  # a sketch of those that followed


class StreamSource(Source):
    """In training it starts again whenever it ends, with `set_epoch` if it has that, so every batch is full."""

    def __init__(self, dataset: Any, reader: Reader, seed: int) -> None:
        super().__init__(dataset, reader, seed)
        self._cursor = Cursor(dataset, reader.title, lambda epoch: self._seed(seed, epoch, 1), _SKETCHED_ROWS)
        # These rows are kept for training, as some streams can be read only once.
        self._first_rows = self._look_ahead()
        if not self._first_rows:
            raise InputError(f"{reader.title} has no rows")
        self._mark, self._n_dealt = _Mark(0, 0, None, UNKNOWN), 0  # since the mark

    def fingerprint(self, may_reread: bool) -> dict[str, Any]:
        # Rare augmentation passes for none, so one row that is the same is enough.
        sketch = self._sketch(self._first_rows) | {"one suffices": True}
        return {"rows": self.n_rows, "first rows": UNKNOWN if may_reread and not self._is_repeatable() else sketch}

    def sample(self) -> Batch:
        seed_generators(0)
        rows = list(itertools.islice(itertools.cycle(self._first_rows), SAMPLE_ROWS))
        return self.reader.layout.criterion.read(*self.reader.read_rows(rows))

    def training_batches(self, loading: Loading, start: int) -> Generator[Loaded]:
        return self._dealt(self._take, loading, start, loading.least_rows)

    def one_pass(self, loading: Loading, most: int | None = None, shuffled: bool = False) -> Iterator[Loaded]:
        self._cursor.go_to(epoch=0)
        rows = self._cursor.rest_of_epoch()
        return itertools.islice(self._dealt(lambda count: list(itertools.islice(rows, count)), loading, 0, 1), most)

    def state_dict(self) -> dict[str, Any]:
        if not self._ahead:  # else the stream's own state is past rows that have not been dealt
            place = self._cursor.epoch, self._cursor.n_read, self._cursor.own_state()
            self._mark, self._n_dealt = _Mark(*place, self._sketch(self._look_ahead())), 0
        return self._mark._asdict() | {"n_dealt": self._n_dealt}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        mark = _Mark(*(state[name] for name in _Mark._fields))
        is_exact = self._go_to(mark, mark.own_state)
        if not is_exact and mark.own_state is not None:
            # Hugging Face's own state, for one, leaves out the rows in a shuffle buffer.
            if self._is_repeatable():
                say(f"the saved state of {self.reader.title} leads to other rows; reading {mark.n_read:,} rows again")
                is_exact = self._go_to(mark, None)
            if not is_exact:
                self._go_to(mark, mark.own_state)
        if not is_exact:
            say(f"{self.reader.title} gives other rows than before the stop, so this epoch may repeat or miss some")
        self._mark, self._n_dealt = mark, 0
        self._take(state["n_dealt"])

    def _go_to(self, mark: _Mark, own_state: Any) -> bool:
        """By the stream's own state, or by reading up to the mark. Returns whether the same rows follow as before."""
        self._cursor.go_to(mark.epoch, mark.n_read, own_state)
        return are_near(mark.next_rows, self._sketch(self._look_ahead()))

    def _is_repeatable(self) -> bool:
        self._cursor.go_to(epoch=0)
        return are_near(self._sketch(self._first_rows), self._sketch(self._look_ahead()))

    def _dealt(
        self, take: Callable[[int], list[Any]], loading: Loading, start: int, least_rows: int
    ) -> Generator[Loaded]:
        grid = loading.grid
        for number in itertools.count(start):
            n_rows, rows = grid.ranks.deal(partial(self._hands, take, loading, least_rows))
            if not n_rows:
                return
            with grid.ranks.together():
                share = grid.share(n_rows, least_rows)
                seed_generators(self._seed(self.seed, number) - 1 - share.pooled.start)
                loaded = self._loaded(*self.reader.read_rows(rows), share)
            yield loaded

    def _hands(self, take: Callable[[int], list[Any]], loading: Loading, least: int) -> list[tuple[int, list[Any]]]:
        """For each rank, the size of the next global batch and the rows that the rank reads."""
        rows, grid = take(loading.batch_size), loading.grid
        if not rows:
            return [(0, [])] * grid.size
        shares = [grid.share(len(rows), least, rank) for rank in range(grid.size)]
        return [(len(rows), [rows[position % len(rows)] for position in share.pooled]) for share in shares]

    def _take(self, count: int) -> list[Any]:
        self._n_dealt += count
        return [self._ahead.popleft() if self._ahead else self._cursor.next_row() for _ in range(count)]

    def _look_ahead(self) -> list[Any]:
        rows = list(itertools.islice(self._cursor.rest_of_epoch(), _SKETCHED_ROWS))
        self._ahead = deque(rows)  # read, and not yet dealt
        return rows

    def _sketch(self, rows: list[Any]) -> dict[str, Any]:
        sketch = Sketch(len(rows))
        for number, row in enumerate(rows):
            seed_generators(0)
            for tensor in tensors_in(self.reader.read_rows([row])):
                sketch.add(tensor, number)
        return sketch.to_json()
