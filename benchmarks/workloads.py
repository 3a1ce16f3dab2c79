"""The models and data that are timed. All take flat rows and have one output a task, as the peer needs."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from mtrobust import MLP, Task


class Residual(nn.Module):
    def __init__(self, n_in, n_out, stride):
        super().__init__()
        self.body = nn.Sequential(*convolution(n_in, n_out, 3, stride), nn.ReLU(), *convolution(n_out, n_out, 3, 1))
        self.skip = nn.Sequential(*convolution(n_in, n_out, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.skip(x)).relu()


def convolution(n_in, n_out, size, stride):
    return nn.Conv2d(n_in, n_out, size, stride, size // 2, bias=False), nn.BatchNorm2d(n_out)


def resnet18(n_tasks):
    stem = [nn.Unflatten(1, (3, 32, 32)), *convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    stages = [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]
    blocks = [block for stage in stages for block in (Residual(*stage), Residual(stage[1], stage[1], 1))]
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, n_tasks))


def transformer(n_tasks):
    layers = [nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Unflatten(1, (16, 32)), nn.Linear(32, 128), *layers, nn.Flatten(), nn.Linear(2048, n_tasks))


class Pooled(nn.Module):
    """A Hugging Face backbone at its default size, untrained, with a linear head."""

    def __init__(self, family, input_name, shape, width, n_tasks):
        super().__init__()
        import transformers

        self.backbone = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family))
        self.input_name, self.shape, self.head = input_name, shape, nn.Linear(width, n_tasks)

    def forward(self, x):
        return self.head(self.backbone(**{self.input_name: x.unflatten(1, self.shape)}).pooler_output.flatten(1))


MODELS = {  # features, and how to build it for some number of tasks
    "small MLP": (20, lambda n_tasks: MLP(20, n_tasks, width=64, depth=2)),
    "wide MLP": (256, lambda n_tasks: MLP(256, n_tasks, width=1024, depth=3)),
    "ResNet-18": (3 * 32 * 32, resnet18),
    "transformer": (16 * 32, transformer),
    "ResNet-50": (3 * 224 * 224, partial(Pooled, "resnet", "pixel_values", (3, 224, 224), 2048)),
    "ViT-B": (3 * 224 * 224, partial(Pooled, "vit", "pixel_values", (3, 224, 224), 768)),
    "BERT-base": (128 * 768, partial(Pooled, "bert", "inputs_embeds", (128, 768), 768)),
}


@dataclass(frozen=True)
class Workload:
    model: str
    rows: int
    tasks: int = 3
    samples: int | None = None  # None is our default, and 8 for the peer
    device: str = "cpu"
    bf16: bool = True

    def __str__(self):
        details = [f"{self.tasks} tasks"] * (self.tasks != 3) + [f"{self.samples} samples"] * bool(self.samples)
        return ", ".join([self.model, f"{self.rows} rows", *details, *["float32"] * (not self.bf16)])

    def autocast(self):
        return torch.autocast(self.device, torch.bfloat16, enabled=self.bf16)

    @property
    def features(self):
        return MODELS[self.model][0]

    def build(self, rows=None):
        torch.manual_seed(0)
        with torch.device(self.device):
            model = MODELS[self.model][1](self.tasks)
            x, y = torch.randn(rows or self.rows, self.features), torch.randn(rows or self.rows, self.tasks)
        with torch.no_grad():
            for _ in range(20 * any(isinstance(module, nn.BatchNorm2d) for module in model.modules())):
                model(x[:16])  # so that eval mode has running statistics, as it has after the first steps
        return model, x, y

    def task_list(self, loss="squared"):
        return [Task.regression(f"y{index}", loss=loss) for index in range(self.tasks)]
