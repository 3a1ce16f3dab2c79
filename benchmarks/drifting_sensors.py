"""Made-up sensors that drift: `mtrobust train` with `--rho 0` against it with `--deployment-data` and no other flag.

    python benchmarks/drifting_sensors.py

Twelve noisy sensors read mixes of four hidden quantities, from which two targets follow.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from timing import table

import mtrobust
from mtrobust.cli import main as command

SENSORS, HIDDEN, SEEDS = 12, 4, (201, 202, 203)
CHANGES = ("offset in 1", "offset in 3", "offset in all", "growing offset in 3", "noise in 3", "gain in 3")
HARMLESS = ("none", "a real change")


class Plant:
    def __init__(self, seed):
        self.chance = np.random.default_rng(seed)
        mixes = self.chance.normal(size=(HIDDEN, SENSORS))
        self.mixes = mixes / np.linalg.norm(mixes, axis=0)
        self.signs = self.chance.choice([-1, 1], SENSORS)

    def rows(self, count, hidden_mean=0.0):
        hidden = hidden_mean + self.chance.normal(size=(count, HIDDEN))
        readings = hidden @ self.mixes + 0.15 * self.chance.normal(size=(count, SENSORS))
        targets = {"output": hidden.sum(1) / 2, "wear": np.sin(1.5 * hidden[:, 0]) + hidden[:, 1] * hidden[:, 2] / 2}
        noisy = {name: values + 0.2 * self.chance.normal(size=count) for name, values in targets.items()}
        return pd.DataFrame(readings).add_prefix("sensor ").assign(**noisy)

    def changed(self, rows, change):
        if change in HARMLESS:
            return rows if change == "none" else self.rows(len(rows), hidden_mean=self.signs[:HIDDEN])
        kind, _, count = change.partition(" in ")
        count = SENSORS if count == "all" else int(count)
        readings, signs, rows = rows.iloc[:, :count].to_numpy(), self.signs[:count], rows.copy()
        rows.iloc[:, :count] = {
            "offset": readings + signs * (0.6 if count == SENSORS else 1.2),
            "growing offset": readings + signs * np.linspace(0, 2, len(rows))[:, None],
            "noise": readings + self.chance.normal(size=readings.shape),
            "gain": readings * 2.0**signs,
        }[kind]
        return rows


def trained(folder, name, *flags):
    tasks, quiet = ["--regression", "output", "wear"], ["--quiet", "--no-wandb"]
    command(
        list(map(str, ["train", "--data", folder / "train.csv", *tasks, *quiet, "--output", folder / name, *flags]))
    )
    return mtrobust.load(folder / name)


def errors_for(seed, folder):
    """For each change: plain and ours, on rows without it and with it. Test rows are not the deployment rows."""
    plant, found = Plant(seed), {}
    train, deployment, test = plant.rows(4000), plant.rows(500), plant.rows(4000)
    train.to_csv(folder / "train.csv", index=False)
    plain = trained(folder, "plain", "--rho", 0)

    def error(model, rows):
        return np.mean(
            [
                np.sqrt(np.mean((values - rows[name]) ** 2)) / train[name].std()
                for name, values in model.predict(rows).items()
            ]
        )

    for change in (*CHANGES, *HARMLESS):
        plant.changed(deployment, change).iloc[:, :SENSORS].to_csv(folder / "new.csv", index=False)
        ours, shifted = trained(folder, change, "--deployment-data", folder / "new.csv"), plant.changed(test, change)
        found[change] = [error(model, rows) for model in (plain, ours) for rows in (test, shifted)]
    return found


def main():
    runs = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(errors_for(seed, Path(folder)))
    rows = []
    for change in runs[0]:
        plain, plain_shifted, _, ours_shifted = errors = np.array([run[change] for run in runs]).T
        removed = (plain_shifted - ours_shifted) / (plain_shifted - plain + 1e-12)
        share = "" if change in HARMLESS else f"{removed.mean():.0%} (least {removed.min():.0%})"
        rows.append([change, *("{:.3f} → {:.3f}".format(*pair.mean(1)) for pair in (errors[:2], errors[2:])), share])
    table("Error before → after the change", ["change", "plain", "`--deployment-data`", "extra error removed"], rows)


if __name__ == "__main__":
    main()
