"""Which rows make up each step's global batch: a function of the seed and the step alone."""

import numpy as np

from mtrobust.core.batch import ceil_div

__all__ = ["BatchOrder"]


class BatchOrder:
    """Each epoch visits every row once, and its last batch may be short. With no seed, rows keep their order.

    A last batch of under `least_rows` takes half of the rows of the one before it.
    """

    def __init__(self, n_rows: int, batch_size: int, seed: int | None, least_rows: int = 1) -> None:
        self.n_rows, self.batch_size, self.seed, self.least_rows = n_rows, batch_size, seed, least_rows
        self.steps_per_epoch = ceil_div(n_rows, batch_size)
        self._epoch: int | None = None
        self._rows = np.empty(0, dtype=np.int64)

    def rows(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._rows = epoch, np.arange(self.n_rows)
            if self.seed is not None:
                # Unlike `default_rng`, RandomState's stream is frozen, so a run resumes the same under a later NumPy.
                np.random.RandomState([self.seed, epoch]).shuffle(self._rows)
        return self._rows[self._first_row(position) : self._first_row(position + 1)]

    def _first_row(self, position: int) -> int:
        first = position * self.batch_size
        if 0 < first < self.n_rows < first + self.least_rows:
            return ceil_div(first - self.batch_size + self.n_rows, 2)
        return first
