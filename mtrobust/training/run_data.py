"""A run's training and validation data, opened and looked at."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mtrobust.data.encoded import EncodedDataset
from mtrobust.data.opening import UNNAMED, Collates, Sources, open_sources, settle_tasks
from mtrobust.data.reader import Layout
from mtrobust.errors import InputError

__all__ = ["RunData"]


class RunData:
    def __init__(
        self,
        train: Any,
        validation: Any,
        layout: Layout,
        collate: Collates,
        seed: int,
        may_reread: bool,
        stored: Mapping[str, Any],
    ) -> None:
        """`may_reread` is False on the rank and in the job that must not lose a stream's first rows.

        `stored` is the description of the run that is being resumed.
        """
        for dataset in train.values() if isinstance(train, Mapping) else [train]:
            if isinstance(dataset, EncodedDataset):
                dataset.continue_with(stored)
        self.train = open_sources(train, layout, collate, seed)
        self.validation = {} if validation is None else open_sources(validation, layout, collate)
        if isinstance(collate, Mapping) and (unknown := collate.keys() - {*self.train, *self.validation}):
            raise InputError(
                f"collate names {unknown.pop()!r}, but the data sets are {[*self.train, *self.validation]}"
            )
        self.by_role = {"training data": self.train, "validation data": self.validation}
        self.fingerprints = {role: _fingerprints(sources, may_reread) for role, sources in self.by_role.items()}
        settle_tasks(layout, self.train, self.validation)
        self.samples = {name: source.sample() for name, source in self.train.items()}

        encoded = [source.dataset for source in self.train.values() if isinstance(source.dataset, EncodedDataset)]
        if any(dataset.description != encoded[0].description for dataset in encoded):
            raise InputError("the training tables must all have one encoder")
        self.description: dict[str, Any] = encoded[0].description if encoded else {}
        self.fixed: Tensor | None = encoded[0].fixed if encoded else None

    @property
    def summary(self) -> str:
        sizes = {name: "a stream" if s.n_rows is None else f"{s.n_rows:,} rows" for name, s in self.train.items()}
        return " and ".join(f"{size} of {name}" if name else size for name, size in sizes.items())


def _fingerprints(sources: Sources, may_reread: bool) -> Any:
    by_name = {name: source.fingerprint(may_reread) for name, source in sources.items()}
    return by_name.get(UNNAMED, by_name) or None
