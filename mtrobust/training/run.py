"""One run's life in its folder: claimed, resumed or begun, saved, and finished. All ranks make the same calls."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mtrobust.core.pieces import Piece
from mtrobust.data.opening import Sources
from mtrobust.errors import InputError
from mtrobust.robust.stored_costs import costs_to_json
from mtrobust.settings import save_settings
from mtrobust.storage import FORMAT_VERSION, MODEL_FILE, load_tensors
from mtrobust.training.checkpoints import FROZEN_FILE, own_share, read_checkpoint
from mtrobust.training.config import TrainConfig
from mtrobust.training.export import write_whole
from mtrobust.training.identity import changes
from mtrobust.training.launch import Launch
from mtrobust.training.migrations import changed_weights, upgraded_identity
from mtrobust.training.parts import Parts
from mtrobust.training.run_folder import RunFolder, require_shared
from mtrobust.training.snapshot import Snapshot
from mtrobust.training.warm_start import task_states
from mtrobust.training.writer import Writer

__all__ = ["Run"]


class Run:
    def __init__(self, config: TrainConfig, launch: Launch) -> None:
        self.config, self.launch, self.folder = config, launch, RunFolder(config.output)
        self.identity: dict[str, Any] = {}
        self.writer = Writer(launch)
        self._record: dict[str, Any] = {}
        self._has_chosen_frozen = False  # which weights its checkpoints leave out

    @property
    def id(self) -> str:
        return self._record["run_id"]

    @property
    def has_finished(self) -> bool:
        """In an earlier job, and this one does not extend it."""
        return "result" in self._record and self._record["identity"]["settings"]["steps"] == self._steps

    def has_progress(self) -> bool:
        checkpoints, exported = self.folder.checkpoints, self.folder.path / MODEL_FILE
        return self.launch.on_main(lambda: bool(checkpoints.newest_first()) or exported.exists())

    @contextmanager
    def claimed(self, identity: dict[str, Any], data: Mapping[str, Sources]) -> Iterator[None]:
        """A folder that holds any other run is refused, untouched."""

        def changes_from(record: dict[str, Any]) -> list[str]:
            return changes(upgraded_identity(record, identity, data), identity)

        self.identity = identity
        try:
            self._record = self.launch.on_main(lambda: self.folder.claim(identity, changes_from))
            require_shared(self.folder.path, self.launch)
            yield
        except Exception:
            self.writer.join()  # a checkpoint that is on its way still counts
            raise
        finally:
            self.folder.release()

    def restore(self, parts: Parts) -> bool:
        """Load what the folder holds, and return whether it held any. A run that computed something else is refused."""
        state, changes = self._stored_state(), []
        if parts.engine.gathers_each_pass or (state.get("as_built") and not state["probe"]):
            changes += parts.probe.changes_as_built(state.get("as_built"))
        changes += [*parts.load_weights(state), *changed_weights(state, parts.balancer.weighting)]
        probe = parts.probe.take()
        if state.get("probe"):
            changes += parts.probe.changes(state["probe"], probe)
        self.launch.on_main(lambda: self.folder.refuse(list(dict.fromkeys(changes))))
        parts.load_state_dict(state)
        self._has_chosen_frozen = "frozen" in state
        return bool(state)

    def begin(self, parts: Parts) -> None:
        """Record this job's settings, which may extend the run."""
        parts.engine.before_writing = self.writer.detach
        self._record = {"format_version": FORMAT_VERSION, "run_id": self.id, "identity": self.identity}

        def write() -> None:
            self.folder.write_record(self._record)
            save_settings(self.config)

        self.launch.on_main(write)
        if not self._has_chosen_frozen and (stored_once := parts.frozen.begin()):
            write_whole(self.folder.checkpoints.path / FROZEN_FILE, {}, Snapshot(stored_once), self.launch)

    def save_checkpoint(self, state: Mapping[str, Any], waits: bool) -> Path | None:
        """Returns its path, if it `waits` for the disk."""
        with self.launch.together():
            self.folder.require_held()
            own, record = own_share(state, self.id, self.launch)
        return self.writer.write("checkpoint", Snapshot(own), partial(self.folder.checkpoints.add, record), waits)

    def export(self, subfolder: str, parts: Parts, about_model: Mapping[str, Any], waits: bool) -> None:
        self.launch.on_main(self.folder.require_held)
        path, pretrained = self.folder.path / subfolder / MODEL_FILE, parts.frozen.pretrained()
        left_out = {key: pretrained[name] for key, name in parts.engine.state_names.items() if name in pretrained}
        record = {
            **about_model,
            "rho": self.config.radii,
            "costs": costs_to_json(parts.robust.costs),
            "task_states": task_states(self.identity, parts.replicated.state_dict()),
            "frozen": left_out,
        }
        with parts.average.applied():
            own = {
                key: local
                for key, local in parts.engine.model_state().items()
                if key not in left_out and (self.launch.is_main or isinstance(local, Piece))
            }
            self.writer.write("export", Snapshot(own), partial(write_whole, path, record), waits)

    def adopt_best(self, parts: Parts) -> int:
        """Put the weights of best/, if there are any, in the model. Returns the step that the model is then from."""
        path = self.folder.path / "best" / MODEL_FILE
        if not self.launch.on_main(path.exists):
            return parts.position.step
        with self.launch.together():
            weights, record = load_tensors(path, verify=self.launch.is_main)
        with self.launch.together():
            parts.engine.load(weights.items())
        return record["step"]

    def finish(self, row: Mapping[str, Any], probe: Mapping[str, Any]) -> None:
        self.launch.on_main(lambda: self.folder.write_record(self._record | {"result": row, "probe": probe}))

    def _stored_state(self) -> dict[str, Any]:
        """The parts' states from the newest checkpoint, or as the run ended. Empty for a new run."""
        newest = self.folder.checkpoints.newest_whole(self.id, self.launch)
        with self.launch.together():
            state = read_checkpoint(newest, self._record, self.launch) if newest else {}
            if self.has_finished:
                row = self._record["result"]
                position = state.get("position", {"steps": self._steps, "best": {}}) | {"step": row["step"], "row": row}
                kept = {name: state[name] for name in ("replicated", "callbacks") if name in state}
                model, export = load_tensors(self.folder.path / MODEL_FILE, verify=self.launch.is_main)
                weights = {"model": model, "frozen": export.get("frozen", {})}
                return kept | weights | {"position": position, "probe": self._record.get("probe")}
            if "result" in self._record and state.get("position", {}).get("step", 0) != self._record["result"]["step"]:
                raise InputError(
                    f"{self.folder.path} has lost its last checkpoint, so its run cannot be extended. "
                    "Start a new one from it with init_from"
                )
        return state

    @property
    def _steps(self) -> int:
        return self.identity["settings"]["steps"]
