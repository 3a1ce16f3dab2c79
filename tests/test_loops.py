"""The scripts of docs/loops.md, as they stand there, on two ranks."""

import re
import sys

import pytest
import torch
from launching import ROOT, launcher, run

SCRIPTS = dict(
    re.findall(r"^## ([^\n]+)\n\n```python\n(.+?)```", (ROOT / "docs" / "loops.md").read_text(), re.M | re.S)
)
SAVE = """
uw, robust = (module.uw, module.robust) if "module" in dir() else (uw, robust)
state = {"log_var": uw.log_var.detach(), "lam": robust.lam, "rows": robust.readings.n_labelled}
state["ranks"] = robust.grid.size
torch.save(state, f"rank{robust.grid.rank}.pt")
"""


@pytest.mark.parametrize(
    ("title", "rows_a_rank"), [("Accelerate", 16), ("Lightning", 16), ("Hugging Face's Trainer", 8)]
)
def test_lambda_and_the_variances_stay_the_same_on_both_ranks(tmp_path, title, rows_a_rank):
    (tmp_path / "loop.py").write_text(SCRIPTS[title] + SAVE)
    start = [sys.executable] if title == "Lightning" else launcher()  # it starts its own ranks
    run([*start, "loop.py"], cwd=tmp_path, env={"ACCELERATE_USE_CPU": "true"})
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert (first["ranks"], first["rows"].tolist()) == (2, [2 * rows_a_rank] * 2)
    assert first["log_var"].abs().max() > 0.04, "further than two steps of Adam"
    assert first["lam"].min() > 0
