"""Which data set each step's batch comes from."""

from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from typing import Any

from mtrobust.core.batch import ceil_div
from mtrobust.data.opening import Sources
from mtrobust.data.source import Loaded, Loading
from mtrobust.errors import InputError

__all__ = ["Mixture"]


class Mixture:
    """The sets take turns, each in proportion to its weight and evenly spread. A batch has rows of one set only."""

    def __init__(
        self, sources: Sources, loading: Loading, weights: Mapping[str, float] | None, temperature: float
    ) -> None:
        self.sources, self.loading = sources, loading
        self.counts = dict.fromkeys(sources, 0)  # of the batches drawn so far
        if weights is not None and set(weights) != set(sources):
            raise InputError(f"mixing_weights must name the training sets {list(sources)}, found {list(weights)}")
        if weights is None and len(sources) == 1:
            weights = dict.fromkeys(sources, 1.0)
        if weights is None:
            sizes = self._batches_by_set("give mixing_weights")
            weights = {name: (size / max(sizes.values())) ** (1 / temperature) for name, size in sizes.items()}
        self.weights = {name: weights[name] for name in sources if weights[name]}

    @property
    def steps_per_epoch(self) -> int:
        """Mixed by size, so many steps visit every row once."""
        return sum(self._batches_by_set("give steps in place of epochs").values())

    def batches(self) -> Generator[Loaded]:
        with ExitStack() as cleanup:
            drawn = {
                name: cleanup.enter_context(closing(source.training_batches(self.loading, self.counts[name])))
                for name, source in self.sources.items()
            }
            while True:
                # Sainte-Laguë's rule: after any number of steps, each set has had its share to within about one.
                name = min(self.weights, key=lambda name: (self.counts[name] + 0.5) / self.weights[name])
                loaded = next(drawn[name])
                self.counts[name] += 1
                yield loaded

    def state_dict(self) -> dict[str, Any]:
        """Whole on rank 0 alone, which reads the streams."""
        is_main = self.loading.grid.ranks.is_main
        return {"counts": self.counts, "sets": {name: s.state_dict() for name, s in self.sources.items() if is_main}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.counts = dict(state["counts"])
        if self.loading.grid.ranks.is_main:
            for name, own in state["sets"].items():
                self.sources[name].load_state_dict(own)

    def _batches_by_set(self, otherwise: str) -> dict[str, int]:
        sizes = {}
        for name, source in self.sources.items():
            if source.n_rows is None:
                raise InputError(f"{source.reader.title} is a stream with no length, so {otherwise}")
            sizes[name] = ceil_div(source.n_rows, self.loading.batch_size)
        return sizes
