"""The shift that a cost was learned from: which features moved, how far, and what the model loses along it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mtrobust.evaluation.metrics import Metrics
from mtrobust.robust.mahalanobis import SeenShift

__all__ = ["describe_shift"]

_MOST_FEATURES = 12
_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_WORTH_SHOWING = 0.05  # standard deviations


def describe_shift(seen: SeenShift, metrics_at: Callable[[Tensor], Metrics]) -> dict[str, Any]:
    """As JSON, with sizes in the training rows' standard deviations. `metrics_at` adds an offset to every row."""
    std = torch.where(seen.std > 0, seen.std, seen.shifted_std).clamp(min=1e-30)
    mean, spread, guarded = seen.mean / std, seen.shifted_std / std, seen.guarded / std
    size = torch.maximum(torch.hypot(mean, spread - (seen.std > 0).double()), guarded)
    farthest = [place for place in size.argsort(descending=True, stable=True).tolist() if size[place] > _WORTH_SHOWING]
    features = [
        {
            "name": seen.names[place] if seen.names else f"feature {place}",
            "mean": float(mean[place]),
            "spread": float(spread[place]),
            "guarded": float(guarded[place]),
            "tasks": metrics_at(torch.where(torch.arange(len(mean)) == place, seen.mean, 0)),
        }
        for place in farthest[:_MOST_FEATURES]
    ]
    curve = [{"share": share, "tasks": metrics_at(share * seen.mean)} for share in _SHARES]
    return {"features": features, "n_moved": len(farthest), "curve": curve}
