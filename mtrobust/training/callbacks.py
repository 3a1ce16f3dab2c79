"""Hooks into a run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mtrobust.core.packing import pack
from mtrobust.core.ranks import Ranks
from mtrobust.errors import InputError
lazy from mtrobust.training.trainer import Result, Trainer

__all__ = ["Callback", "Callbacks"]


class Callback:
    """Override any of these. They run on every rank, and may call `trainer.log` and `trainer.stop`."""

    def on_start(self, trainer: Trainer) -> None:
        """Before a job's first step, also in a resumed run."""

    def on_step(self, trainer: Trainer) -> None:
        """After each step; `trainer.step` counts it."""

    def on_validation(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        """With the step's row, before it is logged and the best model is chosen."""

    def on_checkpoint(self, trainer: Trainer, path: Path) -> None:
        """Once it is on disk, which training then waits for. With several ranks, `path` is a folder."""

    def on_end(self, trainer: Trainer, result: Result) -> None:
        """After the final export, or after the checkpoint of a run that will go on later."""

    def state_dict(self) -> Any:
        """Rank 0's goes in each checkpoint: tensors, arrays, numbers and text, in lists and dicts."""
        return None

    def load_state_dict(self, state: Any) -> None:
        """On every rank, before `on_start`."""


class Callbacks:
    """Each is known by its class and its place among those of that class, so a resume may add or drop others."""

    def __init__(self, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self.by_name: dict[str, Callback] = {}
        counts: Counter[str] = Counter()
        with ranks.together():
            for callback in callbacks:
                if not isinstance(callback, Callback):
                    raise InputError(f"each callback must be an instance of mtrobust.Callback, found {callback!r}")
                kind = type(callback).__name__
                counts[kind] += 1
                self.by_name[f"{kind} {counts[kind]}"] = callback
            pack(self.state_dict(), {}, "callbacks")  # refused now, and not at the first checkpoint
        # Ranks agree after each call, so all must know of a callback that only one of them has.
        hooks = [getattr(callback.on_checkpoint, "__func__", None) for callback in self.by_name.values()]
        watches = any(hook is not Callback.on_checkpoint for hook in hooks)
        self.exist, self.watch_checkpoints = map(bool, ranks.highest([bool(self.by_name), watches]))

    def call(self, hook: str, *arguments: Any) -> None:
        for callback in self.by_name.values():
            getattr(callback, hook)(*arguments)

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self.by_name.items()}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, callback in self.by_name.items():
            if states.get(name) is not None:
                callback.load_state_dict(states[name])
