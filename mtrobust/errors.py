"""The errors that the command line reports as one message, without a traceback."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

lazy from mtrobust.console import printable

__all__ = ["InputError", "TrainingError", "exiting_on_error", "require_choice", "require_count", "require_number"]


class InputError(ValueError):
    """A setting, file, model or launch that cannot be used as given."""


class TrainingError(RuntimeError):
    """Training started and cannot go on."""


@contextmanager
def exiting_on_error() -> Iterator[None]:
    """Turn these errors into one line on stderr and exit status 1. It also decorates a script's `main`."""
    try:
        yield
    except (InputError, TrainingError) as error:
        raise SystemExit(f"mtrobust: error: {printable(str(error))}") from None


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {choices}, found {value!r}")


def require_count(name: str, value: int | None, minimum: int = 1) -> None:
    """Refuse anything but None or a whole number from `minimum` up."""
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum):
        raise InputError(f"{name} must be a whole number of at least {minimum}, found {value!r}")


def require_number(name: str, value: float | None, *, allow_zero: bool = False) -> None:
    """Refuse anything but None or a finite positive number."""
    if value is not None and not (math.isfinite(value) and (value > 0 or (allow_zero and value == 0))):
        raise InputError(f"{name} must be a finite number {'≥' if allow_zero else '>'} 0, found {value!r}")
