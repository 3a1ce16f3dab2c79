"""A pretrained encoder rates a sentence's valence, arousal and dominance, and names its genre. Needs mtrobust[text].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/text.py --data FOLDER

The word embeddings are perturbed and still learn; padding stays. The data is EmoBank (Buechel and Hahn, EACL 2017 and
LAW 2017; CC BY-SA 4.0), rated by crowd workers: the corpus/ folder of github.com/JULIELab/EmoBank.
"""

import csv
from dataclasses import replace
from pathlib import Path

import datasets
import torch
import transformers
from torch import nn

from mtrobust import Task, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(output=Path("runs/text"), steps=750, batch_size=32, learning_rate=1e-4, eval_every=250)
RATINGS, RATING_MEAN, RATING_STD = {"valence": "V", "arousal": "A", "dominance": "D"}, 3.0, 0.3
TOKENS = 48


class Rater(nn.Module):
    def __init__(self, name: str, n_outputs: int) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name).train()
        self.heads = nn.Linear(self.encoder.config.hidden_size, n_outputs)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        states, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return self.heads((states * mask).sum(1) / mask.sum(1))


def read_emobank(data: str) -> list[dict]:
    """Rows with split, text, V, A, D and category."""
    if not Path(data, "emobank.csv").exists():
        return datasets.load_dataset(data, split="train").to_list()
    with Path(data, "meta.tsv").open(encoding="utf-8") as file:
        genres = {row["id"]: row["category"] for row in csv.DictReader(file, delimiter="\t")}
    with Path(data, "emobank.csv").open(encoding="utf-8", newline="") as file:
        return [row | {"category": genres[row["id"]]} for row in csv.DictReader(file)]


def main(
    data: str,
    training: TrainConfig = TRAINING,
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2",
    quick: bool = False,
) -> None:
    """Fine-tune on the official training split. rho is a Euclidean length over a sentence's word embeddings.

    Args:
        data: The folder with emobank.csv and meta.tsv, or a data set on the Hub with their columns.
        encoder: A name on the Hub, or a folder.
        quick: A few steps, to try the set-up.
    """
    if quick:
        training = replace(training, steps=3, batch_size=4, stress_batches=1, stress_radii=())
    rows, tokenizer = read_emobank(data), transformers.AutoTokenizer.from_pretrained(encoder)
    genres = sorted({row["category"] for row in rows})

    def split(name: str) -> datasets.Dataset:
        own = [row for row in rows if row["split"] == name][: 16 if quick else None]
        tokens = tokenizer([row["text"] for row in own], padding="max_length", truncation=True, max_length=TOKENS)
        ratings = {task: [(float(row[key]) - RATING_MEAN) / RATING_STD for row in own] for task, key in RATINGS.items()}
        return datasets.Dataset.from_dict(
            {**tokens, **ratings, "genre": [genres.index(row["category"]) for row in own]}
        )

    torch.manual_seed(training.seed)
    tasks = [*(Task.regression(name, unit=RATING_STD) for name in RATINGS), Task.classification("genre", len(genres))]
    model = Rater(encoder, len(RATINGS) + len(genres))
    embedding = next(name for name, module in model.named_modules() if module is model.encoder.get_input_embeddings())
    description = {"encoder": encoder, "genres": genres}
    trainer = Trainer(
        model, tasks, training, inputs=["input_ids", "attention_mask"], perturb=embedding, description=description
    )
    trainer.fit(split("train"), split("dev"))


if __name__ == "__main__":
    run_recipe(main)
