"""A small encoder-decoder labels each pixel of a scene, and gives its offset to the centre of its item.

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/dense.py

Pixels where items overlap have no label, and the background has no offset. fashion.py says where the images come from.
"""

from dataclasses import replace
from pathlib import Path

import fashion
import torch
from torch import nn
from torch.utils.data import TensorDataset

from mtrobust import Task, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(output=Path("runs/dense"), rho=0.5, batch_size=32, stress_radii=(0.25, 0.5, 1))
BACKGROUND, OFFSET_UNIT = 10, 7.0
TASKS = [Task.classification("segmentation", 11), Task.regression("offset", 2, unit=OFFSET_UNIT)]


def block(n_in: int, n_out: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(n_in, n_out, 3, stride, 1, bias=False), nn.BatchNorm2d(n_out), nn.SiLU())


class EncoderDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = block(1, 16)
        self.coarse = nn.Sequential(
            block(16, 32, 2), block(32, 48, 2), block(48, 48), block(48, 16), nn.Upsample(scale_factor=4)
        )
        self.heads = nn.Sequential(block(32, 24), nn.Conv2d(24, 11 + 2, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        fine = self.fine(pixels)
        return self.heads(torch.cat([fine, self.coarse(fine)], dim=1))


def load(data: str, split: str, count: int) -> TensorDataset:
    layers, classes, corners = fashion.compose(data, split, count)
    cover, (pixels, owner) = (layers > 0.1).sum(1), layers.max(1)
    labels = (
        classes.gather(1, owner.flatten(1))
        .view_as(owner)
        .masked_fill(cover == 0, BACKGROUND)
        .masked_fill(cover == 2, -100)
    )
    centres = (corners + 13.5)[..., None, None]
    grid = torch.stack(torch.meshgrid(*[torch.arange(fashion.SIDE)] * 2, indexing="ij"))
    offsets = (torch.where(owner[:, None] == 0, centres[:, 0], centres[:, 1]) - grid) / OFFSET_UNIT
    return TensorDataset(pixels[:, None], labels, offsets.masked_fill(cover[:, None] != 1, torch.nan))


def main(training: TrainConfig = TRAINING, data: str = fashion.DEFAULT_SOURCE, quick: bool = False) -> None:
    """Train per-pixel heads.

    Args:
        data: A folder of IDX files, or a name on the Hub.
        quick: A few steps, to try the set-up.
    """
    if quick:
        training = replace(training, steps=3, batch_size=8, stress_batches=1, stress_radii=())
    torch.manual_seed(training.seed)
    train, validation = load(data, "train", 64 if quick else 20_000), load(data, "test", 16 if quick else 1000)
    Trainer(EncoderDecoder(), TASKS, training, bounds=(0, 1)).fit(train, validation)


if __name__ == "__main__":
    run_recipe(main)
