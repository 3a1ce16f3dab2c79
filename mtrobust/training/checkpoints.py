"""A checkpoint: the state of each of the trainer's parts, by name."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from mtrobust.packing import pack, unpack
from mtrobust.storage import load_tensors, save_tensors
from mtrobust.training.migrations import upgraded_state
from mtrobust.training.selection import Best

__all__ = ["Part", "Position", "read_checkpoint", "write_checkpoint"]


class Part(Protocol):
    def state_dict(self) -> Any:
        """Whole on rank 0. All ranks call it."""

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


def write_checkpoint(path: Path, state: Mapping[str, Any], run_id: str) -> None:
    tensors: dict[str, Tensor] = {}
    packed = pack(state, tensors)
    save_tensors(path, tensors, {"run_id": run_id, "step": state["position"]["step"], "state": packed})


def read_checkpoint(path: Path, run: Mapping[str, Any]) -> dict[str, Any]:
    """`run` is its folder's record."""
    tensors, record = load_tensors(path)
    if record["format_version"] < 3:
        return upgraded_state(tensors, record, run["identity"]["settings"]["steps"])
    return unpack(record["state"], tensors)
