"""The exported model: one safetensors file, with what is needed to rebuild it in the header."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mtrobust.core.pieces import Piece, values_of
from mtrobust.core.ranks import Ranks
from mtrobust.core.tasks import Task
from mtrobust.errors import InputError
from mtrobust.storage import load_tensors, stream_tensors
from mtrobust.training.engines import Engine
from mtrobust.training.snapshot import Snapshot

__all__ = ["describe_model", "save_in_own_format", "write_whole"]


def describe_model(model: nn.Module, tasks: Sequence[Task], description: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "class": type(model).__name__,
        "mlp": getattr(model, "mlp_arguments", None),
        "table_network": getattr(model, "table_arguments", None),
        "tasks": [{"name": task.name, "kind": task.kind, "width": task.width} for task in tasks],
        "description": dict(description),
    }


def write_whole(path: Path, record: Mapping[str, Any], snapshot: Snapshot, ranks: Ranks) -> None:
    """Rank 0 joins and writes one tensor at a time. All ranks must call this, and the others need only pieces."""
    own_counts = {name: len(form.values) for name, form in snapshot.forms.items() if isinstance(form, Piece)}
    counts = ranks.exchange(own_counts)

    def joined() -> Iterator[Tensor]:
        for name, values in zip(snapshot.forms, snapshot.values(), strict=True):
            yield ranks.collect(values, [own[name] for own in counts]) if name in own_counts else values

    forms = {name: values_of(form).new_empty(form.shape) for name, form in snapshot.forms.items()}
    values = joined()
    with ranks.together():
        try:
            if ranks.is_main:
                stream_tensors(path, forms, values, record)
        finally:
            for _ in values:  # the other ranks send theirs, whether or not rank 0 can write them
                pass


def save_in_own_format(folder: Path, module: Any, engine: Engine, base_weights: Collection[str]) -> None:
    """By the module's own `save_pretrained`. An adapter's has no use for the `base_weights`, by their own names."""
    launch, paths = engine.launch, {inner: name for name, inner in engine.model.named_modules()}
    if module not in paths or not hasattr(module, "save_pretrained"):
        raise InputError(f"save_pretrained needs a Hugging Face or PEFT submodule, found {type(module).__name__}")
    if not engine.shards_parameters:
        launch.on_main(lambda: module.save_pretrained(folder))
        return
    prefix, unused = f"{paths[module]}.".lstrip("."), base_weights if hasattr(module, "peft_config") else ()
    names = {key: name for key, name in engine.state_names.items() if key.startswith(prefix) and name not in unused}
    # Mapped from a scratch file, the whole weights need no room in rank 0's memory.
    scratch, tensors = folder / ".whole.safetensors", engine.tensors()
    write_whole(scratch, {}, Snapshot({name: tensors[name] for name in names.values()}), launch)

    def save() -> None:
        try:
            whole, _ = load_tensors(scratch, verify=False)
            module.save_pretrained(folder, state_dict={key.removeprefix(prefix): whole[n] for key, n in names.items()})
        finally:
            scratch.unlink()

    launch.on_main(save)
