"""Data sets by name, collating and streams, in one process."""

import random
from collections import Counter
from functools import partial

import datasets
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scenarios import quiet_config
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from mtrobust import Callback, Task, Trainer
from mtrobust.core.grid import Grid
from mtrobust.data.order import BatchOrder

TASKS = [Task.regression("a"), Task.regression("b")]


def numbered(numbers, tasks="ab"):
    return [{"x": [float(number)], **dict.fromkeys(tasks, 1.0)} for number in numbers]


def rows_learned(folder, train, **settings):
    """The numbers of each step's rows."""
    model, batches = nn.Linear(1, 2), []
    model.register_forward_pre_hook(lambda m, x: batches.append(x[0][:, 0].int().tolist()) if m.training else None)
    Trainer(model, TASKS, quiet_config(folder, **{"rho": 0, "batch_size": 4} | settings)).fit(train)
    return batches


def flat(batches):
    return [number for batch in batches for number in batch]


SETS = {"small": numbered(range(7), "a"), "large": numbered(range(100, 132), "b")}


def test_by_size_an_epoch_visits_every_row_of_every_set_once(tmp_path):
    batches = rows_learned(tmp_path, SETS, epochs=2)
    assert len(batches) == 20
    assert sorted(flat(batches[:10])) == sorted(flat(batches[10:])) == [*range(7), *range(100, 132)]
    assert [step for step in range(10) if batches[step][0] < 100] == [2, 7], "spread evenly"


@pytest.mark.parametrize(
    ("mixing", "n_small"),
    [
        ({"mixing_weights": {"small": 3, "large": 1}}, 18),
        ({"mixing_weights": {"small": 0, "large": 1}}, 0),
        ({"mixing_temperature": 2}, 8),  # √2 : √8
    ],
)
def test_sets_are_mixed_by_weight_or_temperature(tmp_path, mixing, n_small):
    assert sum(batch[0] < 100 for batch in rows_learned(tmp_path, SETS, steps=24, **mixing)) == n_small


@pytest.mark.parametrize("rho", [0, 0.3])
def test_a_set_that_lacks_a_task_equals_one_whose_labels_for_it_are_missing(tmp_path, rho):
    x, tasks = torch.randn(12, 2), [Task.regression("a"), Task.classification("b", 2)]
    a, b, no_a, no_b = x[:, 0], (x[:, 1] > 0).long(), torch.full((12,), torch.nan), torch.full((12,), -100)
    forms = {
        "missing": {"a": TensorDataset(x, a, no_b), "b": TensorDataset(x, no_a, b)},
        "named after the task": {"a": TensorDataset(x, a), "b": TensorDataset(x, b)},
        "entries": {
            "a": datasets.Dataset.from_dict({"x": x, "a": a}),
            "b": [{"x": row, "labels": label} for row, label in zip(x, b, strict=True)],
        },
    }
    states = []
    for name, sets in forms.items():
        torch.manual_seed(0)
        trainer = Trainer(nn.Linear(2, 3), tasks, quiet_config(tmp_path / name, rho=rho))
        assert trainer.fit(sets, sets).metrics["val_rows/a/a"] == 12
        states.append((trainer.model.state_dict(), trainer.weighting.log_var, trainer.robust.lam))
        torch.testing.assert_close(states[-1], states[0])


def test_a_run_leaves_the_global_generators_as_it_found_them(tmp_path):
    trainer = Trainer(nn.Linear(1, 2), TASKS, quiet_config(tmp_path))
    before = random.getstate(), torch.get_rng_state().tolist()
    trainer.fit(SETS)
    trainer.evaluate(SETS)
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


def test_a_task_that_needs_no_target_learns_from_every_set(tmp_path):
    tasks = [*TASKS, Task("small outputs", lambda output, _: output[:, 0].square())]
    metrics = Trainer(nn.Linear(1, 3), tasks, quiet_config(tmp_path)).fit(SETS, SETS).metrics
    assert [metrics[f"val_rows/{task.name}"] for task in tasks] == [7, 32, 39]


def test_collate_may_give_the_model_more_than_x(tmp_path):
    class Pooled(nn.Linear):
        def forward(self, x, lengths=None):
            return super().forward(x.sum(1) / lengths[:, None])

    def pad(rows):
        x = nn.utils.rnn.pad_sequence([torch.ones(length, 1) for length in rows], batch_first=True)
        return {"x": x, "lengths": torch.tensor(rows), "a": torch.ones(len(rows)), "b": torch.zeros(len(rows))}

    metrics = Trainer(Pooled(1, 2), TASKS, quiet_config(tmp_path), collate=pad).fit(list(range(1, 20))).metrics
    assert metrics["robust_loss/a"] > metrics["loss/a"]


def test_hugging_faces_data_set_collator_and_model_work_as_they_are(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "very"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    texts = {"text": ["good", "very bad", "very very good", "bad"] * 5, "label": [1, 0, 1, 0] * 5}
    data = datasets.Dataset.from_dict(texts).map(
        lambda row: tokenizer(row["text"]) | {"unused": [0] * len(row["text"])}
    )
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes)).eval()
    collate, config = transformers.DataCollatorWithPadding(tokenizer), quiet_config(tmp_path, steps=40, rho=0.01)
    trainer = Trainer(model, [Task.classification("mood", 2)], config, collate=collate, perturb="word_embeddings")
    metrics = trainer.fit(data, data).metrics
    assert model.bert.embeddings.dropout.training
    assert metrics["val_loss"] == pytest.approx(
        model.eval()(**collate(data.remove_columns(["text", "unused"]).to_list())).loss.item()
    )


class Plain(IterableDataset):
    def __init__(self, generator=random):
        self.generator = generator

    def __iter__(self):
        yield from self.generator.sample(numbered(range(101)), 101)


class Stateful(Plain):
    """It stays at its end until it is given another state."""

    position = 0

    def __iter__(self):
        while self.position < 101:
            self.position += 1
            yield numbered([self.position - 1])[0]

    def state_dict(self):
        return {"position": (self.position,)}

    def load_state_dict(self, state):
        (self.position,) = state["position"]


def hugging_face(count=101):
    return datasets.Dataset.from_list(numbered(range(count))).to_iterable_dataset(num_shards=5)


STREAMS = {
    "plain": Plain,
    "stateful": Stateful,
    "hugging face": hugging_face,
    "with a shuffle buffer": lambda: hugging_face().shuffle(seed=1, buffer_size=20),
    "mapped in batches": lambda: hugging_face().map(lambda rows: rows, batched=True, batch_size=7),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_gives_every_row_once_an_epoch_through_any_stops(tmp_path, kind):
    whole = rows_learned(tmp_path / "whole", STREAMS[kind](), steps=60)
    assert sorted(flat(whole)[:101]) == sorted(flat(whole)[101:202]) == list(range(101))
    stops = (1, 9, 10, 24, 26, 41, None)
    resumed = [rows_learned(tmp_path / "run", STREAMS[kind](), steps=60, stop_after=stop) for stop in stops]
    assert flat(flat(resumed)) == flat(whole)


def test_a_streams_own_state_spares_reading_it_again(tmp_path):
    def counted(row):
        n_read.update(row["x"])
        return row

    n_read = Counter()
    rows_learned(tmp_path, hugging_face(200).map(counted), steps=24, stop_after=23)
    n_read.clear()
    assert rows_learned(tmp_path, hugging_face(200).map(counted), steps=24) == [[92, 93, 94, 95]]
    assert (n_read[50], n_read[92]) == (0, 1)


def test_a_stream_that_can_be_read_once_loses_no_row(tmp_path):
    class Once(IterableDataset):
        rows = iter(numbered(range(120)))

        def __iter__(self):
            yield from self.rows

    assert flat(rows_learned(tmp_path, Once(), steps=30)) == list(range(120))


def test_an_unseeded_stream_resumes_and_another_stream_does_not(tmp_path, capsys):
    rows_learned(tmp_path / "unseeded", Plain(random.Random()), steps=20, stop_after=10)
    assert len(rows_learned(tmp_path / "unseeded", Plain(random.Random()), steps=20)) == 10
    assert "may repeat or miss some" in capsys.readouterr().err
    rows_learned(tmp_path / "run", hugging_face(), stop_after=2)
    with pytest.raises(ValueError, match="training data first rows changed"):
        rows_learned(tmp_path / "run", hugging_face().skip(50))


def test_a_validation_stream_is_read_whole_each_time_or_up_to_a_limit(tmp_path):
    class Counts(Callback):
        def on_validation(self, trainer, metrics):
            counts[metrics["val_rows/a"]] += 1

    counts = Counter()
    for name, settings in {"whole": {}, "limited": {"eval_batches": 3}}.items():
        config = quiet_config(tmp_path / name, eval_every=4, audit_batches=1, stress_batches=1, **settings)
        Trainer(nn.Linear(1, 2), TASKS, config, callbacks=[Counts()]).fit(numbered(range(9)), Stateful())
    assert counts == {101: 2, 24: 2}


@pytest.mark.parametrize(
    ("train", "settings", "cause"),
    [
        (DataLoader(numbered(range(9))), {}, "pass its `dataset`, with its `collate_fn`"),
        (iter(numbered(range(9))), {}, "or be an IterableDataset, found list_iterator"),
        ({}, {}, "must have at least one"),
        ({"small": SETS["small"]}, {}, "has an entry for task 'b'"),
        (SETS | {"other": numbered([1], "c")}, {}, "data set 'other' has no entry for any of the tasks"),
        (SETS, {"mixing_weights": {"small": 1}}, "must name the training sets"),
        (SETS | {"more": Plain()}, {}, "'more' is a stream with no length, so give mixing_weights"),
        (Plain(), {"epochs": 1}, "give steps in place of epochs"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(numbered([1]))), {}, "has the splits"),
        ([*numbered([1]), {"x": [1.0, 2.0], "a": 1.0, "b": 1.0}], {}, "`collate=` must pad them"),
    ],
)
def test_bad_data_is_refused_before_anything_is_written(tmp_path, train, settings, cause):
    with pytest.raises(ValueError, match=cause):
        rows_learned(tmp_path / "run", train, **settings)
    assert not (tmp_path / "run").exists()


@given(n_rows=st.integers(1, 40), batch_size=st.integers(1, 12), data=st.integers(1, 4), sample=st.integers(1, 3))
def test_ranks_get_every_row_once_and_never_one_alone(n_rows, batch_size, data, sample):
    order, seen = BatchOrder(n_rows, batch_size, seed=0, least_rows=2), []
    for rows in map(order.rows, range(order.steps_per_epoch)):
        assert min(2, n_rows, batch_size - 1) <= len(rows) <= batch_size
        shares = list(map(partial(Grid(data, sample).share, len(rows), 2), range(data * sample)))
        assert len({len(share.own) for share in shares}) == 1
        for share in shares:
            assert len(share.own) >= 2
            assert set(share.own) <= set(share.pooled)
            seen += [rows[position] for position in share.own if position < share.end]
    assert sorted(seen) == list(range(n_rows))
