"""Trained networks with held-out rows, on which the adversary's strength is measured."""

import math
import sys
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

from mtrobust import MLP, UW, RobustLoss, Task

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))
import fashion

SCENE_TASKS = [Task.classification("top left", 10), Task.classification("bottom right", 10), Task.regression("gap")]
PIXELS = (0, 1)


@dataclass
class Problem:
    model: nn.Module  # returns one tensor with every task's columns
    tasks: list
    x: torch.Tensor
    y: list
    radii: tuple  # a small and a large one
    geometry: dict = field(default_factory=dict)  # `bounds` and `fixed`, as RobustLoss takes them
    others: dict = field(default_factory=dict)  # the model's further arguments, if it takes x by name

    def loss(self, task, x):
        """One value a row."""
        output = self.model(x, **self.others).float().split([each.width for each in self.tasks], dim=1)
        return self.tasks[task].loss(output[task], self.y[task])

    def premium(self, rho, **settings):
        """What RobustLoss finds for each task, at the λ that spends the budget on these rows."""
        robust = RobustLoss(self.tasks, rho=rho, perturb="x" if self.others else None, **self.geometry | settings)
        with torch.no_grad():
            found = robust(self.model, {"x": self.x, **self.others} if self.others else self.x, self.y)
        return found - robust.readings.loss


def train(model, losses, x, y, progress, batch_size=64, bf16=False):
    """Adam with UW and a cosine schedule: a step for each share of the run that `progress` gives. Returns the count.

    `losses(model, x, y)` has one value a task.
    """
    weighting, generator, rates = UW(len(y)).to(x.device), torch.Generator().manual_seed(0), (3e-3, 2e-2)
    optimizer = torch.optim.Adam([{"params": model.parameters()}, {"params": weighting.parameters()}], fused=True)
    steps = 0
    for done in progress:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * (1 + math.cos(math.pi * done)) / 2
        rows = torch.randint(len(x), (batch_size,), generator=generator)
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=bf16):
            values = losses(model, x[rows], [target[rows] for target in y])
        weighting(values).backward()
        optimizer.step()
        steps += 1
    return steps


def trained(model, losses, x, y, steps, batch_size=64):
    train(model, losses, x, y, (step / steps for step in range(steps)), batch_size)
    return model.eval()


def digits(device):
    data = load_digits()
    return torch.tensor(data.data / 16, dtype=torch.float32, device=device), torch.tensor(data.target, device=device)


def mlp(device, seed):
    """From the top half of a digit: its class, and two pixels of the bottom half."""
    (pixels, labels), tasks = digits(device), [Task.classification("digit", 10), *map(Task.regression, "ab")]
    x, y = pixels[:, :32], [labels, pixels[:, 44], pixels[:, 53]]
    torch.manual_seed(seed)
    model = trained(MLP(32, 12, 64).to(device), RobustLoss(tasks, rho=0), x[:1300], [t[:1300] for t in y], 1000, 128)
    return Problem(model, tasks, x[1300:], [target[1300:] for target in y], (0.1, 0.5))


def confident_classifier(device, seed):
    """A ReLU network on the rows that it has learned by heart, so that its gradients all but vanish."""
    (x, labels), tasks = digits(device), [Task.classification("digit", 10)]
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    trained(model.to(device), RobustLoss(tasks, rho=0), x, [labels], 3000, 128)
    return Problem(model, tasks, x[:512], [labels[:512]], (0.1, 0.5))


@cache
def scenes(split, count, device):
    layers, classes, corners = fashion.compose(fashion.DEFAULT_SOURCE, split, count)
    gap = ((corners[:, 1] - corners[:, 0]).float().norm(dim=1) - 11.5) / 2
    return layers.amax(1, keepdim=True).to(device), [target.to(device) for target in (*classes.unbind(1), gap)]


def scene_network(device, seed):
    torch.manual_seed(seed)
    layers = []
    for n_in, n_out in [(1, 12), (12, 24), (24, 48)]:
        layers += [nn.Conv2d(n_in, n_out, 3, 2, 1, bias=False), nn.BatchNorm2d(n_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(48 * 25, 21)).to(device)


def scene_problem(model, device, split="test", rows=128):
    return Problem(model.eval(), SCENE_TASKS, *scenes(split, rows, device), (0.2, 1.0), {"bounds": PIXELS})


def cnn(device, seed, rho=0.0):
    losses = RobustLoss(SCENE_TASKS, rho=rho, bounds=PIXELS)
    return scene_problem(trained(scene_network(device, seed), losses, *scenes("train", 20_000, device), 500), device)


def resnet(device, seed):
    """The image recipe's pretrained ResNet-18 after 100 plain steps. Its loss is far more rugged than a small CNN's."""
    import images

    torch.manual_seed(seed)
    model = images.Classifier("resnet18.a1_in1k", pretrained=True).to(device)
    trained(model, RobustLoss(SCENE_TASKS, rho=0), *scenes("train", 20_000, device), 100)
    return Problem(model, SCENE_TASKS, *scenes("test", 24, device), (0.15, 0.5), {"bounds": PIXELS})


class Sentiment(nn.Module):
    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, x, attention_mask):
        return self.classifier(inputs_embeds=x, attention_mask=attention_mask).logits


def text_encoder(device, data, split="test", rows=48):
    """DistilBERT for SST-2, at its word embeddings, on short EmoBank sentences of clear valence."""
    import transformers
    from text import read_emobank

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(name).to(device)
    clear = [row for row in read_emobank(data) if row["split"] == split and abs(float(row["V"]) - 3) > 0.4]
    short = [row for row in clear if 6 <= len(tokenizer(row["text"]).input_ids) <= 14][:rows]
    tokens = tokenizer([row["text"] for row in short], padding=True, return_tensors="pt").to(device)
    x = classifier.get_input_embeddings()(tokens.input_ids).detach()
    y = [torch.tensor([int(float(row["V"]) > 3) for row in short], device=device)]
    tasks, others = [Task.classification("sentiment", 2)], {"attention_mask": tokens.attention_mask}
    return Problem(Sentiment(classifier).eval(), tasks, x, y, (0.1, 1.0), others=others)
