"""What `fit_cost` is given, as a sample of rows of numbers."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mtrobust.data.encoded import EncodedDataset
from mtrobust.errors import InputError

__all__ = ["LEAST_ROWS", "Inputs", "read_inputs", "require_enough_rows", "with_columns_of"]

LEAST_ROWS = 20
_MOST_ROWS, _MOST_CELLS = 2**16, 2**24


class Inputs(NamedTuple):
    values: Tensor  # [rows, features], in float64, with NaN for a gap
    rows: np.ndarray  # which of the given rows those are
    n_given: int
    row_shape: torch.Size
    names: list[str] | None = None
    fixed: Tensor | None = None  # by the data set's own word


def read_inputs(data: Any, title: str) -> Inputs:
    """Rows with no value at all are dropped."""
    if not hasattr(data, "__len__") or isinstance(data, str | dict):
        raise InputError(f"the {title} must be a tensor, array, data frame or Table, found {type(data).__name__}")
    require_enough_rows(len(data), title)
    most = min(_MOST_ROWS, max(_MOST_CELLS // max(_rows_of(data, np.arange(1), title).numel(), 1), LEAST_ROWS))
    rows = np.sort(np.random.RandomState(0).permutation(len(data))[:most])
    values = _rows_of(data, rows, title)
    row_shape, values = values.shape[1:], values.reshape(len(rows), -1)
    if values.isinf().any():
        raise InputError(f"the {title} has an infinite value, in row {rows[int(values.isinf().any(1).nonzero()[0])]}")
    has_values = ~values.isnan().all(1)
    require_enough_rows(int(has_values.sum()), title)
    inputs = Inputs(values[has_values], rows[has_values.numpy()], len(data), row_shape)
    if isinstance(data, EncodedDataset):
        return inputs._replace(names=data.feature_names, fixed=data.fixed)
    return inputs._replace(names=list(map(str, data.columns))) if hasattr(data, "iloc") and data.ndim == 2 else inputs


def require_enough_rows(count: int, title: str) -> None:
    if count < LEAST_ROWS:
        raise InputError(
            f"the {title} has {count or 'no'} row(s) with inputs, and a shift needs {LEAST_ROWS} to be seen"
        )


def with_columns_of(train: Any, deployment: Any) -> Any:
    """Data frames are matched by name, and any other column, such as a label, is left unread."""
    if isinstance(train, EncodedDataset) != isinstance(deployment, EncodedDataset) or (
        isinstance(train, EncodedDataset) and train.description != deployment.description
    ):
        raise InputError("the training and deployment data must both be Tables of one encoder, or neither a Table")
    if not (hasattr(train, "iloc") and hasattr(deployment, "iloc") and train.ndim == deployment.ndim == 2):
        return deployment
    if lacking := [name for name in train.columns if name not in deployment.columns]:
        raise InputError(f"the deployment data has no column {lacking[0]!r}, which the training inputs have")
    return deployment[train.columns]


def _rows_of(data: Any, rows: np.ndarray, title: str) -> Tensor:
    if isinstance(data, EncodedDataset):
        return data.features_with_gaps(rows).double()
    if isinstance(data, Tensor):
        return data.detach()[torch.from_numpy(rows)].to("cpu", torch.float64)
    try:
        picked = data.iloc[rows].astype(float) if hasattr(data, "iloc") else [data[row] for row in rows.tolist()]
        return torch.tensor(np.asarray(picked, dtype=float))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"the {title} must be rows of numbers, all of one shape and with no labels: {error}") from None
