"""Opening an exported model, with its table's preprocessing if it has any."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.marks import resembles, samples_of
from mtrobust.errors import InputError
from mtrobust.storage import MODEL_FILE, load_tensors
from mtrobust.tables.mlp import MLP
lazy from mtrobust.tables.encoder import Encoder
lazy from mtrobust.tables.network import TableNetwork
lazy from mtrobust.tables.table_model import TableModel

__all__ = ["load"]


def load(folder: str | PathLike[str], model: nn.Module | None = None) -> Any:
    """The model that a run exported to `folder`, in eval mode. Nothing in the file is run as code.

    A run on a table gives a `TableModel`, which has its preprocessing. For an architecture of your own, pass a new
    `model` to fill, with any frozen pretrained weights in place. The file's record, with your `description`, is in the
    result's `mtrobust_record`.
    """
    path = Path(folder, MODEL_FILE)
    if not path.is_file():
        unfinished = "; its run has not finished" if Path(folder, "run.json").exists() else ""
        raise InputError(f"{folder} holds no {MODEL_FILE}{unfinished}")
    state, record = load_tensors(path)
    encoder = None
    if "table" in record["description"]:
        encoder = Encoder.from_json(record["description"]["table"])
    if model is None:
        model = _built_in_model(record, encoder, len(state), path)
    state |= _own_pretrained(model, record.get("frozen", {}), path)
    try:
        model.load_state_dict(state, assign=any(parameter.is_meta for parameter in model.parameters()))
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this model: {error}") from None
    if unfilled := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
        raise InputError(f"{unfilled[0]} is not part of the model's state, so build the model off the meta device")
    vars(model)["mtrobust_record"] = record
    if encoder is not None:
        model = TableModel(model, encoder)
        vars(model)["mtrobust_record"] = record
    return model.eval()


def _built_in_model(record: Mapping[str, Any], encoder: Any, n_tensors: int, path: Path) -> nn.Module:
    """On the meta device."""
    arguments = record["mlp"] or record.get("table_network")
    if arguments is None:
        raise InputError(
            f"{path} holds a {record['class']}, which only you can build: use mtrobust.load(folder, model)"
        )
    if 2 * (arguments["depth"] + 1) > n_tensors:
        raise InputError(f"{path} does not hold the layers that its header lists")
    if record["mlp"]:
        with torch.device("meta"):
            return MLP(**arguments)
    with torch.device("meta"):
        return TableNetwork(encoder, **arguments)


def _own_pretrained(model: nn.Module, marks: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """The model's own values of the weights that the export leaves out."""
    own = model.state_dict()
    for key, mark in marks.items():
        if key not in own or own[key].is_meta or not resembles(samples_of(own[key]), mark["samples"]):
            raise InputError(
                f"{path} leaves out frozen pretrained weights, and this model's {key} is not the one it was trained "
                "with. Build the model from the same pretrained weights"
            )
    return {key: own[key] for key in marks}
