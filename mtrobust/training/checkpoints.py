"""A checkpoint: the state of each of the trainer's parts, by name. One rank writes a file, and several a folder."""

import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from mtrobust.core.packing import pack, unpack
from mtrobust.core.pieces import Local, Piece, Scattered, Stored, values_of
from mtrobust.core.ranks import Ranks
from mtrobust.errors import InputError
from mtrobust.storage import DamagedFile, load_tensors, stream_tensors
from mtrobust.training.migrations import upgraded_state
from mtrobust.training.selection import Best
from mtrobust.training.snapshot import Snapshot

__all__ = ["FROZEN_FILE", "Part", "Position", "own_share", "read_checkpoint", "verify_share", "write_share"]

FROZEN_FILE = "frozen.safetensors"  # beside the checkpoints, which share it
_LARGE_PARTS = ("model/", "optimizer/", "average/")
_LEAST_DEALT = 2**12  # values


class Part(Protocol):
    def state_dict(self) -> Any:
        """All ranks call it. Rank 0's is stored, with the other ranks' pieces of its tensors."""

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass
class Position:
    """How far the run has come."""

    steps: int  # that it is to take
    step: int = 0
    best: Best = field(default_factory=Best)
    row: dict[str, Any] = field(default_factory=lambda: {"step": 0})  # the latest that was logged
    logged: dict[str, float] = field(default_factory=dict)  # by callbacks, for the next row
    is_stopped: bool = False  # by a callback

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.best, self.row = state["step"], Best(**state["best"]), state["row"]
        self.logged, self.is_stopped = state.get("logged", {}), state.get("is_stopped", False)
        if self.steps > state["steps"]:  # whatever ended the run, the user has asked for more
            self.is_stopped, self.best.validations_since = False, 0


def own_share(state: Mapping[str, Any], run_id: str, ranks: Ranks) -> tuple[dict[str, Local], dict[str, Any]]:
    """The tensors that this rank writes, and its file's record. Those that all ranks hold are dealt out by name."""

    def is_own(name: str, local: Local) -> bool:
        if isinstance(local, Piece):
            return ranks.is_main or len(local.values) > 0
        is_dealt = name.startswith(_LARGE_PARTS) and local.numel() >= _LEAST_DEALT
        return ranks.rank == (zlib.crc32(name.encode()) % ranks.n_ranks if is_dealt else 0)

    tensors: dict[str, Local] = {}
    packed = pack(state, tensors)
    own = {name: local for name, local in tensors.items() if is_own(name, local)}
    return own, {
        "run_id": run_id,
        "step": state["position"]["step"],
        "n_files": ranks.n_ranks,
        "pieces": {name: [local.start, local.shape] for name, local in own.items() if isinstance(local, Piece)},
        "state": packed if ranks.is_main else None,
    }


def write_share(path: Path, record: Mapping[str, Any], snapshot: Snapshot) -> None:
    stream_tensors(path, {name: values_of(form) for name, form in snapshot.forms.items()}, snapshot.values(), record)


def verify_share(path: Path, run_id: str, ranks: Ranks) -> None:
    """Between them, the ranks check every file."""
    files = _files_of(path)
    for file in files[ranks.rank :: ranks.n_ranks]:
        _, record = load_tensors(file)
        if record["run_id"] != run_id:
            raise InputError(f"{path} belongs to run {record['run_id']}, but its folder holds run {run_id}")
        if record.get("n_files", 1) != len(files):
            raise DamagedFile(f"{path} is damaged: it has {len(files)} of its {record['n_files']} files")


def read_checkpoint(path: Path, run: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """Of one that has been verified. `run` is its folder's record. Tensors are mapped, and read only where used."""
    shares = [load_tensors(file, verify=False) for file in _files_of(path)]
    first_tensors, first_record = shares[0]
    if first_record["format_version"] < 3:
        return upgraded_state(first_tensors, first_record, run["identity"]["settings"]["steps"])
    stored: dict[str, Stored] = {}
    pieces: dict[str, list[Piece]] = {}
    for tensors, record in shares:
        stored |= tensors
        for name, (start, shape) in record.get("pieces", {}).items():
            pieces.setdefault(name, []).append(Piece(tensors[name], start, torch.Size(shape)))
    state = unpack(first_record["state"], stored | {name: Scattered(own) for name, own in pieces.items()})
    if once := [name for name, mark in state.get("frozen", {}).items() if not mark["is_pretrained"]]:
        frozen, _ = load_tensors(path.parent / FROZEN_FILE, verify=ranks.is_main)
        state["model"] |= {name: frozen[name] for name in once}
    return state


def _files_of(path: Path) -> list[Path]:
    files = sorted(path.glob("rank-*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise DamagedFile(f"{path} is damaged: it is empty")
    return files
