"""DeepSpeed ZeRO 1, 2 and 3."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_optimizer_state, safe_set_full_optimizer_state, safe_set_local_optimizer_state
from torch import Tensor, nn

from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.base import MOMENTS, Engine
from mtrobust.training.launch import Launch

__all__ = ["ZeroEngine"]

_BUCKET_LIMIT = 500_000_000  # DeepSpeed's default, which it allocates however small the model


class ZeroEngine(Engine):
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

    def start(self) -> None:
        super().start()
        zero = self.learner.optimizer
        zero.check_grad_overflow = True  # stages 1 and 2 check only under fp16
        # ZeRO's getters and setters need Adam's flat state. Left to the first step, it links only the first group's.
        self._steps = []
        for flat in zero.fp32_partitioned_groups_flat if self.stage == 3 else zero.single_partition_of_fp32_groups:
            self._steps.append(flat.new_zeros(()))
            self.optimizer.state[flat] = {"step": self._steps[-1], **{key: torch.zeros_like(flat) for key in MOMENTS}}
        if self.stage < 3:
            zero._lazy_init_hp_params_optimizer_state()

    def _prepare(self) -> Any:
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
            "bf16": {"enabled": False},
            "fp16": {"enabled": False},
        }
        self.launch.accelerator.gradient_accumulation_steps = self.accumulation
        try:
            return self.launch.accelerator.prepare(self.network, self.optimizer)[0]
        finally:
            self.plugin.deepspeed_config = self.plugin.hf_ds_config.config = self.asked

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
        # One parameter at a time on the way to the host, as the whole model may not fit on the device.
        for group in [[parameter] for parameter in self._parameters] if to_host else [self._parameters]:
            with deepspeed.zero.GatheredParameters(group, enabled=self.stage == 3):
                copies = [parameter.detach().clone() for parameter in group]
            yield from map(self._kept, copies) if to_host else copies

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        if not parameter.requires_grad:
            return {}
        return {"step": self._steps[0], **{key: safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}}

    def _set_moments(self, parameter: Tensor, moments: dict[str, Tensor]) -> None:
        for step in self._steps:
            step.clamp_(min=moments["step"].item())
        for key in MOMENTS:
            whole = moments[key].to(self.launch.device)
            if self.stage < 3:
                safe_set_full_optimizer_state(parameter, whole, key)
                continue
            # Stage 3's setter for whole values fails where the ranks do not divide the parameter's size.
            padded = nn.functional.pad(whole.flatten(), (0, -whole.numel() % self.launch.n_ranks))
            safe_set_local_optimizer_state(parameter, padded.chunk(self.launch.n_ranks)[self.launch.rank], key)
