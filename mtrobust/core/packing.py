"""Nested state, as `state_dict` methods return it, in the form of tensors and JSON. Neither can hold code."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mtrobust.core.pieces import Piece
from mtrobust.errors import InputError

__all__ = ["pack", "unpack"]

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "deque": deque}


def pack(value: Any, tensors: dict[str, Any], path: str = "") -> Any:
    """The JSON of `value`. Its tensors go into `tensors`, under the keys that lead to them joined by slashes."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor | Piece):
        while path in tensors:
            path += "'"
        tensors[path] = value
        return {"tensor": path}
    if isinstance(value, bytes):
        return {"bytes": pack(torch.tensor(np.frombuffer(value, np.uint8)), tensors, path)}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"array": [value.dtype.str, value.shape, pack(value.tobytes(), tensors, path)]}
    prefix = f"{path}/" if path else ""
    if isinstance(value, Mapping):
        return {"dict": [[pack(key, tensors), pack(item, tensors, f"{prefix}{key}")] for key, item in value.items()]}
    for kind, collection in {"list": list, **_COLLECTIONS}.items():
        if isinstance(value, collection):
            items = [pack(item, tensors, f"{prefix}{index}") for index, item in enumerate(value)]
            return items if kind == "list" else {kind: items}
    raise InputError(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold: "
        "a state must be tensors, arrays, numbers and text, in lists and dicts"
    )


def unpack(packed: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind == "tensor":
        return tensors[content]
    content = unpack(content, tensors)
    if kind == "bytes":
        return content.numpy().tobytes()
    if kind == "array":
        dtype, shape, data = content
        return np.frombuffer(data, dtype).reshape(shape).copy()
    return dict(content) if kind == "dict" else _COLLECTIONS[kind](content)
