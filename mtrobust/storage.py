"""Files that appear whole or not at all, and the versioned, checksummed tensor file that checkpoints and models use."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mtrobust.errors import InputError, TrainingError

__all__ = ["FORMAT_VERSION", "DamagedFile", "load_tensors", "replacing", "require_known_format", "save_tensors"]

FORMAT_VERSION = 3


class DamagedFile(InputError):
    """A stored file is cut short or altered."""


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write; it takes the place of `path` once it is on disk."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        _sync(scratch)
        scratch.replace(path)
        _sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"could not write {path}: {error}. What was saved before is intact") from error
    finally:
        scratch.unlink(missing_ok=True)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Write safetensors, with the JSON `record` in its header. Neither can hold code."""
    # A copy of each: safetensors refuses tensors that share memory, as tied weights do.
    copies = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    text = json.dumps({"format_version": FORMAT_VERSION, **record})
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would leave the file private, whatever the umask
        save_file(copies, scratch, metadata={"mtrobust": f"{_checksum(copies, text)} {text}"})
        scratch.chmod(mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, framework="pt") as file:
            checksum, _, text = (file.metadata() or {}).get("mtrobust", "").partition(" ")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except SafetensorError as error:
        raise DamagedFile(f"{path} is damaged: {error}") from None
    if checksum != _checksum(tensors, text):
        raise DamagedFile(f"{path} is damaged, or was not written by mtrobust: its checksum does not match")
    record = json.loads(text)
    require_known_format(record, path)
    return tensors, record


def require_known_format(record: Mapping[str, Any], path: Path) -> None:
    if (found := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format version {found}, and this mtrobust reads up to {FORMAT_VERSION}; upgrade")


def _checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    crc = zlib.crc32(text.encode())
    for name in sorted(tensors):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
