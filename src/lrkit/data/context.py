"""The options of one call of `load_dataset`, and the record of what its reader left out."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

from lrkit.data.dataset import Dataset
from lrkit.errors import InputError
from lrkit.runs.data_summary import MAX_LISTED_NAMES, Omission, OmissionKind

_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class ReaderOptions:
    """The options of `load_dataset`, which describes them."""

    label: str | None = None
    split: str | None = None
    train_split: str | None = None
    test_split: str | None = None
    subset: str | None = None
    keep_columns: tuple[str, ...] = ()
    drop_columns: tuple[str, ...] = ()


@dataclass
class ReadContext:
    """The state that the steps of a reader share.

    Attributes:
        source: The name of the data, for error messages.
        options: The user's options.
        train_source: Where the training split came from.
        test_source: Where the test split came from, if the data has one.
        notes: Messages about the reader's decisions.
        omissions: What was left out, by kind and reason.
    """

    source: str
    options: ReaderOptions = field(default_factory=ReaderOptions)
    train_source: str = ""
    test_source: str = ""
    notes: list[str] = field(default_factory=list)
    omissions: dict[tuple[OmissionKind, str], Omission] = field(default_factory=dict)

    def reject_options(self, description: str, *names: str) -> None:
        """Raise an `InputError` if one of the options `names` is set.

        Args:
            description: What the data is, such as "a text file".
            names: The options that do not apply to it. By default, all.
        """
        for name in names or [option.name for option in fields(self.options)]:
            if getattr(self.options, name):
                raise InputError(
                    f"`{name}` does not apply to {self.source}, which is {description}. Omit it."
                )

    def copy_without_split_names(self) -> "ReadContext":
        """Return a context with the same records, whose options name no split or subset."""
        options = replace(self.options, train_split=None, test_split=None, subset=None)
        return replace(self, options=options)

    def record_omission(
        self, kind: OmissionKind, reason: str, names: Sequence[str], count: int | None = None
    ) -> None:
        """Record that `names` were left out. `count` is their number of rows, if they are rows."""
        if not names:
            return
        empty_omission = Omission(kind=kind, reason=reason, count=0, names=[])
        omission = self.omissions.setdefault((kind, reason), empty_omission)
        omission["count"] += len(names) if count is None else count
        omission["names"] = truncate_names([*omission["names"], *truncate_names(names)])

    def annotate_dataset(self, dataset: Dataset) -> Dataset:
        """Return a copy of `dataset` with the recorded sources, notes and omissions."""
        return replace(
            dataset,
            train_source=self.train_source,
            test_source=dataset.test_source or self.test_source,
            notes=(*dataset.notes, *self.notes),
            omitted=tuple(self.omissions.values()),
        )


def truncate_names(names: Sequence[str]) -> list[str]:
    """Return as many of `names` as a summary lists, each of bounded length."""
    return [name[:_MAX_NAME_LENGTH] for name in names[:MAX_LISTED_NAMES]]


def join_names(names: Sequence[str]) -> str:
    """Return the first of `names` and the number of the others, for a message."""
    listed_names = ", ".join(truncate_names(names))
    other_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {other_count:,} more" if other_count > 0 else listed_names
