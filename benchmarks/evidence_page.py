"""Writes docs/results.md from what evidence.py measured. Every verdict on it is computed."""

import numpy as np
from scipy import stats

INTRODUCTION = """\
# Results

Does robust training help? `python benchmarks/evidence.py --data FOLDER` trains every model below on the CPU and writes
this page. It takes about 30 minutes on one core.

**Error** is the mean over tasks of the RMSE in training standard deviations, or of the error rate. Each cell is the
mean over seeds, ± a 95% t interval. *Clean* is held out from the training domain. *Worst case* moves each clean row by
the robust model's ρ, by projected gradient ascent for each task.

Every method gets the same number of tuning trials, none of which sees the shifted test data, and keeps the step with
the least validation error. Plain methods spend their trials on weight decay. The others spread them over weight decay
and ρ, or the length of Gaussian input noise, for which three times each ρ is tried. *ρ by task* reads the robust
method's own trials task by task. Each section ends with what every radius would have bought; picking one from that
table would be tuning on the test data.
"""
STUDIES = {
    "gas_turbine": (
        "Gas turbine",
        "A 64-wide MLP, 1,000 steps. Trained on 2011–2013, tuned by leaving one of those years out, and shifted to\n"
        "2014–2015. Clean rows are every tenth week. Data: Kaya, Tüfekci and Uzun (UCI 551).",
    ),
    "beijing_air": (
        "Beijing air quality",
        "A 64-wide MLP, 1,000 steps, on log(1 + concentration). Trained on Guanyuan, tuned on Gucheng, and shifted to\n"
        "Dingling, outside the city. Clean rows are every tenth week. Data: Song Chen (UCI 501).",
    ),
    "images": (
        "Overlaid Fashion-MNIST",
        "The image recipe, cut down for a CPU: timm's tiny `test_resnet` from scratch, 400 steps of 48 scenes,\n"
        "and a shared adversary. This data has no natural shift, so ours is synthetic: a 3 × 3 blur.\n"
        "Data: Xiao, Rasul and Vollgraf, Zalando Research.",
    ),
}
COLUMNS = ("clean", "shifted", "worst case")


def by_seed(method, column):
    return np.array([run[column] for run in method["runs"]]).mean(1)


def half_width(values):
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)


def change(method, baseline, column):
    """Paired by seed."""
    base, differences = by_seed(baseline, column), by_seed(method, column) - by_seed(baseline, column)
    share = differences.mean() / base.mean()
    text = f"{abs(share):.1%} {'lower' if share < 0 else 'higher'}"
    return share, text if abs(differences.mean()) > half_width(differences) else f"{text} (within noise)"


def comparison(title, method, baseline):
    return f"- **{title}:** " + "; ".join(f"{column} {change(method, baseline, column)[1]}" for column in COLUMNS) + "."


def section(name, result):
    title, description = STUDIES[name]
    methods = result["methods"]
    lines = [
        f"## {title}",
        "",
        description,
        f"{result['trials']} trials and {len(methods['plain, UW']['runs'])} seeds a method.",
        "",
    ]
    lines += [f"| method | chosen | clean | shifted | worst case at {result['radius']:g} |", "|---|---|---|---|---|"]
    for label, method in methods.items():
        chosen = ", ".join(
            f"{key} {np.round(value, 6).tolist()}" for key, value in method["settings"].items() if key != "weighting"
        )
        cells = (f"{by_seed(method, c).mean():.3f} ± {half_width(by_seed(method, c)):.3f}" for c in COLUMNS)
        lines.append(
            f"| {label} | {chosen.replace('rho', 'ρ').replace('weight_decay', 'decay')} | {' | '.join(cells)} |"
        )

    robust, plain = methods["robust, UW"], methods["plain, UW"]
    lines += ["", comparison("Robust against plain, both with UW", robust, plain)]
    lines.append(comparison("Robust against input noise", robust, methods["input noise, UW"]))
    if "robust, UW, ρ by task" in methods:
        lines.append(comparison("ρ by task against plain", methods["robust, UW, ρ by task"], plain))
    lines.append(comparison("UW against equal weights, both plain", plain, methods["plain, equal weights"]))
    before, after = (np.mean([run["shifted"] for run in method["runs"]], axis=0) for method in (plain, robust))
    tasks = ", ".join(
        f"{task} {old:.3f} → {new:.3f}" for task, old, new in zip(result["tasks"], before, after, strict=True)
    )
    lines.append(f"- **Shifted error by task, plain → robust:** {tasks}.")

    clean, shifted, worst = (change(robust, plain, column)[0] for column in COLUMNS)
    aims = {"worst-case error at least 20% lower": worst <= -0.2}
    if name == "gas_turbine":
        aims["shifted error at least 10% lower, for at most 5% more clean error"] = shifted <= -0.1 and clean <= 0.05
    lines += [f"- The aim of {aim} is **{'met' if met else 'missed'}**." for aim, met in aims.items()]
    lines += [
        "",
        "| untuned: robust against plain at ρ | clean | shifted | worst case at that ρ |",
        "|---|---|---|---|",
    ]
    for row in result["trade"]:
        lines.append(f"| {row['rho']:g} | {' | '.join(change(row['robust'], row['plain'], c)[1] for c in COLUMNS)} |")
    return "\n".join(lines) + "\n"


def write_page(results, path):
    path.write_text(
        "\n".join([INTRODUCTION, *(section(name, result) for name, result in results.items())]), encoding="utf-8"
    )
