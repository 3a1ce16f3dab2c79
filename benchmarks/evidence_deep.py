"""The pretrained image and text recipes, cut down for a CPU: `mtrobust.tune` against rivals with as many trials."""

import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch import nn
from torch.utils.data import TensorDataset

import mtrobust
from mtrobust import Callback, Task, TrainConfig, Trainer
from mtrobust.records import read_run
from mtrobust.training.tuning.choice import choose, errors_in, next_radius
from mtrobust.training.tuning.premiums import suggested_radii
from mtrobust.training.tuning.trials import Fold, released, trial_errors

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))

ALLOWANCE = 0.05
DECAYS, LEAST_GAIN = (0.01, 0.3, 1.0, 3.0), 0.01  # the first is the default, which another must beat by that share
NOISES = (0.1, 0.2, 0.4)  # of the perturbed values' standard deviation
COMMON = {"precision": "bf16", "adversary": "shared", "export": "best", "audit_batches": 0, "stress_batches": 0}
COMMON |= {"wandb": False, "quiet": True, "epochs": None}


@dataclass
class Study:
    build: object  # a new model, and the module whose output takes input noise
    tasks: list
    config: TrainConfig
    geometry: dict
    train: object
    validation: object
    clean: object
    shifted: dict
    stress_rows: int
    radii: tuple  # of the attacks on the test rows
    only_trials: tuple | None = None  # radii for `tune`, in a study that is too long for rivals


def images(_):
    import fashion
    import images as recipe

    def build():
        model = recipe.Classifier("resnet18.a1_in1k", pretrained=True)
        return model, None

    sizes = {"fit": 25_600, "validation": 2000, "test": 4000}
    train, validation, test = (recipe.load(fashion.DEFAULT_SOURCE, *part) for part in sizes.items())
    pixels, *labels = test.tensors
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    shifts = {
        "blur": nn.functional.avg_pool2d(pixels, 3, 1, 1),
        "noise": (pixels + 0.1 * noise).clamp(0, 1),
        "contrast": 0.15 + 0.5 * pixels,
    }
    shifted = {name: TensorDataset(changed, *labels) for name, changed in shifts.items()}
    config = replace(recipe.TRAINING, rho=TrainConfig.rho, steps=400, eval_every=100, **COMMON)
    geometry = {"bounds": recipe.PIXELS}
    return Study(build, recipe.TASKS, config, geometry, train, validation, test, shifted, 192, radii=(0.2, 0.4))


def text(data):
    import emobank
    import text as recipe
    import transformers

    rows = emobank.read_rows(str(data / "emobank"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(recipe.ENCODER)
    tasks = [Task.regression(name, unit=emobank.RATING_STD) for name in emobank.RATINGS]

    def build():
        model = recipe.Tagger(recipe.ENCODER, tasks)
        return model, model.encoder.get_input_embeddings()

    def encoded(own):
        options = {"truncation": True, "max_length": 32, "padding": "max_length", "return_token_type_ids": False}
        tokens = tokenizer([row["text"] for row in own], return_tensors="pt", **options)
        return [{key: tokens[key][place] for key in tokens} | emobank.ratings(row) for place, row in enumerate(own)]

    seen = [row for row in rows if row["category"] != "SemEval"]
    splits = (encoded([row for row in seen if row["split"] == split]) for split in ("train", "dev", "test"))
    shifted = {"headlines": encoded([row for row in rows if row["category"] == "SemEval"])}
    config = replace(recipe.TRAINING, steps=220, eval_every=55, **COMMON)
    return Study(build, tasks, config, {"perturb": "word_embeddings"}, *splits, shifted, 96, radii=(0.08, 0.2))


def text_longer(data):
    """The recipe's own three epochs. The radii are the larger two that `tune` suggests for its plain model."""
    study = text(data)
    config = replace(study.config, steps=660, eval_every=110, precision="no")
    return replace(study, config=config, radii=(0.1, 0.2), only_trials=(0.05, 0.1))


class Stopwatch(Callback):
    """On a CPU it counts processor time, which other jobs on the machine hardly change."""

    def on_start(self, trainer):
        self.clock = time.process_time if trainer.launch.device.type == "cpu" else time.perf_counter
        self.start = self.clock()

    def on_end(self, trainer, result):
        trainer.log({"seconds": self.clock() - self.start})


def make_trainer(study, config, noise=0.0):
    model, layer = study.build()

    def noisy(values):
        """Each row gets its own strength, from 0 up, so that BatchNorm also knows clean rows."""
        if not model.training:
            return values
        shares = torch.rand(len(values), *[1] * (values.dim() - 1), device=values.device)
        strengths = noise * values.detach().std() * shares
        values = values + strengths * torch.randn_like(values)
        return values.clamp(*study.geometry["bounds"]) if "bounds" in study.geometry else values

    if noise and layer is None:
        model.register_forward_pre_hook(lambda _, inputs: noisy(inputs[0]))
    elif noise:
        layer.register_forward_hook(lambda _, __, output: noisy(output))
    return Trainer(model, study.tasks, config, callbacks=[Stopwatch()], **study.geometry)


def run_study(study, folder):
    chosen = tuned_alone(study, folder) if study.only_trials else tuned_with_rivals(study, folder)
    methods = {name: {"chosen": label} | tested(study, run) for name, (label, run) in chosen.items()}
    return {"radii": study.radii, "methods": methods}


def tune(study, config, **search):
    search |= {"allowance": ALLOWANCE, "stress_rows": study.stress_rows}
    return mtrobust.tune(partial(make_trainer, study), config, study.train, study.validation, **search)


def tuned_alone(study, folder):
    """Each method's chosen setting and run."""
    tuning = tune(study, replace(study.config, output=folder), radii=study.only_trials)
    return {"plain": ("", folder / "rho-0-fold-0"), "mtrobust": (f"ρ {tuning.rho:g}", tuning.folder)}


def tuned_with_rivals(study, folder):
    """The weight decay is tuned first, on plain runs. Each other method starts from that, and has three trials."""
    fold = Fold(study.train, study.validation, study.validation, study.validation)

    def errors_of(config, radius, noise=0.0):
        torch.manual_seed(config.seed)
        with released():
            trainer = make_trainer(study, config, noise)
            trainer.fit(study.train, study.validation)
            errors = trial_errors(trainer, fold, radius, study.stress_rows)
        print(config.output, errors.means(), flush=True)
        return errors

    plain = replace(study.config, rho=0.0)
    by_decay = {
        decay: errors_of(replace(plain, weight_decay=decay, output=folder / f"decay-{decay:g}"), 0.0).means()["clean"]
        for decay in DECAYS
    }
    decay = min(DECAYS, key=lambda decay: by_decay[decay] * (1 if decay == DECAYS[0] else 1 + LEAST_GAIN))
    config = replace(study.config, weight_decay=decay, output=folder / "tune")
    tuning = tune(study, config)
    radii, plain_run = suggested_radii(tuning.premiums), config.output / "rho-0-fold-0"

    def tuned(name, suggested):
        """By the rule that `tune` used."""
        runs, errors = {0.0: plain_run}, {0.0: tuning.trials[0.0]}
        for _ in suggested:
            value = next_radius(errors, ALLOWANCE, suggested)
            runs[value] = folder / f"{name}-{value:g}"
            attack = {"rho": value, "cost": "t-NC-2-inf"} if name == "radius" else {"rho": 0.0}
            own = replace(config, output=runs[value], **attack)
            errors[value] = errors_of(own, tuning.worst_case_at, noise=value if name == "noise" else 0.0)
        chosen = choose(errors, ALLOWANCE)
        return f"{name} {chosen:g}" if chosen else "the plain trial", runs[chosen]

    return {
        "plain": (f"decay {decay:g}", plain_run),
        "input noise": tuned("noise", NOISES),
        "PGD training": tuned("radius", radii),
        "mtrobust": (f"ρ {tuning.rho:g}", tuning.folder),
    }


def tested(study, run):
    """On the test data, which chooses nothing."""
    device = mtrobust.join_launch().device
    model = mtrobust.load(run, study.build()[0]).to(device)
    options = {"batch_size": 64, "stress_rows": 2 * study.stress_rows, "cost": "t-NC-2-2", **study.geometry}

    def error(result):
        return fmean(errors_in(result["tasks"]).values())

    with torch.autocast(device.type, torch.bfloat16, enabled=study.config.precision == "bf16"):
        clean = mtrobust.assess(model, study.tasks, study.clean, radii=study.radii, **options)
        shifted = {
            name: error(mtrobust.assess(model, study.tasks, rows, **options)) for name, rows in study.shifted.items()
        }
    worst = [error(point) for point in clean["stress"]["worst"][1:]]
    return {"clean": error(clean), "shifted": shifted, "worst": worst, "seconds": read_run(run)["result"]["seconds"]}
