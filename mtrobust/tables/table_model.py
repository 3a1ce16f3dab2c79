"""A trained model together with its table's preprocessing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrobust.core.batch import slices
from mtrobust.core.modes import evaluating
from mtrobust.tables.encoder import Encoder
from mtrobust.tables.table import Table

__all__ = ["TableModel"]

_BATCH_ROWS = 8192


class TableModel(nn.Module):
    """`predict` takes tables in the user's units. Calling it takes encoded features, as `network` does."""

    def __init__(self, network: nn.Module, encoder: Encoder) -> None:
        super().__init__()
        self.network, self.encoder = network, encoder

    def forward(self, features: Tensor) -> Tensor:
        return self.network(features)

    def predict(self, data: Any) -> dict[str, np.ndarray]:
        """Each task's prediction for each row of files, a data frame or a dict of columns."""
        parts = list(self.predict_in_parts(data))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def predict_in_parts(self, data: Any) -> Iterator[dict[str, np.ndarray]]:
        """All of `data` is read and checked before the first part."""
        table, weight = Table(self.encoder, data, with_targets=False), next(self.network.parameters())
        for rows in slices(len(table), _BATCH_ROWS):
            features, _ = table.batch(np.arange(rows.start, rows.stop))
            with torch.no_grad(), evaluating(self.network):
                outputs = self.network(features.to(weight))
            yield self.encoder.decode(outputs)
