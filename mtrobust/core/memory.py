"""How much memory this rank may still take, and how much a computation takes."""

import ctypes
import os
import platform
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mtrobust.core.batch import tensors_in

__all__ = ["MemoryMeter", "free_memory", "stop_hoarding"]

_M_MMAP_THRESHOLD = -3  # of glibc's malloc.h


def free_memory(device: torch.device) -> int:
    """In bytes. Ranks on a CPU share their host's."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
        return min(free + torch.cuda.memory_reserved(device), cap) - torch.cuda.memory_allocated(device)
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0]
    free = min([psutil.virtual_memory().available, *_room_in_control_groups()])
    free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if psutil.LINUX and (cap := psutil.Process().rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        return min(free, cap - psutil.Process().memory_info().vms)
    return free


def stop_hoarding() -> None:
    """Have glibc give back each large block that is freed. With weights gathered and dropped in every pass, the gaps in
    its heap otherwise grow larger than all the rest.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)


def _room_in_control_groups() -> Iterator[int]:
    """The limits of SLURM and containers. Cached files count as room, as the kernel drops them."""
    root = Path("/sys/fs/cgroup")
    for line in Path("/proc/self/cgroup").read_text().splitlines() if psutil.LINUX else ():
        _, controllers, name = line.split(":", 2)
        if controllers == "":
            top, limit_file, used_key = root, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            top, limit_file, used_key = root / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in [own, *own.parents]:
            with suppress(OSError, ValueError):  # it is not mounted, or its limit is "max"
                limit = int((top / group / limit_file).read_text())
                used = dict(entry.split() for entry in (top / group / "memory.stat").read_text().splitlines())
                yield limit - int(used[used_key])


class MemoryMeter(TorchDispatchMode):
    """Counts the bytes of the tensors that are made in its block, alike on every device."""

    def __init__(self) -> None:
        super().__init__()
        self.held = self.peak = 0
        self._counted: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if any(returned.alias_info is not None for returned in function._schema.returns):
            return result  # a view, or an operation in place
        for tensor in tensors_in(result):
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._counted:
            self._counted.add(id(storage))
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._forget, id(storage), storage.nbytes())

    def _forget(self, key: int, n_bytes: int) -> None:
        self._counted.discard(key)
        self.held -= n_bytes
