"""Training the default MLP on tables."""

import torch

from mtrobust.console import say
from mtrobust.tables.encoder import Encoder
from mtrobust.tables.jobs import TableJob
from mtrobust.tables.mlp import MLP
from mtrobust.tables.table import Table
from mtrobust.training.config import TrainConfig
from mtrobust.training.launch import join_launch
from mtrobust.training.trainer import Result, Trainer

__all__ = ["fit_table", "read_tables", "train_on_tables"]


def read_tables(job: TableJob) -> tuple[Table, Table | None]:
    """The training and validation rows. Rank 0 alone surveys the columns, so that all ranks encode alike."""
    launch = join_launch()
    report = say if launch.is_main else lambda _: None
    roles = {
        name: getattr(job, name)
        for name in ("regression", "classification", "ignore", "categorical", "letter_case", "regression_loss")
    }
    encoder = launch.on_main(lambda: Encoder.fit(job.data, **roles))
    with launch.together():
        train = Table(encoder, job.data, report=report)
        return train, Table(encoder, job.eval_data, report=report) if job.eval_data else None


def fit_table(job: TableJob, config: TrainConfig, train: Table, validation: Table | None) -> Result:
    encoder = train.encoder
    torch.manual_seed(config.seed)
    model = MLP(encoder.n_features, encoder.n_outputs, job.width, job.depth)
    return Trainer(model, encoder.tasks, config).fit(train, validation)


def train_on_tables(job: TableJob, config: TrainConfig) -> Result:
    return fit_table(job, config, *read_tables(job))
