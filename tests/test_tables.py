"""Tables as people save them."""

import gzip
import json

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from records import plant_rows, write_csv

from mtrobust import Encoder, Table
from mtrobust.tables import delimited
from mtrobust.tables import table as table_module

ROWS = plant_rows(40)
ROLES = {"regression": ["yield"], "classification": ["grade"]}


def encoded(data, **roles):
    table = Table(Encoder.fit(data, **ROLES | roles), data)
    return table.batch(np.arange(len(table)))


def text(rows=ROWS, delimiter=",", ending="\n"):
    return "".join(delimiter.join(row) + ending for row in rows)


def edited(row, column, cell):
    rows = [list(row) for row in ROWS]
    rows[row][column] = cell
    return rows


SAVED = {
    "semicolons and decimal commas": text(delimiter=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{cell.replace(".", ",")}"' for cell in row] for row in ROWS]),
    "one column with a decimal comma": text([[row[0].replace(".", ","), *row[1:]] for row in ROWS], ";"),
    "tabs": text(delimiter="\t"),
    "spaces after commas": text(delimiter=", "),
    "byte-order mark and CRLF": "\ufeff" + text(ending="\r\n"),
    "title": "Plant report, March\n\n" + text(),
    "padded title": "Plant report,,,,,\n,,,,,\n" + text(),
    "empty rows": text([*ROWS[:5], [""], [""] * 6, ["  "], *ROWS[5:], [""]]),
    "other order": text([row[::-1] for row in ROWS]),
    "upper case": text().upper(),
    "mixed-case words": text([*ROWS[:9], *([cell.upper() for cell in row] for row in ROWS[9:])]),
    "full stop and full-width letters": text().replace("good", "good.", 1).replace("fair", "ｆａｉｒ", 1),
    "trailing delimiter": text([[*row, ""] for row in ROWS]),
    "data frame index": text([[str(index - 1) if index else "", *row] for index, row in enumerate(ROWS)]),
    "thousands marks": text([ROWS[0], *([row[0], f'"{float(row[1]):,.1f}"', *row[2:]] for row in ROWS[1:])]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_form_gives_the_clean_files_result(tmp_path, form):
    (tmp_path / "saved.csv").write_text(SAVED[form], newline="")
    expected = encoded(write_csv(tmp_path / "clean.csv", ROWS))
    torch.testing.assert_close(encoded(tmp_path / "saved.csv"), expected, rtol=0, atol=0)


def test_every_format_gives_the_same_rows(tmp_path):
    clean = write_csv(tmp_path / "clean.csv", edited(3, 0, ""))
    table = pyarrow.csv.read_csv(clean)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(clean.read_bytes()))
    dataset = datasets.Dataset(table).class_encode_column("grade")
    dataset.save_to_disk(tmp_path / "saved")
    (tmp_path / "repository").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "repository" / "test.parquet")
    halves = [
        write_csv(tmp_path / "1.csv", edited(3, 0, "NA")[:20]),
        write_csv(tmp_path / "2.tsv", [ROWS[0], *ROWS[20:]], delimiter="\t"),
    ]
    files = [tmp_path / name for name in ("a.parquet", "a.jsonl", "a.csv.gz", "saved")]
    for data in [*files, f"hf:{tmp_path / 'repository'}:test", halves, dataset, table.to_pydict(), table.to_pandas()]:
        torch.testing.assert_close(encoded(data), encoded(clean), equal_nan=True)


def test_json_lines_take_nan_and_mixed_types_and_name_a_bad_line(tmp_path):
    lines = [
        '{"a": 1, "yield": NaN, "grade": true}',
        "",
        '{"a": "n/a", "yield": 1, "grade": false}',
        '{"a": 3.5, "yield": "3"}',
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    expected = encoded({"a": [1, None, 3.5], "yield": [None, 1, 3], "grade": [True, False, None]})
    torch.testing.assert_close(encoded(tmp_path / "t.jsonl"), expected, equal_nan=True)
    for bad in ("[1]", "{oops", "[" * 10**5):
        (tmp_path / "t.jsonl").write_text("\n".join([*lines, bad]))
        with pytest.raises(ValueError, match="row 5: each line must be one JSON object"):
            encoded(tmp_path / "t.jsonl")


def test_encoding_worked_on_paper():
    columns = {
        "a": [1.0, 3.0, None, 2.0],
        "b": ["x", "None", "x", "NA"],
        "yield": [10, None, 30, 20],
        "grade": ["1.0", "2", "", "1"],
    }
    x, y = encoded(columns)
    z = 1.5**0.5
    torch.testing.assert_close(x, torch.tensor([[-z, 0, 0, 1], [z, 0, 1, 0], [0, 1, 0, 1], [0, 0, 0, 0]]))
    torch.testing.assert_close(y, torch.tensor([[-z, 0], [np.nan, 1], [z, np.nan], [0, 0]]), equal_nan=True)


@given(
    st.lists(st.floats(-1e3, 1e3), min_size=2, max_size=30, unique_by=lambda v: round(v, 2)), st.sampled_from([0, 1e9])
)
def test_statistics_merge_over_files(values, offset):
    values = np.array(values) + offset
    (column,) = Encoder.fit([{"a": part, "y": part} for part in np.array_split(values, 2)], regression=["y"]).targets
    assert (column.mean, column.std) == pytest.approx((values.mean(), values.std()), rel=1e-4, abs=1e-9)


def test_useless_columns_and_unseen_categories_are_reported():
    columns = pa.table(dict(zip(ROWS[0], zip(*ROWS[1:], strict=True), strict=True))).to_pydict()
    extras = {
        "same": [7] * 40,
        "id": [f"u{n}" for n in range(40)],
        "day": ["01/02/2024", "02/02/2024"] * 20,
        "no": [None] * 40,
    }
    notes = []
    encoder = Encoder.fit(columns | extras, **ROLES, report=notes.append)
    assert [column.name for column in encoder.inputs] == ["flow", "pressure", "temp", "site"]
    assert [note.split("'")[1] for note in notes] == ["day", "id", "no", "same"]
    table = Table(encoder, columns | {"site": ["west", "NORTH"] * 20}, report=notes.append)
    assert table.batch(np.arange(2))[0][:, 3:].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert "20 cell(s) unseen in training, such as 'west'" in notes[-1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (text(ROWS[:1]), "has no rows"),
        (text().replace("yield", "output"), "no column 'yield'; it has 'temp'"),
        (text().replace("flow", "temp"), "2 columns called 'temp'"),
        (
            "Title\n\n \n" + text([ROWS[0], [" "], [""], *edited(7, 2, "1.2.3")[1:]]),
            r"t.csv, row 13, column 'flow': '1.2.3'",
        ),
        (text(edited(2, 4, "inf")), "row 3, column 'yield': 'inf' is not a finite number"),
        (text([*ROWS[:4], ROWS[4][:3], *ROWS[5:]]), "row 5: expected 6 cells.*found 3"),
        (text([ROWS[0], *([f"{row[0]}%", *row[1:]] for row in ROWS[1:])]), "row 2, column 'temp'"),
        (text([ROWS[0], *([f"{row[0]} °C", *row[1:]] for row in ROWS[1:])]), "row 2, column 'temp'"),
        (text([*ROWS, ["800", "40000", "1", "Total", "20000", ""]]), "row 42, column 'site'.*row of totals"),
        ("a;yield;grade\n1.234;1;x\n2.345;2;y\n", "'1.234' may have a decimal or a thousands mark"),
        ("a,yield,grade\n1,1,Aa\n2,2,aa\n", "both 'Aa' and 'aa'.*--letter-case"),
        ("a,yield,grade\n1,5,x\n2,5,y\n", "target column 'yield' is 5 in every row"),
        ("yield,grade\n1,x\n2,y\n", "no input column"),
        (text([ROWS[0], ["°C", "hPa", "l/s", "", "", ""], *ROWS[1:]]), r"row of units below its header \(°C, hPa"),
        (text().encode("utf-16"), "not UTF-8"),
        (text().replace("north", "nörth").encode("cp1252"), "not UTF-8"),
        pytest.param(text([[*ROWS[0], *map(str, range(10_000))], ["1"] * 10_006]), "limit is 10,000", id="wide"),
    ],
)
def test_a_bad_file_gets_a_message_with_the_cause(tmp_path, content, cause):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=cause):
        encoded(tmp_path / "t.csv")


def test_a_large_table_is_memory_mapped_and_reads_the_same(tmp_path, monkeypatch):
    path = write_csv(tmp_path / "t.csv", plant_rows(2000))
    expected = encoded(path)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(table_module, "IN_MEMORY_BYTES", 5000)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for _ in range(2):
        torch.testing.assert_close(encoded(path), expected)
    assert len(list(tmp_path.glob("cache/mtrobust/*.arrow"))) == 1


def test_a_slice_of_a_hub_table_is_read_and_cached_once(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    rows = plant_rows(2000)
    table = pyarrow.csv.read_csv(write_csv(tmp_path / "whole.csv", rows))
    pyarrow.parquet.write_table(table, tmp_path / "repository" / "train.parquet")
    monkeypatch.setattr(table_module, "IN_MEMORY_BYTES", 5000)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split, part in {"train[:25%]": table[:500], "train[500:1000]:default": table[500:1000]}.items():
        for _ in range(2):
            torch.testing.assert_close(encoded(f"hf:{tmp_path / 'repository'}:{split}"), encoded(part))
    assert len(list(tmp_path.glob("cache/mtrobust/*.arrow"))) == 2
