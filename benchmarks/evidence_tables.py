"""Tables with natural shifts: `--deployment-data` against rivals that are each tuned on the latest training rows.

How a cost is learned was worked out on other tables, and on other years and sites of the first two.
"""

import time
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.linalg import fractional_matrix_power
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from table_set import from_r
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import Encoder, Table
from mtrobust.evaluation.assessment import mean_error
from mtrobust.tables.jobs import TableConfig, TableJob
from mtrobust.tables.training import Tables, table_trainer
from mtrobust.training.tuning.trials import released

STEPS, SEEDS, ATTACK = 600, 3, 0.1
POLLUTANTS = ["PM2.5", "NO2", "O3"]
WEEK = 168  # hourly rows are held out by the week, as neighbours are nearly copies


class Study(NamedTuple):
    seen: pd.DataFrame  # in order of time or place
    shifted: pd.DataFrame
    targets: list
    block: int = 1  # rows that are held out together


def gas_turbine(data):
    years = [pd.read_csv(data / "gas_turbine" / f"gt_{year}.csv") for year in range(2011, 2016)]
    return Study(pd.concat(years[:3]), pd.concat(years[3:]), ["CO", "NOX", "TEY"], WEEK)


def air_at(data, site):
    rows = pd.read_csv(data / "beijing_air" / f"PRSA_Data_{site}_20130301-20170228.csv")
    return rows[["month", "hour", "TEMP", "PRES", "DEWP", "RAIN", "WSPM", "wd"]].join(np.log1p(rows[POLLUTANTS]))


def beijing_site(data):
    return Study(air_at(data, "Guanyuan"), air_at(data, "Dingling"), POLLUTANTS, WEEK)


def beijing_season(data):
    rows = air_at(data, "Dingling")
    is_warm, rows = rows.month.between(4, 9), rows.drop(columns="month")
    return Study(rows[~is_warm], rows[is_warm], POLLUTANTS, WEEK)


def chicago_trains(_):
    rows = from_r("modeldata", "Chicago")
    year, rows = pd.to_datetime(rows.date).dt.year, rows.drop(columns="date")
    return Study(rows[year <= 2009], rows[year >= 2012], ["ridership"], 7)


def baseball(_):
    rows = from_r("openintro", "mlb_teams").query("games_played >= 160")
    batting = ["at_bats", "hits", "doubles", "triples", "homeruns", "walks", "strikeouts_by_batters", "stolen_bases"]
    own = rows[[*batting, "hits_allowed", "homeruns_allowed", "walks_allowed", "errors", "runs_scored", "wins"]]
    return Study(own[rows.year <= 1993], own[rows.year >= 1996], ["runs_scored", "wins"])


def city_weather(_):
    rows = from_r("mosaicData", "Weather")
    inputs = [f"{level}_{name}" for name in ("temp", "dewpt", "hg") for level in ("high", "avg", "low")]
    own, is_new = rows[[*inputs, "avg_wind", "avg_humidity", "avg_vis"]], rows.city.isin(["Mumbai", "San Diego"])
    return Study(own[~is_new], own[is_new], ["avg_humidity", "avg_vis"], 7)


def arrays(table):
    return table.batch(np.arange(len(table)))


def network(train, new, folder, seed, noise=0.0, reweighting=0.0, learns_cost=False, **settings):
    """`mtrobust train --steps 600`, with a tenth of the rows as --eval-data. It sees only the inputs of `new`."""
    is_held = np.random.RandomState(seed).rand(len(train)) < 0.1
    train, validation = train.select(~is_held), train.select(is_held)
    if reweighting:
        train = train.select(resampled(train, new, reweighting, seed))
    settings = {"rho": None if learns_cost else 0.0} | settings
    config = TableConfig(output=folder, steps=STEPS, seed=seed, wandb=False, quiet=True, stress_batches=0, **settings)
    with released():
        tables = Tables(train, validation, new if learns_cost else None)
        trainer, train, validation = table_trainer(TableJob(data=("in memory",)), config, tables)
        scale = noise * (1 if train.fixed is None else ~train.fixed)
        trainer.model.register_forward_pre_hook(
            lambda model, x: x[0] + scale * torch.randn_like(x[0]) if noise and model.training else None
        )
        trainer.fit(train, validation)
    return mtrobust.load(folder).network


def resampled(train, new, power, seed):
    """By a power of the odds that a logistic model gives for a row being from `new`."""
    own, other = arrays(train)[0].numpy(), arrays(new)[0].numpy()
    is_new = np.arange(len(own) + len(other)) >= len(own)
    odds = LogisticRegression(max_iter=300).fit(np.concatenate([own, other]), is_new).decision_function(own)
    weights = np.exp(power * (odds - odds.max()).astype(float))
    return np.random.RandomState(seed).choice(len(own), len(own), p=weights / weights.sum())


def aligned(train, new, share):
    """CORAL, with the means: the new rows' measurements go this share of the way to the training rows' moments."""
    (own, _), (x, y) = arrays(train), arrays(new)
    moves = slice(None) if train.fixed is None else ~train.fixed
    source, target = own[:, moves].double().numpy(), x[:, moves].double().numpy()
    ridge = 1e-3 * np.eye(source.shape[1])
    mapping = fractional_matrix_power(np.cov(target.T) + ridge, -0.5) @ fractional_matrix_power(
        np.cov(source.T) + ridge, 0.5
    )
    mapped = (target - target.mean(0)) @ mapping.real + source.mean(0)
    x[:, moves] = torch.from_numpy(target + share * (mapped - target)).float()
    return TensorDataset(x, y)


class Trees(torch.nn.Module):
    def __init__(self, train, leaf, seed):
        super().__init__()
        x, y = (part.numpy() for part in arrays(train))
        make = partial(HistGradientBoostingRegressor, min_samples_leaf=leaf, random_state=seed)
        self.models = [make().fit(x[~np.isnan(labels)], labels[~np.isnan(labels)]) for labels in y.T]
        self.unused = torch.nn.Parameter(torch.zeros(()))  # `assess` takes its device from a parameter

    def forward(self, x):
        return torch.tensor(np.stack([model.predict(x.numpy()) for model in self.models], axis=1)).float()


# Each method's setting, and its four trials. The first of a network's is the plain default.
METHODS = {
    "plain": ("weight_decay", (None, 0.3, 1.0, 3.0)),
    "input noise": ("noise", (None, 0.03, 0.1, 0.3)),
    "PGD training": ("radius", (None, 0.03, 0.1, 0.3)),
    "boosted trees": ("leaf", (20, 5, 60, 200)),
    "importance weights": ("reweighting", (None, 0.25, 0.5, 1.0)),
    "CORAL": ("alignment", (None, 0.25, 0.5, 1.0)),
    "mtrobust, round cost": ("rho", (None, 0.03, 0.1, 0.3)),
    "mtrobust": ("learns_cost", (True,)),
}


def run_study(study, folder):
    encoder = Encoder.fit(study.seen, regression=study.targets, report=lambda _: None)
    seen, shifted = (Table(encoder, rows, report=lambda _: None) for rows in (study.seen, study.shifted))
    is_clean = np.arange(len(seen)) // study.block % 10 == 0
    train, clean = seen.select(~is_clean), seen.select(is_clean)
    is_latest = np.arange(len(train)) >= 2 * len(train) // 3
    parts = {"tuning": (train.select(~is_latest), train.select(is_latest)), "final": (train, shifted)}
    fits = {}

    def fit(part, setting, value, seed):
        """The model and its processor time."""
        setting, value = (None, None) if value is None or setting == "alignment" else (setting, value)
        if (key := (part, setting, value, seed)) not in fits:
            settings = (
                {"rho": value, "cost": "t-NC-2-inf"} if setting == "radius" else {setting: value} if setting else {}
            )
            start, run = time.process_time(), folder / "-".join(map(str, key))
            model = (
                Trees(parts[part][0], value, seed)
                if setting == "leaf"
                else network(*parts[part], run, seed, **settings)
            )
            fits[key] = model, time.process_time() - start
        return fits[key]

    def shifted_error(part, setting, value, seed):
        rows = aligned(*parts[part], value) if value and setting == "alignment" else parts[part][1]
        return mean_error(mtrobust.assess(fit(part, setting, value, seed)[0], encoder.tasks, rows)["tasks"])

    def tested(setting, value, seed):
        model, seconds = fit("final", setting, value, seed)
        radii = [] if setting == "leaf" else [ATTACK]
        result = mtrobust.assess(model, encoder.tasks, clean, radii=radii, cost="t-NC-2-2", stress_rows=1024)
        worst = [mean_error(result["stress"]["worst"][-1]["tasks"])] if radii else []
        return mean_error(result["tasks"]), shifted_error("final", setting, value, seed), seconds, *worst

    methods = {}
    for name, (setting, values) in METHODS.items():
        value = min(values, key=lambda value: shifted_error("tuning", setting, value, 0)) if values[1:] else values[0]
        own_clean, own_shifted, seconds, *worst = map(
            fmean, zip(*(tested(setting, value, seed) for seed in range(SEEDS)), strict=True)
        )
        chosen = f"{setting.replace('_', ' ')} {value:g}" if value else "the plain trial"
        if setting == "learns_cost":
            chosen = "drift" if any(fit("final", setting, value, 0)[0].mtrobust_record["rho"]) else "no drift"
        methods[name] = {
            "chosen": chosen,
            "clean": own_clean,
            "shifted": {"shifted": own_shifted},
            "worst": worst,
            "seconds": seconds,
        }
        print(folder.name, name, methods[name], flush=True)
    return {"radii": [ATTACK], "methods": methods}
