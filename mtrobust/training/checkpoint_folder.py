"""The folder of a run's checkpoints: which there are, and how one appears whole or not at all."""

import re
import secrets
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtrobust.console import say
from mtrobust.core.ranks import Ranks
from mtrobust.errors import InputError
from mtrobust.storage import DamagedFile, sync, writing
from mtrobust.training.checkpoints import verify_share, write_share
from mtrobust.training.snapshot import Snapshot

__all__ = ["CheckpointFolder"]

_NAME = re.compile(r"step-(?P<step>\d+)(-(?P<copy>\d+))?(\.safetensors)?")
_KEPT = 2


class CheckpointFolder:
    """Where a method takes `ranks`, all of them must call it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def newest_first(self) -> list[Path]:
        return sorted((path for path in self.path.glob("step-*") if _NAME.fullmatch(path.name)), key=_age)

    def newest_whole(self, run_id: str, ranks: Ranks) -> Path | None:
        """Damaged ones before it are set aside, not deleted."""
        damaged: dict[Path, DamagedFile] = {}
        for path in ranks.on_main(self.newest_first):
            try:
                with ranks.together():
                    verify_share(path, run_id, ranks)
            except DamagedFile as error:
                damaged[path] = error
                continue
            with ranks.together():
                for bad, cause in damaged.items() if ranks.is_main else ():
                    say(f"{cause}; falling back to {path.name}")
                    _remove(bad.with_suffix(".damaged"))
                    bad.rename(bad.with_suffix(".damaged"))
            return path
        if damaged:
            causes = "; ".join(map(str, damaged.values()))
            raise InputError(f"no checkpoint is usable: {causes}. Remove them to start again from step 0")
        return None

    def add(self, record: Mapping[str, Any], snapshot: Snapshot, ranks: Ranks) -> Path:
        """Write each rank's share, and then drop the checkpoints that are no longer kept."""
        path = ranks.on_main(lambda: self._new_path(record["step"], ranks.n_ranks))
        if ranks.n_ranks == 1:
            write_share(path, record, snapshot)
        else:
            scratch = ranks.exchange(self.path / f".{path.name}.{secrets.token_hex(4)}")[0]
            try:
                with ranks.together():
                    write_share(scratch / f"rank-{ranks.rank:05d}.safetensors", record, snapshot)
                ranks.on_main(lambda: self._publish(scratch, path))
            finally:
                if ranks.is_main:
                    _remove(scratch)
        ranks.on_main(self._prune)
        return path

    def _new_path(self, step: int, n_ranks: int) -> Path:
        """A folder cannot take another's place in one move, so a step that is saved again gets a number."""
        name, suffix = f"step-{step:09d}", ".safetensors" if n_ranks == 1 else ""
        taken = [path for path in self.newest_first() if _age(path)[0] == -step]
        if not taken or (suffix and taken == [self.path / (name + suffix)]):
            return self.path / (name + suffix)
        return self.path / f"{name}-{1 - _age(taken[0])[1]}{suffix}"

    def _publish(self, scratch: Path, path: Path) -> None:
        with writing(path):
            scratch.rename(path)
            sync(self.path)

    def _prune(self) -> None:
        kept_steps: list[int] = []
        for path in self.newest_first():
            if len(kept_steps) < _KEPT and _age(path)[0] not in kept_steps:
                kept_steps.append(_age(path)[0])
                continue
            with suppress(OSError):  # hidden first, so that half of it is never taken for a checkpoint
                path.rename(self.path / f".{path.name}.{secrets.token_hex(4)}")
        for path in self.path.glob(".*"):  # with what killed saves left behind
            _remove(path)


def _age(path: Path) -> tuple[int, int]:
    match = _NAME.fullmatch(path.name)
    assert match is not None
    return -int(match["step"]), -int(match["copy"] or 1)


def _remove(path: Path) -> None:
    """If it can be. NFS keeps a file that some process has open, and a later save tries again."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
