"""The default model for tables."""

from collections.abc import Collection, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mtrobust.tables.embedding import PiecewiseLinear
from mtrobust.tables.encoder import Encoder

__all__ = ["TableNetwork"]

_EMBEDDING_SIZE = 8
_MOST_EMBEDDED = 48  # columns, as they take most of a step's time
_DROPOUT = 0.1
_GATE_SPEED = 5  # a gate must be able to close within a short run


class TableNetwork(nn.Module):
    """A fixed linear model, plus a network that learns what it leaves.

    The network sees each feature, and embeddings of numbers, through gates. `start_network` must set it up.
    """

    relevance: Tensor  # of each feature, by which its gate starts
    linear_weight: Tensor  # over `linear_inputs`
    linear_bias: Tensor
    output_scale: Tensor  # the size of what the linear model leaves
    embedded: Tensor
    bent: Tensor
    bend_scales: Tensor  # for each bent column: its mean, its standard deviation, and its limits before those

    def __init__(self, encoder: Encoder, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.table_arguments = {"width": width, "depth": depth}  # stored with an export, for `load`
        self._encoder_json = encoder.to_json()  # unlike the encoder with its tasks, it can be sent to other ranks
        numbers, n_features, n_outputs = dict(enumerate(encoder.numbers)), encoder.n_features, encoder.n_outputs
        self._binned = {place: column for place, column in numbers.items() if column.edges}
        n_embedded = min(len(self._binned), _MOST_EMBEDDED)
        bends = {
            place: [column.mean, column.std, *column.scaled(np.array(column.limits)) * column.std + column.mean]
            for place, column in numbers.items()
            if column.bend
        }
        self.register_buffer("embedded", torch.zeros(n_embedded, dtype=torch.int64))
        self.register_buffer("bent", torch.tensor(list(bends), dtype=torch.int64))
        self.register_buffer("bend_scales", torch.tensor(list(bends.values()), dtype=torch.float32).view(-1, 4))
        self.register_buffer("relevance", torch.ones(n_features))
        self.register_buffer("linear_weight", torch.zeros(n_features + len(bends), n_outputs))
        self.register_buffer("linear_bias", torch.zeros(n_outputs))
        self.register_buffer("output_scale", torch.ones(n_outputs))

        n_bins = max((len(column.edges or ()) - 1 for column in self._binned.values()), default=0)
        self.embedding = PiecewiseLinear(n_embedded, n_bins, _EMBEDDING_SIZE) if n_embedded else None
        self.gates = nn.Parameter(torch.full((n_features,), 1 / _GATE_SPEED))
        sizes = [n_features + n_embedded * _EMBEDDING_SIZE, *[width] * depth]
        hidden = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(), nn.Dropout(_DROPOUT))]
        head = nn.Linear(sizes[-1], n_outputs)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        self.layers = nn.Sequential(*hidden, head)

    def focus(self, relevance: np.ndarray) -> None:
        """Open each feature's gate by its relevance, and embed the most relevant numbers."""
        self.relevance.copy_(torch.from_numpy(relevance))
        if self.embedding is not None:
            places = sorted(sorted(self._binned, key=lambda place: -relevance[place])[: len(self.embedded)])
            self.embedded.copy_(torch.tensor(places))
            columns = (self._binned[place] for place in places)
            self.embedding.set_edges([torch.from_numpy(column.scaled(np.array(column.edges))) for column in columns])

    def not_inherited(self, description: Mapping[str, Any]) -> Collection[str]:
        """What `init_from` must leave, of a run with that description. The buffers hold only for their own encoder."""
        is_same = "table" in description and Encoder.from_json(description["table"]).to_json() == self._encoder_json
        return () if is_same else dict(self.named_buffers()).keys()

    def forward(self, features: Tensor) -> Tensor:
        gates = _GATE_SPEED * self.gates * self.relevance
        inputs = features * gates
        if self.embedding is not None:
            embedded = self.embedding(features.index_select(1, self.embedded)) * gates[self.embedded, None]
            inputs = torch.cat([inputs, embedded.flatten(1)], dim=1)
        learned = self.layers(inputs)
        with torch.autocast(features.device.type, enabled=False):  # 16 bits could be more than all the noise
            linear_inputs = self.linear_inputs(features.to(self.linear_weight.dtype))
            return torch.addmm(self.linear_bias, linear_inputs, self.linear_weight) + self.output_scale * learned

    def linear_inputs(self, features: Tensor) -> Tensor:
        """The features, and each bent one made straight again, for a target that is linear in the user's units."""
        if not len(self.bent):
            return features
        mean, std, low, high = self.bend_scales.unbind(1)
        straight = (features.index_select(1, self.bent) * std + mean).clamp(low, high).sinh()
        return torch.cat([features, straight], dim=1)
