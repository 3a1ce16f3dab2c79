"""The exported model: one safetensors file, with what is needed to rebuild it in the header."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from mtrobust.core.tasks import Task

__all__ = ["MODEL_FILE", "describe_model"]

MODEL_FILE = "model.safetensors"


def describe_model(model: nn.Module, tasks: Sequence[Task], description: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "class": type(model).__name__,
        "mlp": getattr(model, "mlp_arguments", None),
        "tasks": [{"name": task.name, "kind": task.kind, "width": task.width} for task in tasks],
        "description": dict(description),
    }
