"""Callbacks, and the state that parts put in a checkpoint."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records import metric_rows, wandb_run
from test_optimisation import DATA, fit, network

import mtrobust
from mtrobust import Callback, Task
from mtrobust.core.packing import pack, unpack


class Diary(Callback):
    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def note(self, event, trainer):
        self.events.append(f"{event} {trainer.step}")
        if self.events[-1] == self.stop_at:
            trainer.stop()

    def on_start(self, trainer):
        self.note("start", trainer)

    def on_step(self, trainer):
        self.note("step", trainer)
        trainer.log({"norm": trainer.model[0].weight.norm()})

    def on_validation(self, trainer, metrics):
        self.note("validation", trainer)
        trainer.log({"score": -abs(trainer.step - 2) + 0 * metrics["val_loss"]})

    def on_checkpoint(self, trainer, path):
        assert path.exists()
        self.note("checkpoint", trainer)

    def on_end(self, trainer, result):
        self.note("end" if result.finished else "pause", trainer)
        trainer.log({"test loss": trainer.evaluate(DATA)["a"]["loss"]})

    def state_dict(self):
        return self.events

    def load_state_dict(self, state):
        self.events = state


def test_each_hook_runs_in_order_logs_and_keeps_its_state(tmp_path):
    settings = {"steps": 4, "eval_every": 2, "best_metric": "score", "best_is": "highest", "wandb": True}
    first, second = Diary(), Diary()
    fit(tmp_path, validation=DATA, options={"callbacks": [first]}, stop_after=3, **settings)
    trainer = fit(tmp_path, validation=DATA, options={"callbacks": [second]}, **settings)
    before = ["start 0", "step 1", "step 2", "validation 2", "step 3"]
    assert first.events == [*before, "checkpoint 3", "pause 3"]
    assert second.events == [*before, "start 3", "step 4", "validation 4", "checkpoint 4", "end 4"]
    for row in (metric_rows(tmp_path)[-1], wandb_run(tmp_path)[2][-1]):
        assert row["norm"] == trainer.model[0].weight.norm().item()
        assert (row["step"], row["score"], row["test loss"]) == (4, -2, row["val_loss/a"])
    assert mtrobust.load(tmp_path / "best", network()).mtrobust_record["step"] == 2


@pytest.mark.parametrize("stop_at", ["start 0", "step 3", "validation 4", "checkpoint 5"])
@pytest.mark.parametrize("log_every", [1, 10])
def test_any_hook_can_finish_the_run(tmp_path, stop_at, log_every):
    step, settings = int(stop_at[-1]), {"validation": DATA, "eval_every": 4, "checkpoint_every": 5}
    assert fit(tmp_path, options={"callbacks": [Diary(stop_at)]}, log_every=log_every, **settings).step == step
    assert mtrobust.load(tmp_path, network()).mtrobust_record["step"] == step
    assert [row["step"] for row in metric_rows(tmp_path) if "val_loss" in row][-1:] == ([step] if step else [])
    assert fit(tmp_path, **settings).step == step, "it has finished"
    assert fit(tmp_path, steps=9, **settings).step == 9


@pytest.mark.parametrize("what", ["the model", "the loss", "a random loss", "the last weights"])
def test_what_a_run_itself_alters_does_not_block_its_resume(tmp_path, what):
    class Anneals(Callback):
        scale = 1.0

        def on_step(self, trainer):
            if what == "the model":
                trainer.model[1].eps = 0.3 * trainer.step
            if what == "the loss":
                self.scale = 1 + trainer.step

        def on_end(self, trainer, result):
            if what == "the last weights" and result.finished:
                trainer.model.load_state_dict(network().state_dict())

        def loss(self, output, y):
            return (output[:, 0] - y).square() * (random.Random().random() if what == "a random loss" else self.scale)

    for stop_after in (3, 5, None, None):
        callback = Anneals()
        tasks = [Task("a", callback.loss), Task.regression("b")]
        trainer = fit(tmp_path, tasks=tasks, options={"callbacks": [callback]}, rho=0, stop_after=stop_after)
        assert trainer.step == (stop_after or 8)


def test_a_state_that_could_hold_code_is_refused_at_once(tmp_path):
    diary = Diary()
    diary.events = [print]
    with pytest.raises(ValueError, match="callbacks/Diary 1/0 is a builtin_function_or_method"):
        fit(tmp_path, options={"callbacks": [diary]})


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
KEYS = st.integers(0, 2) | st.sampled_from(["0", "a/b", "a", "b"])


@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner)))
def test_packed_state_comes_back_as_it_was(state):
    tensors = {}
    assert unpack(pack(state, tensors), tensors) == state


def test_generators_states_survive_a_checkpoint(tmp_path):
    class Draws(Callback):
        def __init__(self):
            self.old, self.new, self.own = np.random.RandomState(), np.random.default_rng(), torch.Generator()

        def state_dict(self):
            return {1: self.old.get_state(), "1": self.new.bit_generator.state, 2: self.own.get_state()}

        def load_state_dict(self, state):
            self.old.set_state(state[1])
            self.new.bit_generator.state = state["1"]
            self.own.set_state(state[2])

        def draw(self):
            return self.old.rand(), self.new.random(), torch.rand((), generator=self.own)

    first, second = Draws(), Draws()
    first.own.seed()
    fit(tmp_path, options={"callbacks": [first]}, stop_after=1)
    fit(tmp_path, options={"callbacks": [second]})
    assert first.draw() == second.draw()
