"""Tensors on their way to the disk."""

import threading
from collections.abc import Iterator, Mapping

from torch import Tensor

from mtrobust.core.pieces import Local, values_of, with_values

__all__ = ["Snapshot"]


class Snapshot:
    """Each is copied to the host only as it is written, or when training is about to change it.

    Weights stay as they are throughout the next step's search, so a quick disk needs no second copy of them.
    """

    def __init__(self, tensors: Mapping[str, Local]) -> None:
        self._live = {name: values_of(tensors[name]).detach() for name in sorted(tensors)}
        self.forms = {name: with_values(tensors[name], values.to("meta")) for name, values in self._live.items()}
        self._copies: dict[str, Tensor] = {}
        self._lock = threading.Lock()

    def values(self) -> Iterator[Tensor]:
        """Once, in the order of `forms`, which is that of the sorted names."""
        for name in self.forms:
            self._copy(name)
            yield self._copies.pop(name)

    def detach(self) -> None:
        """From now on the tensors may change."""
        for name in reversed(self.forms):
            self._copy(name)

    def _copy(self, name: str) -> None:
        with self._lock:
            if name in self._live:
                self._copies[name] = self._live.pop(name).to("cpu", copy=True)
