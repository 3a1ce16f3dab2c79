"""Files that appear whole or not at all, and the versioned, checksummed tensor file that checkpoints and models use."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from mtrobust.errors import InputError, TrainingError

__all__ = [
    "FORMAT_VERSION",
    "MODEL_FILE",
    "DamagedFile",
    "load_tensors",
    "map_weights",
    "replacing",
    "require_known_format",
    "save_tensors",
    "stream_tensors",
    "sync",
    "writing",
]

FORMAT_VERSION = 6
MODEL_FILE = "model.safetensors"


class DamagedFile(InputError):
    """A stored file is cut short or altered."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the cause if the block cannot write."""
    try:
        yield
    except OSError as error:
        raise TrainingError(f"could not write {path}: {error}. What was saved before is intact") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write; it takes the place of `path` once it is on disk."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            sync(scratch)
            scratch.replace(path)
            sync(path.parent)
    finally:
        with suppress(OSError):
            scratch.unlink()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Write safetensors, with the JSON `record` in its header. Neither can hold code."""
    stream_tensors(path, tensors, (tensors[name] for name in sorted(tensors)), record)


def stream_tensors(
    path: Path, forms: Mapping[str, Tensor], values: Iterable[Tensor], record: Mapping[str, Any]
) -> None:
    """As `save_tensors`, holding one tensor at a time, which the safetensors package cannot do.

    `forms` give the shapes and types, and may be on the meta device. `values` come in the order of the sorted names.
    """
    text, end = json.dumps({"format_version": FORMAT_VERSION, **record}), 0
    entries: dict[str, Any] = {}
    for name, form in sorted(forms.items(), key=lambda item: (-item[1].itemsize, item[0])):  # keeps each aligned
        entries[name] = {"dtype": _type_name(form.dtype), "shape": form.shape, "data_offsets": [end, end + form.nbytes]}
        end += form.nbytes

    def header(checksum: int) -> bytes:
        encoded = json.dumps({"__metadata__": {"mtrobust": f"{checksum:08x} {text}"}, **entries}).encode()
        encoded += b" " * (-len(encoded) % 8)
        return len(encoded).to_bytes(8, "little") + encoded

    checksum, data_start = zlib.crc32(text.encode()), len(header(0))
    with replacing(path) as scratch, scratch.open("wb") as file:
        for name, tensor in zip(sorted(forms), values, strict=True):
            data = _bytes_of(tensor)
            checksum = _extended(checksum, name, data)
            file.seek(data_start + entries[name]["data_offsets"][0])
            file.write(data)
        file.seek(0)
        file.write(header(checksum))


def load_tensors(path: Path, verify: bool = True) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors are mapped from the file, so without `verify` only what is used of them is ever read."""
    try:
        with safe_open(path, framework="pt") as file:
            stored_checksum, _, text = (file.metadata() or {}).get("mtrobust", "").partition(" ")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (SafetensorError, FileNotFoundError) as error:
        raise DamagedFile(f"{path} is damaged: {error}") from None
    if verify:
        checksum = zlib.crc32(text.encode())
        for name in sorted(tensors):
            checksum = _extended(checksum, name, _bytes_of(tensors[name]))
        if stored_checksum != f"{checksum:08x}":
            raise DamagedFile(f"{path} is damaged, or was not written by mtrobust: its checksum does not match")
    record = json.loads(text)
    require_known_format(record, path)
    return tensors, record


def map_weights(path: Path) -> dict[str, Tensor]:
    """Anybody's safetensors file, or all those in a folder. Only what is used of them is ever read."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no .safetensors file")
    try:
        return {name: tensor for file in files for name, tensor in load_file(file).items()}
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None


def require_known_format(record: Mapping[str, Any], path: Path) -> None:
    if (found := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{path} has format version {found}, and this mtrobust reads up to {FORMAT_VERSION}; upgrade")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data


def _extended(checksum: int, name: str, data: memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(name.encode(), checksum))


@cache
def _type_name(dtype: torch.dtype) -> str:
    return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]
