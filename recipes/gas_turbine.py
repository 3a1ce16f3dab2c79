"""A gas turbine's emissions (CO, NOX) and yield (TEY), trained on 2011–2013 and evaluated on 2014–2015.

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/gas_turbine.py --data FOLDER

The data is "Gas Turbine CO and NOx Emission" (Kaya, Tüfekci and Uzun, 2019; UCI 551, doi:10.24432/C5WC95).
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mtrobust import MLP, Encoder, Table, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(output=Path("runs/gas_turbine"), steps=1000)
WEEK = 7 * 24  # rows


def load(data: Path) -> tuple[Table, Table]:
    past, future = ([data / f"gt_{year}.csv" for year in years] for years in [(2011, 2012, 2013), (2014, 2015)])
    encoder = Encoder.fit(past, regression=["CO", "NOX", "TEY"])
    return Table(encoder, past), Table(encoder, future)


def main(training: TrainConfig = TRAINING, data: Path = Path("data/gas_turbine"), quick: bool = False) -> None:
    """Train on three years, less every tenth week, which validates; and report on the next two.

    Args:
        data: The folder with gt_2011.csv to gt_2015.csv, from doi:10.24432/C5WC95.
        quick: A few steps, to try the set-up.
    """
    past, future = load(data)
    torch.manual_seed(training.seed)
    model = MLP(past.encoder.n_features, past.encoder.n_outputs, width=64)
    trainer = Trainer(model, past.encoder.tasks, replace(training, steps=10, epochs=None) if quick else training)
    held_out = np.arange(len(past)) // WEEK % 10 == 0
    if trainer.fit(past.select(~held_out), past.select(held_out)).finished:
        trainer.evaluate(future, title="In 2014 and 2015")


if __name__ == "__main__":
    run_recipe(main)
