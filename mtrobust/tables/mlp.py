"""A plain multi-layer perceptron."""

from itertools import pairwise

from torch import nn

__all__ = ["MLP"]


class MLP(nn.Sequential):
    """`depth` hidden layers of `width` units. SiLU is smooth, so the input gradient tells where the loss rises."""

    def __init__(self, n_inputs: int, n_outputs: int, width: int = 128, depth: int = 2) -> None:
        sizes = [n_inputs, *[width] * depth]
        hidden = (layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU()))
        super().__init__(*hidden, nn.Linear(sizes[-1], n_outputs))
        if type(self) is MLP:  # stored with an export, so that `load` can rebuild it; it could not a subclass
            self.mlp_arguments = {"n_inputs": n_inputs, "n_outputs": n_outputs, "width": width, "depth": depth}
