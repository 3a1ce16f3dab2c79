"""Where a model's weights come from, and which of them are stored."""

import itertools
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from architectures import MODELS, POOLED, Writer, gpt2, lora, rows_for, run_architecture
from hypothesis import given
from hypothesis import strategies as st
from scenarios import assert_same, quiet_config
from torch import nn

import mtrobust
from mtrobust import Callback, Task, Trainer, storage
from mtrobust.core.marks import checksum_of, samples_of
from mtrobust.core.pieces import Piece, Scattered, fill
from mtrobust.training.engines.blocks import find_blocks


@pytest.fixture
def base(tmp_path):
    gpt2().save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def size_of(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def pieces_of(tensor, cuts):
    bounds = [0, *sorted(min(cut, tensor.numel()) for cut in cuts), tensor.numel()]
    return [Piece(tensor.flatten()[a:b].clone(), a, tensor.shape) for a, b in itertools.pairwise(bounds)]


CUTS = st.lists(st.integers(0, 40), max_size=5)


@given(st.lists(st.integers(0, 4), max_size=3), CUTS, CUTS)
def test_pieces_of_any_layout_fill_those_of_any_other_and_add_up_to_the_whole(shape, written, read):
    whole = torch.randn(shape)
    stored, own = pieces_of(whole, written), pieces_of(torch.zeros(shape), read)
    for piece in own:
        fill(piece, Scattered(stored))
    assert torch.equal(torch.cat([piece.values for piece in own]), whole.flatten())
    assert sum(map(checksum_of, stored)) == checksum_of(whole)
    assert torch.tensor([samples_of(piece) for piece in stored]).sum(0).tolist() == samples_of(whole)


TYPES = st.sampled_from([torch.float64, torch.bfloat16, torch.int32, torch.bool, torch.float16])


@given(st.dictionaries(st.text(max_size=3), st.tuples(TYPES, st.lists(st.integers(0, 3), max_size=3)), max_size=5))
def test_the_safetensors_package_reads_what_is_streamed(tmp_path_factory, forms):
    tensors = {name: (9 * torch.randn(shape)).to(dtype).transpose(0, -1) for name, (dtype, shape) in forms.items()}
    storage.save_tensors(path := tmp_path_factory.mktemp("file") / "x", tensors, {})
    torch.testing.assert_close(safetensors.torch.load_file(path), tensors, rtol=0, atol=0)
    assert storage.load_tensors(path)[1] == {"format_version": storage.FORMAT_VERSION}


def test_an_adapters_files_leave_out_the_base_and_still_load(tmp_path, base):
    outcome = run_architecture(tmp_path / "run", "lora", [base])
    assert all("lora" in name or "level" in name for name in outcome["model"])
    assert size_of(tmp_path / "run") < 0.1 * size_of(tmp_path / "base")
    for folder, dtype in [("run", "float32"), ("run/best", "bfloat16")]:
        loaded = mtrobust.load(tmp_path / folder, lora(base, dtype)).state_dict()
        torch.testing.assert_close({name: loaded[name] for name in outcome["model"]}, outcome["model"], rtol=0, atol=0)
    assert_same(run_architecture(tmp_path / "run", "lora", [base]), outcome, "reopened", tolerance=0)


def test_another_base_is_refused_on_resuming_and_on_loading(tmp_path, base):
    run_architecture(tmp_path / "run", "lora", [base], stop_after=2, eval_every=1)
    other = transformers.GPT2LMHeadModel.from_pretrained(base)
    other.transformer.wpe.weight.data[-1, 5] += 1e-3  # which no row reaches
    other.save_pretrained(tmp_path / "edited")
    with pytest.raises(ValueError, match=r"frozen weight .*wpe.weight has other values"):
        run_architecture(tmp_path / "run", "lora", [str(tmp_path / "edited")], eval_every=1)
    gpt2().save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="Build the model from the same pretrained weights"):
        mtrobust.load(tmp_path / "run" / "best", lora(str(tmp_path / "other")))


def test_a_run_starts_from_an_adapter_without_missing_its_base(tmp_path, base, capsys):
    first = run_architecture(tmp_path / "first", "lora", [base])
    second = run_architecture(tmp_path / "second", "lora", [base], init_from=tmp_path / "first")
    assert "anew" not in capsys.readouterr().err
    torch.testing.assert_close({name: second["start"][name] for name in first["model"]}, first["model"])


class Drifts(Callback):
    def on_step(self, trainer):
        if trainer.step == 2:
            trainer.model.body.transformer.wpe.weight.mul_(1.5)


def fit_frozen(folder, body, callbacks=(), **settings):
    torch.manual_seed(0)
    model, tasks = Writer(body.requires_grad_(False)), [Task.next_token("text", body.config.vocab_size), POOLED[1]]
    config = quiet_config(folder, steps=4, batch_size=4, rho=0, checkpoint_every=1, **settings)
    Trainer(model, tasks, config, callbacks=callbacks).fit(rows_for(model))
    return model.state_dict()


def test_frozen_weights_from_no_file_are_stored_once_and_exported(tmp_path):
    body = gpt2()
    expected = fit_frozen(tmp_path / "whole", body)
    fit_frozen(tmp_path / "run", body, stop_after=3)
    once = size_of(tmp_path / "run" / "checkpoints" / "frozen.safetensors")
    assert size_of(tmp_path / "run") < 1.1 * once
    torch.testing.assert_close(fit_frozen(tmp_path / "run", gpt2()), expected, rtol=0, atol=0)
    torch.testing.assert_close(mtrobust.load(tmp_path / "run", Writer(gpt2())).state_dict(), expected, rtol=0, atol=0)


def test_a_frozen_weight_that_changes_is_stored_from_then_on(tmp_path, base):
    def fit(name, **settings):
        return fit_frozen(tmp_path / name, transformers.GPT2LMHeadModel.from_pretrained(base), [Drifts()], **settings)

    fit("run", stop_after=3)
    torch.testing.assert_close(fit("run"), fit("whole"), rtol=0, atol=0)
    assert len(storage.load_tensors(tmp_path / "run" / "model.safetensors")[0]) == 3


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "resnet", "attention"])
def test_a_meta_model_starts_as_its_own_constructor_would_have_it(tmp_path, name):
    expected, drawn = MODELS[name]().state_dict(), run_architecture(tmp_path, name, how="meta", steps=1, rho=0)["start"]
    for key, tensor in expected.items():
        if tensor.numel() > 1000 or (tensor.numel() > 1 and tensor.std() == 0):
            found, wanted = torch.std_mean(drawn[key]), torch.std_mean(tensor)
            torch.testing.assert_close(found, wanted, rtol=0.15, atol=0.1 * float(wanted[0]), msg=key)
    if name == "gpt2":
        assert torch.equal(drawn["body.lm_head.weight"], drawn["body.transformer.wte.weight"])
        assert not torch.equal(*(drawn[f"body.transformer.h.{n}.mlp.c_fc.weight"] for n in (0, 1)))


def test_a_meta_model_takes_the_weights_of_its_files(tmp_path, base):
    start = run_architecture(tmp_path / "run", "gpt2", how="meta", weights={"body": base}, steps=1)["start"]
    for key, tensor in safetensors.torch.load_file(f"{base}/model.safetensors").items():
        assert torch.equal(start[f"body.{key}"], tensor)


def test_weights_that_do_not_fit_are_named(tmp_path, base):
    stored = safetensors.torch.load_file(f"{base}/model.safetensors")
    safetensors.torch.save_file(stored | {"transformer.ln_f.bias": torch.zeros(3)}, tmp_path / "shape")
    del stored["transformer.ln_f.bias"]
    safetensors.torch.save_file(stored, tmp_path / "part")
    shutil.copy(f"{base}/config.json", tmp_path / "text")
    for weights, cause in [
        (base, "no tensor in .* has a name that the model has"),
        ({"body": tmp_path / "shape"}, r"ln_f.bias is \[128\], but \[3\]"),
        ({"body": tmp_path / "part"}, "lacks body.transformer.ln_f.bias"),
        ({"body": tmp_path / "text"}, "cannot read .* as safetensors"),
        ({"body": tmp_path / "absent"}, "cannot read .*absent"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run_architecture(tmp_path / "run", "gpt2", how="meta", weights=weights)
    assert not (tmp_path / "run").exists()


def test_a_meta_tensor_that_nothing_sets_is_refused(tmp_path):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 4))
        model.scale = nn.Parameter(torch.ones(4))
    with pytest.raises(ValueError, match="nothing gives scale a value"):
        Trainer(model, POOLED, quiet_config(tmp_path)).fit([(torch.ones(2), 1, 0.5)] * 8)


def test_blocks_leave_out_tied_weights_and_keep_experts_together():
    def layer():
        return nn.Sequential(nn.Linear(256, 256), nn.ReLU())

    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([layer(), layer()])

        def forward(self, x):
            return self.experts[int(x.sum() > 0)](x)

    model = nn.Sequential(layer(), Mixture(), Mixture(), layer(), layer())
    model[4][0].weight = model[0][0].weight
    assert find_blocks(model) == [model[1], model[2], model[3]]
    assert find_blocks(model, ["Mixture"]) == [model[1], model[2]]
    with pytest.raises(ValueError, match="wrap Layer, but"):
        find_blocks(model, ["Layer"])
