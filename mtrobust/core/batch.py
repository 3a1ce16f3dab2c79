"""Rows of inputs, targets and label masks, and other nested tensors, that are sliced and joined together."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "Batch",
    "ceil_div",
    "concatenate",
    "even_slices",
    "map_tensors",
    "refill",
    "repeat_rows",
    "slices",
    "take",
    "tensors_in",
]


@dataclass(frozen=True)
class Batch:
    x: Any  # a tensor, or a dict of them
    y: Any  # in the form that the criterion takes, with placeholders for missing labels
    labelled: Tensor  # [rows, tasks]; False on padding rows too
    weight: Tensor | None = None  # [rows, tasks]: the factor on each loss, where some task's rows do not count alike

    def __len__(self) -> int:
        return len(self.labelled)

    def __getitem__(self, rows: slice | Tensor) -> Batch:
        return take(self, rows)

    def micro_batches(self, most: int) -> list[slice]:
        """Near-equal runs of rows, none of them empty."""
        return even_slices(len(self), min(most, len(self)))

    def to(self, device: torch.device) -> Batch:
        return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), self)

    def with_labelled(self, labelled: Tensor) -> Batch:
        return Batch(self.x, self.y, labelled, self.weight)

    def without_padding(self, n_real: int) -> Batch:
        """The rows from `n_real` on stay, and lose their labels."""
        is_real = torch.arange(len(self), device=self.labelled.device) < n_real
        return self.with_labelled(self.labelled & is_real[:, None])


def map_tensors(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """Apply `function` to each tensor in nested lists, tuples, dicts and batches."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, (list, tuple)):
        items = [map_tensors(function, item) for item in nested]
        return type(nested)(*items) if hasattr(nested, "_fields") else type(nested)(items)
    if type(nested) is Batch:
        x, y, labelled = map_tensors(function, nested.x), map_tensors(function, nested.y), function(nested.labelled)
        return Batch(x, y, labelled, None if nested.weight is None else function(nested.weight))
    if isinstance(nested, Mapping):
        # A copy keeps the type, such as a Hugging Face output with its attributes.
        mapped = copy.copy(nested) if isinstance(nested, dict) and type(nested) is not dict else {}
        for key, value in nested.items():
            mapped[key] = map_tensors(function, value)
        return mapped
    return nested


def tensors_in(nested: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, nested)
    return found


def refill[Nested](nested: Nested, tensors: Sequence[Tensor]) -> Nested:
    """The same structure around other `tensors`, given in the order of `tensors_in`."""
    remaining = list(tensors)
    return map_tensors(lambda _: remaining.pop(0), nested)


def take[Nested](nested: Nested, rows: slice | Tensor) -> Nested:
    """Some rows of every tensor."""
    if isinstance(rows, slice):
        return map_tensors(lambda tensor: tensor[rows], nested)
    return map_tensors(lambda tensor: tensor.index_select(0, rows), nested)


def concatenate[Nested](parts: Sequence[Nested], dim: int = 0) -> Nested:
    """Join structures that are alike, tensor by tensor."""
    if len(parts) == 1:
        return parts[0]
    columns = zip(*[tensors_in(part) for part in parts], strict=True)
    return refill(parts[0], [torch.cat(column, dim) for column in columns])


def repeat_rows[Nested](nested: Nested, times: int) -> Nested:
    """`repeat_interleave` on the first axis, without its index tensor."""
    if times == 1:
        return nested
    return map_tensors(lambda tensor: tensor[:, None].expand(-1, times, *tensor.shape[1:]).flatten(0, 1), nested)


def ceil_div(count: int, parts: int) -> int:
    return -(-count // parts)


def even_slices(count: int, parts: int) -> list[slice]:
    return [slice(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def slices(count: int, size: int) -> list[slice]:
    """The fewest near-equal runs of at most `size`."""
    return even_slices(count, ceil_div(count, max(size, 1)))
