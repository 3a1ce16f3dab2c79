"""A pretrained causal language model reads a stream, and a second head rates each sentence. Needs mtrobust[text].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/language_model.py --data FOLDER

The token embeddings are perturbed. emobank.py says where the data comes from.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import emobank
import torch
import transformers
from datasets import IterableDataset
from torch import nn

from mtrobust import Task, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(
    output=Path("runs/language_model"), steps=500, batch_size=16, learning_rate=1e-4, eval_every=250, stress_radii=()
)
MODEL, MOST_TOKENS = "distilbert/distilgpt2", 64


class Writer(nn.Module):
    def __init__(self, name: str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.language = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        width = self.language.config.hidden_size
        self.rater = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict:
        output = self.language(input_ids, attention_mask=attention_mask, output_hidden_states=True, use_cache=False)
        mask = attention_mask[..., None]
        return {"text": output, "valence": self.rater((output.hidden_states[-1] * mask).sum(1) / mask.sum(1))}


def set_up(training: TrainConfig, data: str, name: str, quick: bool, build: Callable[[str], Writer] = Writer) -> tuple:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"

    def encoded(row: dict) -> dict:
        tokens = tokenizer(row["text"], truncation=True, max_length=MOST_TOKENS)
        return {"input_ids": tokens["input_ids"], "valence": emobank.ratings(row)["valence"]}

    def split(name: str) -> IterableDataset:
        stream = emobank.stream_rows(data, name)
        stream = stream.shuffle(training.seed, buffer_size=10_000) if name == "train" else stream
        return (stream.take(10) if quick else stream).map(encoded).select_columns(["input_ids", "valence"])

    torch.manual_seed(training.seed)
    model = build(name)
    # The collator's "labels" are the target of the one task that has no entry of its own.
    tasks = [
        Task.next_token("text", model.language.config.vocab_size),
        Task.regression("valence", unit=emobank.RATING_STD),
    ]
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    embedding = next(name for name, module in model.named_modules() if module is model.language.get_input_embeddings())
    trainer = Trainer(model, tasks, training, collate=collate, perturb=embedding, description={"model": name})
    return trainer, split("train"), split("dev"), split("test")


def main(data: str, training: TrainConfig = TRAINING, model: str = MODEL, quick: bool = False) -> None:
    """Fine-tune on the official training split. rho is a Euclidean length over a sentence's token embeddings.

    Args:
        data: The folder with emobank.csv, or a data set on the Hub with its columns.
        model: A name on the Hub, or a folder.
        quick: A few steps, to try the set-up.
    """
    if quick:
        training = replace(training, steps=4, epochs=None, batch_size=4, stress_batches=1)
    trainer, train, validation, test = set_up(training, data, model, quick)
    if trainer.fit(train, validation).finished:
        trainer.evaluate(test, title="On the test split")


if __name__ == "__main__":
    run_recipe(main)
