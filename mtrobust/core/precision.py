"""Running a model in the precision that its user chose, or in float32, without copying it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mtrobust.core.batch import map_tensors, tensors_in
from mtrobust.core.modes import Model

__all__ = ["Precision", "autocast"]

_NARROW = (torch.bfloat16, torch.float16)


def autocast(device_type: str, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    if dtype is None:
        return nullcontext()
    # A compiler takes a cast weight that two gradients share for a second pass through one graph.
    return torch.autocast(device_type, dtype, cache_enabled=not torch.compiler.is_compiling())


@dataclass(frozen=True)
class Precision:
    model: Model
    bare_model: Model  # without the autocast that Accelerate puts around `forward`
    device_type: str
    autocast_dtype: torch.dtype | None  # of the caller's autocast block
    narrow_weights: torch.dtype | None  # the 16-bit type of any parameter or input
    dtype: torch.dtype  # for all that is not the model: float64 if the inputs are, or for token ids the model
    is_sharded: bool  # by FSDP2 or ZeRO 3, which let go of each layer's weights after one backward pass

    @classmethod
    def of(cls, model: Model, x: Any) -> "Precision":
        """As the caller has set things up at this moment."""
        inputs = tensors_in(x)
        device_type = inputs[0].device.type
        is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        parameters = list(model.parameters()) if isinstance(model, nn.Module) else ()
        dtypes = [tensor.dtype for tensor in chain(inputs, parameters) if tensor.is_floating_point()]
        bare_model = model
        if hasattr(model, "_original_forward"):
            bare_model = copy.copy(model)  # shares every parameter and submodule
            del vars(bare_model)["forward"]
        return cls(
            model,
            bare_model,
            device_type,
            autocast_dtype=torch.get_autocast_dtype(device_type) if is_cast else None,
            narrow_weights=next((dtype for dtype in dtypes if dtype in _NARROW), None),
            dtype=torch.float64 if dtypes[:1] == [torch.float64] else torch.float32,
            is_sharded=any(hasattr(parameter, "ds_id") or hasattr(parameter, "to_local") for parameter in parameters),
        )

    @property
    def is_narrow(self) -> bool:
        return self.autocast_dtype is not None or self.narrow_weights is not None or self.bare_model is not self.model

    @property
    def may_underflow(self) -> bool:
        """Whether the model may run in float16. Accelerate does not say which type it casts to."""
        return torch.float16 in (self.autocast_dtype, self.narrow_weights) or self.bare_model is not self.model

    def outside_autocast(self) -> AbstractContextManager[Any]:
        """For the library's own arithmetic, within which `run` calls the model."""
        return nullcontext() if self.autocast_dtype is None else torch.autocast(self.device_type, enabled=False)

    def run(self, call: Callable[[Model, Any], Any], x: Any, wide: bool) -> Any:
        """`call(model, x)`, in at least float32 if `wide`."""
        if not wide:
            with autocast(self.device_type, self.autocast_dtype):
                return call(self.model, x)
        if self.narrow_weights is None:
            return call(self.bare_model, x)
        with _Widening():
            return call(self.bare_model, x)


class _Widening(TorchFunctionMode):
    """Widens each 16-bit operand as it is used, so that only one layer's weights are ever held twice."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":  # an attribute. Models cast their inputs to `weight.dtype`.
            value = function(*args)
            return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written, read = (args[:1], args[1:]) if writes else ((), args)
        return function(*written, *map_tensors(_widened, read), **map_tensors(_widened, kwargs or {}))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor
