"""The Wasserstein-robust loss."""

from mtrobust.robust.costs import Cost, HalfSphereCost, NormCost, parse_cost
from mtrobust.robust.loss import RobustLoss
from mtrobust.robust.mahalanobis import MahalanobisCost
from mtrobust.robust.samplers import Sampler

__all__ = ["Cost", "HalfSphereCost", "MahalanobisCost", "NormCost", "RobustLoss", "Sampler", "parse_cost"]
