"""Jobs with a user's own data, optimiser, metrics and callbacks, for one process and for `accelerate launch`."""

import random

import torch
from scenarios import outcome_of, quiet_config, run_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from torch.optim.lr_scheduler import PolynomialLR
from torch.utils.data import IterableDataset
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score, MultilabelAveragePrecision
from torchmetrics.regression import PearsonCorrCoef

from mtrobust import UW, Callback, RobustLoss, Task, Trainer
from mtrobust.core.batch import take
from mtrobust.training.launch import join_launch

TEXT_TASKS = [
    Task.classification(
        "tags", 3, class_axis=-1, average="labels", class_weights=[1, 2, 0.5], metrics={"f1": MulticlassF1Score(3)}
    ),
    Task.binary("spam", metrics={"auroc": BinaryAUROC()}),
    Task.multilabel("topics", 2, metrics={"ap": MultilabelAveragePrecision(2)}),
    Task.regression("score", metrics={"pearson": PearsonCorrCoef()}),
]


class Tagger(nn.Module):
    """So wide that the automatic chunk size depends on the length of a rank's rows."""

    def __init__(self, tasks=TEXT_TASKS):
        super().__init__()
        self.words, self.mix = nn.Embedding(20, 1024), nn.Linear(1024, 8)
        self.heads = nn.ModuleDict({task.name: nn.Linear(8, task.width) for task in tasks})

    def forward(self, input_ids, attention_mask):
        states, mask = self.mix(self.words(input_ids)).tanh(), attention_mask[..., None]
        mean = (states * mask).sum(1) / mask.sum(1)
        return {name: head(states if name == "tags" else mean) for name, head in self.heads.items()}


def pad(rows):
    lists = {"input_ids": 0, "tags": -100}
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0].keys() - lists}
    for name in rows[0].keys() & lists:
        batch[name] = pad_sequence([torch.tensor(row[name]) for row in rows], True, lists[name])
    return batch | {"attention_mask": (batch["input_ids"] > 0).long()}


def sentences(count, seed):
    """Two sets. "spam" has labels in the first rows only, so that some rank validates none of them."""
    chance, tagged, rated = random.Random(seed), [], []
    for row in range(count):
        ids = [chance.randrange(1, 20) for _ in range(chance.choice([2, 3, 5, 60]))]
        tagged.append({"input_ids": ids, "tags": [token % 3 for token in ids]})
        topics = [float(ids[0] > 9), float(ids[1] > 9) if row % 3 else float("nan")]
        spam = row % 2 if row < 3 else -100
        rated.append({"input_ids": ids[::-1], "spam": spam, "topics": topics, "score": ids[0] / 10})
    return {"tagged": tagged, "rated": rated[: count * 2 // 3]}


class Rows(IterableDataset):
    """Shuffled by Python's global generator, and with no state of its own."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from random.sample(self.rows, len(self.rows))


def text(config, wrong_label=False, split_by_rank=False):
    train, validation = sentences(21, 0), sentences(20, 1)
    if split_by_rank:
        train["rated"] = train["rated"][join_launch().rank :: 2]
    if wrong_label:  # in a row that no check at the start reads
        train = {"tagged": train["tagged"] * 14, "rated": train["rated"]}
        train["tagged"][4] = {"input_ids": [1], "tags": [7]}
    else:
        train["rated"], validation["tagged"] = Rows(train["rated"]), Rows(validation["tagged"])
    return Trainer(Tagger(), TEXT_TASKS, config, collate=pad, perturb="words", optimizer=sgd), train, validation


def sgd(model):
    heads = {"params": model.heads.parameters(), "lr": 0.1, "name": "heads"}
    others = [parameter for name, parameter in model.named_parameters() if not name.startswith("heads.")]
    return torch.optim.SGD([{"params": others}, heads], 0.02, momentum=0.9, weight_decay=0.01)


OPTIMIZERS = {
    "default": None,
    "sgd": sgd,
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.003, fused=True),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.01, initial_accumulator_value=0.1),
    "nadam": lambda model: torch.optim.NAdam(model.parameters(), 0.003),
    "adafactor": lambda model: torch.optim.Adafactor(model.parameters()),
}


class Painter(nn.Module):
    def __init__(self, normed):
        super().__init__()
        layers = nn.Conv2d(2, 5, 3, bias=not normed), nn.Flatten(), nn.BatchNorm1d(20) if normed else nn.Identity()
        self.body, self.heads = nn.Sequential(*layers, nn.Tanh()), nn.Linear(20, 3)
        self.heads.bias.requires_grad_(False)

    def forward(self, pixels):
        return self.heads(self.body(pixels))


class Noisy(list):
    def __getitem__(self, row):
        x, *y = super().__getitem__(row)
        return x * random.uniform(0.8, 1.2) + 0.1 * torch.randn(x.shape), *y


class StopsOnLastRank(Callback):
    def __init__(self, at):
        self.at, self.seen = at, 0

    def on_step(self, trainer):
        self.seen += 1
        trainer.log({"seen": self.seen})
        if self.seen == self.at and trainer.launch.rank == trainer.launch.n_ranks - 1:
            trainer.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def images(config, optimizer="sgd", normed=False, stop_at=None):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randn(25, 2, 4, 4, generator=generator)
    rows = list(zip(pixels, (pixels[:, 0, 0, 0] > 0).long(), pixels[:, 1].mean((1, 2)), strict=True))
    trainer = Trainer(
        Painter(normed).to(memory_format=torch.channels_last),
        [Task.classification("sign", 2), Task.regression("level")],
        config,
        optimizer=OPTIMIZERS[optimizer],
        scheduler=lambda optimizer, steps: PolynomialLR(optimizer, steps),
        callbacks=[StopsOnLastRank(stop_at)] if stop_at else [Callback()] * join_launch().is_main,
    )
    return trainer, Noisy(rows), rows[:11]


def own_loop(sample_parallel=1, rho=0.3, pads_alike=False):
    """Ranks hold different numbers of rows, of different lengths, and nothing prepares the weighting."""
    accelerator, rows, tasks = join_launch().accelerator, sentences(40, 0)["tagged"], TEXT_TASKS[:2]
    accelerator.free_memory()  # or its `backward` would step an earlier job's engine
    if plugin := getattr(accelerator.state, "deepspeed_plugin", None):
        accelerator.gradient_accumulation_steps = 1
        plugin.deepspeed_config.update(train_micro_batch_size_per_gpu=1, gradient_clipping=0.0)
    torch.manual_seed(0)
    model, uw, shared = Tagger(tasks), UW(2), {"accelerator": accelerator, "sample_parallel": sample_parallel}
    robust = RobustLoss(tasks, rho=rho, search_steps=2, perturb="words", **shared)
    if join_launch().uses_fsdp:  # which Accelerate drops on CPU ranks
        fully_shard(model, mesh=init_device_mesh("cpu", (accelerator.num_processes,)))
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
    else:
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.05))
    uw_optimizer = torch.optim.Adam(uw.parameters(), 0.02)
    own = [slice(8)] if accelerator.num_processes == 1 else [slice(5), slice(5, 8)]
    own = own[accelerator.process_index]
    for start in range(0, 40, 8):
        whole = [row | {"spam": row["tags"][0] % 2} for row in rows[start : start + 8]]
        batch = take(pad(whole), own) if pads_alike else pad(whole[own])
        accelerator.backward(uw(robust(model, {name: batch[name] for name in ("input_ids", "attention_mask")}, batch)))
        for each in (optimizer, uw_optimizer):
            each.step()
            each.zero_grad()
    with torch.no_grad():
        outputs = model(torch.arange(20)[None], torch.ones(1, 20))
    found = {"model": outputs, "log_var": uw.log_var.detach(), "lam": robust.lam}
    return found | {"metrics": robust.readings._asdict(), "engine": type(model).__name__.replace("Tagger", "Network")}


def run_job(output, job, options=None, **settings):
    if job == "own loop":
        return own_loop(**settings)
    # On so smooth a loss a third point nearly ties with the second, and float32's rounding would choose between them.
    settings["search_steps"] = 2
    torch.manual_seed(0)
    trainer, train, validation = {"text": text, "images": images}[job](
        quiet_config(output, **settings), **options or {}
    )
    return outcome_of(trainer, trainer.fit(train, validation))


if __name__ == "__main__":
    run_all(run_job)
