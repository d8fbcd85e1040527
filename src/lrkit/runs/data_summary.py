"""The part of `run.json` that describes how a dataset was read. Its size is bounded."""

from typing import Literal, TypedDict

type OmissionKind = Literal["column", "file", "directory", "array", "row"]

#: The most names that an `Omission` or an `Imputation` lists.
MAX_LISTED_NAMES = 10


class SplitSummary(TypedDict):
    """One split of a dataset.

    Attributes:
        examples: The number of examples.
        source: Where they came from, such as "train/" or "20% of each class, held out with seed 0".
    """

    examples: int
    source: str


class Omission(TypedDict):
    """The parts of the input that were left out for one reason.

    Attributes:
        kind: What was left out.
        reason: A phrase that follows a list of the names and a colon, such as "a row number".
        count: The number of parts.
        names: The first `MAX_LISTED_NAMES` of them. Paths are relative to the data's directory.
    """

    kind: OmissionKind
    reason: str
    count: int
    names: list[str]


class Imputation(TypedDict):
    """The missing cells of a table that were filled in.

    Attributes:
        cells: The number of cells, in both splits.
        column_count: The number of columns that have such cells.
        columns: The names of the first `MAX_LISTED_NAMES` of these columns.
    """

    cells: int
    column_count: int
    columns: list[str]


class DataSummary(TypedDict):
    """What a reader made of its input.

    Attributes:
        train: The examples that the run trains on.
        test: The examples that it evaluates on.
        class_count: The number of classes.
        omitted: The columns, files, directories, arrays and rows that are in neither split.
        imputed: The missing cells that were filled in from the training split.
        overlap_count: The number of test examples whose input is also in the training split.
    """

    train: SplitSummary
    test: SplitSummary
    class_count: int
    omitted: list[Omission]
    imputed: Imputation
    overlap_count: int


class ColumnFormat(TypedDict, total=False):
    """How the cells of a numeric column were written in training.

    Attributes:
        decimal_mark: The mark that settles an ambiguous cell such as "1.003".
        unit: The unit or currency that was removed from the cells.
        date_format: For dates, their `strptime` format or "ISO 8601".
    """

    decimal_mark: Literal[".", ","]
    unit: str
    date_format: str


class InputEncoding(TypedDict, total=False):
    """The values, other than the feature names, with which new inputs are encoded as in training.

    Attributes:
        fill_values: For a table, the number or category of a missing cell in each column.
        formats: For a table, the format of each numeric column that was not plain.
        pixel_range: For images with more than 8 bits per channel, the values that map to 0 and 256.
        channels_first: Whether the images came from an array with the channels first.
    """

    fill_values: dict[str, float | str]
    formats: dict[str, ColumnFormat]
    pixel_range: list[float]
    channels_first: bool
