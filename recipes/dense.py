"""An encoder-decoder labels each pixel of a scene, and gives its offset to its item's centre. Needs mtrobust[metrics].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/dense.py

Pixels where items overlap have no label, and the background has no offset. fashion.py says where the images come from.
"""

from dataclasses import replace
from pathlib import Path

import fashion
import torch
from torch import nn
from torch.optim.lr_scheduler import PolynomialLR
from torch.utils.data import TensorDataset
from torchmetrics.classification import MulticlassJaccardIndex

from mtrobust import Task, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(
    output=Path("runs/dense"), rho=0.5, batch_size=32, learning_rate=0.05, best_metric="val_miou/segmentation"
)
BACKGROUND, IGNORED, OFFSET_UNIT = 10, 255, 7.0
MIOU = {"miou": MulticlassJaccardIndex(11)}
TASKS = [
    Task.classification("segmentation", 11, ignore_index=IGNORED, average="labels", metrics=MIOU),
    Task.regression("offset", 2, unit=OFFSET_UNIT, average="labels"),
]


def block(n_in: int, n_out: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(n_in, n_out, 3, stride, 1, bias=False), nn.GroupNorm(4, n_out), nn.SiLU())


class EncoderDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        coarse = block(16, 32, 2), block(32, 48, 2), block(48, 48), block(48, 16), nn.Upsample(scale_factor=4)
        self.backbone = nn.ModuleDict({"fine": block(1, 16), "coarse": nn.Sequential(*coarse)})
        self.heads = nn.Sequential(block(32, 24), nn.Conv2d(24, 11 + 2, 1))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        fine = self.backbone["fine"](pixels)
        return self.heads(torch.cat([fine, self.backbone["coarse"](fine)], dim=1))


class Augmented(TensorDataset):
    """Mirrors half of the scenes, and dims each by up to 30%."""

    def __getitem__(self, row: int) -> tuple[torch.Tensor, ...]:
        (pixels, labels, offsets), (mirror, dimming) = super().__getitem__(row), torch.rand(2).tolist()
        if mirror < 0.5:
            pixels, labels, offsets = pixels.flip(-1), labels.flip(-1), offsets.flip(-1)
            offsets[1] *= -1
        return pixels * (1 - 0.3 * dimming), labels, offsets


def load(data: str, split: str, count: int) -> TensorDataset:
    layers, classes, corners = fashion.compose(data, split, count)
    cover, (pixels, owner) = (layers > 0.1).sum(1), layers.max(1)
    labels = classes.gather(1, owner.flatten(1)).view_as(owner)
    labels = labels.masked_fill(cover == 0, BACKGROUND).masked_fill(cover == 2, IGNORED)
    centres = (corners + 13.5)[..., None, None]
    grid = torch.stack(torch.meshgrid(*[torch.arange(fashion.SIDE)] * 2, indexing="ij"))
    offsets = (torch.where(owner[:, None] == 0, centres[:, 0], centres[:, 1]) - grid) / OFFSET_UNIT
    return TensorDataset(pixels[:, None], labels, offsets.masked_fill(cover[:, None] != 1, torch.nan))


def set_up(training: TrainConfig, data: str, quick: bool) -> tuple[Trainer, TensorDataset, TensorDataset]:
    def sgd(model: EncoderDecoder) -> torch.optim.SGD:
        backbone = {"name": "backbone", "params": model.backbone.parameters()}
        heads = {"name": "heads", "params": model.heads.parameters(), "lr": 4 * training.learning_rate}
        return torch.optim.SGD([backbone, heads], training.learning_rate, momentum=0.9, weight_decay=1e-4)

    torch.manual_seed(training.seed)
    options = {"optimizer": sgd, "scheduler": lambda optimizer, steps: PolynomialLR(optimizer, steps, power=0.9)}
    trainer = Trainer(EncoderDecoder(), TASKS, training, bounds=(0, 1), **options)
    train, validation = load(data, "fit", 64 if quick else 20_000), load(data, "validation", 16 if quick else 1000)
    return trainer, Augmented(*train.tensors), validation


def main(training: TrainConfig = TRAINING, data: str = fashion.DEFAULT_SOURCE, quick: bool = False) -> None:
    """Train per-pixel heads by SGD. The backbone has the learning rate, and the heads four times that.

    Args:
        data: A folder of IDX files, or a name on the Hub.
        quick: A few steps, to try the set-up.
    """
    if quick:
        training = replace(training, steps=3, epochs=None, batch_size=8, stress_batches=1, stress_radii=())
    trainer, train, validation = set_up(training, data, quick)
    if trainer.fit(train, validation).finished:
        trainer.evaluate(load(data, "test", 16 if quick else 1000), title="On the test images")


if __name__ == "__main__":
    run_recipe(main)
