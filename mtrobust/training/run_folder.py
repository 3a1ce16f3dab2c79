"""A run's folder: who may write to it, which run it holds, and its checkpoints."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from mtrobust.console import say
from mtrobust.errors import InputError
from mtrobust.records import read_run
from mtrobust.storage import FORMAT_VERSION, DamagedFile, load_tensors, replacing, save_tensors

__all__ = ["RunFolder"]

_KEPT_CHECKPOINTS = 2
_OUTPUTS = ("metrics.jsonl", "model.safetensors", "checkpoints", "best", "evaluation.json")


class RunFolder:
    """Only rank 0 writes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / ".lock", blocking=False)

    def claim(self, identity: Mapping[str, Any]) -> dict[str, Any]:
        """Lock the folder and return its run's record. A folder that holds any other run is refused, untouched."""
        identity = json.loads(json.dumps(identity))
        self._existing(identity)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise InputError(f"another job is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error}") from None
        record = self._existing(identity)  # again, now that nobody else can start one
        if record is None:
            run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)  # a sweep's agent chooses it
            record = {"format_version": FORMAT_VERSION, "run_id": run_id, "identity": identity}
            self.write_record(record)
        return record

    def release(self) -> None:
        self._lock.release()

    def write_record(self, record: Mapping[str, Any]) -> None:
        with replacing(self.path / "run.json") as scratch:
            scratch.write_text(json.dumps(record, indent=1), encoding="utf-8")

    def save_checkpoint(self, step: int, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
        save_tensors(self.path / "checkpoints" / f"step-{step:09d}.safetensors", tensors, record)
        # The hidden files are what killed saves left behind.
        for old in [*self._checkpoints()[_KEPT_CHECKPOINTS:], *self.path.glob("checkpoints/.*")]:
            old.unlink()

    def newest_checkpoint(self, run_id: str) -> Path | None:
        """The newest one that is whole. Damaged ones before it are set aside, not deleted."""
        damaged: dict[Path, DamagedFile] = {}
        for path in self._checkpoints():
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

    def _checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoints/step-*.safetensors"), reverse=True)

    def _existing(self, identity: Mapping[str, Any]) -> dict[str, Any] | None:
        if not (self.path / "run.json").exists():
            if found := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise InputError(f"{self.path} holds {found[0]} from another run; choose another output folder")
            return None
        record = read_run(self.path)
        # A setting that is newer than the run cannot have been changed by it.
        settings = {key: value for key, value in identity["settings"].items() if key in record["identity"]["settings"]}
        if record["format_version"] == 1 and settings["n_samples"] is None:
            settings["n_samples"] = record["identity"]["settings"]["n_samples"]  # it stored its default as a number
        if changes := list(_differences(record["identity"], {**identity, "settings": settings}, "")):
            more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise InputError(
                f"{self.path} holds another run ({'; '.join(changes[:3])}{more}). "
                "Choose another output folder, or repeat that run's command to resume it"
            )
        return record


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _differences(old.get(key), new.get(key), f"{path} {key}".strip())
    elif old != new:
        yield f"{path} was {_brief(old)} and is now {_brief(new)}"


def _brief(value: Any) -> str:
    text = "absent" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 120 else f"{text[:119]}…"
