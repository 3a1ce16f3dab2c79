"""Finding a model's blocks: the units that FSDP2 gathers, and that activation checkpointing computes again.

A unit's weights are whole only inside its own `forward`. Repeated layers are safe, as their parent does no more than
call them. A choice by size is not: it takes lists, which nobody calls, and layers whose weights their parent reads.
"""

from collections import Counter
from collections.abc import Collection

from torch import nn

from mtrobust.errors import InputError

__all__ = ["find_blocks"]

_LEAST_PARAMETERS = 2**16  # a smaller gather costs more in latency than it saves
_LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(model: nn.Module, class_names: Collection[str] = ()) -> list[nn.Module]:
    """In the model's order, and none within another. With `class_names`, the modules of those classes."""
    if class_names:
        if unknown := set(class_names) - {type(module).__name__ for module in model.modules()}:
            raise InputError(f"the config asks to wrap {unknown.pop()}, but the model has no module of that class")
        blocks = _of_classes(model, class_names)
    else:
        # Hugging Face models name their blocks.
        named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
        blocks = _blocks_in(model, named)
    uses = _uses(model)
    # A weight that is tied to one outside its block belongs to the root.
    return [block for block in blocks if all(uses[key] == count for key, count in _uses(block).items())]


def _of_classes(module: nn.Module, class_names: Collection[str]) -> list[nn.Module]:
    return [
        block
        for child in module.children()
        for block in ([child] if type(child).__name__ in class_names else _of_classes(child, class_names))
    ]


def _blocks_in(module: nn.Module, named: set[str]) -> list[nn.Module]:
    children = [child for child in module.children() if _is_large(child)]
    kinds, blocks = Counter(map(type, children)), []
    for child in children:
        is_repeated = isinstance(module, _LISTS) or (kinds[type(child)] > 1 and not isinstance(module, nn.ModuleDict))
        is_called = type(child).forward is not nn.Module.forward and not isinstance(child, nn.Embedding)
        is_block = is_repeated and is_called and (type(child).__name__ in named or not _holds_a_stack(child))
        blocks += [child] if is_block else _blocks_in(child, named)
    return blocks


def _holds_a_stack(module: nn.Module) -> bool:
    """As a ResNet's stage does. Experts are no stack: which of them run depends on a rank's rows."""
    for name, inner in module.named_modules():
        if isinstance(inner, _LISTS) and "expert" not in name:
            members = [member for member in inner.children() if list(member.children()) and _is_large(member)]
            if len({type(member) for member in members}) < len(members):
                return True
    return False


def _is_large(module: nn.Module) -> bool:
    return sum(parameter.numel() for parameter in module.parameters()) >= _LEAST_PARAMETERS


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
