"""Tensors that are spread over ranks or files. Under every engine a rank holds one run of a tensor's flat values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

__all__ = ["Local", "Piece", "Scattered", "Stored", "fill", "map_stored", "values_of", "whole_of", "with_values"]


@dataclass(frozen=True)
class Piece:
    """The values from `start` on, in row-major order, of a tensor of that `shape`. There may be none."""

    values: Tensor
    start: int
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + len(self.values)


@dataclass(frozen=True)
class Scattered:
    """All of a tensor's pieces."""

    pieces: list[Piece]

    @property
    def shape(self) -> torch.Size:
        return self.pieces[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.pieces[0].values.dtype


Local = Tensor | Piece  # what a rank holds; a tensor is whole, and the same on every rank
Stored = Tensor | Scattered  # what files hold


def values_of(local: Local) -> Tensor:
    return local.values if isinstance(local, Piece) else local


def with_values(local: Local, values: Tensor) -> Local:
    return replace(local, values=values) if isinstance(local, Piece) else values


@torch.no_grad()
def fill(local: Local, stored: Stored) -> None:
    """Copy into `local` its own part of `stored`, and read no other."""
    if isinstance(local, Tensor):
        local.copy_(whole_of(stored))
        return
    pieces = stored.pieces if isinstance(stored, Scattered) else [Piece(stored.reshape(-1), 0, stored.shape)]
    for piece in pieces:
        start, stop = max(local.start, piece.start), min(local.stop, piece.stop)
        if start < stop:
            shared = piece.values[start - piece.start : stop - piece.start]
            local.values[start - local.start : stop - local.start].copy_(shared)


def whole_of(stored: Stored) -> Tensor:
    if isinstance(stored, Tensor):
        return stored
    whole = torch.empty(stored.shape, dtype=stored.dtype)
    fill(Piece(whole.view(-1), 0, whole.shape), stored)
    return whole


def map_stored(function: Callable[[Stored], Any], nested: Any) -> Any:
    """Apply `function` to each stored tensor in nested lists, tuples and dicts."""
    if isinstance(nested, Tensor | Scattered):
        return function(nested)
    if isinstance(nested, list | tuple):
        return type(nested)(map_stored(function, item) for item in nested)
    if isinstance(nested, Mapping):
        return {key: map_stored(function, value) for key, value in nested.items()}
    return nested
