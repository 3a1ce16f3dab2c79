"""An encoded table: in memory when small, and memory-mapped from the Hugging Face cache when large."""

import copy
import hashlib
import json
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from mtrobust.console import say
from mtrobust.data.encoded import EncodedDataset
from mtrobust.locking import lease_on
from mtrobust.storage import replacing
from mtrobust.tables.columns import Categories, Column
from mtrobust.tables.encoder import Encoder
from mtrobust.tables.files import as_list, read_chunks, version_of

__all__ = ["Table"]

IN_MEMORY_BYTES = 2**27  # of encoded rows
_BLOCK_CELLS = 2**18


class Table(EncodedDataset):
    """The rows of `data` as (features, targets). It stores one float32 a cell, and expands categories on the way out.

    Args:
        encoder: Fitted on the training rows.
        data: A file, a saved data set's folder, "hf:NAME[:SPLIT[:CONFIG]]", a table in memory, or a list of these.
        with_targets: False reads the inputs alone.
        report: Told of categories that the encoder has not seen, and of rows with no input.
    """

    def __init__(
        self, encoder: Encoder, data: Any, *, with_targets: bool = True, report: Callable[[str], None] = say
    ) -> None:
        self.encoder, self._n_inputs = encoder, len(encoder.inputs)
        columns = [*encoder.inputs, *(encoder.targets if with_targets else [])]
        self._selected: np.ndarray | None = None
        blocks = _encoded(data, columns, self._n_inputs, report)
        held, size = [], 0
        while size <= IN_MEMORY_BYTES and (block := next(blocks, None)) is not None:
            held.append(block)
            size += block.nbytes
        if size <= IN_MEMORY_BYTES:
            self._rows: Any = torch.from_numpy(np.concatenate(held))
        else:
            self._rows = _memory_mapped(_cache_name(data, columns), _draining(held, blocks), len(columns))

    def __len__(self) -> int:
        return len(self._rows if self._selected is None else self._selected)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        x, y = self.batch(np.array([row]))
        return x[0], y[0]

    @property
    def fixed(self) -> Tensor | None:
        return self.encoder.fixed

    @property
    def description(self) -> dict[str, Any]:
        return {"table": self.encoder.to_json()}

    def select(self, rows: np.ndarray) -> "Table":
        """A view of some rows, given by number or by a mask."""
        view = copy.copy(self)
        view._selected = (np.arange(len(self)) if self._selected is None else self._selected)[rows]
        return view

    def batch(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        rows = rows if self._selected is None else self._selected[rows]
        if isinstance(self._rows, Tensor):
            codes = self._rows.index_select(0, torch.from_numpy(rows))
        else:
            codes = _codes(self._rows[rows.tolist()])
        return self.encoder.features(codes[:, : self._n_inputs]), codes[:, self._n_inputs :]

    def stored_blocks(self) -> Iterator[Tensor]:
        size = max(_BLOCK_CELLS // (self._n_inputs + len(self.encoder.targets)), 1)
        return iter(self._rows.split(size)) if isinstance(self._rows, Tensor) else map(_codes, self._rows.iter(size))


def _codes(rows: pa.Table) -> Tensor:
    return torch.tensor(rows.column(0).combine_chunks().flatten().to_numpy()).view(len(rows), -1)


def _encoded(data: Any, columns: list[Column], n_inputs: int, report: Callable[[str], None]) -> Iterator[np.ndarray]:
    unseen: Counter[str] = Counter()
    examples: dict[str, str] = {}
    n_blank, first_blank = 0, ""
    for chunk in read_chunks(data, [column.name for column in columns]):
        block = np.empty((len(chunk), len(columns)), dtype=np.float32)
        for index, column in enumerate(columns):
            block[:, index] = codes = column.encode(chunk)
            if isinstance(column, Categories) and (is_new := codes == Categories.UNSEEN).any():
                if index >= n_inputs:
                    raise chunk.bad_cell(column.name, int(is_new.argmax()), "is a class that no training row has")
                unseen[column.name] += int(is_new.sum())
                examples.setdefault(column.name, str(chunk.column(column.name)[int(is_new.argmax())].as_py()))
        if (blank := np.isnan(block[:, :n_inputs]).all(1)).any():
            n_blank, first_blank = (
                n_blank + int(blank.sum()),
                first_blank or f"{chunk.source}, row {chunk.row_numbers[blank][0]}",
            )
        yield block
    if n_blank:
        report(f"{n_blank:,} row(s) have no input at all, such as {first_blank}")
    for name, count in unseen.items():
        report(f"column {name!r} has {count:,} cell(s) unseen in training, such as {examples[name]!r}; read as missing")


def _draining(held: list[np.ndarray], rest: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    while held:
        yield held.pop(0)
    yield from rest


def _cache_name(data: Any, columns: list[Column]) -> str | None:
    """Names the files as they are now, and their encoding. None for a table that has none."""
    states = [version_of(table) for table in as_list(data)]
    if None in states:
        return None
    return hashlib.sha256(json.dumps([states, [asdict(column) for column in columns]]).encode()).hexdigest()[:32]


def _memory_mapped(name: str | None, blocks: Iterable[np.ndarray], width: int) -> Any:
    """The first rank to get here writes the file; the others, and a resumed job, map the same one."""
    import datasets

    path = Path(datasets.config.HF_DATASETS_CACHE, "mtrobust", f"{name or secrets.token_hex(16)}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.schema({"row": pa.list_(pa.float32(), width)})
    with lease_on(path.with_suffix(".lease")):
        if not path.exists():
            with replacing(path) as scratch, pa.ipc.new_stream(str(scratch), schema) as writer:
                for block in blocks:
                    writer.write_batch(
                        pa.record_batch([pa.FixedSizeListArray.from_arrays(block.ravel(), width)], schema)
                    )
    dataset = datasets.Dataset.from_file(str(path)).with_format("arrow")
    if name is None:
        path.unlink()  # nobody could find it again, and the mapping outlives the name
    return dataset
