"""The recipes at ρ = 0 against plain PyTorch loops, and dynamic padding against padding to the longest row.

python benchmarks/recipes_at_zero.py --emobank FOLDER
"""

import copy
import itertools
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch
import tyro
from plain_loops import LOOPS, plain_steps
from timing import table, timed
from torch.utils.data import DataLoader, default_collate

from mtrobust import Callback
from mtrobust.data.order import BatchOrder

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))
import fashion

_WARM_STEPS = 2


def set_up(name, config, emobank, models, quick=False, callback=None):
    """A recipe's trainer and training data. `models` replaces a recipe's pretrained model, by the recipe's name."""
    recipe = import_module(name)
    if name == "dense":
        trainer, train, *_ = recipe.set_up(config, fashion.DEFAULT_SOURCE, quick)
    else:
        model = models.get(name) or (recipe.ENCODER if name == "text" else recipe.MODEL)
        trainer, train, *_ = recipe.set_up(config, str(emobank), str(model), quick)
    trainer.callbacks += [callback] if callback else []
    return trainer, train


def settings(name, folder, **changes):
    quiet = {"epochs": None, "wandb": False, "quiet": True, "output": tempfile.mkdtemp(dir=folder)}
    return replace(import_module(name).TRAINING, **quiet | changes)


def without_dropout(model):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0


def weights_apart(name, config, emobank, models, quick=False):
    """The largest gap between the two loops' weights and log-variances, on the batches that the trainer drew."""

    class Recorder(Callback):
        def on_start(self, trainer):
            batches.clear()

    def recording(rows):
        batches.append(collate(rows))
        return batches[-1]

    trainer, train = set_up(name, config, emobank, models, quick, Recorder())
    without_dropout(trainer.model)
    model, batches, collate = copy.deepcopy(trainer.model), [], trainer.collate or default_collate
    start, trainer.collate = copy.deepcopy(model.state_dict()), recording
    trainer.fit(train)
    *_, log_var = plain_steps(name, model, batches[: config.steps], trainer.criterion.names, config)
    gap = max((value - model.state_dict()[key]).abs().max() for key, value in trainer.model.state_dict().items())
    moved = max((value - start[key]).abs().max() for key, value in model.state_dict().items())
    return float(max(gap, (log_var - trainer.weighting.log_var.detach()).abs().max())), float(moved)


def plain_batches(name, train, collate, config):
    """The same rows in the same order as the trainer's, from a DataLoader."""

    def loader(dataset):
        order = BatchOrder(len(dataset), config.batch_size, config.seed)
        return DataLoader(
            dataset, batch_sampler=[order.rows(step).tolist() for step in range(config.steps)], collate_fn=collate
        )

    if name == "language_model":
        return DataLoader(train, config.batch_size, collate_fn=collate)
    return (
        itertools.chain.from_iterable(zip(*map(loader, train.values()), strict=True))
        if name == "text"
        else loader(train)
    )


class TakingTurns(Callback):
    """After each of the trainer's steps it lets `other` take one, so that a slow spell of the machine hits both."""

    def __init__(self):
        self.other, self.own_seconds, self.other_seconds = None, [], []

    def on_start(self, trainer):
        self._since = time.perf_counter()

    def on_step(self, trainer):
        self.own_seconds.append(time.perf_counter() - self._since)
        self.other_seconds.append(timed(self.other) if self.other else 0.0)
        self._since = time.perf_counter()

    def means(self):
        return [1e3 * float(torch.tensor(own[_WARM_STEPS:]).mean()) for own in (self.own_seconds, self.other_seconds)]


def against_plain_loop(name, config, emobank):
    turns = TakingTurns()
    trainer, train = set_up(name, config, emobank, {}, callback=turns)
    batches = plain_batches(name, copy.deepcopy(train), trainer.collate, config)
    turns.other = plain_steps(name, copy.deepcopy(trainer.model), batches, trainer.criterion.names, config).__next__
    whole_fit = timed(lambda: trainer.fit(train))
    own, plain = turns.means()
    once = whole_fit - sum(turns.own_seconds) - sum(turns.other_seconds)
    return [f"{own:,.1f}", f"{plain:,.1f}", f"{own / plain:.3f}x", f"{once:.1f}"]


def padded_step(config, emobank, is_dynamic):
    turns = TakingTurns()
    trainer, train = set_up("text", config, emobank, {}, callback=turns)
    if not is_dynamic:
        longest = max(len(row["input_ids"]) for rows in train.values() for row in rows)
        trainer.collate = replace(trainer.collate, padding="max_length", max_length=longest)
    trainer.fit(train)
    return turns.means()[0]


def main(emobank: Path, only: tuple[str, ...] = (*LOOPS, "padding"), steps: int = 42, threads: int = 1):
    """Print the three tables.

    Args:
        emobank: The folder that recipes/text.py reads.
        only: Some of the recipes, and the comparison of padding.
        steps: For each timing.
        threads: For PyTorch.
    """
    torch.set_num_threads(threads)
    recipes = [name for name in LOOPS if name in only]

    def weights(name):
        gap, move = weights_apart(name, settings(name, folder, rho=0, steps=20), emobank, {})
        return [name, f"{gap:.1e}", f"{move:.1e}"]

    def step(name, precision):
        config = settings(name, folder, rho=0, steps=steps * (5 if name == "dense" else 1), precision=precision)
        return [name, precision, *against_plain_loop(name, config, emobank)]

    def padding(rho):
        changes = {"rho": rho, "steps": steps // 3 if rho else steps, "precision": "bf16"}
        dynamic = padded_step(settings("text", folder, **changes), emobank, is_dynamic=True)
        fixed = padded_step(settings("text", folder, **changes), emobank, is_dynamic=False)
        return [str(rho), dynamic, fixed, f"{fixed / dynamic:.2f}x"]

    with tempfile.TemporaryDirectory() as folder:
        table("Weights after 20 steps, dropout off", ["recipe", "largest gap", "largest move"], map(weights, recipes))
        header = ["recipe", "precision", "trainer, ms", "plain loop, ms", "ratio", "start, save and export, s"]
        table("A step at ρ = 0", header, itertools.starmap(step, itertools.product(recipes, ("no", "bf16"))))
        if "padding" in only:
            header = ["ρ", "dynamic, ms", "to the longest row, ms", "speed-up"]
            table("Padding, under bf16", header, map(padding, (0, 0.1)))


if __name__ == "__main__":
    tyro.cli(main)
