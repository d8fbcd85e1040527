"""The spellings of a text column that are one category."""

from collections import defaultdict
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from lrkit.data.dataset import Array
from lrkit.data.rows import DistinctCells

_BOOLEAN_WORDS = ("true", "false", "yes", "no")
#: A spelling is a typo if at most this many rows have it, and this many times more have another.
_MAX_TYPO_COUNT = 2
_MIN_TYPO_RATIO = 5
#: In shorter codes, as in the genotypes AA and aa, letter case has a meaning.
_MIN_WORD_LENGTH = 3


class CategoricalColumn(NamedTuple):
    """A column of text.

    Attributes:
        categories: The distinct values, in sorted order. An empty cell is the empty category.
        codes: The index into `categories` of each row.
        merged_spellings: A description of each spelling that was replaced by another.
    """

    categories: list[str]
    codes: Array
    merged_spellings: list[str]


def merge_spellings(distinct_cells: DistinctCells, *, is_label: bool = False) -> CategoricalColumn:
    """Merge the cells that are one category, under the most frequent of them.

    Cells that differ in their Unicode form or in a final period are always merged. Cells that
    differ in letter case are merged if they are Boolean words, if one is a typo or, except in a
    label column, if they are one word in lowercase, in capitals or capitalized.
    """
    cells: list[str] = distinct_cells.cells.to_pylist()
    row_counts = np.bincount(distinct_cells.codes, minlength=len(cells))
    groups: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in np.argsort(-row_counts, kind="stable").tolist():
        spelling = normalize_spelling(cells[index])
        groups[fold_case(spelling)][spelling].append(index)

    categories = list(cells)
    for key, group in groups.items():
        is_one_word = key in _BOOLEAN_WORDS or (not is_label and all(map(_is_plain_word, group)))
        common_indices = next(iter(group.values()))
        max_typo_count = min(_MAX_TYPO_COUNT, row_counts[common_indices].sum() / _MIN_TYPO_RATIO)
        for indices in group.values():
            is_merged = is_one_word or row_counts[indices].sum() <= max_typo_count
            for index in indices:
                categories[index] = cells[(common_indices if is_merged else indices)[0]]
    merged_spellings = [
        f"{cell!r} as {category!r}"
        for cell, category in zip(cells, categories, strict=True)
        if cell != category
    ]
    distinct_categories, codes = np.unique(np.array(categories, object), return_inverse=True)
    return CategoricalColumn(
        distinct_categories.tolist(), codes[distinct_cells.codes], merged_spellings
    )


def normalize_spelling(cell: str) -> str:
    """Return `cell` in the Unicode form NFKC, and without a final period."""
    return normalize("NFKC", cell).removesuffix(".") or cell


def fold_case(spelling: str) -> str:
    """Return `spelling` in lowercase, unless it is a single letter."""
    return spelling.lower() if len(spelling) > 1 else spelling


def _is_plain_word(spelling: str) -> bool:
    plain_forms = (spelling.lower(), spelling.upper(), spelling.capitalize(), spelling.title())
    return len(spelling) >= _MIN_WORD_LENGTH and spelling in plain_forms
