"""Opening an exported model, with its table's preprocessing if it has any."""

from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mtrobust.errors import InputError
from mtrobust.storage import load_tensors
from mtrobust.tables.mlp import MLP
from mtrobust.training.export import MODEL_FILE

__all__ = ["load"]


def load(folder: str | PathLike[str], model: nn.Module | None = None) -> Any:
    """The model that a run exported to `folder`, in eval mode. Nothing in the file is run as code.

    A run on a table gives a `TableModel`, which has its preprocessing. For an architecture of your own, pass a new
    `model` to fill. The file's record, with your `description`, is in the result's `mtrobust_record`.
    """
    path = Path(folder, MODEL_FILE)
    if not path.is_file():
        unfinished = "; its run has not finished" if Path(folder, "run.json").exists() else ""
        raise InputError(f"{folder} holds no {MODEL_FILE}{unfinished}")
    state, record = load_tensors(path)
    rebuilt = model is None
    if model is None:
        if record["mlp"] is None:
            raise InputError(
                f"{path} holds a {record['class']}, which only you can build: use mtrobust.load(folder, model)"
            )
        if 2 * (record["mlp"]["depth"] + 1) != len(state):
            raise InputError(f"{path} does not hold the layers that its header lists")
        with torch.device("meta"):
            model = MLP(**record["mlp"])
    try:
        model.load_state_dict(state, assign=rebuilt)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit this model: {error}") from None
    if "table" in record["description"]:
        from mtrobust.tables.encoder import Encoder
        from mtrobust.tables.table_model import TableModel

        model = TableModel(model, Encoder.from_json(record["description"]["table"]))
    vars(model)["mtrobust_record"] = record
    return model.eval()
