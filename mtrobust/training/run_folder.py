"""A run's folder: who may write to it, which run it holds, and its checkpoints."""

import json
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mtrobust.console import say
from mtrobust.errors import InputError
from mtrobust.records import read_run
from mtrobust.storage import FORMAT_VERSION, DamagedFile, load_tensors, replacing
from mtrobust.training.checkpoints import write_checkpoint

__all__ = ["RunFolder"]

Changes = Callable[[dict[str, Any]], Sequence[str]]  # how this run differs from that of a record
_KEPT_CHECKPOINTS = 2
_OUTPUTS = ("metrics.jsonl", "model.safetensors", "checkpoints", "best", "evaluation.json")


class RunFolder:
    """Only rank 0 writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", blocking=False)

    def claim(self, identity: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
        """Lock the folder and return its run's record. A folder that holds any other run is refused, untouched."""
        self._existing(changes)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another job is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error}") from None
        record = self._existing(changes)  # again, now that nobody else can start one
        if record is None:
            run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)  # a sweep's agent chooses it
            record = {"format_version": FORMAT_VERSION, "run_id": run_id, "identity": identity}
            self.write_record(record)
        return record

    def has_record(self) -> bool:
        return (self.path / "run.json").exists()

    def release(self) -> None:
        self._lock.release()

    def write_record(self, record: Mapping[str, Any]) -> None:
        with replacing(self.path / "run.json") as scratch:
            scratch.write_text(json.dumps(record, indent=1), encoding="utf-8")

    def refuse(self, changes: Sequence[str]) -> None:
        """If there are any."""
        if changes:
            more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise InputError(
                f"{self.path} holds another run ({'; '.join(changes[:3])}{more}). "
                "Choose another output folder, or repeat that run's command to resume it"
            )

    def save_checkpoint(self, state: Mapping[str, Any], run_id: str) -> Path:
        path = self.path / "checkpoints" / f"step-{state['position']['step']:09d}.safetensors"
        write_checkpoint(path, state, run_id)
        # The hidden files are what killed saves left behind.
        for old in [*self.checkpoints()[_KEPT_CHECKPOINTS:], *self.path.glob("checkpoints/.*")]:
            old.unlink()
        return path

    def newest_checkpoint(self, run_id: str) -> Path | None:
        """The newest one that is whole. Damaged ones before it are set aside, not deleted."""
        damaged: dict[Path, DamagedFile] = {}
        for path in self.checkpoints():
            try:
                _, record = load_tensors(path)
            except DamagedFile as error:
                damaged[path] = error
                continue
            if record["run_id"] != run_id:
                raise InputError(f"{path} belongs to run {record['run_id']}, but {self.path} holds run {run_id}")
            for bad, cause in damaged.items():
                say(f"{cause}; falling back to {path.name}")
                bad.rename(bad.with_suffix(".damaged"))
            return path
        if damaged:
            causes = "; ".join(map(str, damaged.values()))
            raise InputError(f"no checkpoint is usable: {causes}. Remove them to start again from step 0")
        return None

    def checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoints/step-*.safetensors"), reverse=True)

    def _existing(self, changes: Changes) -> dict[str, Any] | None:
        if not self.has_record():
            if found := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise InputError(f"{self.path} holds {found[0]} from another run; choose another output folder")
            return None
        record = read_run(self.path)
        self.refuse(changes(record))
        return record
