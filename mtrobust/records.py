"""Reading the JSON that a run leaves in its folder."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtrobust.errors import InputError
from mtrobust.storage import MODEL_FILE, load_tensors, require_known_format

__all__ = ["read_description", "read_evaluation", "read_rows", "read_run"]


def read_record(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path.parent} does not hold a readable run: {error}") from None
    require_known_format(record, path)
    return record


def read_run(folder: Path) -> dict[str, Any]:
    return read_record(folder / "run.json")


def read_description(folder: Path) -> dict[str, Any]:
    """That of the run in `folder`, or else of the exported model there. Empty if it has neither."""
    if (folder / "run.json").exists():
        return read_run(folder)["identity"]["description"]
    return load_tensors(folder / MODEL_FILE)[1]["description"] if (folder / MODEL_FILE).exists() else {}


def read_evaluation(folder: Path) -> dict[str, Any]:
    """The final stress test, which a run with no validation data lacks."""
    path = folder / "evaluation.json"
    return read_record(path) if path.exists() else {}


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """The rows of `metrics.jsonl`, less any that a kill or a full disk cut short."""
    rows = []
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open(encoding="utf-8") as file:
        for line in file:
            with suppress(ValueError):
                rows.append(json.loads(line))
    return rows
