"""Each recipe's quick mode on two ranks in bf16 with the starts split, on its real data."""

import importlib.util
import math
import os
import sys
from pathlib import Path

import pytest
from launching import ROOT, launcher, run
from records import metric_rows

from mtrobust.storage import load_tensors

FASHION = Path("/usr/share/datasets/fashion-mnist")


def run_recipe(name, engine, folder, *arguments, **environment):
    options = [
        "--quick",
        "--sample-parallel",
        2,
        "--n-starts",
        2,
        "--precision",
        "bf16",
        "--no-wandb",
        "--output",
        folder,
    ]
    result = run([*launcher(engine), ROOT / "recipes" / f"{name}.py", *options, *arguments], env=environment)
    assert f"{'DDP' if engine == 'ddp' else 'DeepSpeed ZeRO 3'} on cpu, grid 1 × 2" in result.stderr
    row = metric_rows(folder)[-1]
    tasks = [key.partition("/")[2] for key in row if key.startswith("robust_loss/")]
    assert row["skipped_steps"] == 0
    assert all(
        row[f"robust_loss/{task}"] > row[f"loss/{task}"] and math.isfinite(row[f"val_loss/{task}"]) for task in tasks
    )
    assert (folder / "evaluation.json").exists()
    return row, tasks, load_tensors(folder / "model.safetensors")[0]


@pytest.fixture
def fashion():
    if not FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")


def test_beijing(real_data, tmp_path):
    row, tasks, _ = run_recipe("beijing_air", "ddp", tmp_path, "--data", real_data("beijing_air"))
    assert len({row[f"val_rows/{task}"] for task in tasks}) == 6, "each task has its own missing labels"


@pytest.mark.usefixtures("fashion")
@pytest.mark.parametrize(("engine", "frozen"), [("ddp", True), ("zero3", False)])
def test_images(tmp_path, engine, frozen):
    apart = Path(sys.prefix, "images")  # where `./run test` puts timm
    if not apart.is_dir() and not importlib.util.find_spec("timm"):
        pytest.skip("needs the extra mtrobust[images]")
    path = os.pathsep.join([str(Path(__file__).with_name("cpu_torchvision")), str(apart)]) if apart.is_dir() else ""
    *_, state = run_recipe("images", engine, tmp_path, "--frozen" if frozen else "--no-frozen", PYTHONPATH=path)
    assert state["backbone.bn1.num_batches_tracked"] == (0 if frozen else 3)


@pytest.mark.usefixtures("fashion")
def test_dense(tmp_path):
    assert run_recipe("dense", "ddp", tmp_path)[1] == ["segmentation", "offset"]


@pytest.mark.parametrize("engine", ["ddp", "zero3"])
def test_text(real_data, tmp_path, engine):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "a", "and", "of", "to", ",", "."]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes))
    encoder.save_pretrained(tmp_path)
    *_, state = run_recipe(
        "text", engine, tmp_path / "run", "--data", real_data("emobank"), "--encoder", tmp_path, "--weight-decay", 0
    )
    moved = (state["encoder.embeddings.word_embeddings.weight"] != encoder.embeddings.word_embeddings.weight).any(1)
    assert moved[:5].tolist() == [False, True, True, True, False], "the embeddings of the tokens that occur still learn"
