"""The linear map from the coordinates that the adversary works in to a row's values."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from mtrobust.errors import InputError

__all__ = ["Axes"]


@dataclass(frozen=True)
class Axes:
    """Δx = scale·δ + (δ @ inward) @ outward, on each block of a row: its last axes, which hold `n_values` values.

    A part that is None is left out.
    """

    outward: Tensor  # [rank, values]
    inward: Tensor | None = None  # [values, rank]
    scale: Tensor | None = None  # [values]
    in_bf16: Axes | None = None  # autocast would cast the matrices in every pass, which takes longer than the product

    @property
    def n_values(self) -> int:
        return self.outward.shape[1]

    @property
    def n_coordinates(self) -> int:
        return len(self.outward) if self.scale is None else self.n_values

    def to(self, device: torch.device, dtype: torch.dtype) -> Axes:
        inward, scale = (None if part is None else part.to(device, dtype) for part in (self.inward, self.scale))
        in_bf16 = self.to(device, torch.bfloat16) if dtype == torch.float32 else None
        return Axes(self.outward.to(device, dtype), inward, scale, in_bf16)

    def n_blocks(self, row_shape: torch.Size) -> int:
        if not any(row_shape[start:].numel() == self.n_values for start in range(len(row_shape) + 1)):
            raise InputError(
                f"the cost's covariance is over {self.n_values} values, which must be a whole row or its last axes, "
                f"but a row has the shape {tuple(row_shape)}"
            )
        return row_shape.numel() // self.n_values

    def moves(self, coordinates: Tensor) -> Tensor:
        """[rows, blocks × values] from [rows, blocks × coordinates]. It follows the model's bf16 autocast."""
        blocks, device_type = coordinates.reshape(-1, self.n_coordinates), coordinates.device.type
        is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        cast_to = torch.get_autocast_dtype(device_type) if is_cast else None
        matrices = self.in_bf16 if self.in_bf16 is not None and cast_to == torch.bfloat16 else self
        may_underflow = cast_to == torch.float16
        with torch.autocast(device_type, enabled=False) if may_underflow else nullcontext():
            along = blocks if matrices.inward is None else blocks @ matrices.inward
            moves = (along @ matrices.outward).to(blocks.dtype)
        if self.scale is not None:
            moves = moves.addcmul(blocks, self.scale)
        return moves.view(len(coordinates), -1)

    def coordinate_mask(self, feature_mask: Tensor) -> Tensor:
        """A block keeps all of its coordinates while any of its values can move."""
        is_moving = feature_mask.reshape(len(feature_mask), -1, self.n_values).any(2, keepdim=True)
        return is_moving.expand(-1, -1, self.n_coordinates).flatten(1)
