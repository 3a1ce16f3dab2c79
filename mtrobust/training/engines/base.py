"""The engine for one process and for DDP, and what the sharded engines build on."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from mtrobust.core.batch import map_tensors, tensors_in
from mtrobust.core.memory import free_memory, stop_hoarding
from mtrobust.core.modes import named_tensors, running_statistics
from mtrobust.core.pieces import Local, Stored, fill, map_stored, whole_of
from mtrobust.core.precision import NARROW, autocast
from mtrobust.errors import InputError, require_choice
from mtrobust.training.config import TrainConfig
from mtrobust.training.engines.blocks import find_blocks
from mtrobust.training.engines.loss_scale import LossScale
from mtrobust.training.engines.network import Network, Replica
from mtrobust.training.engines.recomputing import recompute
from mtrobust.training.launch import Launch
from mtrobust.training.optimizers import AdamW, elementwise_state, sparse_gradient_error

__all__ = ["Engine"]

_AUTOCAST = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_GATHER_SHARE = 0.2  # of a rank's free memory that a whole copy of the model may take


class Engine:
    """Owns the model's forward, backward and optimiser step. What learns is float32 or wider under every engine."""

    shards_parameters = shards_optimizer = False

    def __init__(self, model: nn.Module, launch: Launch, config: TrainConfig) -> None:
        # A compiled model learns through its wrapper, whose name stays out of what is stored.
        self._as_given, self.model = model, getattr(model, "_orig_mod", model)
        self.launch, self.config = launch, config
        self.name = "DDP" if launch.n_ranks > 1 else "one process"
        if config.accumulation and launch.accumulation and config.accumulation != launch.accumulation:
            raise InputError(f"accumulation is {config.accumulation}, but the launch asks for {launch.accumulation}")
        given = config.accumulation or launch.accumulation
        self.accumulation: int = given or launch.accelerator.gradient_accumulation_steps
        self.launched_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
        require_choice("precision", self.precision, tuple(_AUTOCAST))
        self.loss_scale = LossScale().to(launch.device)
        self.recomputes = config.activation_checkpointing
        self.before_writing: Callable[[], None] = lambda: None  # to the weights or the optimiser's state
        self.block_classes: Sequence[str] = ()
        if any(getattr(module, "is_sharded_by_mtrobust", False) for module in model.modules()):
            raise InputError("an earlier Trainer has sharded this model: build a new one")

    @property
    def precision(self) -> str:
        return self.config.precision or self.launched_precision

    @property
    def gathers_each_pass(self) -> bool:
        """Once it has started: the model is sharded, and there is no room for a whole copy."""
        return self.shards_parameters and self._replica is None

    def require_usable(self, optimizer: Optimizer) -> None:
        """Refuse one that this engine would step wrongly."""
        if self.shards_optimizer and elementwise_state(optimizer) is None:
            kind = type(optimizer).__name__
            raise InputError(f"{self.name} steps pieces of the parameters, and {kind} needs whole ones: use DDP")

    def start(self, optimizer: Optimizer, unfilled: Collection[str], site: nn.Module | None) -> None:
        """Place and wrap the model, with rank 0's weights, and the optimiser that was made for it.

        The tensors named in `unfilled` get their room, and wait for `load`. `site` is the submodule that is perturbed.
        """
        if self.shards_optimizer and hasattr(self, "learner"):
            raise InputError(f"{self.name} has already sharded this model: make a new model and Trainer")
        # Engines rename and replace parameters, but keep their order.
        named = named_tensors(self.model)
        own_names = {id(tensor): name for name, tensor in named.items()}
        self._names = list(named)
        self._unfilled = {id(named[name]) for name in unfilled}
        self.state_names = {key: own_names[id(t)] for key, t in self.model.state_dict(keep_vars=True).items()}
        self.frozen = [name for name, parameter in self.model.named_parameters() if not parameter.requires_grad]
        self.learned = [name for name, tensor in named.items() if tensor.requires_grad]
        self.learned += [own_names[id(buffer)] for buffer in running_statistics(self.model)]
        early_state = _taken_state(optimizer, own_names)
        self.optimizer = optimizer
        self._wrap(site)
        self.learner: Any = self._prepare()
        if self.shards_optimizer:
            vars(self.model)["is_sharded_by_mtrobust"] = True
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
        self.before_writing()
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
            self._broadcast(buffers)
        return applied

    def tensors(self) -> dict[str, Local]:
        """This rank's part of each parameter and buffer. Change them between `before_writing` and `after_writing`."""
        parameters = [self._local(parameter) for parameter in self._parameters.values()]
        return dict(zip(self._names, chain(parameters, self.model.buffers()), strict=True))

    def model_state(self) -> dict[str, Local]:
        """This rank's part of the plain model's state dict."""
        tensors = self.tensors()
        return {key: tensors[name] for key, name in self.state_names.items()}

    def load(self, weights: Iterable[tuple[str, Stored]]) -> None:
        """Read this rank's part of each, by its name or its key in the state dict."""
        tensors, buffers = self.tensors(), {}
        for key, stored in weights:
            name = self.state_names.get(key, key)
            if key in self.state_names and name not in self._parameters:
                buffers[key] = whole_of(stored)
            else:
                fill(tensors[name], stored)
        if buffers:  # a module may have its own way to load one, which changes its size
            self.model.load_state_dict(buffers, strict=False)
        self.after_writing()

    def after_writing(self) -> None:
        """Bring up to date whatever was made from the parameters."""

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        """This rank's part of each parameter's state, by name."""
        states = {name: self._state_of(parameter) for name, parameter in self._parameters.items()}
        return {name: state for name, state in states.items() if state}

    def load_optimizer_state(self, states: Mapping[str, Mapping[str, Any]]) -> None:
        for name, state in states.items():
            self._set_state(self._parameters[name], state)

    def _wrap(self, site: nn.Module | None) -> None:
        """All that comes before the parameters are placed."""
        device, dtype = self.launch.device, _AUTOCAST[self.precision]
        for buffer in self.model.buffers():
            self._place(buffer)
        narrow = dtype if any(self._dtype_for(parameter) == dtype for parameter in self.model.parameters()) else None
        for module in self.model.modules():
            if isinstance(module, nn.Embedding) and self._dtype_for(module.weight) == narrow:
                module.register_forward_hook(_widen_output)
        if self.recomputes:
            recompute(find_blocks(self.model, self.block_classes), site, device.type, bool(narrow))
        self._replica = Replica(self.model, device, narrow) if self._gathers_once() else None
        if self.gathers_each_pass and device.type == "cpu":
            stop_hoarding()
        self.network = Network(self._as_given, device.type, dtype, narrow, self.shards_parameters)

    def _prepare(self) -> Any:
        for parameter in self.model.parameters():
            self._place(parameter)
        return self.launch.accelerator.prepare_model(self.network)

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        """Mixed precision keeps float32 weights. A frozen matrix that it would only cast back stays as it is."""
        is_frozen_matrix = isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor.dim() > 1
        stays = tensor.dtype not in NARROW or (is_frozen_matrix and tensor.dtype == _AUTOCAST[self.precision])
        return tensor.dtype if stays else torch.float32

    def _place(self, tensor: Tensor, broadcast: bool = True) -> None:
        """Make it whole on the device, in the type that it trains in, with rank 0's values."""
        device, dtype, is_unfilled = self.launch.device, self._dtype_for(tensor), id(tensor) in self._unfilled
        if is_unfilled or 0 in tensor.stride() or (self.shards_optimizer and not self.launch.is_main):
            # Unread, a mapped file's weights take no memory.
            values = torch.empty(tensor.shape, dtype=dtype, device=device)
            if self.launch.is_main and not is_unfilled:
                values.copy_(tensor.detach())
        else:
            values = tensor.detach().to(device, dtype)
        # The sharded engines take no other memory layout, such as channels_last.
        tensor.data = values.contiguous() if self.shards_optimizer else values
        if broadcast and not is_unfilled:
            self._broadcast([tensor])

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

    def _local(self, tensor: Tensor) -> Local:
        """This rank's part of a parameter, or of its state."""
        return tensor.detach()

    def _whole_parameters(self) -> Iterator[Tensor]:
        return (self._whole(parameter.detach()) for parameter in self._parameters.values())

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        return map_tensors(self._local, self.optimizer.state.get(parameter, {}))

    def _set_state(self, parameter: Tensor, state: Mapping[str, Any]) -> None:
        def placed(stored: Stored) -> Tensor:
            if stored.shape != parameter.shape:
                return whole_of(stored).to(self.launch.device, copy=True)
            own = torch.empty_like(parameter, dtype=stored.dtype)  # fused optimisers silently need the same layout
            fill(self._local(own), stored)
            return own

        self.optimizer.state[parameter] = map_stored(placed, state) | self._step_count(state)

    def _step_count(self, state: Mapping[str, Any]) -> dict[str, Tensor]:
        """PyTorch's optimisers keep it on the host, unless they are fused or capturable."""
        if not isinstance(state.get("step"), Tensor):
            return {}
        is_on_device = any(group.get("fused") or group.get("capturable") for group in self.optimizer.param_groups)
        return {"step": state["step"].to(self.launch.device if is_on_device else "cpu", copy=True)}

    def _gathers_once(self) -> bool:
        if not self.shards_parameters or self.config.gather_once is not None:
            return self.shards_parameters and bool(self.config.gather_once)
        size = sum(parameter.numel() * self._dtype_for(parameter).itemsize for parameter in self.model.parameters())
        return not self.launch.highest([size > _GATHER_SHARE * free_memory(self.launch.device)])[0]

    @torch.no_grad()
    def _broadcast(self, tensors: list[Tensor]) -> None:
        """Give every rank rank 0's values, in one message for each type."""
        if self.launch.n_ranks == 1:
            return
        messages: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            messages.setdefault(tensor.dtype, []).append(tensor)
        for parts in messages.values():
            flat = torch.cat([part.flatten() for part in parts])
            dist.broadcast(flat.view(torch.uint8), 0)
            if not self.launch.is_main:
                for part, values in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                    part.copy_(values.view(part.shape))


def _taken_state(optimizer: Optimizer, names: Mapping[int, str]) -> dict[str, Any]:
    """Some optimisers make their state at once, for parameters that are about to be moved, widened or sharded."""
    states = {names[id(parameter)]: state for parameter, state in optimizer.state.items() if parameter.requires_grad}
    if any(tensor.isnan().any() for tensor in tensors_in(states)):
        raise InputError(f"{type(optimizer).__name__} copies the weights when it is made, before they have values")
    optimizer.state.clear()
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in NARROW else tensor, states)


def _widen_output(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    """As from float32 weights: 16 bits would round a perturbation away."""
    return output.float()
