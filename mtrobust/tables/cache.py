"""Encoded rows that are too many for memory, mapped from the Hugging Face cache."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
lazy import datasets

from mtrobust.locking import lease_on
from mtrobust.storage import replacing

__all__ = ["memory_mapped"]

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # Arrow's


def memory_mapped(name: str | None, blocks: Iterable[np.ndarray], width: int) -> Any:
    """The first rank to get here writes the file; the others, and a resumed job, map the same one."""
    path = Path(datasets.config.HF_DATASETS_CACHE, "mtrobust", f"{name or secrets.token_hex(16)}.arrow")
    path.parent.mkdir(parents=True, exist_ok=True)
    schema = pa.schema({"row": pa.list_(pa.float32(), width)})
    with lease_on(path.with_suffix(".lease")):
        if not _is_whole(path):
            with replacing(path) as scratch, pa.ipc.new_stream(str(scratch), schema) as writer:
                for block in blocks:
                    writer.write_batch(
                        pa.record_batch([pa.FixedSizeListArray.from_arrays(block.ravel(), width)], schema)
                    )
    dataset = datasets.Dataset.from_file(str(path)).with_format("arrow")
    if name is None:
        path.unlink()  # nobody could find it again, and the mapping outlives the name
    return dataset


def _is_whole(path: Path) -> bool:
    """A file that was cut between two blocks would open, with fewer rows."""
    try:
        with path.open("rb") as file:
            file.seek(-len(_END_OF_STREAM), os.SEEK_END)
            return file.read() == _END_OF_STREAM
    except OSError:
        return False
