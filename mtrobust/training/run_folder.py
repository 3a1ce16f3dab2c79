"""A run's folder: who may write to it, and which run it holds."""

import json
import os
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mtrobust.core.ranks import Ranks
from mtrobust.errors import InputError, TrainingError
from mtrobust.locking import acquire_unless_held, lease_on
from mtrobust.records import read_run
from mtrobust.storage import FORMAT_VERSION, replacing, writing
from mtrobust.training.checkpoint_folder import CheckpointFolder

__all__ = ["RunFolder", "require_shared"]

Changes = Callable[[dict[str, Any]], Sequence[str]]  # how this run differs from that of a record
_OUTPUTS = ("metrics.jsonl", "model.safetensors", "checkpoints", "best", "evaluation.json")


class RunFolder:
    """Rank 0 claims it, and writes its record."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = CheckpointFolder(path / "checkpoints")
        self._lease = lease_on(path / ".lease")

    def claim(self, identity: Mapping[str, Any], changes: Changes) -> dict[str, Any]:
        """Lock the folder and return its run's record. A folder that holds any other run is refused, untouched."""
        self._existing(changes)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not acquire_unless_held(self._lease):
                raise InputError(f"another job is writing to {self.path}")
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

    def require_held(self) -> None:
        """A job that was suspended for longer than its lease may wake to find another in its place."""
        if self._lease.compromise is not None and self._lease.compromise.reason == "owner-changed":
            raise TrainingError(f"another job has taken over {self.path}, so this one stops")

    def release(self) -> None:
        self._lease.release()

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

    def _existing(self, changes: Changes) -> dict[str, Any] | None:
        if not self.has_record():
            if found := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise InputError(f"{self.path} holds {found[0]} from another run; choose another output folder")
            return None
        record = read_run(self.path)
        self.refuse(changes(record))
        return record


def require_shared(folder: Path, ranks: Ranks) -> None:
    """Rank 0 must see what each rank writes there. All ranks must call this."""
    if ranks.n_ranks == 1:
        return
    marks = folder / ranks.exchange(f".ranks-{secrets.token_hex(4)}")[0]
    try:
        with ranks.together(), writing(folder):
            marks.mkdir(parents=True, exist_ok=True)
            (marks / str(ranks.rank)).touch()
        seen = ranks.on_main(lambda: os.listdir(marks))
    finally:
        shutil.rmtree(marks, ignore_errors=True)
    if unseen := [rank for rank in range(ranks.n_ranks) if str(rank) not in seen]:
        raise InputError(f"ranks 0 and {unseen[0]} do not share {folder}: choose a folder on a shared file system")
