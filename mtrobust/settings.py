"""The YAML file in which a run leaves the settings that repeat it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import yaml

from mtrobust.storage import replacing

__all__ = ["recording", "save_settings"]

_HEADER = "# Written by mtrobust. To repeat the run, give its command --config with this file, and another --output.\n"
_NOT_REPEATED = ("stop_after", "trial")
_COMMAND: ContextVar[dict[str, Any] | None] = ContextVar("command", default=None)


@contextmanager
def recording(**arguments: Any) -> Iterator[None]:
    """A run that starts in the block, in the output folder among the command's `arguments`, saves all of them."""
    token = _COMMAND.set(_flat(arguments))
    try:
        yield
    finally:
        _COMMAND.reset(token)


def save_settings(config: Any) -> None:
    """Those of the command that is running, or else those of the `TrainConfig` alone."""
    command = _COMMAND.get() or {}
    settings = command if command.get("output") == config.output else _flat({"training": config})
    text = yaml.safe_dump(
        {name: _plain(value) for name, value in settings.items() if name not in _NOT_REPEATED},
        sort_keys=False,
        allow_unicode=True,
    )
    path = config.output / "config.yaml"
    if path.exists() and not path.read_bytes().startswith(_HEADER.encode()):  # the user's own
        path = path.with_name("config.saved.yaml")
    with replacing(path) as scratch:
        scratch.write_text(_HEADER + text, encoding="utf-8")


def _flat(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With each dataclass replaced by its fields, as the command line has them."""
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        is_group = is_dataclass(value)
        flat |= (
            _flat({field.name: getattr(value, field.name) for field in fields(value)}) if is_group else {name: value}
        )
    return flat


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)
