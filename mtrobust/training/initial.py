"""The first values of a model that was built on the meta device: from files, or drawn a block at a time."""

import copy
import zlib
from collections.abc import Iterator, Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mtrobust.core.modes import named_tensors
from mtrobust.data.seeding import seed_for, seed_generators
from mtrobust.errors import InputError
from mtrobust.storage import map_weights
from mtrobust.training.engines.blocks import find_blocks

__all__ = ["InitialWeights", "WeightFiles"]

WeightFiles = str | PathLike[str] | Mapping[str, str | PathLike[str]] | None
_UNSET = 0xFF  # a byte; floats that are made of it are NaN


class InitialWeights:
    def __init__(self, model: nn.Module, files: WeightFiles) -> None:
        """Gives each meta tensor a stand-in that takes no memory, and that an engine can fill."""
        by_prefix = files if isinstance(files, Mapping) else {} if files is None else {"": files}
        self.files = {prefix: Path(path) for prefix, path in by_prefix.items()}
        for module in model.modules():
            # Some releases of transformers leave a meta model's embeddings untied.
            if (tie := getattr(module, "tie_weights", None)) and all(p.is_meta for p in module.parameters()):
                tie()
        self.unfilled = [name for name, tensor in named_tensors(model).items() if tensor.is_meta]
        if not self.unfilled:
            return
        for prefix, module in model.named_modules():
            if plain := [name for name, value in vars(module).items() if isinstance(value, Tensor) and value.is_meta]:
                name = f"{prefix}.{plain[0]}".lstrip(".")
                raise InputError(f"{name} is on the meta device, and is neither a parameter nor a buffer")
        self._twin = copy.deepcopy(model, {id(t): _like(t, t.to("meta")) for t in named_tensors(model).values()})
        _replace(model, {id(t): _like(t, _stand_in(t)) for t in named_tensors(model).values() if t.is_meta})

    def from_files(self, state: Mapping[str, Any], own_names: Mapping[str, str]) -> dict[str, Tensor]:
        """By own name, and mapped, so that a rank reads only its part. `own_names` are by key of the `state` dict."""
        found = {}
        for submodule, path in self.files.items():
            prefix = f"{submodule}." if submodule else ""
            stored = {prefix + key: tensor for key, tensor in map_weights(path).items() if prefix + key in state}
            if not stored:
                raise InputError(f"no tensor in {path} has a name that {submodule or 'the model'} has")
            for key, tensor in stored.items():
                if tensor.shape != state[key].shape:
                    raise InputError(f"{key} is {list(state[key].shape)}, but {list(tensor.shape)} in {path}")
                found[own_names[key]] = tensor
            wanted = {own_names[key] for key in state if key.startswith(prefix)}
            if lacking := [name for name in self.unfilled if name in wanted and name not in found]:
                raise InputError(f"{path} lacks {lacking[0]}; give weights by submodule, as in {{'encoder': PATH}}")
        return found

    def drawn(self, names: list[str], seed: int) -> Iterator[tuple[str, Tensor]]:
        """By the modules' own methods, alike on every rank. One block at a time is real, and the rest meta."""
        if not names:
            return
        module_names = {module: name for name, module in self._twin.named_modules()}
        blocks = [f"{module_names[block]}." for block in find_blocks(self._twin)]
        units: dict[str, list[str]] = {}
        for name in names:
            units.setdefault(next((block for block in blocks if name.startswith(block)), ""), []).append(name)
        for unit, own in units.items():
            metas = named_tensors(self._twin)
            _replace(self._twin, {id(metas[name]): _like(metas[name], _unset(metas[name])) for name in own})
            seed_generators(seed_for(seed, zlib.crc32(unit.encode())))
            with torch.no_grad():
                _initialise(self._twin, None)
            reals = named_tensors(self._twin)
            for name in own:
                if _is_unset(reals[name]):
                    raise InputError(
                        f"nothing gives {name} a value: pass its file as `weights`, build it off the meta device, "
                        "or set it in its module's reset_parameters"
                    )
                yield name, reals[name].detach()
            _replace(self._twin, {id(reals[name]): metas[name] for name in own})


def _initialise(module: Any, hugging_face: Any) -> bool:
    """Children first, as a parent may overrule them. Returns whether the module holds any real tensor."""
    if hasattr(module, "_init_weights") and hasattr(module, "config"):
        hugging_face = module
    in_children = [_initialise(child, hugging_face) for child in module.children()]
    own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
    if not any(in_children) and all(tensor.is_meta for tensor in own):
        return False
    # PyTorch's two names, and that of timm.
    names = ["reset_parameters", "_reset_parameters"] + ([] if hugging_face else ["init_weights"])
    if name := next((name for name in names if hasattr(module, name)), None):
        getattr(module, name)()
    if hugging_face:
        hugging_face._init_weights(module)
    return True


def _replace(model: nn.Module, by_id: Mapping[int, Tensor]) -> None:
    """Wherever each is held, so that tied weights stay tied."""
    for module in model.modules():
        for name, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if id(tensor) in by_id:
                setattr(module, name, by_id[id(tensor)])


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    return nn.Parameter(values.detach(), tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _stand_in(tensor: Tensor) -> Tensor:
    value = torch.nan if tensor.is_floating_point() else 0
    return torch.full((), value, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _unset(tensor: Tensor) -> Tensor:
    return torch.full((tensor.nbytes,), _UNSET, dtype=torch.uint8).view(tensor.dtype).view(tensor.shape)


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point():
        return bool(tensor.isnan().any())
    return tensor.numel() > 0 and bool((tensor.reshape(-1).view(torch.uint8) == _UNSET).all())
