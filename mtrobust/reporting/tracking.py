"""The run's rows of metrics: `metrics.jsonl` is the record, and W&B follows it."""

import json
import math
import os
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

lazy import wandb

from mtrobust.console import say
from mtrobust.records import read_rows
from mtrobust.storage import FORMAT_VERSION, replacing

__all__ = ["Tracker", "WandbRun", "project_named"]

Row = dict[str, Any]
_NETWORK_SECONDS = 30


class WandbRun(NamedTuple):
    """None leaves the choice to W&B's environment variables."""

    id: str
    project: str | None
    name: str | None
    group: str | None
    tags: tuple[str, ...]
    entity: str | None


class Tracker:
    """Lives on rank 0. No failure here ends training."""

    def __init__(self, folder: Path, step: int) -> None:
        """Go on from `step`, dropping later rows: they will be computed again."""
        self.folder, self.path = folder, folder / "metrics.jsonl"
        self._earlier = [row for row in read_rows(folder) if row["step"] <= step]
        self._rewrite(self._earlier)
        self._unwritten = ""
        self._run: Any = None
        self._next_wandb_step = 0
        self._wandb_settings: Any = None  # they outlive W&B's own process, which a pre-emption ends

    def start_wandb(self, run: WandbRun, config: Mapping[str, Any]) -> None:
        with self._guarding_wandb():
            self._run = _open_run(self.folder, run, config)
            if self._run is None:
                return
            self._wandb_settings = self._run.settings
            self._run.define_metric("*", step_metric="step")
            # A server says how far it got. Offline, the history is written again, and replaces the earlier file.
            self._next_wandb_step = 0 if self._run.offline else self._run.step
            for row in self._earlier:
                self._send(row)
            for earlier in self.folder.glob(f"wandb/offline-run-*-{run.id}*"):
                if not earlier.samefile(self._run.settings.sync_dir):
                    shutil.rmtree(earlier, ignore_errors=True)  # NFS keeps a file that is open

    def log(self, row: Row, is_last: bool) -> None:
        """W&B's last row stays open for the charts, which would otherwise repeat its step."""
        row = _as_json(row)
        self._unwritten += _line(row)
        self.flush()
        with self._guarding_wandb():
            self._send(row, commit=not is_last)

    def amend(self, row: Row) -> None:
        """Put `row` in the place of the one of its step."""
        row = _as_json(row)
        self._rewrite([row if old["step"] == row["step"] else old for old in read_rows(self.folder)])
        with self._guarding_wandb():
            if self._run is not None:
                self._run.log(row, commit=False)

    def log_assessment(self, result: Mapping[str, Any]) -> None:
        """Keep it for the report, and give W&B the report's stress curves and table."""
        with replacing(self.folder / "evaluation.json") as scratch:
            scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, **result}), encoding="utf-8")
        with self._guarding_wandb():
            if self._run is not None:
                self._run.log(_charts(result))

    def flush(self, to_disk: bool = False) -> None:
        """Rows that cannot be written now are kept for the next try."""
        size = None
        try:
            with self.path.open("a", encoding="utf-8") as file:
                size = file.tell()
                file.write(self._unwritten)
                if to_disk:
                    file.flush()
                    os.fsync(file.fileno())
            self._unwritten = ""
        except OSError as error:
            if self._unwritten.count("\n") == 1:
                say(f"could not write {self.path}, and training goes on: {error}")
            if size is not None:
                with suppress(OSError):
                    os.truncate(self.path, size)

    def close(self, failed: bool) -> None:
        if (settings := self._wandb_settings) is None:
            return
        has_finished = False
        with suppress(Exception):
            if self._run is not None:
                self._run.finish(exit_code=int(failed))
                has_finished = True
        command = f"wandb sync {shlex.quote(settings.sync_dir)}"
        if settings.mode != "online":
            say(f"W&B logged offline. To upload: {command}")
        elif has_finished:
            say(f"W&B run: {settings.run_url}")
        else:
            say(f"the upload to W&B did not finish. To send the rest: {command}")

    def _rewrite(self, rows: list[Row]) -> None:
        with replacing(self.path) as scratch:
            scratch.write_text("".join(map(_line, rows)), encoding="utf-8")

    def _send(self, row: Row, commit: bool = True) -> None:
        if self._run is not None and row["step"] >= self._next_wandb_step:
            self._run.log(row, step=row["step"], commit=commit)

    @contextmanager
    def _guarding_wandb(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            say(f"W&B failed, and training goes on without it; {self.path} has every row. The cause: {error!r}")


def _as_json(row: Row) -> Row:
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def _line(row: Row) -> str:
    return json.dumps(row) + "\n"


def _charts(result: Mapping[str, Any]) -> dict[str, Any]:
    cells = [[task, *item] for task, metrics in result["tasks"].items() for item in metrics.items()]
    charts: dict[str, Any] = {"evaluation": wandb.Table(["task", "metric", "value"], cells)}
    for index, task in enumerate(result["stress"]["worst"][0]["tasks"]):
        curves = result["stress"].values()
        radii = [[point["radius"] for point in curve] for curve in curves]
        errors = [[point["tasks"][task]["error"] for point in curve] for curve in curves]
        # By number, as the key becomes a file's name.
        charts[f"stress/{index}"] = wandb.plot.line_series(
            radii, errors, list(result["stress"]), f"{task}: error", "radius"
        )
    return charts


def _open_run(folder: Path, run: WandbRun, config: Mapping[str, Any]) -> Any:
    def start(mode: Any) -> Any:
        settings = wandb.Settings(
            silent=True,
            init_timeout=_NETWORK_SECONDS,
            finish_timeout=2 * _NETWORK_SECONDS,
            finish_timeout_raises=True,
            # Command lines, console output and code can hold secrets or data.
            x_disable_meta=True,
            x_save_requirements=False,
            console="off",
            save_code=False,
            disable_git=True,
        )
        return wandb.init(
            project=project_named(run.project),
            name=run.name or os.environ.get("WANDB_NAME", folder.resolve().name),
            group=run.group,
            tags=run.tags or None,
            entity=run.entity,
            id=run.id,
            resume="allow" if mode == "online" else None,
            reinit="create_new",
            dir=folder.resolve(),  # W&B's own process may have another working directory
            config=dict(config),
            allow_val_change=True,
            mode=mode,
            settings=settings,
        )

    mode = wandb.setup().settings.mode
    if mode == "disabled":
        return None
    if mode == "online" and wandb.login(prompt=False, verify=False):
        try:
            return start("online")
        except wandb.Error as error:
            say(f"W&B is out of reach, so it logs offline: {error}")
    return start("offline")


def project_named(given: str | None) -> str:
    return given or os.environ.get("WANDB_PROJECT", "mtrobust")
