"""The wrapper that an engine trains, and the whole copy of a sharded model that scoring uses."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.precision import autocast, recasting, widening

__all__ = ["Network", "Replica"]


class Network(nn.Module):
    """Runs `model` under autocast. This sits inside the engine, because DeepSpeed turns off an autocast outside it."""

    def __init__(
        self,
        model: nn.Module,
        device_type: str,
        autocast_dtype: torch.dtype | None,
        narrow_weights: torch.dtype | None,
        is_sharded: bool,
    ) -> None:
        """`narrow_weights` is the type of any frozen weights that stay in 16 bits."""
        super().__init__()
        self.model, self.device_type, self.autocast_dtype = model, device_type, autocast_dtype
        self.narrow_weights, self.is_sharded = narrow_weights, is_sharded
        # Accelerate reads this to fill in DeepSpeed's "auto" settings.
        owner = next((module for module in model.modules() if hasattr(module, "config")), None)
        if owner is not None:
            object.__setattr__(self, "config", owner.config)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if self.is_sharded:
            dtype = self.sharded_pass_dtype()
            with autocast(self.device_type, dtype, keeps_casts=False), recasting() if dtype else nullcontext():
                return self.model(*inputs, **named)
        with autocast(self.device_type, self.autocast_dtype), widening(self.device_type, bool(self.narrow_weights)):
            return self.model(*inputs, **named)

    def sharded_pass_dtype(self) -> torch.dtype | None:
        """What a pass that starts now is cast to. Widening 16-bit weights would reach into the engine's own gathers."""
        if self.autocast_dtype is None and torch.is_autocast_enabled(self.device_type):
            return torch.get_autocast_dtype(self.device_type)
        return self.autocast_dtype or self.narrow_weights

    @contextmanager
    def without_autocast(self) -> Iterator[Network]:
        dtype, self.autocast_dtype = self.autocast_dtype, None
        try:
            yield self
        finally:
            self.autocast_dtype = dtype


class Replica:
    """A copy of a model, made before it is sharded, that holds weights only while it is in use."""

    def __init__(self, model: nn.Module, device: torch.device, narrow_weights: torch.dtype | None) -> None:
        hollows = {id(p): nn.Parameter(torch.empty(0), requires_grad=False) for p in model.parameters()}
        self.network = Network(copy.deepcopy(model, hollows).to(device), device.type, None, narrow_weights, False)

    @contextmanager
    def filled(self, parameters: Iterable[Tensor], buffers: Iterable[Tensor]) -> Iterator[nn.Module]:
        own_tensors = [*self.network.parameters(), *self.network.buffers()]
        for own, whole in zip(own_tensors, [*parameters, *buffers], strict=True):
            own.data = whole
        try:
            yield self.network
        finally:
            for own in self.network.parameters():
                own.data = own.new_empty(0)
