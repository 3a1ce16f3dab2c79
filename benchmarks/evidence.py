"""When does robust training help? Prints the tables of docs/results.md, and draws its pictures.

    python benchmarks/evidence.py --data FOLDER [--only STUDY ...]

FOLDER holds gas_turbine/, beijing_air/ and emobank/. It needs mtrobust[benchmarks,images,text]. Each study's result
is kept in --runs, and a study that has one is not run again.
"""

import json
from pathlib import Path
from statistics import fmean

import evidence_deep as deep
import evidence_tables as tables
import torch
import tyro
from matplotlib.figure import Figure
from timing import table

PICTURES = Path(__file__).parents[1] / "docs" / "results"
STUDIES = {
    "gas_turbine": ("Gas turbine, later years", tables),
    "beijing_site": ("Beijing air, another site", tables),
    "beijing_season": ("Beijing air, another season", tables),
    "chicago_trains": ("Chicago trains, later years", tables),
    "baseball": ("Baseball, a later era", tables),
    "city_weather": ("Weather, other cities", tables),
    "images": ("Overlaid clothes, ResNet-18", deep),
    "text": ("EmoBank, MiniLM", deep),
    "text_longer": ("EmoBank, MiniLM, three epochs", deep),
}
MARKS = {
    "plain": ("o", "0.2"),
    "input noise": ("s", "tab:green"),
    "PGD training": ("D", "tab:purple"),
    "boosted trees": ("^", "tab:brown"),
    "importance weights": ("v", "tab:olive"),
    "CORAL": ("X", "tab:cyan"),
    "mtrobust, round cost": ("P", "tab:orange"),
    "mtrobust": ("*", "tab:red"),
}


def shifted(method):
    return fmean(method["shifted"].values())


def draw(title, result, path):
    figure = Figure(figsize=(9.4, 2.9), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, method in result["methods"].items():
        marker, colour = MARKS[name]
        style = {"marker": marker, "color": colour, "s": 150 if marker == "*" else 55, "alpha": 0.8, "linewidths": 0}
        left.scatter(
            method["clean"],
            shifted(method),
            label=f"{name}, {method['seconds']:,.{int(method['seconds'] < 10)}f} s",
            **style,
        )
        if method["worst"]:
            right.scatter(method["clean"], method["worst"][-1], **style)
    for axes, label in {left: "shifted error", right: f"worst-case error at {result['radii'][-1]:g}"}.items():
        axes.set(xlabel="clean error", ylabel=label)
        axes.margins(0.12)
        axes.locator_params(nbins=4)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{title} (lower and further left is better)", x=0.01, ha="left", fontsize=11)
    figure.legend(loc="outside right center", frameon=False, title="method, training time", alignment="left")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90, metadata={"Software": None})


def print_tables(results):
    """Each method's shifted error against the tuned plain model's."""
    rows, changes = [], []
    for name, result in results.items():
        plain, *others = map(shifted, result["methods"].values())
        changes.append([error / plain - 1 for error in others])
        found = result["methods"]["mtrobust"]["chosen"]
        rows.append([STUDIES[name][0], f"{plain:.3f}", *(f"{change:+.1%}" for change in changes[-1]), found])
    rows.append(["mean", "", *(f"{fmean(column):+.1%}" for column in zip(*changes, strict=True)), ""])
    table("Tables", ["table", *tables.METHODS, "it found"], rows)


def print_deep(title, result):
    shifts = list(result["methods"]["plain"]["shifted"])
    header = [
        "method",
        "chosen",
        "clean",
        *shifts,
        *(f"worst case at {radius:g}" for radius in result["radii"]),
        "seconds",
    ]
    rows = [
        [
            name,
            own["chosen"],
            *(f"{error:.3f}" for error in (own["clean"], *own["shifted"].values(), *own["worst"])),
            own["seconds"],
        ]
        for name, own in result["methods"].items()
    ]
    table(title, header, rows)


def main(data: Path = Path("data"), runs: Path = Path("runs/evidence"), only: tuple[str, ...] = tuple(STUDIES)):
    torch.set_num_threads(1)
    results = {}
    for name in only:
        (title, kind), kept = STUDIES[name], runs / f"{name}.json"
        if not kept.exists():
            kept.write_text(json.dumps(kind.run_study(getattr(kind, name)(data), runs / name)))
        results[name] = json.loads(kept.read_text())
        draw(title, results[name], PICTURES / f"{name}.png")
        if kind is deep:
            print_deep(title, results[name])
    if on_tables := {name: result for name, result in results.items() if STUDIES[name][1] is tables}:
        print_tables(on_tables)


if __name__ == "__main__":
    tyro.cli(main)
