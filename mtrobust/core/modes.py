"""Calling a user's model, and the modes that it is called in."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.parallel import DistributedDataParallel

__all__ = [
    "Model",
    "call_model",
    "compiled",
    "eagerly",
    "evaluating",
    "has_batch_norm",
    "named_tensors",
    "running_statistics",
    "start_training",
    "unwrapped",
]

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


def start_training(model: nn.Module) -> list[str]:
    """Switch to training the model, and each backbone in it that learns, as `from_pretrained` leaves one in eval mode.

    What is frozen keeps its mode, and so does a single layer in a part that is training. Returns the backbones' names.
    """
    switched = []
    for name, module in model.named_modules():
        if module.training or not (module is model or _is_learning_backbone(module)):
            continue
        # Within a backbone, frozen blocks train with the rest, as they do around LoRA's layers.
        own_parts = set(module.children()) if module is model else set()
        frozen = [
            part
            for part in module.modules()
            if (part in own_parts or isinstance(part, _NormBase) or hasattr(part, "from_pretrained"))
            and _is_frozen(part)
        ]
        modes = {layer: layer.training for part in frozen for layer in part.modules()}
        module.train()
        for layer, mode in modes.items():
            layer.training = mode
        switched += [name] if name else []
    return switched


def _is_frozen(module: nn.Module) -> bool:
    flags = [parameter.requires_grad for parameter in module.parameters()]
    return bool(flags) and not any(flags)


def _is_learning_backbone(module: nn.Module) -> bool:
    layers = [layer for layer in module.modules() if layer is not module and not isinstance(layer, _NormBase)]
    return any(parameter.requires_grad for layer in layers for parameter in layer.parameters(recurse=False))


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) and module.training for module in model.modules())


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and then the buffers, each once."""
    return dict([*model.named_parameters(), *model.named_buffers()])


def running_statistics(model: nn.Module) -> list[Tensor]:
    norms = [module for module in model.modules() if isinstance(module, _NormBase)]
    return [buffer for norm in norms for buffer in norm.buffers(recurse=False) if buffer.is_floating_point()]


def unwrapped(model: Model) -> Model:
    """The model inside `torch.compile`, DDP and DeepSpeed, which all expect a backward pass through the parameters."""
    if isinstance(model, DistributedDataParallel) or type(model).__name__ == "DeepSpeedEngine":
        return unwrapped(vars(model)["_modules"]["module"])
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def eagerly() -> AbstractContextManager[None]:
    """Run compiled parts of a model as plain Python: they would not see a new hook, and recompile for each mode."""
    return nullcontext() if torch.compiler.is_compiling() else torch.compiler.set_stance("force_eager")


@cache
def compiled(function: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    """`function` with fixed shapes, and as a CUDA graph on a GPU."""
    whole = torch.compile(function, dynamic=False, mode="reduce-overhead" if device_type == "cuda" else None)
    return torch._dynamo.config.patch(trace_autograd_ops=True)(whole)  # else each input gradient ends the graph
