"""The engine for one process and for DDP, and what the sharded engines build on."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from mtrobust.core.batch import map_tensors
from mtrobust.core.modes import running_statistics
from mtrobust.core.precision import autocast
from mtrobust.errors import InputError, require_choice
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.loss_scale import LossScale
from mtrobust.training.engines.network import Network, Replica
from mtrobust.training.launch import Launch
from mtrobust.training.optimizers import AdamW, elementwise_state, sparse_gradient_error

__all__ = ["Engine"]

_AUTOCAST = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GATHER_SHARE = 0.2  # of a rank's memory that a whole copy of the model may take


class Engine:
    """Owns the model's forward, backward and optimiser step. Parameters stay float32 or wider under every engine."""

    shards_parameters = shards_optimizer = False

    def __init__(self, model: nn.Module, launch: Launch, config: TrainConfig) -> None:
        # A compiled model learns through its wrapper, whose name stays out of what is stored.
        self._as_given, self.model = model, getattr(model, "_orig_mod", model)
        self.launch, self.config = launch, config
        self.name = "DDP" if launch.n_ranks > 1 else "one process"
        self.accumulation: int = config.accumulation or launch.accelerator.gradient_accumulation_steps
        self.precision: str = config.precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
        require_choice("precision", self.precision, tuple(_AUTOCAST))
        self.loss_scale = LossScale().to(launch.device)

    def require_usable(self, optimizer: Optimizer) -> None:
        """Refuse one that this engine would step wrongly."""
        if self.shards_optimizer and elementwise_state(optimizer) is None:
            kind = type(optimizer).__name__
            raise InputError(f"{self.name} steps pieces of the parameters, and {kind} needs whole ones: use DDP")

    def start(self, optimizer: Optimizer) -> None:
        """Wrap the model, with rank 0's weights, and the optimiser that was made for it."""
        self._broadcast([*self.model.parameters(), *self.model.buffers()], together=False)
        # Engines rename and replace parameters, but keep their order.
        named = dict(chain(self.model.named_parameters(), self.model.named_buffers()))
        own_names = {id(tensor): name for name, tensor in named.items()}
        self._names = list(named)
        self._state_names = {key: own_names[id(t)] for key, t in self.model.state_dict(keep_vars=True).items()}
        self._learned = [name for name, tensor in named.items() if tensor.requires_grad]
        self._learned += [own_names[id(buffer)] for buffer in running_statistics(self.model)]
        self._replica = Replica(self.model, self.launch.device) if self._gathers_once() else None
        self.network = Network(self._as_given, self.launch.device.type, _AUTOCAST[self.precision])
        # Some optimisers make their state at once, for parameters that are about to be moved or sharded.
        early_state = {own_names[id(p)]: state for p, state in optimizer.state.items() if p.requires_grad}
        optimizer.state.clear()
        self.optimizer = optimizer
        self.learner: Any = self._prepare()
        self._parameters = dict(zip(self._names, self.model.parameters(), strict=False))
        self._has_buffers = any(True for _ in self.model.buffers())
        self.load_optimizer_state(early_state)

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
        wholes = self.wholes()
        return {key: wholes[name] for key, name in self._state_names.items()}

    def wholes(self) -> dict[str, Tensor]:
        """Each parameter and buffer, on rank 0's host. All ranks must call this."""
        tensors = chain(self._whole_parameters(to_host=True), self.model.buffers())
        return dict(zip(self._names, map(self._kept, tensors), strict=True))

    def learned_shards(self) -> dict[str, Tensor]:
        """This rank's part of each tensor that training changes. After writing to them, call `forget_gathered`."""
        buffers = dict(zip(self._names[len(self._parameters) :], self.model.buffers(), strict=True))
        return {
            name: buffers[name] if name in buffers else self._shard(self._parameters[name]) for name in self._learned
        }

    def shard_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of `whole`, which has the shape of the tensor `name`."""
        if name not in self._parameters:
            return whole.to(self.launch.device, copy=True)
        return self._shard(self._like(self._parameters[name], whole))

    def forget_gathered(self) -> None:
        """Drop any whole parameters that were gathered from the shards."""

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """The whole state by parameter name, on rank 0, the same for every engine. All ranks must call this."""
        states = {
            name: map_tensors(self._kept, self._state_of(parameter)) for name, parameter in self._parameters.items()
        }
        return {name: state for name, state in states.items() if state}

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        for name, state in states.items():
            self._set_state(self._parameters[name], state)

    def _prepare(self) -> Any:
        return self.launch.accelerator.prepare_model(self.network)

    def _make_contiguous(self) -> None:
        """The sharded engines take no other memory layout, such as channels_last."""
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            tensor.data = tensor.data.contiguous()

    @contextmanager
    def _micro_batch(self, last: bool) -> Iterator[None]:
        with nullcontext() if last else self.launch.accelerator.no_sync(self.learner):
            yield

    def _backward(self, loss: Tensor) -> None:
        (loss * self.loss_scale.scale if self.precision == "fp16" else loss).backward()

    def _step(self) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        if any(gradient.is_sparse for gradient in gradients):
            names = [name for name, p in self._parameters.items() if p.grad is not None and p.grad.is_sparse]
            raise sparse_gradient_error(names[0])
        norm = self._whole(nn.utils.get_total_norm(gradients)).float().to(self.launch.device)
        applied = norm.isfinite()
        divisor = self.loss_scale.scale if self.precision == "fp16" else torch.ones_like(self.loss_scale.scale)
        if self.config.max_grad_norm:
            divisor = torch.maximum(divisor, (norm + 1e-6 * divisor) / self.config.max_grad_norm)
        if isinstance(self.optimizer, AdamW):
            self.optimizer.step(divisor=divisor, skip=(~applied).float())
        elif value := torch.where(applied, divisor, 0).item():  # any other is skipped by the host, which waits here
            if value != 1 and gradients:
                torch._foreach_div_(gradients, value)
            self.optimizer.step()
        self.optimizer.zero_grad()
        return applied

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _shard(self, parameter: Tensor) -> Tensor:
        return parameter.detach()

    def _like(self, parameter: Tensor, whole: Tensor) -> Tensor:
        """A copy of `whole`, placed as `parameter` is. Fused optimisers silently need the same memory layout too."""
        return torch.empty_like(parameter, dtype=whole.dtype).copy_(whole)

    def _whole_parameters(self, to_host: bool = False) -> Iterator[Tensor]:
        for parameter in self._parameters.values():
            whole = self._whole(parameter.detach())
            yield self._kept(whole) if to_host else whole

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        return map_tensors(self._whole, self.optimizer.state.get(parameter, {}))

    def _set_state(self, parameter: Tensor, state: Mapping[str, Any]) -> None:
        def placed(tensor: Tensor) -> Tensor:
            is_elementwise = tensor.shape == parameter.shape
            return self._like(parameter, tensor) if is_elementwise else tensor.to(self.launch.device, copy=True)

        self.optimizer.state[parameter] = map_tensors(placed, state) | self._step_count(state)

    def _step_count(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """PyTorch's optimisers keep it on the host, unless they are fused or capturable."""
        if not isinstance(state.get("step"), Tensor):
            return {}
        is_on_device = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
        return {"step": state["step"].to(self.launch.device if is_on_device else "cpu", copy=True)}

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
