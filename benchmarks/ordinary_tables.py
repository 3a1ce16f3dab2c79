"""`mtrobust train` with no flags, against untuned boosted trees and least squares.

python benchmarks/ordinary_tables.py [--only WORD...] [--flags="--rho 0"]
"""

import contextlib
import io
import os
import shlex
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from table_set import made_up_tables, real_tables
from timing import table

import mtrobust
from mtrobust import cli

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


def splits(n_rows):
    """A small table's error is noisy, so more of its five folds are tested."""
    n_folds = 5 if n_rows < 2000 else 2 if n_rows < 5000 else 1
    return list(KFold(5, shuffle=True, random_state=0).split(np.arange(n_rows)))[:n_folds]


def for_rivals(inputs):
    """As a careful user would prepare them: dates in parts, IDs dropped, and rare categories joined."""
    columns = {}
    for name, cells in inputs.items():
        if pd.api.types.is_numeric_dtype(cells):
            columns[name] = cells.astype(float)
        elif cells.astype(str).str.match(r"\d{4}-\d\d-\d\d").all():
            at = pd.to_datetime(cells, utc=True).dt
            parts = {"days": (at.tz_localize(None) - pd.Timestamp(0)).dt.days, "of year": at.day_of_year}
            columns |= {
                f"{name} {part}": own for part, own in (parts | {"weekday": at.day_of_week, "hour": at.hour}).items()
            }
        elif cells.nunique() < len(cells) / 2:
            columns[name] = cells.where(cells.isin(cells.value_counts().index[:254])).astype("category")
    return pd.DataFrame(columns)


def rivals(case, target, train, test):
    inputs = for_rivals(case.frame.drop(columns=[*case.regression, *case.classification]))
    is_class, labels = target in case.classification, case.frame[target]
    train = train[labels.iloc[train].notna()]
    trees = (HistGradientBoostingClassifier if is_class else HistGradientBoostingRegressor)(random_state=0)
    linear = LogisticRegression(max_iter=1000) if is_class else LinearRegression()
    linear = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler(), linear)
    return [
        model.fit(x.iloc[train], labels.iloc[train]).predict(x.iloc[test])
        for model, x in [(trees, inputs), (linear, pd.get_dummies(inputs, dtype=float))]
    ]


def ours(case, train, test, flags):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        case.frame.iloc[train].to_csv(folder / "train.csv", index=False)
        case.frame.iloc[test].to_csv(folder / "test.csv", index=False)
        tasks = ["--regression", *case.regression, "--classification", *case.classification]
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            start = time.perf_counter()
            cli.main(["train", "--data", f"{folder}/train.csv", *tasks, "--output", f"{folder}/run", *flags])
            seconds, model = time.perf_counter() - start, mtrobust.load(folder / "run")
            return model.predict(folder / "test.csv"), model.mtrobust_record["rho"], seconds


def error(predicted, labels, is_class):
    known = labels.notna().to_numpy()
    predicted, labels = predicted[known], labels.to_numpy()[known]
    return np.mean(predicted != labels) if is_class else np.sqrt(np.mean((predicted - labels) ** 2))


def compare(name, case, flags):
    """One row for each of its tasks."""
    folds = splits(len(case.frame))
    predictions, radii, seconds = zip(*(ours(case, *fold, flags) for fold in folds), strict=True)
    tested = np.concatenate([test for _, test in folds])
    for task, target in enumerate([*case.regression, *case.classification]):
        found = [
            [own[target] for own in predictions],
            *zip(*(rivals(case, target, *fold) for fold in folds), strict=True),
        ]
        labels, is_class = case.frame[target].iloc[tested], target in case.classification
        errors = [error(np.concatenate(parts), labels, is_class) for parts in found]
        yield [
            f"{name} ({case.trait})" if case.trait else name,
            f"{len(case.frame):,} × {case.frame.shape[1]:,}",
            f"{target}, {'error rate' if is_class else 'RMSE'}",
            *(f"{value:.4g}" if value < 1e4 else f"{value:.0f}" for value in errors),
            f"{errors[0] / min(errors[1:]):.2f}",
            f"{np.median([own[task % len(own)] for own in radii]):.2g}",
            f"{np.mean(seconds):.0f}",
        ]


def main(only: tuple[str, ...] = (), flags: str = "") -> None:
    """Print each table's test error.

    Args:
        only: The tables with any of these words in their names.
        flags: For `mtrobust train`.
    """
    cases = {
        name: case
        for name, case in (real_tables() | made_up_tables()).items()
        if not only or any(word in name for word in only)
    }
    rows = (row for name, case in cases.items() for row in compare(name, case, shlex.split(flags)))
    header = [
        "table",
        "cells",
        "target",
        "mtrobust",
        "boosted trees",
        "least squares",
        "over the better",
        "ρ",
        "seconds",
    ]
    table("Test error", header, rows)


if __name__ == "__main__":
    tyro.cli(main)
