"""All that we use of DeepSpeed beyond its documented interface. pyproject.toml bounds its version for this file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import deepspeed
import torch
from torch import Tensor, nn

from mtrobust.core.pieces import Piece

__all__ = [
    "Fragment",
    "fragments",
    "gather_in",
    "is_partitioned",
    "partition",
    "piece_of",
    "plain_linear",
    "show_shape",
    "skip_overflows",
]


class Fragment(NamedTuple):
    """This rank's part of a parameter, within one of the flat tensors that the optimiser steps."""

    flat: Tensor
    within_flat: slice
    start: int  # in the parameter
    shape: torch.Size

    def of(self, like_flat: Tensor) -> Piece:
        return Piece(like_flat[self.within_flat], self.start, self.shape)


def is_partitioned(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def show_shape(parameter: Any) -> None:
    """One that was made under `zero.Init` looks empty, which would mislead the optimiser's groups."""
    parameter.data = parameter.new_full((), torch.nan).expand(parameter.ds_shape)


def partition(
    parameters: Iterable[Any], place: Callable[[Any], None], dtype_for: Callable[[Any], torch.dtype], config: Any
) -> None:
    """For stage 3, one at a time and with rank 0's values. DeepSpeed would first move them all to the device."""
    first = None
    for parameter in parameters:
        if is_partitioned(parameter):
            dtype = dtype_for(parameter)
            parameter.data = parameter.new_empty(0, dtype=dtype)
            parameter.ds_tensor.data = parameter.ds_tensor.to(dtype)
            continue
        place(parameter)
        if first is None:
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), config_dict_or_path=config)
            first = parameter
        else:
            first.convert_to_zero_parameters([parameter])


def piece_of(parameter: Any, rank: int) -> Piece:
    """For stage 3, without the padding."""
    n_each = parameter.ds_tensor.ds_numel
    start = min(rank * n_each, parameter.ds_numel)
    return Piece(parameter.ds_tensor.detach()[: parameter.ds_numel - start], start, parameter.ds_shape)


def fragments(zero: Any, stage: int, rank: int) -> dict[int, Fragment]:
    """By the id of each parameter that learns. `zero` is DeepSpeed's optimiser."""
    found = {}
    if stage == 3:
        for group, flat in zip(zero.fp16_groups, zero.fp32_partitioned_groups_flat, strict=True):
            for parameter in group:
                _, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
                piece = piece_of(parameter, rank)
                found[id(parameter)] = Fragment(
                    flat, slice(offset, offset + len(piece.values)), piece.start, piece.shape
                )
        return found
    for group, flat in zip(zero.bit16_groups, zero.single_partition_of_fp32_groups, strict=True):
        for parameter in group:
            if (mapping := parameter._hp_mapping) is None:  # other ranks hold all of it
                found[id(parameter)] = Fragment(flat, slice(0), 0, parameter.shape)
            else:
                within = mapping.hp_fragment_address
                found[id(parameter)] = Fragment(
                    flat,
                    slice(within.start, within.start + within.numel),
                    mapping.lp_fragment_address.start,
                    parameter.shape,
                )
    return found


def skip_overflows(zero: Any) -> None:
    zero.check_grad_overflow = True  # stages 1 and 2 check only under fp16


def gather_in(parameters: Iterable[Any], dtype: torch.dtype | None) -> None:
    """Have stage 3 send these in that type, or with None in their own. Small ones stay gathered between passes."""
    for parameter in parameters:
        if parameter.dtype == torch.float32 and not parameter.ds_persist:
            parameter.comm_dtype = dtype or torch.float32


@contextmanager
def plain_linear() -> Iterator[None]:
    """Stage 3 replaces `linear` for the whole process, with one that computes gradients that nobody asked for."""
    patched, nn.functional.linear = nn.functional.linear, torch._C._nn.linear
    try:
        yield
    finally:
        nn.functional.linear = patched
