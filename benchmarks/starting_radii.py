"""The quick mode of `tune` on two pretrained text models as published, for docs/tuning.md. Needs mtrobust[text].

python benchmarks/starting_radii.py --emobank FOLDER
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers
import tyro

from mtrobust import Task, TrainConfig, Trainer, tune

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))


def scan(name, kind, task, rows, target):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    layer = next(key for key, module in model.named_modules() if module is model.get_input_embeddings())

    def collate(own):
        options = {"padding": True, "truncation": True, "max_length": 32, "return_token_type_ids": False}
        tokens = tokenizer([row["text"] for row in own], return_tensors="pt", **options)
        return {**tokens, task.name: target(own, tokens)}

    print(f"\n{name}: an embedding's length is about {model.get_input_embeddings().weight.norm(dim=1).median():.2g}")
    with tempfile.TemporaryDirectory() as folder:
        config = TrainConfig(output=folder, batch_size=16, precision="bf16")
        tune(lambda own: Trainer(model, [task], own, collate=collate, perturb=layer), config, rows, quick=True)


def main(emobank: str):
    import emobank as corpus

    rows = [row for row in corpus.read_rows(emobank) if row["split"] == "dev" and abs(float(row["V"]) - 3) >= 0.4]
    scan(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
        Task.classification("positive", 2),
        rows,
        lambda own, _: torch.tensor([float(row["V"]) > 3 for row in own]).long(),
    )
    scan(
        "distilbert/distilgpt2",
        transformers.AutoModelForCausalLM,
        Task.next_token("next", 50257),
        rows,
        lambda _, tokens: tokens["input_ids"].masked_fill(tokens["attention_mask"] == 0, -100),
    )


if __name__ == "__main__":
    tyro.cli(main)
