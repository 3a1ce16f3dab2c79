"""Telling whether a tensor has the values that it had, whatever its type and however it is sharded."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtrobust.core.pieces import Local, Piece
from mtrobust.core.ranks import Ranks
from mtrobust.core.sketch import pattern

__all__ = ["checksum_of", "marks_of", "resembles", "samples_of"]

_N_SAMPLES, _CHUNK = 8, 2**20
_ROUNDING = 2**-7  # twice that of bf16


def marks_of(tensors: Mapping[str, Local], ranks: Ranks) -> dict[str, dict[str, Any]]:
    """Each one's checksum and a few of its values, as JSON. All ranks must call this."""
    counted = {name: local for name, local in tensors.items() if ranks.is_main or isinstance(local, Piece)}
    by_rank = ranks.exchange({name: (checksum_of(local), samples_of(local)) for name, local in counted.items()})
    marks = {}
    for name in tensors:
        checksums, samples = zip(*(own[name] for own in by_rank if name in own), strict=True)
        marks[name] = {"checksum": sum(checksums), "samples": [sum(own) for own in zip(*samples, strict=True)]}
    return marks


def checksum_of(local: Local, through: torch.dtype = torch.float32) -> int:
    """The sum of the values' bits as float32, so that those of the pieces add up to that of the whole."""
    chunks = _as_piece(local).values.split(_CHUNK)
    return int(sum(chunk.to(through).float().view(torch.int32).sum() for chunk in chunks))


def samples_of(local: Local, through: torch.dtype = torch.float32) -> list[float]:
    """0 where another piece holds the value."""
    piece, samples = _as_piece(local), torch.zeros(_N_SAMPLES)
    places = (pattern([_N_SAMPLES]) * piece.shape.numel()).long() - piece.start
    is_own = (places >= 0) & (places < len(piece.values))
    samples[is_own] = piece.values[places[is_own]].to(through).float().cpu()
    return samples.nan_to_num().tolist()


def resembles(found: list[float], samples: list[float]) -> bool:
    """To within the rounding of 16 bits."""
    return torch.allclose(torch.tensor(found), torch.tensor(samples), rtol=_ROUNDING, atol=1e-7)


def _as_piece(local: Local) -> Piece:
    return Piece(local.detach().reshape(-1), 0, local.shape) if isinstance(local, Tensor) else local
