"""Which rows make up each step's global batch: a function of the seed and the step alone."""

import numpy as np

from mtrobust.core.batch import ceil_div

__all__ = ["BatchOrder"]


class BatchOrder:
    """Each epoch visits every row once, and its last batch may be short. With no seed, rows keep their order."""

    def __init__(self, n_rows: int, batch_size: int, seed: int | None) -> None:
        self.n_rows, self.batch_size, self.seed = n_rows, batch_size, seed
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
        return self._rows[position * self.batch_size : (position + 1) * self.batch_size]
