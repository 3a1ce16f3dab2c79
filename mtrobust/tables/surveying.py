"""Which of the training tables' columns the model takes, and what the user is told about them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from mtrobust.errors import InputError
from mtrobust.tables.chunk import Chunk, Reading, fold, no_such_column
from mtrobust.tables.columns import Categories, Column, DatePart, Numbers
from mtrobust.tables.files import MAX_COLUMNS, as_list, read_chunks
from mtrobust.tables.findings import listed
from mtrobust.tables.jobs import USUAL_MISSING, LetterCase
from mtrobust.tables.kinds import Kind
from mtrobust.tables.scaling import strays_in
from mtrobust.tables.survey import Survey, Unusable

__all__ = ["Roles", "Surveyed", "survey_tables"]

_SAMPLED_CELLS, _LEAST_SAMPLE, _MOST_SAMPLE = 2**23, 2**10, 2**16


@dataclass(frozen=True)
class Roles:
    """The columns that the user has named."""

    regression: Sequence[str]
    classification: Sequence[str]
    ignore: Sequence[str]
    categorical: Sequence[str]
    numeric: Sequence[str]

    @property
    def targets(self) -> list[str]:
        return [*self.regression, *self.classification]

    @property
    def others(self) -> list[str]:
        return [*self.ignore, *self.categorical, *self.numeric]


@dataclass
class Surveyed:
    inputs: list[Column] = field(default_factory=list)
    targets: list[Column] = field(default_factory=list)
    optional: list[str] = field(default_factory=list)  # inputs that only some of the tables have
    left_out: list[str] = field(default_factory=list)  # an index, or with nothing to learn from


def survey_tables(
    data: Any, roles: Roles, reading: Reading, letter_case: LetterCase, report: Callable[[str], None]
) -> Surveyed:
    if not roles.targets:
        raise InputError("name at least one target column with --regression or --classification")
    surveys = _Surveys(roles, report)
    names_by_table = []
    for table in as_list(data):
        names_by_table.append(set[str]())
        for chunk in read_chunks([table], roles.targets, reading, optional=roles.others):
            names_by_table[-1] |= surveys.add(chunk)
    surveys.require_named_columns()

    result, reasons = Surveyed(left_out=surveys.index_names), dict[str, list[str]]()
    for survey in surveys.targets:
        try:
            result.targets += survey.columns(surveys.n_rows, letter_case)
        except Unusable as reason:
            raise InputError(f"target column {survey.name!r} {reason}") from None
        _tell_of_stray_labels(survey, result.targets[-1], report)
    # In order of name, so that the order of a file's columns cannot change the model.
    for survey in sorted(surveys.inputs.values(), key=lambda survey: (fold(survey.name), survey.name)):
        try:
            result.inputs += survey.columns(surveys.n_rows, letter_case)
        except Unusable as reason:
            reasons.setdefault(str(reason), []).append(survey.name)
            result.left_out.append(survey.name)
        else:
            result.optional += [survey.name] * any(survey.name not in names for names in names_by_table)
    for reason_text, names in reasons.items():
        report(f"column {listed(names)} is left out: it {reason_text}")
    if not result.inputs:
        raise InputError("no input column is left besides the targets")
    _tell_of_inputs(result, report)
    return result


class _Surveys:
    """One for each column that any chunk has."""

    def __init__(self, roles: Roles, report: Callable[[str], None]) -> None:
        self.roles, self.report, self.n_rows = roles, report, 0
        self.targets = [Survey(name, "number", _MOST_SAMPLE, is_target=True) for name in roles.regression]
        self.targets += [Survey(name, "text", _MOST_SAMPLE, is_target=True) for name in roles.classification]
        self.inputs: dict[str, Survey] = {}
        self.index_names: list[str] = []
        self._seen: dict[str, None] = {}
        self._unnamed: set[int] = set()
        self._source = ""

    def add(self, chunk: Chunk) -> set[str]:
        """Returns the names of the inputs that it has."""
        self.n_rows, self._source = self.n_rows + len(chunk), self._source or chunk.source
        if any(name not in self._seen for name in chunk.names):
            self._add_columns(chunk)
        present = [survey for survey in self.inputs.values() if chunk.find(survey.name) is not None]
        for survey in (*self.targets, *present):
            survey.add(chunk)
        return {survey.name for survey in present}

    def require_named_columns(self) -> None:
        folded = set(map(fold, self._seen))
        for name in self.roles.others:
            if fold(name) not in folded:
                raise no_such_column(self._source, name, list(self._seen))

    def _add_columns(self, chunk: Chunk) -> None:
        self._seen |= dict.fromkeys(chunk.names)
        size = min(max(_SAMPLED_CELLS // len(chunk.names), _LEAST_SAMPLE), _MOST_SAMPLE)
        taken: set[int] = set()
        for name in (*self.roles.targets, *self.roles.others):
            if (place := chunk.find(name)) in taken:
                raise InputError(
                    f"column {name!r} is named twice among the targets, --ignore, --categorical and --numeric"
                )
            taken |= set() if place is None else {place}
        declared: dict[str, Kind] = dict.fromkeys(self.roles.categorical, "text")
        for name, kind in (declared | dict.fromkeys(self.roles.numeric, "number")).items():
            self.inputs.setdefault(name, Survey(name, kind, size))  # type: ignore[arg-type]
        known = taken | {chunk.find(name) for name in self.inputs}
        for place, name in enumerate(chunk.names):
            if place in known:
                continue
            if name in chunk.index_names:
                self.index_names.append(name)
            # Data frames save an unnamed index under no name, or under one of these.
            elif name and name != "Unnamed: 0" and not name.startswith("__index_level_"):
                self.inputs[name] = Survey(name, None, size)
            elif place not in self._unnamed and chunk.cells.column(place).null_count < len(chunk):
                self._unnamed.add(place)
                self.report(f"column {place + 1} is left out: it has no name")
        if len(self.inputs) > MAX_COLUMNS:
            raise InputError(
                f"the tables have {len(self.inputs):,} columns between them, and the limit is {MAX_COLUMNS:,}"
            )


def _tell_of_stray_labels(survey: Survey, column: Column, report: Callable[[str], None]) -> None:
    is_kept_whole = isinstance(column, Numbers) and column.stray_below is None and column.stray_above is None
    if is_kept_whole and (strays := strays_in(survey.numbers)):
        report(
            f"target column {survey.name!r} has values far from all the others, such as {strays[-1]:.10g}. "
            "They are learned as they stand; give any that marks a gap to --missing"
        )


def _tell_of_inputs(result: Surveyed, report: Callable[[str], None]) -> None:
    dates = dict.fromkeys(column.name for column in result.inputs if isinstance(column, DatePart))
    categories = [column for column in result.inputs if isinstance(column, Categories)]
    numbers = [column for column in result.inputs if isinstance(column, Numbers) and column.name not in dates]
    notes = {
        "read as dates: {}": list(dates),
        "never shifted, as counts or codes (--numeric makes one a measurement): {}": [
            column.name for column in numbers if column.is_code
        ],
        "only the commonest categories are told apart in {}": [c.name for c in categories if c.is_partial],
        "missing in the tables that lack them: {}": result.optional,
        "NA and its like are labels, as --missing does not list them, in {}": [
            column.name
            for column in (*categories, *result.targets)
            if isinstance(column, Categories) and set(column.labels) & set(USUAL_MISSING)
        ],
    }
    for note, names in notes.items():
        if names:
            report(note.format(listed(names)))
