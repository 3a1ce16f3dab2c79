"""Six pollutants from the weather and the time, trained on one site and evaluated on another. Labels have gaps.

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/beijing_air.py --data FOLDER

The data is "Beijing Multi-Site Air Quality" (Song Chen; UCI 501, doi:10.24432/C5RK5G).
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from mtrobust import MLP, Encoder, Table, TrainConfig, Trainer
from mtrobust.cli import run_recipe
from mtrobust.tables.files import read_chunks

TRAINING = TrainConfig(output=Path("runs/beijing_air"), steps=1000)
POLLUTANTS = ["PM2.5", "PM10", "SO2", "NO2", "CO", "O3"]
WEATHER = ["TEMP", "PRES", "DEWP", "RAIN", "WSPM"]
CATEGORIES = ["wd", "month", "hour"]
WEEK = 7 * 24  # rows


def read_site(data: Path, site: str) -> list[dict]:
    """Concentrations are heavy-tailed, so the targets are log(1 + concentration)."""
    return [
        {name: np.log1p(chunk.numbers(name)) for name in POLLUTANTS}
        | {name: chunk.column(name) for name in WEATHER + CATEGORIES}
        for chunk in read_chunks(data / f"PRSA_Data_{site}_20130301-20170228.csv", POLLUTANTS)
    ]


def load(data: Path, home: str, *others: str) -> list[Table]:
    sites = [read_site(data, site) for site in (home, *others)]
    encoder = Encoder.fit(sites[0], regression=POLLUTANTS, categorical=CATEGORIES)
    return [Table(encoder, site) for site in sites]


def main(
    training: TrainConfig = TRAINING,
    data: Path = Path("data/beijing_air"),
    home: str = "Guanyuan",
    away: str = "Dingling",
    quick: bool = False,
) -> None:
    """Train in the city, less every tenth week, which validates; and report outside it.

    Args:
        data: The folder with the PRSA_Data_*.csv files, from doi:10.24432/C5RK5G.
        home: The site to train on.
        away: The site to evaluate on.
        quick: A few steps, to try the set-up.
    """
    train, test = load(data, home, away)
    torch.manual_seed(training.seed)
    model = MLP(train.encoder.n_features, train.encoder.n_outputs, width=64)
    trainer = Trainer(model, train.encoder.tasks, replace(training, steps=10, epochs=None) if quick else training)
    held_out = np.arange(len(train)) // WEEK % 10 == 0
    if trainer.fit(train.select(~held_out), train.select(held_out)).finished:
        trainer.evaluate(test, title=f"At {away}")


if __name__ == "__main__":
    run_recipe(main)
