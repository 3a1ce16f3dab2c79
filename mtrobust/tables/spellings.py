"""Which labels are one label, written in several ways."""

from collections.abc import Mapping

from mtrobust.errors import InputError
from mtrobust.tables.chunk import fold
from mtrobust.tables.jobs import LetterCase

__all__ = ["merged_spellings", "require_clear_case"]


def merged_spellings(counts: Mapping[str, int], letter_case: LetterCase) -> dict[str, list[str]]:
    """Each label's spellings. Both the labels and their spellings come with the commonest first."""
    spellings: dict[str, list[str]] = {}
    for label, _ in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        spellings.setdefault(label if letter_case == "keep" else fold(label), []).append(label)
    return spellings


def require_clear_case(column: str, spellings: Mapping[str, list[str]], letter_case: LetterCase) -> None:
    """Words such as "Male" and "male" are one, but short codes such as the genotypes "Aa" and "aa" may differ."""
    for key, found in spellings.items():
        if letter_case == "auto" and len(found) > 1 and len(key) <= 2 and key != "no":
            raise InputError(
                f"column {column!r} has both {found[0]!r} and {found[1]!r}; "
                "say whether they differ with --letter-case keep or --letter-case ignore"
            )
