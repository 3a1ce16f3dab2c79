"""Seeding the global generators, which augmentation and dropout draw from, so that no checkpoint needs their state."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

__all__ = ["GENERATORS", "noting_generators", "seed_for", "seed_generators"]


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    state: Callable[[], Any]


GENERATORS = {
    "python": _Generator(random.seed, random.getstate),
    "numpy": _Generator(np.random.seed, lambda: [np.asarray(part).tobytes() for part in np.random.get_state()]),
    "torch": _Generator(torch.default_generator.manual_seed, lambda: torch.get_rng_state().tolist()),
}


def seed_for(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def seed_generators(seed: int, names: Iterable[str] = GENERATORS) -> None:
    for name in names:
        GENERATORS[name].seed(seed % 2**32)


@contextmanager
def noting_generators(drawn_from: set[str]) -> Iterator[None]:
    """Add the names of those that the block draws from."""
    before = {name: generator.state() for name, generator in GENERATORS.items()}
    yield
    drawn_from.update(name for name, generator in GENERATORS.items() if generator.state() != before[name])
