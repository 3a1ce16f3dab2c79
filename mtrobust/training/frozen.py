"""Storing only what learns. Frozen weights from a pretrained file are left there, and the others are stored once."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from torch import Tensor, nn

from mtrobust.core.marks import checksum_of, marks_of, samples_of
from mtrobust.core.pieces import Local
from mtrobust.core.precision import NARROW
from mtrobust.errors import InputError
from mtrobust.storage import map_weights
from mtrobust.training.engines import Engine

__all__ = ["Frozen"]

Marks = dict[str, dict[str, Any]]
_LEAST_VALUES = 2**18


class Frozen:
    """All ranks must make the same calls."""

    def __init__(self, engine: Engine, weight_files: Iterable[Path]) -> None:
        """Make it while the model has the weights that its script gives it, as it will in every later job."""
        self.engine, self._files = engine, list(weight_files)
        sizes = {name: local.shape.numel() for name, local in engine.tensors().items()}
        names = [name for name in engine.frozen if name in engine.state_names]
        # A small part is not worth making the files depend on others.
        n_frozen, n_learned = (sum(sizes[name] for name in own) for own in (names, engine.learned))
        self.as_built = self._marks(names if n_frozen >= max(n_learned, _LEAST_VALUES) else [])
        self.left_out: Marks = {}  # of checkpoints

    def begin(self) -> dict[str, Local]:
        """For a run that has not chosen what to leave out. Returns the weights to store once."""
        marks, launch = self._marks(self.as_built), self.engine.launch
        unchanged = [name for name in marks if marks[name] == self.as_built[name]]
        with launch.together():
            own = {name: marks[name] for name in unchanged[launch.rank :: launch.n_ranks]}
            found = _found_in([*self._files, *_pretrained_folders(self.engine.model)], own) if own else []
        pretrained = {name for names in launch.exchange(found) for name in names}
        self.left_out = {name: mark | {"is_pretrained": name in pretrained} for name, mark in marks.items()}
        tensors = self.engine.tensors()
        return {name: tensors[name] for name in marks if name not in pretrained}

    def resume(self, left_out: Marks) -> list[str]:
        """Once the stored weights are loaded. Returns how the model differs from the run's."""
        self.left_out = {self.engine.state_names[key]: mark for key, mark in left_out.items()}
        return [f"the frozen weight {name} has other values" for name in self._changed()]

    def still_left_out(self) -> Marks:
        """One that a callback or the model has changed is stored from then on."""
        for name in self._changed():
            del self.left_out[name]
        return dict(self.left_out)

    def pretrained(self) -> Marks:
        """Those that an export leaves out."""
        return {name: mark for name, mark in self.still_left_out().items() if mark["is_pretrained"]}

    def _changed(self) -> list[str]:
        marks = self._marks(self.left_out)
        return [name for name, mark in self.left_out.items() if marks[name]["checksum"] != mark["checksum"]]

    def _marks(self, names: Collection[str]) -> Marks:
        if not names:
            return {}
        tensors = self.engine.tensors()
        return marks_of({name: tensors[name] for name in names}, self.engine.launch)


def _found_in(paths: Iterable[Path], marks: Marks) -> list[str]:
    """By their values, as loading renames and rounds weights."""
    candidates: dict[tuple[float, ...], list[tuple[Tensor, torch.dtype]]] = {}
    for path in dict.fromkeys(paths):
        with suppress(InputError):  # it has none as safetensors
            for tensor in map_weights(path).values():
                for dtype in (torch.float32, *NARROW):
                    candidates.setdefault(tuple(samples_of(tensor, dtype)), []).append((tensor, dtype))
    return [
        name
        for name, mark in marks.items()
        if any(checksum_of(*own) == mark["checksum"] for own in candidates.get(tuple(mark["samples"]), ()))
    ]


def _pretrained_folders(model: nn.Module) -> Iterator[Path]:
    """Where Hugging Face and timm models were loaded from. Nothing is downloaded."""
    for module in model.modules():
        own = vars(module)
        name = own.get("name_or_path") or (own.get("pretrained_cfg") or {}).get("hf_hub_id")
        if name and Path(name).is_dir():
            yield Path(name)
        elif name:
            revision = getattr(own.get("config"), "_commit_hash", None)
            for file in ("model.safetensors", "model.safetensors.index.json"):
                with suppress(ValueError):  # it is no name on the Hub
                    if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                        yield Path(cached).parent
