"""The rule by which names select the training and the test split, in every format.

A reader describes its directories, files, arrays or groups of rows as `SplitPart`s, and
`read_splits` selects among them.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from lrkit.data.context import ReadContext, join_names
from lrkit.errors import InputError
from lrkit.runs.data_summary import OmissionKind

TRAIN_ROLE = "train"
#: As `train_split`, this selects all of the data, whatever the names of its parts.
WHOLE_DATA_NAME = "."

#: The words of each role. The roles after the first evaluate a model, in order of preference.
_ROLE_WORDS = {
    TRAIN_ROLE: ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
    "evaluation": ("eval", "evaluation"),
    "development": ("dev",),
    "holdout": ("holdout", "heldout"),
}
_ROLE_BY_WORD = {word: role for role, words in _ROLE_WORDS.items() for word in words}
_SPLIT_WORD = rf"({'|'.join(_ROLE_BY_WORD)})(?:sets?|data(?:set)?|images|imgs|files|split)?"
_SPLIT_WORD_PATTERN = re.compile(_SPLIT_WORD)
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
#: A number directly after the split's word, as in train_2 and val2017, but not in train_fold2.
_PART_NUMBER_PATTERN = re.compile(
    rf"({_SPLIT_WORD})(?:[\W_]*(?:part|shard|batch|chunk|of|\d++))+[\W_]*$"
)


class SplitPart[Content](NamedTuple):
    """A directory, file, array or group of rows that belongs to one split as a whole.

    Attributes:
        name: The name of its split, such as "train" or "seg_test".
        description: Identifies the part in messages.
        content: What the reader requires to read it.
        subset: The directory of its configuration, or an empty string.
        size: Its number of rows if it is a group of rows, and otherwise 1.
    """

    name: str
    description: str
    content: Content
    subset: str = ""
    size: int = 1


@lru_cache(maxsize=1024)
def parse_role(name: str) -> str | None:
    """Return the role of a name such as `Training`, `seg_test` or `valSet2017`.

    A name with the words of two roles, such as `train_test_split`, has none.
    """
    words = re.findall("[a-z]+", f"{name} {_CAMEL_CASE_BOUNDARY.sub(' ', name)}".lower())
    matches = filter(None, map(_SPLIT_WORD_PATTERN.fullmatch, words))
    roles = {_ROLE_BY_WORD[match[1]] for match in matches}
    return roles.pop() if len(roles) == 1 else None


def is_evaluation_name(name: str) -> bool:
    """Return whether `name` is that of a test, validation or other evaluation split."""
    return parse_role(name) not in (None, TRAIN_ROLE)


def is_requested_name(context: ReadContext, name: str) -> bool:
    """Return whether `name` is the user's `train_split` or `test_split`, in any letter case."""
    requested_names = (context.options.train_split, context.options.test_split)
    return name.lower() in [_normalize_request(request) for request in requested_names if request]


def read_splits[Content, Split](
    context: ReadContext,
    kind: OmissionKind,
    parts: Sequence[SplitPart[Content]],
    read_split: Callable[[list[Content]], Split],
    has_labels: Callable[[Split, Split], bool],
) -> tuple[Split, Split | None]:
    """Read the training split and the preferred test split that has labels, and record the rest.

    Args:
        context: Provides `train_split`, `test_split` and `subset`, and records the selection.
        kind: What the parts are.
        parts: All parts of the data.
        read_split: Reads the contents of the parts of one split.
        has_labels: Given the training split and a test split, tells whether the second has labels.

    Returns:
        The training split, and the test split or None.

    Raises:
        InputError: There is no training split, the names are ambiguous, or an option names a split
            or a subset that does not exist or has no labels.
    """
    subset_parts = _select_subset(context, parts)
    _record_parts(context, kind, "in another `subset`", _exclude_parts(parts, subset_parts))
    requested_test_parts = _find_requested_parts(context, "test_split", subset_parts)
    other_parts = _exclude_parts(subset_parts, requested_test_parts)
    train_parts = _select_train_parts(context, other_parts)
    unused_parts = _exclude_parts(subset_parts, train_parts)
    context.train_source = _describe_parts(train_parts)
    train = read_split([part.content for part in train_parts])

    test = None
    candidates = _iterate_test_candidates(context, unused_parts)
    for test_parts in [requested_test_parts] if requested_test_parts else candidates:
        unused_parts = _exclude_parts(unused_parts, test_parts)
        candidate = read_split([part.content for part in test_parts])
        if has_labels(train, candidate):
            context.test_source = _describe_parts(test_parts)
            test = candidate
            break
        if requested_test_parts:
            raise InputError(
                f"`test_split={context.options.test_split!r}` of {context.source} has no labels. "
                "Name another split, or omit it."
            )
        _record_parts(context, kind, "a split without labels", test_parts)
    _record_parts(context, kind, "neither the `train_split` nor the `test_split`", unused_parts)
    return train, test


def _select_subset[Content](
    context: ReadContext, parts: Sequence[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    """Return the parts of the requested subset, or of the only one that has a training split."""
    requested_subset = context.options.subset
    train_parts = _match_name(context.options.train_split, parts) or _match_role(TRAIN_ROLE, parts)
    subsets = list(dict.fromkeys(part.subset for part in train_parts))
    if requested_subset:
        subsets = _match_subset(context, requested_subset, parts)
    if len(subsets) > 1:
        raise InputError(
            f"{context.source} has {len(subsets)} configurations: "
            f"{join_names([subset or WHOLE_DATA_NAME for subset in subsets])}. Pass one as "
            "`subset`."
        )
    if not subsets:
        return list(parts)
    own_parts = [part for part in parts if part.subset == subsets[0]]
    # A test split may be beside the directory of the training split, unless that has its own.
    train_subsets = {part.subset for part in train_parts}
    own_roles = {parse_role(part.name) for part in own_parts}
    return own_parts + [
        part
        for part in parts
        if part.subset not in {*train_subsets, *subsets}
        and (parse_role(part.name) or TRAIN_ROLE) not in own_roles - {TRAIN_ROLE}
        and (not part.subset or len(train_subsets) == 1)
    ]


def _match_subset[Content](
    context: ReadContext, requested_subset: str, parts: Sequence[SplitPart[Content]]
) -> list[str]:
    """Return the subset whose path is `requested_subset`, or else those that contain it."""
    name = _normalize_request(requested_subset)
    subsets = {part.subset: part.subset or WHOLE_DATA_NAME for part in parts}
    matches = [subset for subset, path in subsets.items() if path.lower() == name]
    matches = matches or [subset for subset in subsets if name in subset.lower().split("/")]
    if not matches:
        raise InputError(
            f"`subset={requested_subset!r}` is not a configuration of {context.source}, which has "
            f"{join_names(list(filter(None, subsets))) or 'none'}."
        )
    return matches


def _select_train_parts[Content](
    context: ReadContext, parts: list[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    if context.options.train_split == WHOLE_DATA_NAME and parts:
        return parts
    train_parts = _find_requested_parts(context, "train_split", parts)
    train_parts = train_parts or _select_role(context, "train_split", TRAIN_ROLE, parts)
    if train_parts:
        return train_parts
    is_one_split = len({(part.subset, part.name) for part in parts}) == 1
    if is_one_split and not is_evaluation_name(parts[0].name):
        return parts
    raise InputError(
        f"{context.source} has no training split, such as one named train. Pass the name of one as "
        f"`train_split`, or `train_split={WHOLE_DATA_NAME!r}` for all of the data. It has: "
        f"{_list_split_names(parts)}."
    )


def _iterate_test_candidates[Content](
    context: ReadContext, parts: list[SplitPart[Content]]
) -> Iterator[list[SplitPart[Content]]]:
    for role in _ROLE_WORDS:
        role_parts = [] if role == TRAIN_ROLE else _select_role(context, "test_split", role, parts)
        if role_parts:
            yield role_parts


def _select_role[Content](
    context: ReadContext, option_name: str, role: str, parts: list[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    """Return the parts of the split that has `role`. A plain name outranks one with more words."""
    role_parts = _match_role(role, parts)
    names = sorted({_strip_part_number(part.name) for part in role_parts})
    plain_names = [name for name in names if _SPLIT_WORD_PATTERN.fullmatch(name)]
    if len(names) > 1 and not plain_names:
        raise InputError(
            f"{context.source} has several {role} splits: {_list_split_names(role_parts)}. Pass "
            f"one as `{option_name}`."
        )
    selected_names = (plain_names or names)[:1]
    return [part for part in role_parts if _strip_part_number(part.name) in selected_names]


def _find_requested_parts[Content](
    context: ReadContext, option_name: str, parts: list[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    requested_name = getattr(context.options, option_name)
    matches = _match_name(requested_name, parts)
    if requested_name and not matches:
        raise InputError(
            f"`{option_name}={requested_name!r}` is not an unused split of {context.source}. It "
            f"has: {_list_split_names(parts)}."
        )
    return matches


def _match_name[Content](
    requested_name: str | None, parts: Sequence[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    """Return the parts that have this name or path, or else the numbered parts of that name."""
    if not requested_name:
        return []
    name = _normalize_request(requested_name)
    matches = [
        part for part in parts if name in (part.name.lower(), _normalize_request(part.description))
    ]
    return matches or [part for part in parts if _strip_part_number(part.name) == name]


def _match_role[Content](
    role: str, parts: Sequence[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    return [part for part in parts if parse_role(part.name) == role]


def _exclude_parts[Content](
    parts: Sequence[SplitPart[Content]], excluded_parts: Sequence[SplitPart[Content]]
) -> list[SplitPart[Content]]:
    descriptions = {part.description for part in excluded_parts}
    return [part for part in parts if part.description not in descriptions]


def _record_parts[Content](
    context: ReadContext, kind: OmissionKind, reason: str, parts: Sequence[SplitPart[Content]]
) -> None:
    descriptions = [part.description for part in parts]
    context.record_omission(kind, reason, descriptions, sum(part.size for part in parts))


def _describe_parts[Content](parts: Sequence[SplitPart[Content]]) -> str:
    return join_names([part.description for part in parts])


def _list_split_names[Content](parts: Sequence[SplitPart[Content]]) -> str:
    return join_names(list(dict.fromkeys(part.name for part in parts if part.name))) or "no other"


def _strip_part_number(name: str) -> str:
    return _PART_NUMBER_PATTERN.sub(r"\1", name.lower())


def _normalize_request(name: str) -> str:
    return name.strip().strip("/").lower()
