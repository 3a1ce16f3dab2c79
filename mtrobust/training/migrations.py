"""Reading the runs of formats 1 and 2."""

import copy
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.batch import tensors_in
from mtrobust.core.sketch import UNKNOWN
from mtrobust.data.indexed import IndexedSource
from mtrobust.data.opening import UNNAMED, Sources
from mtrobust.data.seeding import seed_generators
from mtrobust.weighting import FixedWeights

__all__ = ["changed_weights", "upgraded_identity", "upgraded_state"]

_SETTINGS_OF_FORMAT_3 = {"init_from": None, "mixing_weights": None, "ema_decay": None}


def upgraded_identity(record: Mapping[str, Any], new: Mapping[str, Any], data: Mapping[str, Sources]) -> dict[str, Any]:
    """The record's, as it would be stored today. What it did not store is taken from `new`, and so cannot differ."""
    old = copy.deepcopy(record["identity"])
    if record["format_version"] >= 3:
        return old
    if record["format_version"] == 1 and new["settings"]["n_samples"] is None:
        del old["settings"]["n_samples"]  # it stored its default as a number
    old["settings"] = new["settings"] | _SETTINGS_OF_FORMAT_3 | old["settings"]
    for key, sources in data.items():
        if old[key] is not None and isinstance(source := sources.get(UNNAMED), IndexedSource):
            is_same = UNKNOWN in new[key].values() or old[key]["checksum"] == _checksum(source)
            old[key] = (new[key] if is_same else new[key] | {"checksum": old[key]["checksum"]}) | {
                "rows": old[key]["rows"]
            }
    return {**new, "optimiser": None, "scheduler": None, "the schedule": None, **old}


def upgraded_state(tensors: Mapping[str, Tensor], record: Mapping[str, Any], steps: int) -> dict[str, Any]:
    """Each part's state, from a checkpoint of a run of that many `steps`."""
    state: dict[str, Any] = {"model": {}, "optimizer": {}, "replicated": {}}
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        if part == "optimizer":
            name, _, moment = name.rpartition("/")
            state[part].setdefault(name, {})[moment] = tensor
        else:
            state[part][name] = tensor
    state["replicated"].setdefault("meter.epsilon", torch.zeros_like(state["replicated"]["balancer.losses"]))
    step = record["step"]
    return state | {
        "position": {"step": step, "steps": steps, "best": record["best"], "row": record["row"]},
        "data": {"counts": {UNNAMED: step}, "sets": {}},
        "schedule": {"step": step - 1, "steps": steps, "groups": []},
    }


def changed_weights(state: Mapping[str, Any], weighting: nn.Module) -> list[str]:
    """These formats tell of other fixed weights only by their checkpoint, which would overwrite the user's."""
    stored = state.get("replicated", {}).get("balancer.weighting.weights")
    if (
        not isinstance(weighting, FixedWeights)
        or stored is None
        or torch.allclose(stored, weighting.weights.to(stored))
    ):
        return []
    return [f"the tasks' weights were {stored.tolist()} and are now {weighting.weights.tolist()}"]


def _checksum(source: IndexedSource) -> int:
    """Of the bytes of evenly spaced rows."""
    seed_generators(0)
    rows, crc = source.spaced_rows(min(source.sketched_rows, 2**24)), 0
    size = 32 if source.reads_pooled else 1024
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        read = source.reader.read_rows(source.items(block.tolist())) if source.reads_pooled else source.fetch(block)
        for tensor in tensors_in(read):
            crc = zlib.crc32(tensor.cpu().contiguous().view(torch.uint8).numpy().data, crc)
    return crc
