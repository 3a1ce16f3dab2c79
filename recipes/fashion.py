"""Scenes made of Fashion-MNIST items (Xiao, Rasul and Vollgraf, Zalando Research, 2017; MIT licence).

The source is a folder of its gzipped IDX files, as Debian's dataset-fashion-mnist installs, or a name on the Hugging
Face Hub, such as zalando-datasets/fashion_mnist.
"""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

DEFAULT_SOURCE = "/usr/share/datasets/fashion-mnist"
SIDE = 40
# The training file's last 5,000 items are held out, so that no model is chosen on the test file.
PARTS = {"fit": slice(-5000), "validation": slice(-5000, None)}


def read_items(source: str, split: str) -> tuple[Tensor, Tensor]:
    """Images [items, 28, 28] of bytes, and their classes. `split` is "train", one of its `PARTS`, or "test"."""
    if split in PARTS:
        images, labels = read_items(source, "train")
        return images[PARTS[split]], labels[PARTS[split]]
    prefix = Path(source, "train" if split == "train" else "t10k")
    files = [Path(f"{prefix}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]
    if files[0].exists():
        images, labels = (np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8) for file in files)
        return torch.tensor(images[16:]).view(-1, 28, 28), torch.tensor(labels[8:]).long()  # after the headers
    if source == DEFAULT_SOURCE:
        raise SystemExit(
            f"{source} is missing: install dataset-fashion-mnist, or give --data zalando-datasets/fashion_mnist"
        )
    import datasets

    columns = datasets.load_dataset(source, split=split).with_format("numpy")[:]
    return torch.tensor(columns["image"], dtype=torch.uint8), torch.tensor(columns["label"])


def compose(source: str, split: str, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Two items a scene, one near the top left and one near the bottom right, the same on every call.

    Returns each item's own layer [scenes, 2, SIDE, SIDE] with pixels from 0 to 1, the classes, and the corners.
    """
    images, labels = read_items(source, split)
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(images), (count, 2), generator=generator)
    corners = torch.randint(5, (count, 2, 2), generator=generator) + torch.tensor([0, 8])[:, None]
    layers = torch.zeros(count, 2, SIDE, SIDE)
    for scene, pair in enumerate(corners.tolist()):
        for item, (top, left) in enumerate(pair):
            layers[scene, item, top : top + 28, left : left + 28] = images[picks[scene, item]] / 255
    return layers, labels[picks], corners
