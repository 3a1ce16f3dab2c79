"""Real architectures, just large enough to be sharded by block, for one process and for `accelerate launch`."""

from contextlib import nullcontext

import peft
import torch
import transformers
from scenarios import outcome_of, quiet_config, run_all
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import mtrobust
from mtrobust import Callback, Task, Trainer
from mtrobust.core.memory import MemoryMeter

SIZES = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2}
ENCODER = SIZES | {"intermediate_size": 256, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
WORDS, LENGTH = 51, 6
POOLED = [Task.classification("kind", 3), Task.regression("level")]


class Headed(nn.Module):
    """Its width does not divide by 2 ranks, and on one of them the last bias has no values."""

    def __init__(self, body, width=128):
        super().__init__()
        self.body, self.kind, self.level = body, nn.Linear(width, 3), nn.Linear(width, 1)

    def forward(self, x):
        features = self.body(x)
        if not isinstance(features, torch.Tensor):
            features = features.pooler_output.flatten(1)
        features = features.mean(1) if features.dim() == 3 else features
        return self.kind(features), self.level(features)


class Writer(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.level = body, nn.Linear(WORDS, 1)

    def forward(self, x):
        logits = self.body(x).logits  # with its cache of keys and values, as by default
        return logits, self.level(logits.mean(1))


def gpt2():
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=WORDS, n_positions=16, bos_token_id=0, eos_token_id=0, **rates, **SIZES)
    return transformers.GPT2LMHeadModel(config)


def lora(base, dtype="float32"):
    body = transformers.GPT2LMHeadModel.from_pretrained(base, dtype=dtype)
    return Writer(peft.get_peft_model(body, peft.LoraConfig(r=2, fan_in_fan_out=True, lora_alpha=2)))


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[96, 128], depths=[3, 2], layer_type="basic")
    return Headed(transformers.ResNetModel(config))


def timm_vit():
    import timm

    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 128, "depth": 4, "num_heads": 2}
    return Headed(timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes))


def attention():
    layer = nn.TransformerEncoderLayer(128, 2, 256, dropout=0.0, activation="gelu", batch_first=True)
    # The wide layer is a block of its own, whose output is a view that is then changed in place.
    stem = nn.Embedding(WORDS, 512), nn.Linear(512, 128), nn.SiLU(inplace=True)
    return Headed(nn.Sequential(*stem, nn.TransformerEncoder(layer, 4)))


MODELS = {
    "bert": lambda: Headed(transformers.BertModel(transformers.BertConfig(vocab_size=WORDS, **ENCODER))),
    "gpt2": lambda: Writer(gpt2()),
    "vit": lambda: Headed(transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **ENCODER))),
    "resnet": resnet,
    "timm": timm_vit,
    "attention": attention,
    "lora": lora,
}


def rows_for(model):
    generator = torch.Generator().manual_seed(0)
    if embedding_of(model) is None:
        x = torch.randn(12, 3, 16, 16, generator=generator)
    else:
        x = torch.randint(WORDS, (12, LENGTH), generator=generator)
    first = x if isinstance(model, Writer) else torch.arange(12) % 3
    return torch.utils.data.TensorDataset(x, first, torch.randn(12, generator=generator))


def embedding_of(model):
    return next((name for name, module in model.named_modules() if isinstance(module, nn.Embedding)), None)


def size_of(model):
    return sum(getattr(parameter, "ds_numel", parameter.numel()) for parameter in model.parameters())


def is_whole(parameter):
    return parameter.numel() > 0 and not isinstance(parameter, DTensor)


class Watcher(Callback):
    """Looks at the weights from within the model's passes."""

    def __init__(self):
        self.most_whole, self.n_layer_calls, self.rounded, self.start = 0, 0, set(), None

    def on_start(self, trainer):
        self.model = trainer.model
        if trainer.launch.n_ranks == 1:
            self.start = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        for module in self.model.modules():
            if not list(module.children()):
                module.register_forward_pre_hook(self.look)

    def look(self, module, _):
        self.n_layer_calls += 1
        whole = sum(parameter.numel() for parameter in self.model.parameters() if is_whole(parameter))
        self.most_whole = max(self.most_whole, whole / size_of(self.model))
        weight = getattr(module, "weight", None)
        if weight is not None and weight.numel() >= 2**16 and weight.dtype == torch.float32:
            self.rounded.add((torch.is_autocast_enabled("cpu"), torch.equal(weight, weight.bfloat16().float())))


def building(how):
    if how == "zero.Init":
        import deepspeed

        mtrobust.join_launch()
        return deepspeed.zero.Init(dtype=torch.float32)
    return torch.device("meta") if how == "meta" else nullcontext()


def run_architecture(
    output, name, arguments=(), how=None, weights=None, batch_norm=False, saves=False, meters=False, **settings
):
    torch.manual_seed(mtrobust.join_launch().rank)  # rank 0's weights must win
    with building(how):
        model = MODELS[name](*arguments)
    tasks = [Task.next_token("text", WORDS), POOLED[1]] if isinstance(model, Writer) else POOLED
    # With a third point, float32's rounding would choose between two that nearly tie.
    config = quiet_config(output, **{"steps": 3, "batch_size": 4, "search_steps": 2, "eval_batches": 1} | settings)
    watcher = Watcher()
    trainer = Trainer(
        model,
        tasks,
        config,
        weights=weights,
        perturb=embedding_of(model),
        # Adam would magnify the rounding of gradients that are really 0, such as a key bias's.
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        callbacks=[watcher],
    )
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train(batch_norm)  # its statistics depend on the layout
    with MemoryMeter() if meters else nullcontext() as meter:
        result = trainer.fit(rows_for(model), rows_for(model))
    if saves:
        trainer.save_pretrained(config.output / "own", model.body)
    held = [p.to_local() if isinstance(p, DTensor) else getattr(p, "ds_tensor", p) for p in model.parameters()]
    return outcome_of(trainer, result) | {
        "units": [name for name, module in model.named_modules() if isinstance(module, FSDPModule)],
        "held": sum(part.numel() for part in held) / size_of(model),
        "narrow": sum(part.numel() for part in held if part.itemsize == 2) / sum(part.numel() for part in held),
        "start": watcher.start,
        "peak": meter and meter.peak,
        "most whole": watcher.most_whole,
        "layer calls": watcher.n_layer_calls,
        "rounded": sorted(watcher.rounded),
    }


if __name__ == "__main__":
    run_all(run_architecture)
