"""Activation checkpointing: a block keeps only its inputs, and runs again in the backward pass.

Hugging Face's own is off in eval mode, which the search runs in.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mtrobust.core.precision import widening
from mtrobust.errors import InputError

__all__ = ["recompute"]


def recompute(blocks: list[nn.Module], site: nn.Module | None, device_type: str, has_narrow_weights: bool) -> None:
    """But for the block around the `site`, whose perturbation is gone by the time of the backward pass."""
    if not blocks:
        raise InputError("activation checkpointing needs repeated blocks, such as the members of an nn.ModuleList")
    for block in blocks:
        holds_site = site is not block and any(module is site for module in block.modules())
        if not holds_site and not isinstance(block.forward, _Recomputed):
            block.forward = _Recomputed(block, block.forward, device_type, has_narrow_weights)


@dataclass
class _Recomputed:
    block: nn.Module
    forward: Callable[..., Any]
    device_type: str
    has_narrow_weights: bool

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.forward(*inputs, **named)
        inputs = tuple(map(_unless_cache, inputs))
        named = {name: _unless_cache(value) for name, value in named.items()}

        def run(*own_inputs: Any) -> Any:
            with widening(self.device_type, self.has_narrow_weights):
                return self.forward(*own_inputs, **named)

        if torch.compiler.is_compiling():
            return checkpoint(run, *inputs, use_reentrant=False)
        # The check compares shapes, which ZeRO 3 changes when it lets go of a weight.
        return checkpoint(run, *inputs, use_reentrant=False, context_fn=self._contexts, determinism_check="none")

    def _contexts(self) -> tuple[Any, Any]:
        return nullcontext(), _SpareBuffers(self.block)


class _SpareBuffers:
    """Or BatchNorm would count each batch twice. It is entered once for each backward pass."""

    def __init__(self, block: nn.Module) -> None:
        self.block = block

    def __enter__(self) -> None:
        self._own = [(module, module._buffers) for module in self.block.modules() if module.training]
        for module, buffers in self._own:
            module._buffers = {name: None if buffer is None else buffer.clone() for name, buffer in buffers.items()}

    def __exit__(self, *_: object) -> None:
        for module, buffers in self._own:
            module._buffers = buffers


def _unless_cache(value: Any) -> Any:
    """A second run would append to a Hugging Face cache of keys and values."""
    return None if hasattr(value, "get_seq_length") else value
