"""One rank of large.py. It also runs under 0.1.0."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers
from timing import held_megabytes, process_megabytes, timed
from torch import nn

import mtrobust
from mtrobust import Task, TrainConfig, Trainer
from mtrobust.training.launch import join_launch

LARGE = transformers.BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
TASKS = [Task.classification("kind", 3), Task.regression("level")]
ROWS, TOKENS = 8, 32
JOBS = {"start": {"stop_after": 2}, "finish": {}, "release": {"stop_after": 2, "rho": 0}}
BERT = transformers.BertModel  # imported before the idle reading


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.heads = BERT(LARGE), nn.Linear(LARGE.hidden_size, 4)

    def forward(self, x):
        return self.heads(self.body(x).pooler_output)


class Timed(Trainer):
    def _save(self, **options):
        self.launch.highest([0])  # the wait for a slower rank's step is not the save's
        start = time.perf_counter()
        super()._save(**options)
        saves.append(time.perf_counter() - start)

    def _train(self, *arguments):
        def timed_detach():
            """What is still unwritten when the next step learns is copied then, which counts for its save."""
            seconds = timed(self._run.writer.detach)
            if saves:
                saves[-1] += seconds

        self.engine.before_writing = timed_detach
        return super()._train(*arguments)


def rows(count):
    return torch.utils.data.TensorDataset(
        torch.randint(1, LARGE.vocab_size, (count, TOKENS)), torch.arange(count) % 3, torch.randn(count)
    )


job, folder, saves = sys.argv[1], Path(sys.argv[2]), []
launch = join_launch()
idle, start = held_megabytes(), time.perf_counter()
with torch.device("cpu" if job == "release" else "meta"):
    model = Classifier()
state = 16e-6 * sum(parameter.numel() for parameter in model.parameters())  # weights, gradients and two moments
config = TrainConfig(
    output=folder / "run",
    steps=3,
    batch_size=ROWS,
    learning_rate=2e-5,
    lam=20.0,  # spares the first step's solve for it, which takes as long as four more
    precision="bf16",
    gather_once=False,  # as on a device that the model does not fit
    checkpoint_every=1,
    eval_every=1,
    log_every=1,
    stress_batches=0,
    wandb=False,
    **JOBS[job] | ({} if job == "release" else {"audit_batches": 0}),
)
torch.manual_seed(0)
result = Timed(model, TASKS, config, perturb="body.embeddings.word_embeddings").fit(rows(4 * ROWS), rows(ROWS))
readings = {"idle": idle, "peak": process_megabytes("VmHWM"), "seconds": time.perf_counter() - start}
(folder / f"{job}-{launch.rank}.json").write_text(json.dumps(readings | {"state": state, "saves": saves}))
assert result.metrics["skipped_steps"] == 0
if job == "finish" and launch.is_main:
    assert result.metrics["robust_loss/kind"] > result.metrics["loss/kind"]
    assert mtrobust.load(config.output, Classifier())(rows(1).tensors[0]).isfinite().all()
