"""Calling a user's model, and the modes that it is called in."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

__all__ = ["Model", "call_model", "compiled", "eagerly", "evaluating", "unwrapped"]

Model = Callable[..., Any]


def call_model(model: Model, x: Any) -> Any:
    return model(**x) if isinstance(x, Mapping) else model(x)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Eval mode for the block; then each submodule gets back the mode that it had."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    # The flags are set directly: an override of `train()` may freeze parameters or merge weights.
    # cuDNN has no backward pass for an RNN in eval mode, so an RNN loses its dropout instead.
    switches = [(m, "dropout" if isinstance(m, nn.RNNBase) else "training") for m in modules if m.training]
    before = [getattr(module, key) for module, key in switches]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    for (module, key), value in zip(switches, before, strict=True):
        setattr(module, key, type(value)(0))
    torch.backends.mha.set_fastpath_enabled(False)  # it reads a float attention mask as a boolean one
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for (module, key), value in zip(switches, before, strict=True):
            setattr(module, key, value)


def unwrapped(model: Model) -> Model:
    """The model inside `torch.compile` and DDP, which both expect a backward pass through the parameters."""
    if isinstance(model, DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def eagerly() -> AbstractContextManager[None]:
    """Run compiled parts of a model as plain Python: they would not see a new hook, and recompile for each mode."""
    return nullcontext() if torch.compiler.is_compiling() else torch.compiler.set_stance("force_eager")


@cache
def compiled(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """`function` with fixed shapes, and as a CUDA graph on a GPU."""
    whole = torch.compile(function, dynamic=False, mode="reduce-overhead" if device_type == "cuda" else None)
    return torch._dynamo.config.patch(trace_autograd_ops=True)(whole)  # else each input gradient ends the graph
