"""DeepSpeed ZeRO 1, 2 and 3."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state, safe_set_local_optimizer_state
from torch import Tensor, nn
from torch.optim import Optimizer

from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.base import Engine
from mtrobust.training.launch import Launch
from mtrobust.training.optimizers import elementwise_state

__all__ = ["ZeroEngine"]

_BUCKET_LIMIT = 500_000_000  # DeepSpeed's default, which it allocates however small the model


class ZeroEngine(Engine):
    shards_optimizer = True

    def __init__(self, model: nn.Module, launch: Launch, config: TrainConfig) -> None:
        super().__init__(model, launch, config)
        self.plugin = launch.accelerator.state.deepspeed_plugin
        self.asked: dict[str, Any] = self.plugin.deepspeed_config
        self.stage = self.asked["zero_optimization"].get("stage", 0)
        self.name, self.shards_parameters = f"DeepSpeed ZeRO {self.stage}", self.stage == 3
        if self.stage not in (1, 2, 3):
            raise InputError(f"the DeepSpeed stage must be 1, 2 or 3, found {self.stage}; without ZeRO, use DDP")
        if owned := [key for key in ("optimizer", "scheduler", "torch_autocast") if key in self.asked]:
            raise InputError(f"the trainer sets the {owned[0]} itself: remove it from the DeepSpeed config")
        if (clipping := self.asked.get("gradient_clipping", "auto")) not in ("auto", config.max_grad_norm):
            raise InputError(
                f"DeepSpeed's gradient_clipping is {clipping}, but max_grad_norm is {config.max_grad_norm}"
            )
        if any(parameter.dtype == torch.float64 for parameter in model.parameters()):
            raise InputError("DeepSpeed trains float32 parameters, found float64")
        if any(hasattr(parameter, "ds_id") for parameter in model.parameters()):
            raise InputError("the model is already partitioned: set zero3_init_flag to false")
        if config.accumulation is None and isinstance(steps := self.asked.get("gradient_accumulation_steps"), int):
            self.accumulation = steps
        for precision in ("bf16", "fp16"):
            if config.precision is None and self.asked.get(precision, {}).get("enabled") is True:
                self.precision = precision

    def require_usable(self, optimizer: Optimizer) -> None:
        super().require_usable(optimizer)
        if not all(group["params"] for group in optimizer.param_groups):
            raise InputError("under ZeRO, each of the optimiser's groups needs a parameter that is not frozen")
        self._elementwise = elementwise_state(optimizer) or set()

    def forget_gathered(self) -> None:
        if self.stage == 3:
            self.learner.empty_partition_cache()

    def _prepare(self) -> Any:
        self._make_contiguous()
        bucket = min(_BUCKET_LIMIT, sum(parameter.numel() for parameter in self.model.parameters()) + 1024)
        zero = {
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket // 4 * 4,
            **self.asked["zero_optimization"],
        }
        # Its 16-bit modes would cast weights that some passes need in float32; `Network` applies autocast instead.
        self.plugin.deepspeed_config = self.plugin.hf_ds_config.config = self.asked | {
            "zero_optimization": zero,
            "train_batch_size": self.accumulation * self.launch.n_ranks,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.config.max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": False},
            "fp16": {"enabled": False},
        }
        self.launch.accelerator.gradient_accumulation_steps = self.accumulation
        try:
            learner = self.launch.accelerator.prepare(self.network, self.optimizer)[0]
        finally:
            self.plugin.deepspeed_config = self.plugin.hf_ds_config.config = self.asked
        self._zero = learner.optimizer
        self._zero.check_grad_overflow = True  # stages 1 and 2 check only under fp16
        if self.stage == 3:
            groups, flats = self._zero.fp16_groups, self._zero.fp32_partitioned_groups_flat
        else:
            groups, flats = self._zero.bit16_groups, self._zero.single_partition_of_fp32_groups
        # The optimiser's state is that of these flat pieces.
        self._flat_of = {id(parameter): flat for group, flat in zip(groups, flats, strict=True) for parameter in group}
        return learner

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        self.learner.set_gradient_accumulation_boundary(last)
        if self.precision == "fp16":
            self.learner.optimizer.override_loss_scale(self.loss_scale.scale.item())
        yield

    def _backward(self, loss: Tensor) -> None:
        self.learner.backward(loss, scale_wrt_gas=False)

    def _step(self) -> Tensor:
        self.learner.step()
        return torch.tensor(self.learner.was_step_applied(), device=self.launch.device)

    def _whole_parameters(self, to_host: bool = False) -> Iterator[Tensor]:
        parameters = list(self._parameters.values())
        # One parameter at a time on the way to the host, as the whole model may not fit on the device.
        for group in [[parameter] for parameter in parameters] if to_host else [parameters]:
            with deepspeed.zero.GatheredParameters(group, enabled=self.stage == 3):
                copies = [parameter.detach().clone() for parameter in group]
            yield from map(self._kept, copies) if to_host else copies

    def _shard(self, parameter: Tensor) -> Tensor:
        return getattr(parameter, "ds_tensor", parameter).detach()

    def _like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        if self.stage < 3:
            return super()._like(parameter, whole)
        padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.launch.n_ranks))
        return padded.chunk(self.launch.n_ranks)[self.launch.rank].to(self.launch.device, copy=True)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        self._link()
        return super().optimizer_state()

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        # A piece's count of steps is the highest among its parameters, so that one comes last.
        for name, state in sorted(states.items(), key=lambda item: float(item[1].get("step", 0))):
            flat = self._flat_of[id(self._parameters[name])]
            own = self._zero.optimizer.state[flat]
            for key, value in state.items():
                if key not in self._elementwise:
                    own[key] = value.to(flat.device, copy=True) if isinstance(value, Tensor) else value
                elif key not in own:
                    own[key] = torch.zeros_like(flat)
            own |= self._step_count(state)
        self._link()
        super().load_optimizer_state(states)

    def _link(self) -> None:
        """Stages 1 and 2 reach the state through views, and left alone they make only the first group's."""
        if self.stage < 3:
            self._zero._hp_optimizer_states_linked = False
            self._zero._lazy_init_hp_params_optimizer_state()

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        if not parameter.requires_grad:
            return {}
        state = self._zero.optimizer.state.get(self._flat_of[id(parameter)], {})
        return {
            key: safe_get_full_optimizer_state(parameter, key) if key in self._elementwise else state[key]
            for key in sorted(state)
        }

    def _set_state(self, parameter: Tensor, state: Mapping[str, Any]) -> None:
        for key in state.keys() & self._elementwise:
            if self.stage < 3:
                safe_set_full_optimizer_state(parameter, state[key].to(self.launch.device), key)
            else:  # its setter for whole values fails where the ranks do not divide the parameter's size
                safe_set_local_optimizer_state(parameter, self._like(parameter, state[key]), key)
