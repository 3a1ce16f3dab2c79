"""Chooses ρ for the image recipe: the most robust model with at most 5% more clean error. Needs mtrobust[images].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/tune_images.py

With --radii, it also runs as a SLURM array (--trial) or a W&B sweep (--sweep).
"""

from dataclasses import replace
from pathlib import Path

import fashion
import images

from mtrobust import TrainConfig, Trainer, TuneConfig, tune
from mtrobust.cli import run_recipe

TRAINING = replace(images.TRAINING, output=Path("runs/tune_images"), rho=TrainConfig.rho)
SEARCH = TuneConfig(allowance=0.05)


def main(
    search: TuneConfig = SEARCH,
    training: TrainConfig = TRAINING,
    data: str = fashion.DEFAULT_SOURCE,
    backbone: str = "resnet18.a1_in1k",
    pretrained: bool = True,
    scenes: int = 60_000,
) -> None:
    """Train with several radii, and keep the chosen model in the output's final/.

    Args:
        data: A folder of IDX files, or a name on the Hub.
        backbone: A convolutional timm model.
        pretrained: Start from its published weights.
        scenes: How many to train on. A thirtieth as many validate.
    """

    def make_trainer(config: TrainConfig) -> Trainer:
        return Trainer(images.Classifier(backbone, pretrained), images.TASKS, config, bounds=images.PIXELS)

    train, validation = images.load(data, "fit", scenes), images.load(data, "validation", scenes // 30)
    tune(make_trainer, training, train, validation, **vars(search))


if __name__ == "__main__":
    run_recipe(main)
