"""Each kind of file gives the cells that were put in it."""

import csv
import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from records import plant_rows, write_csv

from mtrobust import Encoder, Table
from mtrobust.tables import delimited
from mtrobust.tables import table as table_module
from mtrobust.tables.chunk import Reading
from mtrobust.tables.files import read_chunks

ROWS = plant_rows(60)
FRAME = pd.DataFrame(ROWS[1:], columns=ROWS[0]).astype(dict.fromkeys(["temp", "pressure", "flow", "yield"], float))
ROLES = {"regression": ["yield"], "classification": ["grade"]}


def read(data, **options):
    """The encoder, all rows, and all that was reported."""
    notes = []
    encoder = Encoder.fit(data, **ROLES | options, report=notes.append)
    reading = {name: options[name] for name in ("encoding", "date_order") if name in options}
    table = Table(encoder, data, **reading, report=notes.append)
    return encoder, table.batch(np.arange(len(table))), "\n".join(notes)


def assert_reads_as(data, expected=FRAME, **options):
    torch.testing.assert_close(read(data, **options)[1], read(expected)[1], equal_nan=True)


def saved(tmp_path, frame, **options):
    frame.to_csv(tmp_path / "t.csv", **{"index": False} | options)
    return tmp_path / "t.csv"


def as_r_writes(separator):
    lines = FRAME.set_axis(map(str, range(1, 61))).to_csv(
        sep=separator, quoting=csv.QUOTE_NONNUMERIC, index_label=False
    )
    return lambda path: path.write_text(lines)


def workbook(sheets):
    def write(path):
        book = openpyxl.Workbook(write_only=True)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(path)

    return write


CELLS = [list(FRAME), *FRAME.to_numpy().tolist()]
WRITERS = {
    "row names.txt": as_r_writes(","),
    "row names and spaces.txt": as_r_writes(" "),
    "aligned.dat": lambda path: path.write_text(FRAME.to_string(index=False)),
    "aligned with an index.dat": lambda path: path.write_text("Plant 7\n\n" + FRAME.to_string()),
    "spaces before quotes.csv": lambda path: path.write_text("\n".join('"' + '", "'.join(row) + '"' for row in ROWS)),
    "commas after the rows alone.csv": lambda path: path.write_text(
        ",".join(ROWS[0]) + "\n" + "".join(",".join(row) + ",\n" for row in ROWS[1:])
    ),
    "details above.csv": lambda path: write_csv(path, [["Target", "yield", *[""] * 4], ["Rows", 60, *[""] * 4], *ROWS]),
    "groups above.csv": lambda path: write_csv(path, [["in"] * 4 + ["out"] * 2, *ROWS]),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(
            path, orient=orient, indent=1, index=orient == "columns"
        )
        for orient in ("records", "columns", "split", "table")
    },
    "one line of lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
    "plain.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "notes first.xlsx": workbook(
        {"notes": [["About the yield"]], "data": [["Title"], [], *([None, *row] for row in CELLS)]}
    ),
    "typed with commas.xlsx": workbook(
        {
            "data": [
                CELLS[0],
                *(
                    [str(row[0]).replace(".", ","), f"{row[1] * 10:,.0f}".replace(",", "."), *row[2:]]
                    for row in CELLS[1:]
                ),
            ]
        }
    ),
    "named index.parquet": lambda path: FRAME.set_axis(pd.Index(np.arange(60) ** 2, name="key")).to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_kind_of_file_gives_the_frames_result(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_reads_as(tmp_path / name)


def test_a_label_that_is_its_columns_name_does_not_move_the_header(tmp_path):
    frame = FRAME.assign(grade=FRAME.grade.replace("fair", "grade"))
    encoder, (x, _), _ = read(saved(tmp_path, frame, index=True), regression=[])
    assert (len(x), [column.name for column in encoder.numbers]) == (60, ["flow", "pressure", "temp", "yield"])
    with pytest.raises(ValueError, match="has no column 'good'; it has '', 'temp'"):
        read(tmp_path / "t.csv", regression=[], classification=["good"])


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
def test_a_file_with_no_header_is_told_so(tmp_path, name):
    (FRAME.to_csv if name == "t.csv" else FRAME.to_excel)(tmp_path / name, header=False, index=False)
    with pytest.raises(ValueError, match="seems to have no header"):
        read(tmp_path / name)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_read_when_it_is_named(tmp_path, encoding):
    frame = FRAME.rename(columns={"temp": "temp °C"}).replace("north", "nörth")
    with pytest.raises(ValueError, match=r"not UTF-8 text.*--encoding"):
        read(saved(tmp_path, frame, encoding=encoding))
    assert read(tmp_path / "t.csv", encoding=encoding)[0] == read(frame)[0]
    with pytest.raises(ValueError, match="there is no encoding 'zip'"):
        read(tmp_path / "t.csv", encoding="zip")


def test_sheets_are_chosen_by_name_where_several_fit(tmp_path):
    workbook({"2023": CELLS[:31], "2024": [CELLS[0], *CELLS[31:]]})(path := tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match=r"both '2023' and '2024'; name a sheet, as in .*t.xlsx:2023"):
        read(path)
    assert_reads_as([f"{path}:2023", f"{path}:2024"])
    path.write_text("temp,yield")
    with pytest.raises(ValueError, match="as a spreadsheet"):
        read(path)


@pytest.mark.parametrize("block_bytes", [128, 2**22])
def test_a_row_of_gaps_keeps_its_place_and_a_blank_line_has_none(tmp_path, monkeypatch, capsys, block_bytes):
    encoder = Encoder.fit(FRAME[["temp", "flow", "yield"]], regression="yield")
    rows = ["19.5,1", "", ",", *["22.1,0.5"] * 30, *[","] * 90, "", "20,"]
    (tmp_path / "t.csv").write_text("\n".join(["temp,flow", *rows, ",", ",", ""]))
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", block_bytes)
    found = Table(encoder, tmp_path / "t.csv", with_targets=False)
    assert "ends with 2 empty row(s)" in capsys.readouterr().err
    expected = Table(encoder, pd.read_csv(tmp_path / "t.csv")[:-2], with_targets=False)
    assert len(found) == len(expected) == 123
    torch.testing.assert_close(found.batch(np.arange(123)), expected.batch(np.arange(123)))


@pytest.mark.parametrize("missing", [[-200], []])
def test_a_marker_is_missing_whether_it_is_named_or_found(tmp_path, missing):
    marked = FRAME.assign(temp=FRAME.temp.mask(FRAME.index % 20 == 4, -200))
    _, (x, _), notes = read(saved(tmp_path, marked, sep=";", decimal=","), missing=missing)
    torch.testing.assert_close(x, read(marked.replace(-200, np.nan))[1][0])
    assert ("'temp' has 3 cell(s) far from all the others, such as '-200,0'" in notes) == (not missing)


def test_a_class_called_na_is_counted_or_kept(tmp_path):
    path, count = saved(tmp_path, FRAME.replace("good", "NA")), (FRAME.grade == "good").sum()
    encoder, _, notes = read(path)
    assert encoder.targets[1].labels == ["fair", "None"]
    assert f"'grade' has {count} cell(s) that mark a gap, such as 'NA'" in notes
    encoder, (_, y), _ = read(path, missing=[])
    assert (encoder.targets[1].labels, (y[:, 1] == 1).sum()) == (["fair", "NA", "None"], count)


def test_each_column_is_taken_for_what_it_is(tmp_path):
    lead = np.where(np.arange(60) % 3, np.nan, np.arange(60) / 7).round(2)
    extras = {
        "lead": ["<LOD" if np.isnan(value) else value for value in lead],
        "stages": ["1Stage", "2Stage", "3Stage"] * 20,
        "rooms": ["1", "2", "3", "more"] * 15,
        "ticket": [1000 + row if row % 4 else f"PC {row}" for row in range(60)],
        "seat": [f"{row // 6 + 1}{'ABCDEF'[row % 6]}" for row in range(60)],
    }
    encoder, (x, _), notes = read(saved(tmp_path, FRAME.assign(**extras)))
    assert {column.name: len(column.labels) for column in encoder.categories} == {"rooms": 4, "site": 3, "stages": 3}
    assert "'seat', 'ticket' is left out: it looks like an ID" in notes
    assert "'lead' has 40 cell(s) that are no numbers, such as '<LOD'" in notes
    torch.testing.assert_close(x[:, :5], read(FRAME.assign(lead=lead))[1][0][:, :5])


def test_the_commonest_of_very_many_categories_are_kept():
    towns = [f"town {n}" for n in np.random.default_rng(0).zipf(1.3, 3000) % 900]
    _, (x, _), notes = read(pd.concat([FRAME] * 50).assign(town=towns))
    assert x[:, -256:].sum() == pd.Series(towns).value_counts()[:256].sum()
    assert "only the commonest" in notes
    assert "unseen" not in notes


MOMENTS = pd.Series(pd.date_range("2023-01-05 08:30", periods=60, freq="293h"))
SPELLINGS = {
    "ISO": MOMENTS.dt.strftime("%Y-%m-%dT%H:%M:%S"),
    "with a zone": MOMENTS.dt.strftime("%Y-%m-%d %H:%M:%S+02:00"),
    "day first": MOMENTS.dt.strftime("%d/%m/%Y %H:%M"),
    "month first": MOMENTS.dt.strftime("%m/%d/%y %I:%M %p"),
    "dots": MOMENTS.dt.strftime("%d.%m.%Y %H:%M"),
    "year first": MOMENTS.dt.strftime("%Y/%m/%d %H:%M"),
    "month's name": MOMENTS.dt.strftime("%d %b %Y %H:%M"),
    "typed, in a zone": MOMENTS.dt.tz_localize("Asia/Tokyo"),
    "a spreadsheet's count": (MOMENTS - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1),
    "Unix milliseconds": (MOMENTS - pd.Timestamp(0)) // pd.Timedelta(milliseconds=1),
}


def date_parts(cells, **options):
    encoder, (x, _), _ = read(FRAME[["yield", "grade"]].assign(date=cells), **options)
    return {column.part: x[:, place].numpy() for place, column in enumerate(encoder.numbers)}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_timestamp_gives_its_parts_however_it_is_written(spelling):
    at, found = MOMENTS.dt, date_parts(SPELLINGS[spelling])
    parts = [at.date.map(lambda day: day.toordinal()), at.day_of_year, at.day, at.day_of_week, at.hour]
    assert list(found) == ["date", "day of the year", "day of the month", "weekday", "time of day"]
    for own, part in zip(found.values(), parts, strict=True):
        assert own == pytest.approx((part - part.mean()) / part.std(ddof=0), abs=1e-5)


def test_compact_dates_are_dates_and_named_so(tmp_path):
    path = saved(tmp_path, FRAME.assign(made=MOMENTS.dt.strftime("%Y%m%d")))
    assert_reads_as(path, FRAME.assign(made=MOMENTS.dt.date))
    assert "read as dates: 'made'" in read(path)[2]
    assert len(read(path, numeric=["made"])[0].numbers) == 4


def test_the_order_of_day_and_month_is_never_guessed():
    days = pd.Series(pd.date_range("2020-01-01", periods=60, freq="MS"))
    unclear = FRAME.assign(date=days.dt.strftime("%d/%m/%Y"))
    assert "'date' is left out: it has dates that do not show whether" in read(unclear)[2]
    assert_reads_as(unclear, FRAME.assign(date=days), date_order="day-first")
    with pytest.raises(ValueError, match="do not show whether the day or the month is first; give --date-order"):
        Table(read(FRAME.assign(date=days))[0], unclear)
    with pytest.raises(ValueError, match="are not all day-first"):
        Table(read(unclear, date_order="day-first")[0], FRAME.assign(date="01/31/2021"))


def test_a_key_that_comes_late_or_a_column_of_one_file_is_used(tmp_path):
    long = pd.concat([FRAME] * 280, ignore_index=True)
    late = long.assign(late=long.temp.where(long.index > 16_500))
    records = ({key: cell for key, cell in row.items() if cell == cell} for row in late.to_dict("records"))
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert_reads_as(tmp_path / "t.jsonl", late)
    files = [long[:16_501], late[16_501:]]
    assert_reads_as(files, late)
    encoder, _, notes = read(files)
    assert "missing in the tables that lack them: 'late'" in notes
    with pytest.raises(ValueError, match="has no column 'temp'"):
        Table(encoder, late.drop(columns="temp"))


def test_booleans_are_the_same_in_a_frame_and_in_its_file(tmp_path):
    frame = FRAME.assign(is_warm=FRAME.temp > 20)
    assert_reads_as(saved(tmp_path, frame), frame)


def test_a_data_frame_may_have_an_index_numbers_for_names_and_mixed_cells():
    indexed = FRAME.set_axis(pd.Index(np.arange(60) ** 2, name="key"))
    assert_reads_as(indexed.assign(notes=[1, "a", None, [2.5]] * 15), ignore=["notes"])
    assert_reads_as(FRAME.set_index("yield"))
    assert_reads_as(FRAME.rename(columns={"flow": 0, "pressure": 1, "yield": 2}), regression=[2])


@pytest.mark.parametrize("cut", [8, 1000])
def test_a_cache_file_that_was_cut_short_is_made_again(tmp_path, monkeypatch, cut):
    monkeypatch.setattr(table_module, "IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    expected = read(path := saved(tmp_path, FRAME))[1]
    (cached,) = tmp_path.glob("cache/mtrobust/*.arrow")
    whole = cached.read_bytes()
    cached.write_bytes(whole[:-cut])
    torch.testing.assert_close(read(path)[1], expected)
    assert cached.read_bytes() == whole


WORDS = st.text("abyzéß中 ,;|\"'\t\n-_", max_size=8).map(lambda middle: f"w{middle}x")
COLUMNS = [st.floats(-1e9, 1e9) | st.none(), st.integers(-(10**9), 10**9), WORDS | st.none(), WORDS]
TO_CSV = {
    "sep": st.sampled_from(",;\t|"),
    "decimal": st.sampled_from(".,"),
    "index": st.booleans(),
    "na_rep": st.sampled_from(["", "NA", "NaN"]),
    "quoting": st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    "lineterminator": st.sampled_from(["\n", "\r\n"]),
    "encoding": st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
}
OTHER_FORMATS = {
    "t.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
    "t.json": lambda frame, path: frame.to_json(path, double_precision=15),
    "t.xlsx": lambda frame, path: frame.to_excel(path),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
}


@st.composite
def frames(draw):
    n_rows, names = draw(st.integers(1, 25)), draw(st.lists(WORDS, min_size=1, max_size=5))
    columns = {
        f"{name}{place}": draw(st.lists(draw(st.sampled_from(COLUMNS)), min_size=n_rows, max_size=n_rows))
        for place, name in enumerate(names * draw(st.integers(1, 3)))
    }
    # Its decimals tell the mark, where 1.234 alone could not.
    return pd.DataFrame(columns | {"y": np.arange(n_rows) + 0.25}), columns


@settings(max_examples=150)
@given(
    frames(), st.sampled_from(["t.csv", "t.csv", "t.csv", "t.txt.gz", *OTHER_FORMATS]), st.fixed_dictionaries(TO_CSV)
)
def test_every_cell_that_pandas_writes_is_read_back(drawn, name, options):
    frame, columns = drawn
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        OTHER_FORMATS[name](frame, path) if name in OTHER_FORMATS else frame.to_csv(path, **options)
        is_utf_16 = name not in OTHER_FORMATS and options["encoding"] == "utf-16"
        (chunk,) = read_chunks(path, ["y"], Reading(encoding="utf-16" if is_utf_16 else "utf-8"))
    assert chunk.numbers("y").tolist() == frame.y.tolist()
    for column, cells in columns.items():
        if any(isinstance(cell, str) for cell in cells):
            assert chunk.labels(column).to_pylist() == cells
        else:
            assert chunk.numbers(column) == pytest.approx(np.array(cells, float), rel=1e-14, abs=1e-14, nan_ok=True)
