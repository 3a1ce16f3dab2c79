"""One run's life in its folder: claimed, resumed or begun, saved, and finished. All ranks make the same calls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from mtrobust.data.opening import Sources
from mtrobust.errors import InputError
from mtrobust.settings import save_settings
from mtrobust.storage import FORMAT_VERSION, load_tensors, save_tensors
from mtrobust.training.checkpoints import read_checkpoint
from mtrobust.training.config import TrainConfig
from mtrobust.training.export import MODEL_FILE
from mtrobust.training.identity import changes
from mtrobust.training.launch import Launch
from mtrobust.training.migrations import upgraded_identity
from mtrobust.training.run_folder import RunFolder

__all__ = ["Run"]


class Run:
    def __init__(self, config: TrainConfig, launch: Launch) -> None:
        self.config, self.launch, self.folder = config, launch, RunFolder(config.output)
        self.identity: dict[str, Any] = {}
        self._record: dict[str, Any] = {}

    @property
    def id(self) -> str:
        return self._record["run_id"]

    @property
    def has_finished(self) -> bool:
        """In an earlier job, and this one does not extend it."""
        return "result" in self._record and self._record["identity"]["settings"]["steps"] == self._steps

    def has_progress(self) -> bool:
        return self.launch.on_main(lambda: bool(self.folder.checkpoints()) or (self.folder.path / MODEL_FILE).exists())

    @contextmanager
    def claimed(self, identity: dict[str, Any], data: Mapping[str, Sources]) -> Iterator[None]:
        """A folder that holds any other run is refused, untouched."""

        def changes_from(record: dict[str, Any]) -> list[str]:
            return changes(upgraded_identity(record, identity, data), identity)

        self.identity = identity
        try:
            self._record = self.launch.on_main(lambda: self.folder.claim(identity, changes_from))
            yield
        finally:
            self.folder.release()

    def stored_state(self) -> dict[str, Any]:
        """The parts' states from the newest checkpoint, or as the run ended. Empty for a new run."""
        newest = self.launch.on_main(lambda: self.folder.newest_checkpoint(self.id))
        with self.launch.together():
            state = read_checkpoint(newest, self._record) if newest else {}
            if self.has_finished:
                row = self._record["result"]
                position = state.get("position", {"steps": self._steps, "best": {}}) | {"step": row["step"], "row": row}
                kept = {name: state[name] for name in ("replicated", "callbacks") if name in state}
                model, _ = load_tensors(self.folder.path / MODEL_FILE)
                return kept | {"model": model, "position": position, "probe": self._record.get("probe")}
            if "result" in self._record and state.get("position", {}).get("step", 0) != self._record["result"]["step"]:
                raise InputError(
                    f"{self.folder.path} has lost its last checkpoint, so its run cannot be extended. "
                    "Start a new one from it with init_from"
                )
        return state

    def begin(self) -> None:
        """Record this job's settings, which may extend the run."""
        self._record = {"format_version": FORMAT_VERSION, "run_id": self.id, "identity": self.identity}

        def write() -> None:
            self.folder.write_record(self._record)
            save_settings(self.config)

        self.launch.on_main(write)

    def save_checkpoint(self, state: Mapping[str, Any]) -> Path:
        return self.launch.on_main(lambda: self.folder.save_checkpoint(state, self.id))

    def export(self, subfolder: str, weights: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        self.launch.on_main(lambda: save_tensors(self.folder.path / subfolder / MODEL_FILE, weights, record))

    def finish(self, row: Mapping[str, Any], probe: Mapping[str, Any]) -> None:
        self.launch.on_main(lambda: self.folder.write_record(self._record | {"result": row, "probe": probe}))

    @property
    def _steps(self) -> int:
        return self.identity["settings"]["steps"]
