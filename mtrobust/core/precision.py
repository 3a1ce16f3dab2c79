"""Running a model in the precision that its user chose, or in float32, without copying it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mtrobust.core.batch import map_tensors, tensors_in
from mtrobust.core.modes import Model

__all__ = ["NARROW", "Precision", "autocast", "recasting", "widening"]

NARROW = (torch.bfloat16, torch.float16)


def autocast(device_type: str, dtype: torch.dtype | None, keeps_casts: bool = True) -> AbstractContextManager[Any]:
    if dtype is None:
        return nullcontext()
    # A compiler takes a cast weight that two gradients share for a second pass through one graph.
    return torch.autocast(device_type, dtype, cache_enabled=keeps_casts and not torch.compiler.is_compiling())


def widening(device_type: str, has_narrow_weights: bool) -> AbstractContextManager[Any]:
    """Outside autocast, lets a model with some 16-bit weights run in float32."""
    return _sparing_widening() if has_narrow_weights and not torch.is_autocast_enabled(device_type) else nullcontext()


def recasting() -> AbstractContextManager[Any]:
    """The backward pass casts each weight again. Kept from the forward pass, the casts add up to a whole model."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_without_cast, _with_cast)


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
    def of(cls, model: Model, x: Any) -> Precision:
        """As the caller has set things up at this moment."""
        inputs = tensors_in(x)
        device_type = inputs[0].device.type
        is_cast = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        parameters = list(model.parameters()) if isinstance(model, nn.Module) else ()
        dtypes = [tensor.dtype for tensor in chain(inputs, parameters) if tensor.is_floating_point()]
        has_pieces = any(hasattr(parameter, "ds_id") or hasattr(parameter, "to_local") for parameter in parameters)
        bare_model = model
        if hasattr(model, "_original_forward"):
            bare_model = copy.copy(model)  # shares every parameter and submodule
            del vars(bare_model)["forward"]
        return cls(
            model,
            bare_model,
            device_type,
            autocast_dtype=torch.get_autocast_dtype(device_type) if is_cast else None,
            narrow_weights=next((dtype for dtype in dtypes if dtype in NARROW), None),
            dtype=torch.float64 if dtypes[:1] == [torch.float64] else torch.float32,
            is_sharded=has_pieces or hasattr(model, "reshard"),  # FSDP2's root is whole after a forward pass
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
        if self.autocast_dtype is None:
            return nullcontext()
        # ZeRO 3's backward pass casts the weights too, and the cache would keep every one until this block ends.
        return torch.autocast(self.device_type, enabled=False, cache_enabled=False if self.is_sharded else None)

    def run(self, call: Callable[[Model, Any], Any], x: Any, wide: bool) -> Any:
        """`call(model, x)`, in at least float32 if `wide`."""
        if not wide:
            with autocast(self.device_type, self.autocast_dtype, keeps_casts=not self.is_sharded):
                return call(self.model, x)
        if self.narrow_weights is None or self.is_sharded:  # widening would reach into the engine's own gathers
            return call(self.bare_model, x)
        with _Widening():
            return call(self.bare_model, x)


class _Widening(TorchFunctionMode):
    """Widens each 16-bit operand as it is used, so that only one layer's weights are ever held twice."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":  # an attribute. Models cast their inputs to `weight.dtype`.
            value = function(*args)
            return torch.float32 if isinstance(value, torch.dtype) and value in NARROW else value
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written, read = (args[:1], args[1:]) if writes else ((), args)
        return function(*written, *map_tensors(_widened, read), **map_tensors(_widened, kwargs or {}))


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in NARROW:
        return tensor
    wide = tensor.float()
    if isinstance(tensor, nn.Parameter) and not torch.compiler.is_compiling():
        vars(wide)["cast_from"] = tensor  # a frozen weight's cast has no graph to tell
    return wide


@contextmanager
def _sparing_widening() -> Iterator[None]:
    with _Widening(), recasting():
        yield


class _Cast(NamedTuple):
    """A view of a weight in another type."""

    weight: Tensor
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def _without_cast(saved: Tensor) -> Any:
    whole = saved if saved._base is None else saved._base
    weight = vars(whole).get("cast_from")
    if whole.grad_fn is not None and whole.grad_fn.name() == "ToCopyBackward0":
        weight = getattr(whole.grad_fn.next_functions[0][0], "variable", None)
    if not isinstance(weight, nn.Parameter) or whole._version or weight.device != saved.device:
        return saved if isinstance(saved, nn.Parameter) else saved.detach()
    return _Cast(weight, saved.dtype, saved.shape, saved.stride(), int(saved.storage_offset()))


def _with_cast(kept: Any) -> Tensor:
    if not isinstance(kept, _Cast):
        return kept
    return kept.weight.detach().to(kept.dtype).as_strided(kept.shape, kept.stride, kept.offset)
