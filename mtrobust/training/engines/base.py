"""The engine for one process and for DDP, and what the sharded engines build on."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from mtrobust.core.precision import autocast
from mtrobust.errors import require_choice
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.loss_scale import LossScale
from mtrobust.training.engines.network import Network, Replica
from mtrobust.training.launch import Launch

__all__ = ["MOMENTS", "Engine"]

MOMENTS = ("exp_avg", "exp_avg_sq")
_AUTOCAST = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GATHER_SHARE = 0.2  # of a rank's memory that a whole copy of the model may take


class Engine:
    """Owns the model's forward, backward and AdamW step. Parameters stay float32 or wider under every engine."""

    shards_parameters = False

    def __init__(self, model: nn.Module, launch: Launch, config: TrainConfig) -> None:
        # A compiled model learns through its wrapper, whose name stays out of what is stored.
        self._as_given, self.model = model, getattr(model, "_orig_mod", model)
        self.launch, self.config = launch, config
        self.name = "DDP" if launch.n_ranks > 1 else "one process"
        self.accumulation: int = config.accumulation or launch.accelerator.gradient_accumulation_steps
        self.precision: str = config.precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
        require_choice("precision", self.precision, tuple(_AUTOCAST))
        self.loss_scale = LossScale().to(launch.device)
        self.learning_rate = torch.zeros((), device=launch.device)  # a tensor, so that no graph holds its value

    def start(self) -> None:
        """Wrap the model, with rank 0's weights, and make its optimiser."""
        self._broadcast([*self.model.parameters(), *self.model.buffers()], together=False)
        # Engines rename and replace parameters, but keep their order.
        self._names = [name for name, _ in self.model.named_parameters()]
        order = {id(tensor): index for index, tensor in enumerate([*self.model.parameters(), *self.model.buffers()])}
        self._state_index = {name: order[id(t)] for name, t in self.model.state_dict(keep_vars=True).items()}
        self._replica = Replica(self.model, self.launch.device) if self._gathers_once() else None
        self.network = Network(self._as_given, self.launch.device.type, _AUTOCAST[self.precision])
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        groups = [
            {"params": [p for p in trained if p.dim() > 1], "weight_decay": self.config.weight_decay},
            {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)
        self.learner: Any = self._prepare()
        for group in self.optimizer.param_groups:  # only now, as preparing may copy them
            group["lr"] = self.learning_rate
        self._parameters = list(self.model.parameters())
        self._has_buffers = any(True for _ in self.model.buffers())

    def scorer(self) -> AbstractContextManager[nn.Module]:
        """The model for passes that do not learn: outside the engine's gradient hooks, and without autocast."""
        if self._replica is not None:
            return self._replica.filled(self._whole_parameters(), self.model.buffers())
        return self.network.without_autocast()

    def autocast(self) -> AbstractContextManager[Any]:
        """Training's precision, for a `scorer`."""
        return autocast(self.launch.device.type, _AUTOCAST[self.precision])

    def learn(self, losses: Sequence[Callable[[], Tensor]]) -> Tensor:
        """One step on the sum of `losses` over micro-batches and ranks. Returns whether it was finite, and so applied.

        A step that is not applied leaves the weights, the optimiser and BatchNorm's statistics as they were.
        """
        before = [buffer.clone() for buffer in self.model.buffers()] if self._has_buffers else []
        for index, compute in enumerate(losses):
            with self._micro_batch(last=index == len(losses) - 1):
                loss = compute()
                # Engines average over ranks. The NaN of a non-finite loss reaches every rank with the gradient.
                self._backward(loss * (0 * loss.detach() + self.launch.n_ranks))
        applied = self._step()
        if self.precision == "fp16":
            self.loss_scale.update(applied)
        if self._has_buffers:
            buffers = list(self.model.buffers())
            for buffer, old in zip(buffers, before, strict=True):
                torch.where(applied, buffer, old, out=buffer)
            self._broadcast(buffers, together=True)
        return applied

    def model_state(self) -> dict[str, Tensor]:
        """The plain model's state dict, on rank 0. All ranks must call this."""
        tensors = [self._kept(tensor) for tensor in (*self._whole_parameters(to_host=True), *self.model.buffers())]
        return {name: tensors[index] for name, index in self._state_index.items()}

    def optimizer_state(self) -> dict[str, Tensor]:
        """AdamW's whole state by parameter name, on rank 0, the same for every engine. All ranks must call this."""
        return {
            f"{name}/{key}": self._kept(value)
            for name, parameter in zip(self._names, self._parameters, strict=True)
            for key, value in self._moments(parameter).items()
        }

    def load_optimizer_state(self, state: Mapping[str, Tensor]) -> None:
        for name, parameter in zip(self._names, self._parameters, strict=True):
            if f"{name}/step" in state:
                self._set_moments(parameter, {key: state[f"{name}/{key}"] for key in ("step", *MOMENTS)})

    def _prepare(self) -> Any:
        return self.launch.accelerator.prepare_model(self.network)

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        with nullcontext() if last else self.launch.accelerator.no_sync(self.learner):
            yield

    def _backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale.scale if self.precision == "fp16" else loss).backward()

    def _step(self) -> Tensor:
        norm = self._whole(nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])).float()
        applied = norm.isfinite().to(self.launch.device)
        divisor = self.loss_scale.scale if self.precision == "fp16" else torch.ones_like(self.loss_scale.scale)
        if self.config.max_grad_norm:
            divisor = torch.maximum(divisor, (norm + 1e-6 * divisor) / self.config.max_grad_norm)
        # Fused AdamW's contract with loss scalers: it unscales, clips and skips without the host ever looking.
        vars(self.optimizer).update(grad_scale=divisor, found_inf=(~applied).float())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return applied

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _whole_parameters(self, to_host: bool = False) -> Iterator[Tensor]:
        for parameter in self._parameters:
            whole = self._whole(parameter.detach())
            yield self._kept(whole) if to_host else whole

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        return {key: self._whole(value) for key, value in self.optimizer.state.get(parameter, {}).items()}

    def _set_moments(self, parameter: Tensor, moments: dict[str, Tensor]) -> None:
        self.optimizer.state[parameter] = {key: value.to(parameter.device, copy=True) for key, value in moments.items()}

    def _kept(self, tensor: Tensor) -> Tensor:
        return tensor.detach().cpu() if self.launch.is_main else torch.empty(0)

    def _gathers_once(self) -> bool:
        if not self.shards_parameters or self.config.gather_once is not None:
            return self.shards_parameters and bool(self.config.gather_once)
        if self.launch.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.launch.device).total_memory
        else:
            memory = psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        too_big = sum(parameter.nbytes for parameter in self.model.parameters()) > _GATHER_SHARE * memory
        return not self.launch.highest([too_big])[0]

    @torch.no_grad()
    def _broadcast(self, tensors: list[Tensor], together: bool) -> None:
        """Give every rank rank 0's values: in one message for each type, or a tensor at a time to spare memory."""
        if self.launch.n_ranks == 1:
            return
        messages: dict[object, list[Tensor]] = {}
        for index, tensor in enumerate(tensors):
            messages.setdefault(tensor.dtype if together else index, []).append(tensor)
        for parts in messages.values():
            flat = torch.cat([part.flatten() for part in parts]).to(self.launch.device)
            dist.broadcast(flat.view(torch.uint8), 0)
            for part, values in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(values.view(part.shape))
