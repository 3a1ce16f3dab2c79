"""Rows of inputs, targets and label masks that are sliced, repeated and sent together."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mtrobust.core.grid import ceil_div

__all__ = ["Batch", "map_tensors", "repeat_rows", "slices", "tensors_in"]


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples and dicts."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, Mapping):
        # A copy keeps the type, such as a Hugging Face output with its attributes.
        mapped = copy.copy(nested) if isinstance(nested, dict) else {}
        for key, value in nested.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    if isinstance(nested, list | tuple):
        items = [map_tensors(function, item) for item in nested]
        return getattr(nested, "_make", type(nested))(items)  # a named tuple is built by `_make`
    return nested


def tensors_in(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, nested)
    return found


def slices(count: int, size: int) -> list[slice]:
    """The fewest near-equal runs of at most `size`."""
    return _runs(count, ceil_div(count, max(size, 1)))


def _runs(count: int, parts: int) -> list[slice]:
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def repeat_rows(tensor: Tensor, times: int) -> Tensor:
    """`repeat_interleave` on the first axis, without its index tensor."""
    return tensor[:, None].expand(-1, times, *tensor.shape[1:]).flatten(0, 1)


@dataclass(frozen=True)
class Batch:
    x: Any  # a tensor, or a dict of them
    y: Any  # in the form that the criterion takes, with placeholders for missing labels
    labelled: Tensor  # [rows, tasks]; False on padding rows too

    def __len__(self) -> int:
        return len(self.labelled)

    def __getitem__(self, rows: slice) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    def micro_batches(self, most: int) -> list[slice]:
        """Near-equal runs of rows, none of them empty."""
        return _runs(len(self), min(most, len(self)))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch(*map_tensors(function, (self.x, self.y, self.labelled)))

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.x, self.y, self.labelled))

    def refilled(self, tensors: Iterator[Tensor]) -> "Batch":
        """The same structure around the next of `tensors`, in the order of `tensors()`."""
        return self.map(lambda _: next(tensors))
