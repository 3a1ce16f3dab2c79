"""How long the exact premium takes to reach."""

import sys
from functools import partial
from pathlib import Path

import contenders
import numpy as np
from timing import side_by_side, table

from mtrobust import RobustLoss, Task

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from oracles import linear_problem, minimise, squared_closed_form, wide_noise

RHO, TOLERANCE = contenders.RHO, 0.05
MOST_VALUES = 2**27  # in the peer's ζ, of which it holds several copies


def time_to_accuracy(device):
    """A linear model's squared error at the optimal λ: the fewest samples whose value is within 5% of the premium."""

    def row(d, rows):
        model, x, y, residuals = linear_problem(d, rows)
        model, x, y = model.to(device), x.to(device), y.to(device)
        lam, exact = minimise(partial(squared_closed_form, residuals, rho=RHO, d=d), low=1)

        def ours(samples):
            settings = {"rho": RHO, "n_samples": samples, "epsilon": wide_noise(RHO, d)[0], "lam": lam}
            return partial(RobustLoss([Task.regression("y")], **settings), model, x, y)

        def peer(samples):
            loss = contenders.peer_loss(contenders.Head(model, 0), x, y, samples)
            loss.lam.data.fill_(lam)
            return partial(loss, x, y)

        def fewest(make):
            samples = 2
            while True:
                value = make(samples)
                error = np.sqrt(np.mean([(value().item() - exact) ** 2 for _ in range(2)])) / (
                    exact - np.mean(residuals**2)
                )
                if error <= TOLERANCE or 2 * samples * x.numel() > MOST_VALUES:
                    return samples, error, lambda value=value: value().sum().backward()
                samples *= 2

        (few, our_error, our_step), (many, error, step) = fewest(ours), fewest(peer)
        own, theirs = side_by_side(our_step, step)
        bound = "" if error <= TOLERANCE else "never; over "
        return (
            d,
            rows,
            f"{few} ({our_error:.2%})",
            own,
            f"{many:,} ({error:.1%})",
            theirs,
            f"{bound}{theirs.median / own.median:,.0f}x",
        )

    header = ["d", "rows", "our samples (error)", "ours, ms", "peer's samples (error)", "peer, ms", "speed-up"]
    table("Time to 5% of the exact premium", header, (row(d, rows) for d, rows in [(20, 256), (20, 4096), (200, 256)]))
