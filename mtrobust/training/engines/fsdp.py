"""FSDP2."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy
from torch.distributed.tensor import DTensor, distribute_tensor

from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.base import Engine
from mtrobust.training.launch import Launch

__all__ = ["FsdpEngine"]


class FsdpEngine(Engine):
    shards_parameters = shards_optimizer = True

    def __init__(self, model: nn.Module, launch: Launch, config: TrainConfig) -> None:
        super().__init__(model, launch, config)
        self.name = "FSDP2"
        plugin = launch.accelerator.state.fsdp_plugin
        if plugin.fsdp_version != 2:
            raise InputError(f"the trainer needs fsdp_version 2, found {plugin.fsdp_version}")
        if isinstance(plugin.cpu_offload, CPUOffloadPolicy):
            raise InputError("the trainer does not offload FSDP2's parameters: set fsdp_offload_params to false")
        if launch.accelerator.parallelism_config is not None:
            raise InputError(
                "the trainer lays out the ranks itself: remove parallelism_config, and use sample_parallel"
            )
        plugin.mixed_precision_policy = MixedPrecisionPolicy()
        plugin.cpu_ram_efficient_loading = False  # every rank already holds the weights

    @contextmanager
    def scorer(self) -> Iterator[nn.Module]:
        with super().scorer() as scorer:
            yield scorer
        if self._replica is None:
            # A forward pass with no backward leaves the root's parameters gathered, and stale after the next step.
            self.forget_gathered()

    def forget_gathered(self) -> None:
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _prepare(self) -> Any:
        self._make_contiguous()
        state = self.launch.accelerator.state
        asked = state.fsdp_plugin
        plugin = state.fsdp_plugin = copy.copy(asked)  # preparing writes this model's classes into it
        is_by_size = getattr(asked.auto_wrap_policy, "func", asked.auto_wrap_policy) is size_based_auto_wrap_policy
        if is_by_size and getattr(self.network, "_no_split_modules", None):
            # By size, a Hugging Face model's list of blocks would be wrapped, and its tied weights parted.
            plugin.auto_wrap_policy = transformer_auto_wrap_policy
        try:
            return self.launch.accelerator.prepare(self.network, self.optimizer)[0]
        finally:
            state.fsdp_plugin = asked

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        yield  # reduce each time: holding whole gradients until the last micro-batch would undo the sharding

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _shard(self, parameter: Tensor) -> Tensor:
        tensor = parameter.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def _like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if not isinstance(parameter, DTensor):
            return super()._like(parameter, whole)
        whole = whole.to(self.launch.device, copy=True, memory_format=torch.contiguous_format)
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
