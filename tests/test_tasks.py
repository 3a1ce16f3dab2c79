"""The built-in tasks' losses against PyTorch's and Hugging Face's, and their metrics against scikit-learn's."""

import math
from functools import partial

import pytest
import sklearn.metrics
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from records import metric_rows
from scenarios import quiet_config
from torch import nn
from torch.utils.data import TensorDataset
from torchmetrics import classification, regression
from torchmetrics.text import Perplexity

from mtrobust import RobustLoss, Task, Trainer, assess


def plain_loss(task, output, target):
    return RobustLoss([task], rho=0)(lambda x: x, output, [target])[0]


@given(
    seed=st.integers(0, 999),
    pixels=st.sampled_from([(), (1,), (4,), (2, 3)]),
    is_weighted=st.booleans(),
    ignored=st.sampled_from([-100, -1, 0, 255]),
    class_axis=st.sampled_from([1, -1]),
)
def test_averaged_over_labels_it_is_pytorchs_cross_entropy(seed, pixels, is_weighted, ignored, class_axis):
    torch.manual_seed(seed)
    logits, labels = torch.randn(7, 4, *pixels), torch.randint(4, (7, *pixels))
    labels[torch.rand(labels.shape) < 0.4], labels[0], labels[1] = ignored, ignored, 1
    weights = torch.rand(4) + 0.1 if is_weighted else None
    options = {"class_weights": weights, "ignore_index": ignored, "class_axis": class_axis}
    found = plain_loss(Task.classification("t", 4, average="labels", **options), logits.movedim(1, class_axis), labels)
    torch.testing.assert_close(found, F.cross_entropy(logits, labels, weights, ignore_index=ignored))


def test_averaged_over_rows_a_short_row_counts_as_much_as_a_long_one():
    logits, labels = torch.randn(3, 4, 5), torch.randint(4, (3, 5), dtype=torch.uint8)
    labels[0, 1:], labels[2] = 255, 255
    expected = sum(F.cross_entropy(logits[[row]], labels[[row]].long(), ignore_index=255) for row in (0, 1)) / 2
    torch.testing.assert_close(plain_loss(Task.classification("t", 4, ignore_index=255), logits, labels), expected)


@given(seed=st.integers(0, 999), n_labels=st.integers(1, 4), missing=st.sampled_from([math.nan, -100]))
def test_binary_labels_have_pytorchs_loss(seed, n_labels, missing):
    torch.manual_seed(seed)
    logits, targets, weights = 5 * torch.randn(9, n_labels), torch.randint(2, (9, n_labels)), torch.rand(n_labels) + 0.5
    known = torch.rand(9, n_labels) < 0.7
    known[0] = True
    expected = F.binary_cross_entropy_with_logits(logits, targets.float(), pos_weight=weights, reduction="none")
    make = Task.binary if n_labels == 1 else partial(Task.multilabel, n_labels=n_labels)
    task = make("t", pos_weight=weights, average="labels")
    torch.testing.assert_close(
        plain_loss(task, logits, torch.where(known, targets, missing).squeeze(1)), expected[known].mean()
    )


def test_weighted_rows_are_attacked_as_the_loss_that_they_stand_for():
    model, x, labels = nn.Conv1d(2, 3, 1).double(), torch.randn(6, 2, 5).double(), torch.randint(3, (6, 5))
    labels[:3, 2:] = -100

    def summed(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none").sum(1) / 3.5  # labels in a row, on average

    found = []
    for task in (Task.classification("t", 3, average="labels"), Task("t", summed)):
        loss = RobustLoss([task], rho=0.3).double()(model, x, [labels])
        found.append([loss, torch.autograd.grad(loss.sum(), model.weight)])
    torch.testing.assert_close(*found)


def test_perplexity_equals_hugging_faces(tmp_path):
    sizes = {"vocab_size": 11, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": torch.randint(1, 11, (length,))} for length in (1, 2, 11, 3, 11, 5, 2)]

    def pad(rows):
        ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    theirs = (Perplexity(ignore_index=-100), lambda logits, ids: (logits[:, :-1], ids[:, 1:]))
    config = quiet_config(tmp_path, batch_size=3, best_metric="val_perplexity/text")
    task = Task.next_token("text", 11, metrics={"theirs": theirs})
    metrics = Trainer(model, [task], config, collate=pad, perturb="wte").fit(rows, rows).metrics
    expected = model.eval()(**pad(rows)).loss.exp().item()
    assert [metrics["val_perplexity/text"], metrics["val_theirs/text"]] == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.parametrize("kind", ["module", "partial", "class weights"])
def test_a_loss_that_holds_tensors_follows_the_device(kind):
    weights = torch.ones(3)
    task = {
        "module": Task("t", nn.CrossEntropyLoss(weights, reduction="none")),
        "partial": Task("t", partial(F.cross_entropy, weight=weights, reduction="none")),
        "class weights": Task.classification("t", 3, class_weights=weights),
    }[kind]
    devices = set()

    class Operands(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("cross_entropy", "__getitem__"):
                devices.update(
                    value.device.type for value in [*args, *(kwargs or {}).values()] if torch.is_tensor(value)
                )
            return function(*args, **kwargs or {})

    with Operands():
        plain_loss(task, torch.empty(4, 3, device="meta"), torch.empty(4, dtype=torch.int64, device="meta"))
    assert devices == {"meta"}


def test_torchmetrics_are_exact_over_the_whole_set_and_by_set(tmp_path):
    x = torch.randn(53, 7)
    kind, fault, tags, size = x[:, :3].argmax(1), (x[:, 3] > 0).long(), (x[:, 4:6] > 0).float(), x[:, 6].clone()
    kind[::5], fault[::7], tags[::3, 0], size[::4] = -100, -100, torch.nan, torch.nan
    f1 = classification.MulticlassF1Score(3)
    each = classification.MulticlassJaccardIndex(3, average=None)
    tasks = [
        Task.classification("kind", 3, metrics={"f1": f1, "iou": each}),
        Task.binary("fault", metrics={"auroc": classification.BinaryAUROC()}),
        Task.multilabel("tags", 2, metrics={"f1": classification.MultilabelF1Score(2, average="micro")}),
        Task.regression("size", metrics={"r2": regression.R2Score()}),
    ]
    data, model = TensorDataset(x, kind, fault, tags, size), nn.Linear(7, 7)
    parts = {"early": TensorDataset(*data[:20]), "late": TensorDataset(*data[20:])}
    config = quiet_config(tmp_path, steps=30, eval_every=10, learning_rate=0.03, best_metric="val_auroc/fault/late")
    metrics = Trainer(model, tasks, config).fit(data, parts).metrics

    output, late = model(x).detach(), (torch.arange(53) >= 20) & (fault >= 0)
    chosen, known = output[:, :3].argmax(1), ~tags.isnan()
    expected = {
        "val_f1/kind": sklearn.metrics.f1_score(kind[kind >= 0], chosen[kind >= 0], average="macro"),
        "val_iou_2/kind": sklearn.metrics.jaccard_score(kind[kind >= 0], chosen[kind >= 0], average=None)[2],
        "val_auroc/fault": sklearn.metrics.roc_auc_score(fault[fault >= 0], output[fault >= 0, 3]),
        "val_auroc/fault/late": sklearn.metrics.roc_auc_score(fault[late], output[late, 3]),
        "val_f1/tags": sklearn.metrics.f1_score(tags[known], output[:, 4:6][known] > 0),
        "val_r2/size": sklearn.metrics.r2_score(size[~size.isnan()], output[~size.isnan(), 6]),
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert not f1.update_called, "the user's own is left alone"
    by_step = {row["step"]: row["val_auroc/fault/late"] for row in metric_rows(tmp_path)}
    assert by_step[10] < by_step[30]
    assert assess(model, tasks, data)["tasks"]["kind"]["f1"] == pytest.approx(expected["val_f1/kind"])


@pytest.mark.parametrize(
    ("make", "labels", "cause"),
    [
        (lambda: Task.classification("t", 2, class_weights=[1]), [0], "must have 2 value"),
        (lambda: Task.classification("t", 2, average="all"), [0], "average must be one of"),
        (lambda: Task.classification("t", 2, metrics={"f1": len}), [0], "must be a Metric or one of torchmetrics"),
        (
            lambda: Task.classification("t", 2, metrics={"a": classification.MultilabelAUROC(3)}),
            [0],
            "'a' does not suit",
        ),
        (lambda: Task.multilabel("t", 2), [[0, 2]], "takes labels from 0 to 1.*found 2"),
        (lambda: Task.next_token("t", 2), [0], r"takes token ids \[rows, tokens\]"),
    ],
)
def test_a_task_that_does_not_fit_is_refused_before_anything_is_written(tmp_path, make, labels, cause):
    with pytest.raises(ValueError, match=cause):
        Trainer(nn.Linear(1, 2), [make()], quiet_config(tmp_path / "run")).fit(
            TensorDataset(torch.ones(1, 1), torch.tensor(labels))
        )
    assert not (tmp_path / "run").exists()


def test_a_binary_metric_of_two_classes_judges_the_second():
    logits, labels = torch.randn(30, 2), torch.randint(2, (30,))
    model, task = nn.Linear(2, 2), Task.classification("t", 2, metrics={"auroc": classification.BinaryAUROC()})
    expected = sklearn.metrics.roc_auc_score(labels, model(logits).detach().softmax(1)[:, 1])
    assert assess(model, [task], TensorDataset(logits, labels))["tasks"]["t"]["auroc"] == pytest.approx(expected)


def test_logits_with_the_classes_last_get_a_hint():
    with pytest.raises(ValueError, match="pass class_axis=-1"):
        plain_loss(Task.classification("t", 3), torch.randn(2, 5, 3), torch.zeros(2, 5).long())
