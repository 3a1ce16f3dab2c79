"""A timm backbone names two overlaid clothes and measures how far apart they lie. Needs mtrobust[images].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/images.py

fashion.py says where the images come from.
"""

from dataclasses import replace
from pathlib import Path

import fashion
import timm
import torch
from torch import nn
from torch.utils.data import TensorDataset

from mtrobust import Task, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(
    output=Path("runs/images"), rho=0.5, batch_size=64, learning_rate=1e-3, stress_radii=(0.25, 0.5, 1)
)
GAP_MEAN, GAP_STD = 11.5, 2.0  # pixels, from how fashion.compose places the items
TASKS = [
    Task.classification("top left", 10),
    Task.classification("bottom right", 10),
    Task.regression("gap", unit=GAP_STD),
]
PIXELS = (0, 1)


class Classifier(nn.Module):
    def __init__(self, backbone: str, pretrained: bool, frozen: bool = False) -> None:
        super().__init__()
        self.backbone = timm.create_model(backbone, pretrained=pretrained, in_chans=1, num_classes=0, global_pool="")
        with torch.no_grad():
            channels = self.backbone.eval()(torch.zeros(1, 1, fashion.SIDE, fashion.SIDE)).shape[1]
        # A frozen backbone stays in eval mode, which the trainer keeps, so that its BatchNorm is frozen too.
        self.backbone.requires_grad_(not frozen).train(not frozen)
        # The tasks ask where an item is, so the pooling keeps a 2 × 2 grid.
        self.heads = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 21))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.heads(self.backbone((pixels - 0.3) / 0.35))


def load(data: str, split: str, count: int) -> TensorDataset:
    layers, classes, corners = fashion.compose(data, split, count)
    gap = (corners[:, 1] - corners[:, 0]).float().norm(dim=1)
    return TensorDataset(layers.amax(1, keepdim=True), *classes.unbind(1), (gap - GAP_MEAN) / GAP_STD)


def main(
    training: TrainConfig = TRAINING,
    data: str = fashion.DEFAULT_SOURCE,
    backbone: str = "resnet18.a1_in1k",
    frozen: bool = False,
    quick: bool = False,
) -> None:
    """Train on overlaid images. rho is the Euclidean length of a shift, with pixels from 0 to 1.

    Args:
        data: A folder of IDX files, or a name on the Hub.
        backbone: A convolutional timm model, which is loaded pretrained.
        frozen: Train the heads alone.
        quick: A few steps of a tiny backbone that needs no download, to try the set-up.
    """
    if quick:
        training = replace(training, steps=3, epochs=None, batch_size=8, stress_batches=1, stress_radii=())
    torch.manual_seed(training.seed)
    model = Classifier("test_resnet" if quick else backbone, pretrained=not quick, frozen=frozen)
    trainer, n_held_out = Trainer(model, TASKS, training, bounds=PIXELS), 16 if quick else 2000
    if trainer.fit(load(data, "fit", 64 if quick else 60_000), load(data, "validation", n_held_out)).finished:
        trainer.evaluate(load(data, "test", n_held_out), title="On the test images")


if __name__ == "__main__":
    run_recipe(main)
