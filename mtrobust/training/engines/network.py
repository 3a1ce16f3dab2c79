"""The wrapper that an engine trains, and the whole copy of a sharded model that scoring uses."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.precision import autocast

__all__ = ["Network", "Replica"]


class Network(nn.Module):
    """Runs `model` under autocast. This sits inside the engine, because DeepSpeed turns off an autocast outside it."""

    def __init__(self, model: nn.Module, device_type: str, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model, self.device_type, self.autocast_dtype = model, device_type, dtype
        # Accelerate reads these to wrap a Hugging Face model's layers and to fill in "auto" settings.
        for name in ("_no_split_modules", "config"):
            owner = next((module for module in model.modules() if hasattr(module, name)), None)
            if owner is not None:
                object.__setattr__(self, name, getattr(owner, name))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        with autocast(self.device_type, self.autocast_dtype):
            return self.model(*inputs, **named)

    @contextmanager
    def without_autocast(self) -> Iterator["Network"]:
        dtype, self.autocast_dtype = self.autocast_dtype, None
        try:
            yield self
        finally:
            self.autocast_dtype = dtype


class Replica:
    """A copy of a model, made before it is sharded, that holds weights only while it is in use."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        def hollow(parameter: Tensor) -> nn.Parameter:
            return nn.Parameter(torch.empty(0, dtype=parameter.dtype), requires_grad=False)

        self.model = copy.deepcopy(model, {id(parameter): hollow(parameter) for parameter in model.parameters()}).to(
            device
        )

    @contextmanager
    def filled(self, parameters: Iterable[Tensor], buffers: Iterable[Tensor]) -> Iterator[nn.Module]:
        for own, whole in zip([*self.model.parameters(), *self.model.buffers()], [*parameters, *buffers], strict=True):
            own.data = whole
        try:
            yield self.model
        finally:
            for own in self.model.parameters():
                own.data = own.new_empty(0)
