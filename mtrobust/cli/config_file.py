"""`--config FILE.yaml`: the file's settings become flags, so that they are read and checked as flags are."""

import argparse
import inspect
from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import yaml

from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig

__all__ = ["with_config_file"]

_MOST_BYTES = 2**20
_NULL = "tag:yaml.org,2002:null"
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Setting(NamedTuple):
    type: Any
    is_positional: bool


def with_config_file(command: Callable[..., object], arguments: Sequence[str]) -> list[str]:
    """`arguments`, after the flags for all that the file sets and they do not."""
    settings, rest, path = _settings_of(command), list(arguments), None
    if "config" not in settings:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--config", type=Path)
        found, rest = parser.parse_known_args(rest)
        path = found.config
    given = {_name(argument.removeprefix("--").partition("=")[0]) for argument in rest if argument.startswith("--")}
    n_leading = next((place for place, argument in enumerate(rest) if argument.startswith("-")), len(rest))
    leading, flags = rest[:n_leading], []
    entries = _read(path, settings) if path else {}
    for name, node in entries.items():
        if settings[name].is_positional:
            leading = leading or _values(node, name, path)
        elif not given & {name, f"no_{name}"}:
            flags += _flags(name, settings[name], node, path)
    if settings.keys() >= {"steps", "epochs"}:
        flags += _one_length(given, entries)
    return [*leading, *flags, *rest[n_leading:]]


def _one_length(given: set[str], entries: dict[str, yaml.Node]) -> list[str]:
    """Either of steps and epochs replaces the other, where that came from the file or a recipe."""
    in_file = {name for name, node in entries.items() if node.tag != _NULL}
    chosen = given & {"steps", "epochs"} or in_file & {"steps", "epochs"}
    if chosen == {"epochs"}:
        return [f"--steps={TrainConfig.steps}"]
    return ["--epochs=None"] if chosen == {"steps"} else []


def _settings_of(command: Callable[..., object]) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {}
    types = get_type_hints(command)
    for name, parameter in inspect.signature(command).parameters.items():
        kind = types.get(name, type(parameter.default))
        if isinstance(kind, type) and is_dataclass(kind):
            settings |= _settings_of(kind)
        else:
            settings[name] = _Setting(kind, parameter.kind == parameter.POSITIONAL_ONLY)
    return settings


def _read(path: Path, settings: dict[str, _Setting]) -> dict[str, yaml.Node]:
    """Values stay text until their flag's type reads them: to YAML, the column NO is false and 1e-3 is no number."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise InputError(f"{path} is over the limit of {_MOST_BYTES:,} bytes for a config")
        root = yaml.compose(data, yaml.SafeLoader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"cannot read the config {path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply; a config is a flat list of settings") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines like `rho: 0.1`")
    entries: dict[str, yaml.Node] = {}
    for key, node in root.value if root else []:
        name, where = (
            _name(key.value if isinstance(key, yaml.ScalarNode) else "?"),
            f"{path}, line {key.start_mark.line + 1}",
        )
        if name not in settings:
            hint = "".join(f"; did you mean {close}?" for close in get_close_matches(name, settings, n=1))
            raise InputError(f"{where}: this command has no setting {name!r}{hint}")
        if name in entries:
            raise InputError(f"{where}: {name} is set twice")
        entries[name] = node
    return entries


def _flags(name: str, setting: _Setting, node: yaml.Node, path: Path | None) -> list[str]:
    flag, values = name.replace("_", "-"), _values(node, name, path)
    if setting.type in (bool, bool | None) and node.tag != _NULL:
        if len(values) != 1 or (truth := _TRUTH.get(values[0].lower())) is None:
            raise InputError(f"{path}: {name} must be true or false, found {values}")
        if setting.type is bool:
            return [f"--{flag}" if truth else f"--no-{flag}"]
        values = [str(truth)]
    if node.tag == _NULL and type(None) not in getattr(setting.type, "__args__", ()):
        raise InputError(f"{path}: {name} needs a value")
    return [f"--{flag}={values[0]}"] if isinstance(node, yaml.ScalarNode) else [f"--{flag}", *values]


def _values(node: yaml.Node, name: str, path: Path | None) -> list[str]:
    if isinstance(node, yaml.ScalarNode):
        return ["None" if node.tag == _NULL else node.value]
    items = [item for pair in node.value for item in pair] if isinstance(node, yaml.MappingNode) else node.value
    for item in items:
        if not isinstance(item, yaml.ScalarNode):
            raise InputError(f"{path}: {name} is nested too deeply; give one value, or a flat list")
        if item.value.startswith("-") and item.value != "-" and not item.value[1:2].isdigit():
            raise InputError(f"{path}: the values of {name} cannot start with a dash, found {item.value!r}")
    return [item.value for item in items]


def _name(key: str) -> str:
    return key.lower().replace("-", "_")
