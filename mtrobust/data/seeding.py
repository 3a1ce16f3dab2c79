"""Seeding the global generators, which augmentation and dropout draw from, so that no checkpoint needs their state."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

__all__ = ["GENERATORS", "keeping_generators", "noting_generators", "seed_for", "seed_generators"]


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


GENERATORS = {
    "python": _Generator(random.seed, random.getstate, random.setstate),
    "numpy": _Generator(np.random.seed, np.random.get_state, np.random.set_state),
    "torch": _Generator(torch.default_generator.manual_seed, torch.get_rng_state, torch.set_rng_state),
}


def seed_for(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_generators(seed: int, names: Iterable[str] = GENERATORS) -> None:
    for name in names:
        GENERATORS[name].seed(seed % 2**32)


@contextmanager
def noting_generators(drawn_from: set[str]) -> Iterator[None]:
    """Add the names of those that the block draws from."""
    before = _states()
    yield
    drawn_from.update(name for name, state in _states().items() if _comparable(state) != _comparable(before[name]))


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Or every run would leave them in one state, and a random search over runs would try one point for ever."""
    before = _states()
    try:
        yield
    finally:
        for name, state in before.items():
            GENERATORS[name].set_state(state)


def _states() -> dict[str, Any]:
    return {name: generator.get_state() for name, generator in GENERATORS.items()}


def _comparable(state: Any) -> Any:
    parts = state if isinstance(state, tuple) else (state,)
    return [part.tolist() if hasattr(part, "tolist") else part for part in parts]
