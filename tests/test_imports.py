"""Imports point one way."""

import re

from launching import ROOT


def test_each_folder_imports_only_from_those_before_it_in_the_docs():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "development.md").read_text(), re.MULTILINE)
    assert set(order) == {path.parent.name for path in ROOT.glob("mtrobust/*/__init__.py")}
    for place, folder in enumerate(order):
        for path in (ROOT / "mtrobust" / folder).rglob("*.py"):
            imported = set(re.findall(r"(?:from|import) mtrobust\.(\w+)", path.read_text()))
            assert not imported & set(order[place + 1 :]), path
