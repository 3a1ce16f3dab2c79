"""Where a perturbation enters the model, and which values it may move how far."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mtrobust.core.batch import take, tensors_in
from mtrobust.core.modes import Model, call_model, eagerly
from mtrobust.errors import InputError

__all__ = ["Limits", "Site", "over_row"]


class Limits(NamedTuple):
    """The bounds of each feature."""

    low: Tensor
    high: Tensor

    def around(self, values: Tensor) -> Limits:
        """For each row of `values`. A value that is outside may stay where it is."""
        return Limits(torch.minimum(self.low, values), torch.maximum(self.high, values))

    def of_moves(self, values: Tensor) -> Limits:
        """The same, as the least and the most that each of `values` can move."""
        return Limits((self.low - values).clamp(max=0), (self.high - values).clamp(min=0))


@dataclass
class Site:
    """The input itself; or, by `name`, one entry of a dict of inputs or the output of a submodule."""

    name: str | None = None
    fixed: Any = None  # a mask that broadcasts over a row, or a function from x to one for each row
    bounds: tuple[Any, Any] | None = None
    _shapes: dict[tuple[torch.Size, ...], torch.Size] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.fixed is not None and not callable(self.fixed):
            self.fixed = torch.as_tensor(self.fixed)
            if self.fixed.dtype != torch.bool:
                raise InputError(f"fixed must be a mask of booleans, found {self.fixed.dtype}")
        if self.bounds is not None:
            low, high = (torch.as_tensor(bound, dtype=torch.float64) for bound in self.bounds)
            self.bounds = low, high
            if not (low <= high).all():
                raise InputError("bounds must be (low, high) with low ≤ high")

    def values(self, x: Any) -> Tensor | None:
        """ξ, or None where it is computed inside the model."""
        if self.name is None:
            if not isinstance(x, Tensor) and "x" not in x:
                raise InputError(f"x has the entries {list(x)}: name one, or a submodule, with `perturb`")
            return x if isinstance(x, Tensor) else x["x"]
        return x.get(self.name) if isinstance(x, Mapping) else None

    def row_shape(self, model: Model, x: Any) -> torch.Size:
        values = self.values(x)
        if values is not None:
            if not values.is_floating_point():
                raise InputError(
                    f"x must be floating-point to be perturbed, found {values.dtype}; "
                    "for token ids, name the embedding layer with `perturb`"
                )
            return values.shape[1:]
        if self.bounds is not None:
            raise InputError(f"bounds apply to an input, but {self.name!r} is a submodule")
        if not self.has_measured(x):
            self.measure(model, x)
        return self._shapes[_row_shapes(x)]

    def has_measured(self, x: Any) -> bool:
        return _row_shapes(x) in self._shapes

    def measure(self, model: Model, x: Any) -> None:
        """Call the model on one row, to learn the shape of the submodule's output for such inputs."""
        seen: list[Any] = []
        self._call_with_hook(model, take(x, slice(1)), lambda _, __, output: seen.append(output))
        if len(seen) != 1 or not isinstance(seen[0], Tensor) or len(seen[0]) != 1:
            raise InputError(f"{self.name!r} must run once in a forward pass, and return one tensor [rows, ...]")
        self._shapes[_row_shapes(x)] = seen[0].shape[1:]

    def static_mask(self, shape: torch.Size) -> Tensor | None:
        """[features]: what may move in every row."""
        return ~over_row(self.fixed, shape, "fixed") if isinstance(self.fixed, Tensor) else None

    def row_mask(self, x: Any, shape: torch.Size) -> Tensor | None:
        """[rows, features]: what may move in each row. A `fixed` function replaces the `attention_mask` default."""
        if callable(self.fixed):
            fixed = self.fixed(x)
        elif isinstance(x, Mapping) and "attention_mask" in x and x["attention_mask"].shape[1:] == shape[:1]:
            fixed = x["attention_mask"] == 0
        else:
            return None
        return ~fixed.view(*fixed.shape, *[1] * (1 + len(shape) - fixed.dim())).expand(-1, *shape).flatten(1)

    def limits(self, shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Limits | None:
        if self.bounds is None:
            return None
        low, high = (over_row(bound, shape, "bounds").to(device, dtype) for bound in self.bounds)
        return Limits(low, high)

    def call(self, model: Model, x: Any, moves: Tensor, limits: Limits | None) -> Any:
        """The model's output with each row moved by `moves` [rows, features]."""
        values = self.values(x)
        if values is None:

            def add(_: nn.Module, __: Any, output: Tensor) -> Tensor:
                return (output + moves.reshape(output.shape)).to(output.dtype)

            return self._call_with_hook(model, x, add)
        flat = values.reshape(moves.shape)
        points = flat + moves
        if limits is not None and flat.requires_grad:
            points = points.clamp(*limits.around(flat))
        elif limits is not None:  # the search wants the model's own gradient there, and sees to the bounds itself
            with torch.no_grad():
                points.clamp_(*limits.around(flat))
        points = points.to(values.dtype).view(values.shape)
        return model(points) if isinstance(x, Tensor) else model(**{**x, self.name or "x": points})

    def _call_with_hook(self, model: Model, x: Any, hook: Callable[..., Tensor | None]) -> Any:
        # As `register_forward_hook` does it, which `torch.compile` cannot follow. Its own keys count up from 0.
        module = self.module(model)
        if module is None:
            raise InputError(f"perturb must name a submodule of the model or an entry of x, found {self.name!r}")
        own_hooks = module._forward_hooks
        module._forward_hooks = OrderedDict([*own_hooks.items(), (-1, hook)])
        try:
            with eagerly():
                return call_model(model, x)
        finally:
            module._forward_hooks = own_hooks

    def module(self, model: Model) -> nn.Module | None:
        """The submodule of that name, which may have gained a prefix from an engine's wrapper."""
        modules = model.named_modules() if isinstance(model, nn.Module) else []
        matches = {name: module for name, module in modules if f".{name}".endswith(f".{self.name}")}
        return matches[sorted(matches, key=lambda name: name.count("."))[0]] if matches else None


def _row_shapes(x: Any) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape[1:] for tensor in tensors_in(x))


def over_row(values: Tensor, shape: torch.Size, name: str) -> Tensor:
    try:
        return values.expand(shape).flatten()
    except RuntimeError:
        raise InputError(
            f"{name} must broadcast over a row of shape {tuple(shape)}, found {tuple(values.shape)}"
        ) from None
