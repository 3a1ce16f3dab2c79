"""The text, dense and language-model recipes at ρ = 0, as one would write them in PyTorch alone."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, PolynomialLR


def text_losses(model, batch):
    outputs = model(batch["input_ids"], batch["attention_mask"])
    if "labels" not in batch:
        return {name: F.mse_loss(outputs[name][:, 0], batch[name]) for name in ("valence", "arousal", "dominance")}
    return {
        "genre": F.cross_entropy(outputs["genre"], batch["genre"]),
        "capitals": F.cross_entropy(outputs["capitals"].flatten(0, 1), batch["labels"].flatten()),
    }


def dense_losses(model, batch):
    pixels, labels, offsets = batch
    logits, predicted = model(pixels).split([11, 2], dim=1)
    known = ~offsets.isnan()
    return {
        "segmentation": F.cross_entropy(logits, labels, ignore_index=255),
        "offset": F.mse_loss(predicted[known], offsets[known]),
    }


def language_losses(model, batch):
    outputs = model(batch["input_ids"], batch["attention_mask"])
    logits = outputs["text"].logits
    return {
        "text": model.language.loss_function(logits, batch["labels"], vocab_size=logits.shape[-1]),
        "valence": F.mse_loss(outputs["valence"][:, 0], batch["valence"]),
    }


def warm_then_cosine(steps):
    warm = round(0.03 * steps)
    return lambda step: (
        (step + 1) / warm if step < warm else (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2
    )


def adamw(model, rate, steps):
    matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == is_matrix] for is_matrix in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], rate, fused=True)
    return optimizer, LambdaLR(optimizer, warm_then_cosine(steps))


def sgd(model, rate, steps):
    groups = [{"params": model.backbone.parameters()}, {"params": model.heads.parameters(), "lr": 4 * rate}]
    optimizer = torch.optim.SGD(groups, rate, momentum=0.9, weight_decay=1e-4)
    return optimizer, PolynomialLR(optimizer, steps, power=0.9)


LOOPS = {"text": (text_losses, adamw), "dense": (dense_losses, sgd), "language_model": (language_losses, adamw)}


def plain_steps(recipe, model, batches, task_names, config):
    """Yields the log-variances after each step."""
    losses_of, optimise = LOOPS[recipe]
    optimizer, scheduler = optimise(model, config.learning_rate, config.steps)
    log_vars = {name: torch.zeros((), requires_grad=True) for name in task_names}
    uw_optimizer = torch.optim.Adam(log_vars.values(), 0.02)
    uw_scheduler = LambdaLR(uw_optimizer, warm_then_cosine(config.steps))
    # A head whose task has no label in the batch gets a gradient of 0, and not none.
    heads = list(model.heads.parameters()) if recipe == "text" else []
    model.train()
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=config.precision == "bf16"):
            losses = losses_of(model, batch)
        sum(loss * (-log_vars[name]).exp() / 2 + log_vars[name] / 2 for name, loss in losses.items()).backward()
        for head in heads:
            head.grad = torch.zeros_like(head) if head.grad is None else head.grad
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for each in (optimizer, uw_optimizer, scheduler, uw_scheduler):
            each.step()
        optimizer.zero_grad()
        uw_optimizer.zero_grad()
        yield torch.stack(list(log_vars.values())).detach()
