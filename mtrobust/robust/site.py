"""Where a perturbation enters the model, and which values it may move how far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.batch import map_tensors, repeat_rows, tensors_in
from mtrobust.core.modes import Model, call_model
from mtrobust.errors import InputError

__all__ = ["Site"]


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
            if not isinstance(x, Tensor):
                raise InputError(f"x has the entries {list(x)}: name one, or a submodule, with `perturb`")
            return x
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
        key = tuple(tensor.shape[1:] for tensor in tensors_in(x))
        if key not in self._shapes:
            seen: list[Any] = []
            with self._module(model).register_forward_hook(lambda _, __, output: seen.append(output)):
                call_model(model, map_tensors(lambda tensor: tensor[:1], x))
            if len(seen) != 1 or not isinstance(seen[0], Tensor) or len(seen[0]) != 1:
                raise InputError(f"{self.name!r} must run once in a forward pass, and return one tensor [rows, ...]")
            self._shapes[key] = seen[0].shape[1:]
        return self._shapes[key]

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

    def blocked(self, x: Any, direction: Tensor) -> Tensor | None:
        """[rows, tasks, features]: values that sit on a bound and are pushed against it."""
        if self.bounds is None or (values := self.values(x)) is None:
            return None
        flat = values.reshape(len(values), 1, -1)
        low, high = self._limits(values)
        return torch.where(direction > 0, flat >= high, flat <= low)

    def call(self, model: Model, x: Any, moves: Tensor) -> Any:
        """The model's output for `moves` [rows, copies, features], which it overwrites, as rows × copies points."""
        n_rows, copies, _ = moves.shape
        values = self.values(x)
        if values is None:

            def add(_: nn.Module, __: Any, output: Tensor) -> Tensor:
                return output + moves.reshape(output.shape)

            with self._module(model).register_forward_hook(add):
                return call_model(model, map_tensors(lambda tensor: repeat_rows(tensor, copies), x))
        flat = values.reshape(n_rows, 1, -1)
        points = moves.add_(flat)
        if self.bounds is not None:
            low, high = self._limits(values)
            points = points.clamp(torch.minimum(low, flat), torch.maximum(high, flat))  # a value outside may stay
        points = points.to(values.dtype).reshape(-1, *values.shape[1:])
        if self.name is None:
            return model(points)
        others = {key: value for key, value in x.items() if key != self.name}
        return model(**map_tensors(lambda tensor: repeat_rows(tensor, copies), others), **{self.name: points})

    def _limits(self, values: Tensor) -> tuple[Tensor, Tensor]:
        assert self.bounds is not None
        low, high = self.bounds = (self.bounds[0].to(values.device), self.bounds[1].to(values.device))
        return over_row(low.to(values.dtype), values.shape[1:], "bounds"), over_row(
            high.to(values.dtype), values.shape[1:], "bounds"
        )

    def _module(self, model: Model) -> nn.Module:
        # Engines wrap the model, so the name may have gained a prefix.
        modules = model.named_modules() if isinstance(model, nn.Module) else []
        matches = [(name.count("."), module) for name, module in modules if f".{name}".endswith(f".{self.name}")]
        if not matches:
            raise InputError(f"perturb must name a submodule of the model or an entry of x, found {self.name!r}")
        return min(matches, key=lambda match: match[0])[1]


def over_row(values: Tensor, shape: torch.Size, name: str) -> Tensor:
    try:
        return values.expand(shape).flatten()
    except RuntimeError:
        raise InputError(
            f"{name} must broadcast over a row of shape {tuple(shape)}, found {tuple(values.shape)}"
        ) from None
