"""An encoded table: in memory when small, and memory-mapped when large."""

import copy
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from mtrobust.console import say
from mtrobust.data.encoded import EncodedDataset
from mtrobust.tables.cache import memory_mapped
from mtrobust.tables.chunk import Reading
from mtrobust.tables.encoder import Encoder, as_texts
from mtrobust.tables.files import as_list, read_chunks, version_of
from mtrobust.tables.findings import Findings
from mtrobust.tables.jobs import DateOrder

__all__ = ["Table"]

IN_MEMORY_BYTES = 2**27  # of encoded rows
_BLOCK_CELLS, _SAMPLE_CELLS = 2**18, 2**22


class Table(EncodedDataset):
    """The rows of `data` as (features, targets). It stores one float32 a cell, and expands categories on the way out.

    Args:
        encoder: Fitted on the training rows.
        data: A file, a saved data set's folder, "hf:NAME[:SPLIT[:CONFIG]]", a table in memory, or a list of these.
        with_targets: False reads the inputs alone, and keeps a file's rows of empty cells.
        missing: Cells that mark a gap, besides the encoder's.
        encoding: That of text files.
        date_order: For dates such as 01/02/2024. None is that of the training files.
        report: Told of odd cells, such as categories that the encoder has not seen, and of rows with no input.
    """

    def __init__(
        self,
        encoder: Encoder,
        data: Any,
        *,
        with_targets: bool = True,
        missing: Sequence[str | float] = (),
        encoding: str = "utf-8",
        date_order: DateOrder | None = None,
        report: Callable[[str], None] = say,
    ) -> None:
        self.encoder = encoder
        self.reading = Reading((*encoder.missing, *as_texts(missing)), encoding, date_order)
        self._cells = _Cells(encoder, data, self.reading, with_targets, report)
        self._selected: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self._cells.rows if self._selected is None else self._selected)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        x, y = self.batch(np.array([row]))
        return x[0], y[0]

    @property
    def fixed(self) -> Tensor | None:
        return self.encoder.fixed

    @property
    def description(self) -> dict[str, Any]:
        return {"table": self.encoder.to_json()}

    @property
    def feature_names(self) -> list[str]:
        return self.encoder.feature_names

    def continue_with(self, description: Mapping[str, Any]) -> None:
        """A run of formats 1 to 4 keeps its own scaling, which today's `Encoder.fit` does not give."""
        if "table" in description and not self.encoder.is_standard_only:
            stored = Encoder.from_json(description["table"])
            fits_model = (stored.n_features, stored.n_outputs) == (self.encoder.n_features, self.encoder.n_outputs)
            if stored.is_standard_only and fits_model and stored.stands_in_for(self.encoder):
                self.encoder.become(stored)

    def select(self, rows: np.ndarray) -> Table:
        """A view of some rows, given by number or by a mask."""
        view = copy.copy(self)
        view._selected = (np.arange(len(self)) if self._selected is None else self._selected)[rows]
        return view

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        codes, n_inputs = self._codes(rows), len(self.encoder.numbers) + len(self.encoder.categories)
        return self.encoder.features(codes[:, :n_inputs]), codes[:, n_inputs:]

    def features_with_gaps(self, rows: np.ndarray) -> Tensor:
        codes, n_numbers = self._codes(rows)[:, : len(self.encoder.inputs)], len(self.encoder.numbers)
        features = self.encoder.features(codes)
        features[:, :n_numbers] = codes[:, :n_numbers]
        return features.masked_fill(codes.isnan().all(1, keepdim=True), torch.nan)

    def sample(self, most: int, seed: int) -> tuple[Tensor, Tensor]:
        """Rows drawn at random, and fewer from a wide table."""
        size = min(len(self), most, max(_SAMPLE_CELLS // self.encoder.n_features, 256))
        return self.batch(np.random.default_rng(seed).choice(len(self), size, replace=False))

    def targets(self, rows: np.ndarray) -> Tensor:
        return self._codes(rows)[:, -len(self.encoder.targets) :]

    def stored_blocks(self) -> Iterator[Tensor]:
        size, stored = max(_BLOCK_CELLS // len([*self.encoder.inputs, *self.encoder.targets]), 1), self._cells.rows
        return iter(stored.split(size)) if isinstance(stored, Tensor) else map(_as_tensor, stored.iter(size))

    def _codes(self, rows: np.ndarray) -> Tensor:
        rows, stored = rows if self._selected is None else self._selected[rows], self._cells.rows
        if isinstance(stored, Tensor):
            return stored.index_select(0, torch.from_numpy(rows))
        return _as_tensor(stored[rows.tolist()])


class _Cells:
    """What a table and its views share."""

    def __init__(
        self, encoder: Encoder, data: Any, reading: Reading, with_targets: bool, report: Callable[[str], None]
    ) -> None:
        self._encoder, self._data, self._reading, self._with_targets = encoder, data, reading, with_targets
        self._read(report)

    @property
    def rows(self) -> Any:
        """A tensor, or a Hugging Face data set."""
        if self._read_with is not self._encoder.numbers:  # the encoder has become a stored run's
            self._read(report=lambda _: None)
        return self._rows

    def _read(self, report: Callable[[str], None]) -> None:
        self._read_with, blocks = self._encoder.numbers, self._blocks(report)
        held, size = [], 0
        while size <= IN_MEMORY_BYTES and (block := next(blocks, None)) is not None:
            held.append(block)
            size += block.nbytes
        if size <= IN_MEMORY_BYTES:
            self._rows: Any = torch.from_numpy(np.concatenate(held))
        else:
            width = held[0].shape[1]
            self._rows = memory_mapped(self._cache_name(), _draining(held, blocks), width)

    def _blocks(self, report: Callable[[str], None]) -> Iterator[np.ndarray]:
        inputs, optional = self._encoder.inputs, self._encoder.optional
        targets, findings = self._encoder.targets if self._with_targets else [], Findings()
        needed = [column.name for column in (*inputs, *targets) if column.name not in optional]
        for chunk in read_chunks(self._data, needed, self._reading, optional=optional, keeps_gaps=not targets):
            block = np.empty((len(inputs) + len(targets), len(chunk)), dtype=np.float32)
            for index, column in enumerate(inputs):
                block[index] = column.encode(chunk, findings)
            for index, column in enumerate(targets, start=len(inputs)):
                block[index] = column.encode_target(chunk, findings)
            findings.add_blank_rows(chunk, np.logical_and.reduce(np.isnan(block[: len(inputs)])))
            yield np.ascontiguousarray(block.T)
        findings.tell(report)

    def _cache_name(self) -> str | None:
        """Names the files as they are now, and their encoding. None for a table that has none."""
        states = [version_of(table) for table in as_list(self._data)]
        if None in states:
            return None
        key = [states, self._encoder.to_json(), astuple(self._reading), self._with_targets]
        return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def _as_tensor(rows: pa.Table) -> Tensor:
    return torch.tensor(rows.column(0).combine_chunks().flatten().to_numpy()).view(len(rows), -1)


def _draining(held: list[np.ndarray], rest: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    while held:
        yield held.pop(0)
    yield from rest
