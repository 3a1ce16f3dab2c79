"""Calling a user's model, and the modes that it is called in."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

__all__ = ["Model", "call_model", "evaluating"]

Model = Callable[..., Any]


def call_model(model: Model, x: Any) -> Any:
    return model(**x) if isinstance(x, Mapping) else model(x)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Eval mode for the block; then each submodule gets back the mode that it had."""
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    # The flags are set directly: an override of `train()` may freeze parameters or merge weights.
    # cuDNN has no backward pass for an RNN in eval mode, so an RNN loses its dropout instead.
    switches = [(vars(m), "dropout" if isinstance(m, nn.RNNBase) else "training") for m in modules if m.training]
    before = [fields[key] for fields, key in switches]
    for fields, key in switches:
        fields[key] = type(fields[key])(0)
    try:
        yield
    finally:
        for (fields, key), value in zip(switches, before, strict=True):
            fields[key] = value
