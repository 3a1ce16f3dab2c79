"""A pretrained encoder learns from two data sets, each padded batch by batch. Needs mtrobust[text].

    accelerate launch --config_file recipes/configs/ddp.yaml recipes/text.py --data FOLDER

One half of the sentences has ratings. The other has its genre, and for each word whether it began with a capital,
which the model is not shown. The word embeddings are perturbed. emobank.py says where the data comes from.
"""

from dataclasses import replace
from pathlib import Path

import emobank
import torch
import transformers
from torch import nn

from mtrobust import Task, TrainConfig, Trainer
from mtrobust.cli import run_recipe

TRAINING = TrainConfig(output=Path("runs/text"), epochs=3, batch_size=32, learning_rate=1e-4, eval_every=252)
ENCODER, MOST_TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 128


class Tagger(nn.Module):
    def __init__(self, name: str, tasks: list[Task]) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(name)
        self.encoder.pooler = None
        self.heads = nn.ModuleDict(
            {task.name: nn.Linear(self.encoder.config.hidden_size, task.width) for task in tasks}
        )

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        states, mask = self.encoder(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        mean = (states * mask).sum(1) / mask.sum(1)
        return {name: head(states if name == "capitals" else mean) for name, head in self.heads.items()}


def set_up(training: TrainConfig, data: str, encoder: str, quick: bool) -> tuple[Trainer, dict, dict, dict]:
    rows, tokenizer = emobank.read_rows(data), transformers.AutoTokenizer.from_pretrained(encoder)
    genres = sorted({row["category"] for row in rows})

    def tokens(row: dict) -> transformers.BatchEncoding:
        words = row["text"].lower().split()
        return tokenizer(words, is_split_into_words=True, truncation=True, max_length=MOST_TOKENS)

    def tagged(row: dict) -> dict:
        encoded, words = tokens(row), row["text"].split()
        owners = encoded.word_ids()  # only a word's first token has a label
        firsts = [None if word == before else word for before, word in zip([None, *owners], owners, strict=False)]
        labels = [-100 if word is None else int(words[word][0].isupper()) for word in firsts]
        return {**encoded, "labels": labels, "genre": genres.index(row["category"])}

    def split(name: str) -> dict[str, list[dict]]:
        """The collator pads "labels", which is the target of the task that its set is named after."""
        own = [row for row in rows if row["split"] == name][: 20 if quick else None]
        rated = [{**tokens(row), **emobank.ratings(row)} for row in own[::2]]
        return {"ratings": rated, "capitals": [tagged(row) for row in own[1::2]]}

    tasks = [
        *(Task.regression(name, unit=emobank.RATING_STD) for name in emobank.RATINGS),
        Task.classification("genre", len(genres)),
        Task.classification("capitals", 2, class_axis=-1, average="labels"),
    ]
    torch.manual_seed(training.seed)
    model, collate = Tagger(encoder, tasks), transformers.DataCollatorForTokenClassification(tokenizer)
    embedding = next(name for name, module in model.named_modules() if module is model.encoder.get_input_embeddings())
    description = {"encoder": encoder, "genres": genres}
    trainer = Trainer(model, tasks, training, collate=collate, perturb=embedding, description=description)
    return trainer, split("train"), split("dev"), split("test")


def main(data: str, training: TrainConfig = TRAINING, encoder: str = ENCODER, quick: bool = False) -> None:
    """Fine-tune on the official training split. rho is a Euclidean length over a sentence's word embeddings.

    Args:
        data: The folder with emobank.csv and meta.tsv, or a data set on the Hub with their columns.
        encoder: A name on the Hub, or a folder.
        quick: A few steps, to try the set-up.
    """
    if quick:
        training = replace(training, steps=4, epochs=None, batch_size=4, stress_batches=1, stress_radii=())
    trainer, train, validation, test = set_up(training, data, encoder, quick)
    if trainer.fit(train, validation).finished:
        trainer.evaluate(test, title="On the test split")


if __name__ == "__main__":
    run_recipe(main)
