"""The model as the passes without learning need it: in eval mode, at float32 or wider, and outside DDP."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mtrobust.core.batch import Batch, tensors_in
from mtrobust.core.modes import Model, evaluating

__all__ = ["automatic_chunk_size", "for_scoring", "unwrapped", "working_dtype"]

# The most points, and input values, in one scoring call: for the cache on a CPU, and for memory elsewhere.
_CHUNK_LIMITS = {"cpu": (2**12, 2**18), "other": (2**17, 2**24)}


def automatic_chunk_size(device: torch.device, n_features: int) -> int:
    points, values = _CHUNK_LIMITS["cpu" if device.type == "cpu" else "other"]
    return min(points, values // n_features)


def working_dtype(model: Model, batch: Batch) -> torch.dtype:
    """float64 if the inputs are, or for token ids the model; else float32."""
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    first = next((tensor for tensor in chain(tensors_in(batch.x), parameters) if tensor.is_floating_point()), None)
    return torch.float64 if first is not None and first.dtype == torch.float64 else torch.float32


@contextmanager
def for_scoring(model: Model, device: torch.device) -> Iterator[None]:
    # Rounding in the model's output is divided by ε, and 16 bits would swamp a small perturbation.
    with torch.no_grad(), evaluating(model), torch.autocast(device.type, enabled=False):
        yield


def unwrapped(model: Model) -> Model:
    """A user's model without what would spoil scoring. `model` itself is not changed."""
    if isinstance(model, DistributedDataParallel):
        model = model.module  # it expects a backward pass through the parameters after each forward pass
    if not isinstance(model, nn.Module):
        return model
    if hasattr(model, "_original_forward"):  # Accelerate has put autocast around `forward`
        model = copy.copy(model)
        del vars(model)["forward"]
    if any(parameter.itemsize < 4 for parameter in model.parameters() if parameter.is_floating_point()):
        model = copy.deepcopy(
            model, {id(p): nn.Parameter(p.detach().float(), False) for p in model.parameters()}
        ).float()
    return model
