"""Starting a new run from what another has learned."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from mtrobust.core.marks import marks_of, resembles
from mtrobust.core.pieces import Stored
from mtrobust.core.ranks import Ranks
from mtrobust.errors import InputError
from mtrobust.records import read_description, read_run
from mtrobust.storage import MODEL_FILE, load_tensors
from mtrobust.training.checkpoints import read_checkpoint, verify_share
from mtrobust.training.parts import Parts
from mtrobust.training.run_folder import RunFolder

__all__ = ["start_from", "task_states"]

_LOG_VAR, _LAMBDA = "balancer.weighting.log_var", "robust.multiplier.lam"
_MOST_NAMED = 8


def task_states(identity: Mapping[str, Any], replicated: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """What a run has learned about each task, and what that holds for."""
    names, settings = identity["task names"], identity["settings"]
    radii = settings["rho"] if isinstance(settings["rho"], list) else [settings["rho"]]
    log_var = replicated.get(_LOG_VAR)
    return {
        name: {
            "kind": identity["task kinds"][task],
            "threat": [radii[task % len(radii)], identity["costs"][task], identity["perturb"], settings["adversary"]],
            "log_var": float(log_var[task]) if log_var is not None and log_var.shape == (len(names),) else None,
            "lambda": float(replicated[_LAMBDA][task]),
        }
        for task, name in enumerate(names)
    }


def start_from(folder: Path, parts: Parts, identity: Mapping[str, Any]) -> list[str]:
    """Give a new run's `parts` all that fits, on all ranks. Returns a note on each kind of thing that was left out."""
    engine, weighting, robust = parts.engine, parts.balancer.weighting, parts.robust
    own = task_states(identity, parts.replicated.state_dict())
    with engine.launch.together():
        weights, states, left_out_there = _read(folder, engine.launch)
        if not_inherited := getattr(engine.model, "not_inherited", None):
            unfit = not_inherited(read_description(folder))
            weights = {name: tensor for name, tensor in weights.items() if name not in unfit}
    wanted = engine.model_state()
    fitting = {
        name: tensor for name, tensor in weights.items() if name in wanted and tensor.shape == wanted[name].shape
    }
    if not fitting:
        raise InputError(f"no weight in {folder} has the name and shape of one of this model's")
    with engine.launch.together():
        engine.load(fitting.items())
    # Pretrained weights that it did not store are no loss, if this model has them too.
    marks = marks_of({key: wanted[key] for key in left_out_there if key in wanted}, engine.launch)
    shared = [key for key, mark in marks.items() if resembles(mark["samples"], left_out_there[key]["samples"])]
    present = {engine.state_names[key] for key in [*weights, *shared] if key in wanted}

    new_variances, new_prices = [], []
    for task, (name, state) in enumerate(own.items()):
        stored = states.get(name, {})
        is_same = stored.get("kind") == state["kind"]
        if state["log_var"] is not None and is_same and stored["log_var"] is not None:
            weighting.state_dict()["log_var"][task] = stored["log_var"]
        elif state["log_var"] is not None:
            new_variances.append(name)
        if is_same and stored["threat"] == state["threat"] and stored["lambda"] > 0:
            robust.multiplier.start_at(task, stored["lambda"])
        elif robust.threats[task].is_priced:
            new_prices.append(name)
    left_out = {
        "weights that changed shape start anew": [name for name in wanted if name in weights and name not in fitting],
        "weights that it lacks start anew": [name for name in wanted if engine.state_names[name] not in present],
        "its weights that this model lacks are not used": [name for name in weights if name not in wanted],
        "σ² starts anew for the new or changed tasks": new_variances,
        "λ starts anew for the tasks that are new, or have another kind, ρ or cost": new_prices,
    }
    return [f"from {folder}, {what}: {_listed(names)}" for what, names in left_out.items() if names]


def _read(folder: Path, ranks: Ranks) -> tuple[Mapping[str, Stored], Mapping[str, Any], Mapping[str, Any]]:
    """The weights, task states and frozen weights' marks of the export, or of an unfinished run's checkpoint."""
    is_run = RunFolder(folder).has_record()
    run = read_run(folder) if is_run else {}
    weights, states, frozen = None, None, {}
    if (folder / MODEL_FILE).exists() and (not is_run or "result" in run):
        weights, record = load_tensors(folder / MODEL_FILE, verify=ranks.is_main)
        states, frozen = record.get("task_states"), record.get("frozen", {})  # from formats 3 and 4 on
    if states is None and is_run and (checkpoints := RunFolder(folder).checkpoints.newest_first()):
        verify_share(checkpoints[0], run["run_id"], ranks)
        state = read_checkpoint(checkpoints[0], run, ranks)
        weights, states = weights or state["model"], task_states(run["identity"], state["replicated"])
        frozen = state.get("frozen", {})
    if weights is None:
        raise InputError(f"init_from must be a run's folder with an exported model or a checkpoint, found {folder}")
    return weights, states or {}, frozen


def _listed(names: list[str]) -> str:
    more = f", and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
