"""Real architectures on two ranks of the shipped FSDP2 and ZeRO 3 configs, against one process."""

import importlib.util

import peft
import pytest
import safetensors.torch
import torch
import transformers
from architectures import MODELS, gpt2, lora, rows_for, run_architecture
from launching import run_scenarios
from scenarios import assert_same

import mtrobust

BLOCKS = {
    "bert": [f"body.encoder.layer.{n}" for n in range(4)],
    "gpt2": [f"body.transformer.h.{n}" for n in range(4)],
    "vit": [f"body.layers.{n}" for n in range(4)],
    "resnet": [
        "body.encoder.stages.0.layers.0",  # only one of its two convolutions is large
        *(f"body.encoder.stages.{s}.layers.{n}.layer.{c}" for s, n in [(0, 1), (0, 2), (1, 0), (1, 1)] for c in (0, 1)),
    ],
    "timm": [f"body.blocks.{n}" for n in range(4)],
    "attention": ["body.1", *(f"body.3.layers.{n}" for n in range(4))],
}
ROUNDING = 0.05  # of an update, under bf16
TIGHT = {"gather_once": False}
RECOMPUTED = {"activation_checkpointing": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    torch.manual_seed(1)
    gpt2().save_pretrained(folder)
    return str(folder)


def update_gap(found, expected):
    """As a share of the one-process update, which may be small beside an absolute tolerance."""
    gap, update = (
        torch.cat([(weights[name] - value).flatten() for name, value in expected["model"].items()]).norm()
        for weights in (found["model"], expected["start"])
    )
    return gap / update


def problems(base):
    return {name: {"name": name} for name in BLOCKS} | {
        "meta": {"name": "bert", "how": "meta"},
        "files": {"name": "gpt2", "how": "meta", "weights": {"body": base}},
        "lora": {"name": "lora", "arguments": [base]},
        "bf16": {"name": "gpt2", "precision": "bf16"},
        "narrow": {"name": "lora", "arguments": [base, "bfloat16"], "precision": "bf16"},
    }


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("one")
    outcomes = run_scenarios(folder, problems(base), ranks=1, script="architectures.py")
    return {name: outcome for name, (outcome,) in outcomes.items()}


@pytest.fixture(scope="module", params=[pytest.param(e, marks=pytest.mark.xdist_group(e)) for e in ("fsdp2", "zero3")])
def launched(request, tmp_path_factory, base):
    engine, folder, given = request.param, tmp_path_factory.mktemp(request.param), problems(base)
    if engine == "zero3" and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs the extra mtrobust[deepspeed]")
    resumed = given["narrow"] | TIGHT | {"output": str(folder / "resumed")}
    scenarios = given | {f"{name} tight": given[name] | TIGHT for name in [*BLOCKS, "lora", "bf16", "narrow"]}
    scenarios |= {f"{name} recomputed": given[name] | TIGHT | RECOMPUTED for name in ("gpt2", "lora")}
    scenarios |= {
        "normed": given["resnet"] | {"batch_norm": True},
        "normed recomputed": given["resnet"] | {"batch_norm": True} | RECOMPUTED,
        "stopped": resumed | {"stop_after": 2},
        "resumed": resumed,
        "to one": given["gpt2"] | {"stop_after": 2},
    }
    metered = given["bert"] | TIGHT | {"precision": "bf16", "steps": 1, "lam": 10.0, "meters": True}
    scenarios |= {f"{count} gradients": metered | {"search_steps": count} for count in (1, 12)}
    for name in ("gpt2", "lora"):
        scenarios[name] = scenarios[name] | {"saves": True}
    if engine == "zero3":
        scenarios["zero.Init"] = given["files"] | {"how": "zero.Init", "weights": str(folder / "start.safetensors")}
        scenarios = {"zero.Init": scenarios.pop("zero.Init")} | scenarios
        torch.manual_seed(0)
        safetensors.torch.save_model(MODELS["gpt2"](), folder / "start.safetensors")
    outcomes = run_scenarios(folder, scenarios, engine, script="architectures.py")
    for name, ranks in outcomes.items():
        assert "error" not in ranks[0], (name, ranks[0])
        assert ranks[0]["engine"] == {"fsdp2": "FSDPNetwork", "zero3": "DeepSpeedEngine"}[engine]
    return engine, folder, {name: ranks[0] for name, ranks in outcomes.items()}


@pytest.mark.parametrize("name", BLOCKS)
def test_an_architecture_is_sharded_by_block_and_matches_one_process(launched, one_process, name):
    engine, _, outcomes = launched
    for layout in (name, f"{name} tight"):
        assert_same(outcomes[layout], one_process[name], layout)
        assert update_gap(outcomes[layout], one_process[name]) < 1e-3
        assert outcomes[layout]["held"] < 0.51
        assert outcomes[layout]["units"] == (BLOCKS[name] if engine == "fsdp2" else [])
    assert one_process[name]["most whole"] == 1
    assert outcomes[f"{name} tight"]["most whole"] < 0.7


@pytest.mark.parametrize("name", ["meta", "files", "lora", "lora tight"])
def test_a_meta_model_and_an_adapter_match_one_process(launched, one_process, name):
    assert_same(launched[2][name], one_process[name.split()[0]], name)


def test_a_model_that_was_built_under_zero_init_matches_one_process(launched, one_process):
    engine, _, outcomes = launched
    if engine != "zero3":
        pytest.skip("only for ZeRO 3")
    assert_same(outcomes["zero.Init"], one_process["gpt2"], "zero.Init")


@pytest.mark.parametrize("name", ["gpt2", "lora", "normed"])
def test_activation_checkpointing_runs_blocks_again_and_changes_nothing(launched, name):
    outcomes = launched[2]
    found, expected = outcomes[f"{name} recomputed"], outcomes.get(f"{name} tight", outcomes[name])
    assert_same(found, expected, name)
    assert found["layer calls"] > 1.2 * expected["layer calls"]


def test_under_bf16_weights_are_gathered_in_16_bits_but_not_for_a_float32_pass(launched, one_process):
    outcomes = launched[2]
    assert one_process["bf16"]["rounded"] == [(False, False), (True, False)]
    assert outcomes["bf16 tight"]["rounded"] == [(False, False), (True, True)]
    for name in ("bf16", "bf16 tight"):
        assert update_gap(outcomes[name], one_process["gpt2"]) < ROUNDING


def test_memory_does_not_grow_with_the_searchs_passes(launched):
    """ZeRO 3's backward pass would leave a cast of the whole model in autocast's cache each time."""
    assert launched[2]["12 gradients"]["peak"] < 1.05 * launched[2]["1 gradients"]["peak"]


def test_frozen_weights_stay_in_16_bits(launched, one_process):
    outcomes = launched[2]
    for outcome in (outcomes["narrow"], outcomes["narrow tight"], one_process["narrow"]):
        assert outcome["narrow"] > 0.98
        assert update_gap(outcome, one_process["lora"]) < ROUNDING


def test_an_adapter_resumes_bit_for_bit(launched):
    assert_same(launched[2]["resumed"], launched[2]["narrow tight"], "resumed", tolerance=0)


def test_each_rank_writes_its_half_and_one_process_resumes_from_them(launched, one_process):
    folder = launched[1] / "to one"
    first, second = (path.stat().st_size for path in sorted(folder.glob("checkpoints/step-000000002/*")))
    assert 0.9 < first / second < 1.1
    assert_same(run_architecture(folder, "gpt2"), one_process["gpt2"], "2 → 1")


def test_a_sharded_model_leaves_in_its_own_format(launched, base):
    folder = launched[1]
    for name, exported, own in [
        ("gpt2", MODELS["gpt2"](), transformers.AutoModelForCausalLM.from_pretrained),
        ("lora", lora(base), peft.AutoPeftModelForCausalLM.from_pretrained),
    ]:
        x = rows_for(exported).tensors[0]
        expected = mtrobust.load(folder / name, exported).body(x).logits
        assert torch.equal(own(folder / name / "own")(x).logits, expected)
    assert all(
        "lora" in key for key in safetensors.torch.load_file(folder / "lora" / "own" / "adapter_model.safetensors")
    )
