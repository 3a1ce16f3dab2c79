"""DeepSpeed ZeRO 1, 2 and 3."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mtrobust.core.batch import slices
from mtrobust.core.pieces import Local, fill, map_stored, whole_of
from mtrobust.errors import InputError
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines import zero_internals
from mtrobust.training.engines.base import Engine
from mtrobust.training.engines.blocks import find_blocks
from mtrobust.training.launch import Launch
from mtrobust.training.optimizers import elementwise_state

__all__ = ["ZeroEngine"]

_BUCKET_LIMIT = 500_000_000  # DeepSpeed's default, which it allocates however small the model
_BUCKETS_IF_TIGHT = 64
_KEPT_WHOLE = 10_000  # the most values of a parameter, such as a bias, that is not worth gathering each time
_GATHERED_TOGETHER = 32  # parameters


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
        for offload in ("offload_optimizer", "offload_param"):
            if self.asked["zero_optimization"].get(offload, {}).get("device") == "nvme":
                raise InputError(f"the trainer cannot save what {offload} keeps on NVMe: offload to the CPU")
        for parameter in filter(zero_internals.is_partitioned, model.parameters()):
            if self.stage != 3:
                raise InputError(f"a model that was built under zero.Init needs stage 3, found {self.stage}")
            zero_internals.show_shape(parameter)
        steps = self.asked.get("gradient_accumulation_steps")
        if isinstance(steps, int) and not (config.accumulation or launch.accumulation):
            self.accumulation = steps
        for precision in ("bf16", "fp16"):
            if self.asked.get(precision, {}).get("enabled") is True:
                self.launched_precision = precision

    def require_usable(self, optimizer: Optimizer) -> None:
        super().require_usable(optimizer)
        if not all(group["params"] for group in optimizer.param_groups):
            raise InputError("under ZeRO, each of the optimiser's groups needs a parameter that is not frozen")
        self._elementwise = elementwise_state(optimizer) or set()

    @contextmanager
    def scorer(self) -> Iterator[nn.Module]:
        with super().scorer() as scorer, nullcontext() if self._replica is None else zero_internals.plain_linear():
            yield scorer

    def after_writing(self) -> None:
        self._zero.refresh_fp32_params()
        if self.stage == 3:
            self.learner.empty_partition_cache()

    def _prepare(self) -> Any:
        config = self._deepspeed_config()
        self._block_parameters = [p for block in find_blocks(self.model) for p in block.parameters()]
        if self.stage == 3:
            offload = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
            placing = {"zero_optimization": offload, "train_micro_batch_size_per_gpu": 1}
            place = partial(self._place, broadcast=False)
            zero_internals.partition(self.model.parameters(), place, self._dtype_for, placing)
        else:
            for parameter in self.model.parameters():
                self._place(parameter, broadcast=False)  # DeepSpeed does that
        self.plugin.deepspeed_config = self.plugin.hf_ds_config.config = config
        self.launch.accelerator.gradient_accumulation_steps = self.accumulation
        try:
            learner = self.launch.accelerator.prepare(self.network, self.optimizer)[0]
        finally:
            self.plugin.deepspeed_config = self.plugin.hf_ds_config.config = self.asked
        self._zero = learner.optimizer
        zero_internals.skip_overflows(self._zero)
        self._fragments = zero_internals.fragments(self._zero, self.stage, self.launch.rank)
        self._gather_dtype: torch.dtype | None = None
        if self.stage == 3:
            self.network.register_forward_pre_hook(self._before_pass, prepend=True)
        return learner

    def _deepspeed_config(self) -> dict[str, Any]:
        size = sum(parameter.numel() for parameter in self.model.parameters()) + 1024
        zero = {"reduce_bucket_size": min(_BUCKET_LIMIT, size)}
        if self.gathers_each_pass:
            # Memory is tight, and by default a model of up to a billion parameters stays whole after a forward pass.
            bucket = min(_BUCKET_LIMIT, size // _BUCKETS_IF_TIGHT)
            zero = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size", "sub_group_size"), bucket)
            zero["stage3_max_live_parameters"] = 4 * bucket
            zero["stage3_max_reuse_distance"] = 0
            zero["stage3_param_persistence_threshold"] = _KEPT_WHOLE
        zero["allgather_bucket_size"] = zero["reduce_bucket_size"] // 4 * 4
        # Its 16-bit modes would cast weights that some passes need in float32; `Network` applies autocast instead.
        return self.asked | {
            "zero_optimization": zero | self.asked["zero_optimization"],
            "train_batch_size": self.accumulation * self.launch.n_ranks,
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.accumulation,
            "gradient_clipping": self.config.max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": False},
            "fp16": {"enabled": False},
        }

    def _before_pass(self, *_: Any) -> None:
        if (dtype := self.network.sharded_pass_dtype()) != self._gather_dtype:
            self.learner.empty_partition_cache()
            zero_internals.gather_in(self._block_parameters, dtype)
            self._gather_dtype = dtype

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

    def _whole_parameters(self) -> Iterator[Tensor]:
        parameters = list(self._parameters.values())
        for group in slices(len(parameters), _GATHERED_TOGETHER):
            with deepspeed.zero.GatheredParameters(parameters[group]):
                copies = [parameter.detach().clone() for parameter in parameters[group]]
            yield from copies

    def _local(self, tensor: Tensor) -> Local:
        return zero_internals.piece_of(tensor, self.launch.rank) if self.stage == 3 else tensor.detach()

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        # A flat tensor's count of steps is the highest among its parameters, so that one comes last.
        super().load_optimizer_state(dict(sorted(states.items(), key=lambda item: float(item[1].get("step", 0)))))

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        if (fragment := self._fragments.get(id(parameter))) is None:
            return {}
        state = self._zero.optimizer.state.get(fragment.flat, {})
        return {key: fragment.of(state[key]) if key in self._elementwise else state[key] for key in sorted(state)}

    def _set_state(self, parameter: Tensor, state: Mapping[str, Any]) -> None:
        fragment = self._fragments[id(parameter)]
        own = self._zero.optimizer.state[fragment.flat]
        for key, value in state.items():
            if key not in self._elementwise:
                own[key] = map_stored(lambda stored: whole_of(stored).to(fragment.flat.device, copy=True), value)
                continue
            if key not in own:
                own[key] = torch.zeros_like(fragment.flat)
            fill(fragment.of(own[key]), value)
        own |= self._step_count(state)
