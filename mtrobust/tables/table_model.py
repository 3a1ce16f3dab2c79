"""A trained model together with its table's preprocessing."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrobust.core.batch import slices
from mtrobust.core.modes import evaluating
from mtrobust.errors import InputError
from mtrobust.tables.chunk import Reading
from mtrobust.tables.columns import Categories
from mtrobust.tables.encoder import Encoder, as_texts
from mtrobust.tables.files import read_chunks
from mtrobust.tables.table import Table

__all__ = ["TableModel"]

_BATCH_ROWS, _BATCH_CELLS = 8192, 2**22


class TableModel(nn.Module):
    """`predict` takes tables in the user's units. Calling it takes encoded features, as `network` does."""

    def __init__(self, network: nn.Module, encoder: Encoder) -> None:
        super().__init__()
        self.network, self.encoder = network, encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features)

    def predict(self, data: Any, **options: Any) -> dict[str, np.ndarray]:
        """Each task's prediction for each row of files, a data frame or a dict of columns.

        It takes the options of `predict_in_parts`.
        """
        parts = list(self.predict_in_parts(data, **options))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def predict_in_parts(
        self, data: Any, *, probabilities: bool = False, id_columns: str | Sequence[str] = (), **reading: Any
    ) -> Iterator[dict[str, np.ndarray]]:
        """All of `data` is read and checked before the first part.

        Args:
            probabilities: Adds "<task>=<class>" for each class.
            id_columns: Columns of `data` to put first, as they are.
            reading: `missing`, `encoding`, `date_order` and `report`, as `Table` takes them.
        """
        table, weight = Table(self.encoder, data, with_targets=False, **reading), next(self.network.parameters())
        carried = self._carried(data, as_texts(id_columns), table.reading)
        for rows in slices(len(table), max(min(_BATCH_ROWS, _BATCH_CELLS // self.encoder.n_features), 1)):
            features, _ = table.batch(np.arange(rows.start, rows.stop))
            with torch.no_grad(), evaluating(self.network):
                outputs = self.encoder.split(self.network(features.to(weight)))
            part = {name: cells[rows] for name, cells in carried.items()}
            for column, output in zip(self.encoder.targets, outputs, strict=True):
                if not (is_finite := output.isfinite().all(1).numpy()).all():
                    row = rows.start + int(is_finite.argmin()) + 1
                    raise InputError(f"the model has no finite {column.name!r} for input row {row}; check its values")
                part[column.name] = column.decode(output.numpy())
                if probabilities and isinstance(column, Categories):
                    chances = output.double().softmax(1).numpy().T
                    part |= {f"{column.name}={label}": own for label, own in zip(column.labels, chances, strict=True)}
            yield part

    def _carried(self, data: Any, names: Sequence[str], reading: Reading) -> dict[str, np.ndarray]:
        if taken := [column.name for column in self.encoder.targets if column.name in names]:
            raise InputError(f"the ID column {taken[0]!r} has the name of a prediction")
        parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
        inputs = [column.name for column in self.encoder.inputs]
        for chunk in read_chunks(data, names, reading, optional=inputs, keeps_gaps=True) if names else ():
            for name, own in parts.items():
                cells = chunk.column(name)  # as objects where it has gaps, or a long integer would lose digits
                own.append(np.array(cells.to_pylist(), object) if cells.null_count else cells.to_numpy(False))
        return {name: np.concatenate(own) for name, own in parts.items()}
