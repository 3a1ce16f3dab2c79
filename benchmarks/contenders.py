"""Each function sets up one way to train a workload, and returns its step."""

from dataclasses import replace

import torch
from torch import nn

from mtrobust import UW, RobustLoss, Task
from mtrobust.robust.passes import automatic_chunk_size

RHO = 0.1
SEARCH_STEPS, PEER_SAMPLES = 3, 8
FAST = {"adversary": "shared", "search_steps": 1}


def stepping(workload, model, weighting, losses, others=()):
    optimizer = torch.optim.AdamW([*model.parameters(), *weighting.parameters(), *others], lr=1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        with workload.autocast():
            values = losses()
        weighting(values.float()).backward()
        optimizer.step()

    return step


def ours(workload, loss="squared", disjoint=False, **options):
    model, x, y = workload.build()
    tasks = workload.task_list("squared" if loss == "classes" else loss)
    if loss == "classes":
        tasks, y = [Task.classification(task.name, 2) for task in tasks], (y > 0).long()
        model = replace(workload, tasks=2 * workload.tasks).build()[0]
    if disjoint:  # each row has a label for one task
        owner = torch.arange(len(y), device=y.device)[:, None] % workload.tasks
        y = y.masked_fill(owner != torch.arange(workload.tasks, device=y.device), torch.nan)
    robust = RobustLoss(tasks, **{"rho": RHO, "n_samples": workload.samples} | options)
    step = stepping(workload, model, UW(workload.tasks).to(x.device), lambda: robust(model, x, y))
    step.robust = robust
    return step


def plain(workload):
    model, x, y = workload.build()
    return stepping(workload, model, UW(workload.tasks).to(x.device), lambda: (model(x) - y).square().mean(0))


def floor(workload):
    """The model's passes in our step and nothing else: the search, the samples, the learning."""
    model, x, _ = workload.build()
    points, chunk = x.repeat(workload.tasks, 1), automatic_chunk_size(x.device, workload.features)
    scored = points.repeat(workload.samples or 1, 1)

    def chunks(tensor):
        return tensor.tensor_split(-(-len(tensor) // chunk))

    def losses():
        model.eval()
        for part in chunks(x):
            start = part.clone().requires_grad_()
            for output in model(start).unbind(1):
                torch.autograd.grad(output.sum(), start, retain_graph=True)
        for part in chunks(points) * (SEARCH_STEPS - 1):
            start = part.clone().requires_grad_()
            torch.autograd.grad(model(start).sum(), start)
        with torch.no_grad():
            for part in [*chunks(points), *chunks(scored)]:
                model(part)
        return model.train()(points).square().mean(0)

    return stepping(workload, model, UW(workload.tasks).to(x.device), losses)


class Head(nn.Module):
    def __init__(self, model, task):
        super().__init__()
        self.model, self.task, self.most_points = model, task, 0

    def forward(self, x):
        self.most_points = max(self.most_points, len(x))
        return self.model(x)[:, self.task : self.task + 1]


def peer_loss(head, x, y, samples, rho=RHO):
    """skwdro at our noise scale and ε = 0.1 ρ/d, with importance sampling. Its seed=None raises a TypeError."""
    from skwdro.torch import robustify

    d = x.shape[1]
    options = {"epsilon": 0.1 * rho / d, "sigma": rho / d**0.5, "imp_samp": True, "adapt": None, "seed": 0}
    loss = robustify(nn.MSELoss(reduction="none"), head, torch.tensor(rho), x, y, True, "t-NC-2-2", samples, **options)
    loss.lam.data.fill_(1 / rho)  # near the optimum; from its own start the shifts are absurd
    return loss.to(x.device)


def peer(workload):
    from torchjd.scalarization import UW as TheirUW

    model, x, y = workload.build()
    samples = workload.samples or PEER_SAMPLES
    heads, targets = [Head(model, task) for task in range(workload.tasks)], y.split(1, dim=1)
    losses = [peer_loss(head, x, target, samples) for head, target in zip(heads, targets, strict=True)]

    def robust_losses():
        values = [loss(x, target, reset_sampler=True) for loss, target in zip(losses, targets, strict=True)]
        assert all(head.most_points == workload.rows * samples for head in heads), "the peer did not sample"
        return torch.stack(values)

    return stepping(workload, model, TheirUW(workload.tasks).to(x.device), robust_losses, [loss.lam for loss in losses])
