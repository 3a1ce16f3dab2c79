"""The recipes' quick modes, several in one launch, with stand-ins for the pretrained models and for EmoBank."""

import csv
import random
import sys
from dataclasses import replace
from importlib import import_module

import torch
import transformers
from launching import ROOT
from scenarios import outcome_of, run_all

from mtrobust import Trainer

sys.path += [str(ROOT / "recipes"), str(ROOT / "benchmarks")]

WORDS = ["the", "a", "and", "of", "to", "rain", "sun", "falls", "shines", "good", "bad", ",", "."]


def write_stand_ins(folder):
    """Sentences in EmoBank's layout, and small real architectures with no dropout. Returns the models by recipe."""
    chance, ids = random.Random(0), range(90)

    def sentence():
        return " ".join(chance.choice([word, word.title()]) for word in chance.choices(WORDS, k=chance.randint(2, 30)))

    rows = [[i, ("train", "dev", "test")[i % 3], *(chance.uniform(2, 4) for _ in "VAD"), sentence()] for i in ids]
    with (folder / "emobank.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "split", "V", "A", "D", "text"], *rows])
    (folder / "meta.tsv").write_text("id\tcategory\n" + "".join(f"{i}\t{chance.choice('xyz')}\n" for i in ids))

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"vocab_size": len(tokens), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = transformers.BertConfig(
        intermediate_size=16, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes
    )
    gpt = transformers.GPT2Config(
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=2, eos_token_id=3, **sizes
    )
    torch.manual_seed(0)
    for name, model in {
        "text": transformers.BertModel(bert),
        "language_model": transformers.GPT2LMHeadModel(gpt),
    }.items():
        model.save_pretrained(folder / name)
        transformers.BertTokenizer({token: place for place, token in enumerate(tokens)}).save_pretrained(folder / name)
    return {name: str(folder / name) for name in ("text", "language_model")}


def run_quick(output, recipe, arguments, **settings):
    """Through the recipe's own `main`."""
    module, outcomes = import_module(recipe), []

    class Watched(Trainer):
        def fit(self, *data):
            result = super().fit(*data)
            outcomes.append(outcome_of(self, result))
            return result

    module.Trainer = Watched
    training = replace(module.TRAINING, output=output, wandb=False, quiet=True, **settings)
    module.main(training=training, quick=True, **arguments)
    module.Trainer = Trainer
    return outcomes[0]


if __name__ == "__main__":
    run_all(run_quick)
