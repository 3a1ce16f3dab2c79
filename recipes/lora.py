"""language_model.py with a frozen base and a LoRA adapter, which is all that is stored. Needs mtrobust[lora].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/lora.py --data FOLDER --precision bf16

The adapter also leaves in PEFT's own format, in adapter/ within the run's folder.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path

import language_model
import peft
import torch

from mtrobust import TrainConfig
from mtrobust.cli import run_recipe

TRAINING = replace(language_model.TRAINING, output=Path("runs/lora"), learning_rate=1e-3)


def adapted(name: str, rank: int = 4, dtype: torch.dtype = torch.float32) -> language_model.Writer:
    model = language_model.Writer(name, dtype)
    is_transposed = model.language.config.model_type == "gpt2"
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, fan_in_fan_out=is_transposed)
    model.language = peft.get_peft_model(model.language, adapter)
    return model


def main(
    data: str, training: TrainConfig = TRAINING, model: str = language_model.MODEL, rank: int = 4, quick: bool = False
) -> None:
    """Train an adapter on the official training split. With --precision bf16, the base stays in 16 bits.

    Args:
        data: The folder with emobank.csv, or a data set on the Hub with its columns.
        model: A name on the Hub, or a folder.
        rank: Of the adapter's matrices.
        quick: A few steps, to try the set-up.
    """
    if quick:
        training = replace(training, steps=4, epochs=None, batch_size=4, stress_batches=1)
    build = partial(adapted, rank=rank, dtype=torch.bfloat16 if training.precision == "bf16" else torch.float32)
    trainer, train, validation, test = language_model.set_up(training, data, model, quick, build)
    if trainer.fit(train, validation).finished:
        trainer.save_pretrained(training.output / "adapter", trainer.model.language)
        trainer.evaluate(test, title="On the test split")


if __name__ == "__main__":
    run_recipe(main)
