"""The default optimiser, and what an engine must know about a user's."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from mtrobust.core.sketch import pattern
from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig

__all__ = [
    "AdamW",
    "OptimizerFactory",
    "elementwise_state",
    "make_optimizer",
    "settings_of",
    "sparse_gradient_error",
    "twin_of",
]

OptimizerFactory = Callable[[Any], Optimizer]


class AdamW(torch.optim.AdamW):
    """Fused, and able to clip and to skip on the device, so that the host never waits to learn which."""

    @torch.no_grad()
    def step(self, closure: Any = None, *, divisor: Tensor | None = None, skip: Tensor | None = None) -> Any:
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            states = [self.state[parameter] or self._new_state(parameter) for parameter in parameters]
            adamw(
                params=parameters,
                grads=[parameter.grad for parameter in parameters],
                exp_avgs=[state["exp_avg"] for state in states],
                exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                max_exp_avg_sqs=[],
                state_steps=[state["step"] for state in states],
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                maximize=False,
            )

    def _new_state(self, parameter: Tensor) -> dict[str, Tensor]:
        step = torch.zeros((), dtype=torch.float32, device=parameter.device)
        self.state[parameter].update(
            step=step, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
        )
        return self.state[parameter]


def make_optimizer(model: nn.Module, factory: OptimizerFactory | None, config: TrainConfig) -> Optimizer:
    """It holds each parameter that learns, and no other."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse and module.weight.requires_grad:
            raise sparse_gradient_error(f"{name}.weight")
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if factory is None:
        groups = [
            {"params": [p for p in trained.values() if p.dim() > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trained.values() if p.dim() <= 1], "weight_decay": 0.0},
        ]
        return AdamW([group for group in groups if group["params"]], config.learning_rate, fused=True)
    optimizer = factory(model) if callable(factory) else None
    if not isinstance(optimizer, Optimizer):
        raise InputError(
            "optimizer must be a function from the model to an optimiser, "
            "such as lambda model: torch.optim.SGD(model.parameters(), 0.01)"
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{type(optimizer).__name__} needs to compute the loss again, which the trainer cannot do")
    for group in optimizer.param_groups:
        kept = [place for place, parameter in enumerate(group["params"]) if parameter.requires_grad]
        group.update({key: [group[key][place] for place in kept] for key in ("params", "param_names") if key in group})
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if left_out := [name for name, parameter in trained.items() if id(parameter) not in held]:
        raise InputError(f"the optimiser leaves out {left_out[0]}: add it, or freeze it with requires_grad_(False)")
    if len(held) > len(trained):
        raise InputError(
            "the optimiser holds a parameter that is not the model's; the trainer steps the weighting itself"
        )
    return optimizer


def sparse_gradient_error(name: str) -> InputError:
    return InputError(f"{name} has a sparse gradient, which the engines cannot clip or share: set sparse=False")


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Those of a parameter group that say what it computes, and not how."""
    others = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
    plain = bool | int | float | str | tuple | list | Tensor | None
    return {key: value for key, value in group.items() if key not in others and isinstance(value, plain)}


def twin_of(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """One of the same class and settings with no state, to try things on. A copy would lose its own attributes."""
    twin = object.__new__(type(optimizer))
    own_groups = [group | copy.deepcopy(settings_of(group)) for group in groups]
    vars(twin).update(vars(optimizer), state=defaultdict(dict), param_groups=own_groups)
    return twin


def elementwise_state(optimizer: Optimizer) -> set[str] | None:
    """The keys of its state that have a value for each weight; None if it does not step each weight on its own.

    It is tried on a matrix, and on the same values cut in two.
    """
    start = pattern([3, 4]).float()
    gradients = [pattern([3, 4], 12 * step).float() - 0.4 for step in (1, 2, 3)]

    def stepped(cut: Callable[[Tensor], Any]) -> tuple[Tensor, set[str]]:
        parts = [nn.Parameter(part.clone()) for part in cut(start)]
        group = optimizer.param_groups[0] | {"params": parts, "lr": 0.1, "fused": None, "capturable": False}
        twin = twin_of(optimizer, [group])
        if isinstance(twin, torch.optim.Adagrad):  # it makes its state at once, and not at the first step
            twin = type(twin)([group])
        for gradient in gradients:
            for part, own in zip(parts, cut(gradient), strict=True):
                part.grad = own.clone()
            twin.step()
        keys = {key for key, value in twin.state[parts[0]].items() if getattr(value, "shape", None) == parts[0].shape}
        return torch.cat([part.detach().flatten() for part in parts]), keys

    try:
        (whole, _), (in_parts, keys) = stepped(lambda tensor: [tensor]), stepped(lambda t: t.flatten().split([5, 7]))
    except ValueError, RuntimeError, IndexError, AssertionError:  # as from one that takes only matrices
        return None
    return keys if torch.allclose(whole, in_parts, atol=1e-5) else None
