"""EmoBank (Buechel and Hahn, EACL 2017 and LAW 2017; CC BY-SA 4.0): sentences that crowd workers rated.

The source is the corpus/ folder of github.com/JULIELab/EmoBank, or a data set on the Hub with its columns.
"""

import csv
from pathlib import Path

import datasets

RATINGS = {"valence": "V", "arousal": "A", "dominance": "D"}
RATING_MEAN, RATING_STD = 3.0, 0.3


def read_rows(source: str) -> list[dict]:
    """With split, text, V, A, D and category."""
    if not Path(source, "emobank.csv").exists():
        return datasets.load_dataset(source, split="train").to_list()
    with Path(source, "meta.tsv").open(encoding="utf-8") as file:
        genres = {row["id"]: row["category"] for row in csv.DictReader(file, delimiter="\t")}
    with Path(source, "emobank.csv").open(encoding="utf-8", newline="") as file:
        return [row | {"category": genres[row["id"]]} for row in csv.DictReader(file)]


def stream_rows(source: str, split: str) -> datasets.IterableDataset:
    file = Path(source, "emobank.csv")
    if file.exists():  # one sentence is the word "None"
        stream = datasets.IterableDataset.from_csv(str(file), keep_default_na=False)
    else:
        stream = datasets.load_dataset(source, split="train", streaming=True)
    return stream.filter(lambda row: row["split"] == split)


def ratings(row: dict) -> dict[str, float]:
    """Standardised."""
    return {name: (float(row[column]) - RATING_MEAN) / RATING_STD for name, column in RATINGS.items()}
