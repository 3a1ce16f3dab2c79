"""The Wasserstein-robust loss."""

from mtrobust.robust.costs import Cost, HalfSphereCost, NormCost
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.samplers import Sampler
from mtrobust.robust.specs import parse_cost

__all__ = ["Cost", "HalfSphereCost", "NormCost", "RobustLoss", "Sampler", "parse_cost"]
