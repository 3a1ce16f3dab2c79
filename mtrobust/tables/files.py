"""Tables from files, folders, the Hugging Face Hub or memory, a chunk of rows at a time."""

import csv
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk, Reading, no_such_column
from mtrobust.tables.delimited import read_delimited
from mtrobust.tables.frames import HUB_NAME, open_dataset, read_in_memory, read_parquet
from mtrobust.tables.json_rows import read_json
lazy from mtrobust.tables.spreadsheets import read_spreadsheet

__all__ = ["MAX_COLUMNS", "as_list", "read_chunks", "version_of"]

MAX_COLUMNS = 10_000
_SPREADSHEET = re.compile(r"(?is)(?P<file>.+\.(xlsx|xlsm|xlsb|xls|ods))(:(?P<sheet>[^/]+))?")
_JSON = (".jsonl", ".ndjson", ".json")


def as_list(data: Any) -> list[Any]:
    return list(data) if isinstance(data, list | tuple) else [data]


def read_chunks(
    data: Any,
    needed: Collection[str],
    reading: Reading = Reading(),  # noqa: B008 (it is frozen)
    *,
    optional: Collection[str] = (),
    keeps_gaps: bool = False,
) -> Iterator[Chunk]:
    """`data` is one table or a list of them.

    Args:
        needed: The columns that each table must have.
        optional: Others that it may have. Both help to find the header.
        keeps_gaps: Keeps a file's rows of empty cells, so that its predictions stay in line with it.
    """
    for table in as_list(data):
        source = str(table) if isinstance(table, str | os.PathLike) else "the table"
        lacking, names = list(needed), dict[str, None]()
        try:
            for chunk in _read(table, source, [*needed, *optional], reading.encoding, keeps_gaps):
                names |= dict.fromkeys(chunk.names)
                if (width := max(len(names), len(chunk.names))) > MAX_COLUMNS:
                    raise InputError(f"{source} has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
                lacking = [name for name in lacking if chunk.find(name) is None]
                if lacking and not _plain_name(source).endswith(_JSON):  # where a key may first come late
                    break
                yield replace(chunk, reading=reading)
        except (OSError, UnicodeError, csv.Error, pa.ArrowException) as error:
            if isinstance(error, UnicodeError) or "invalid UTF8" in str(error):
                raise InputError(
                    f"{source} is not {reading.encoding.upper()} text; give its encoding, as in --encoding cp1252 or "
                    '--encoding utf-16, or save it as "CSV UTF-8"'
                ) from None
            raise InputError(f"cannot read {source}: {error}") from None
        if not names:
            raise InputError(f"{source} has no rows")
        if lacking:
            raise no_such_column(source, lacking[0], list(names))


def version_of(table: Any) -> Any:
    """JSON that is the same in every process, until the table's files change. None for one that has no files."""
    if isinstance(table, str | os.PathLike):
        path, sheet = _file_and_sheet(str(table))
        if path.is_file():
            return [*_state_of(path), sheet]
        if not (path.is_dir() or HUB_NAME.fullmatch(str(table))):
            return None
        table = open_dataset(str(table))
    files = [_state_of(entry["filename"]) for entry in getattr(table, "cache_files", ())]
    return [table._fingerprint, files] if files else None


def _state_of(file: str | os.PathLike[str]) -> tuple[str, int, int]:
    return str(Path(file).resolve()), os.stat(file).st_size, os.stat(file).st_ctime_ns


def _file_and_sheet(source: str) -> tuple[Path, str | None]:
    spreadsheet = _SPREADSHEET.fullmatch(source)
    return (Path(spreadsheet["file"]), spreadsheet["sheet"]) if spreadsheet else (Path(source), None)


def _plain_name(source: str) -> str:
    return re.sub(r"\.(gz|bz2|zst)$", "", source.lower())


def _read(table: Any, source: str, wanted: Collection[str], encoding: str, keeps_gaps: bool) -> Iterator[Chunk]:
    if not isinstance(table, str | os.PathLike):
        return read_in_memory(table, source)
    path, sheet = _file_and_sheet(source)
    if path.is_dir() or (not path.exists() and HUB_NAME.fullmatch(source)):
        return read_in_memory(open_dataset(source), source)
    if not path.is_file():
        cause = "is not a regular file, and is read more than once" if path.exists() else "does not exist"
        raise InputError(f"{path} {cause}")
    if _SPREADSHEET.fullmatch(source):
        return read_spreadsheet(path, sheet, wanted, keeps_gaps)
    if _plain_name(source).endswith((".zip", ".xz", ".7z", ".tar")):
        raise InputError(f"{source} is an archive; unpack it, or compress the table as .gz, .bz2 or .zst")
    if _plain_name(source).endswith((".parquet", ".pq")):
        return read_parquet(path)
    if _plain_name(source).endswith(_JSON):
        return read_json(path, encoding, MAX_COLUMNS)
    return read_delimited(path, wanted, encoding, keeps_gaps)
