"""The description of what a run read and left out, and of how its optimizer scales the schedule."""

from collections.abc import Iterator, Sequence

from lrkit.report.blocks import Paragraph
from lrkit.runs import DatasetInfo, SetupRecord
from lrkit.runs.data_summary import MAX_LISTED_NAMES, DataSummary
from lrkit.runs.records import LoaderSummary, OptimizerRecord

_MAX_NAME_LENGTH = 60
_MAX_LISTED_TENSORS = 3


def describe_inputs(record: SetupRecord) -> Iterator[Paragraph]:
    """Yield the description of a run's data, and of the parameters with a scaled learning rate."""
    yield from describe_data(record["data"])
    if "optimizer" in record:
        yield from _describe_lr_scales(record["optimizer"])


def describe_data(dataset_info: DatasetInfo) -> Iterator[Paragraph]:
    """Yield the splits, the classes, what was left out or imputed, and the reader's notes."""
    if "summary" in dataset_info:
        yield from _describe_summary(dataset_info["summary"], dataset_info)
    if "loaders" in dataset_info:
        loaders = dataset_info["loaders"]
        yield Paragraph(
            f"Training set: {_describe_loader(loaders['train'])}. "
            f"Test set: {_describe_loader(loaders['test'])}."
        )
    yield from map(Paragraph, dataset_info.get("notes", []))


def _describe_summary(summary: DataSummary, dataset_info: DatasetInfo) -> Iterator[Paragraph]:
    for title, split in [("Training set", summary["train"]), ("Test set", summary["test"])]:
        source = f" ({split['source']})" if split["source"] else ""
        yield Paragraph(f"{title}: {_format_count(split['examples'], 'example')}{source}.")
    class_count = summary["class_count"]
    if dataset_info.get("kind") == "text":
        yield Paragraph(f"Vocabulary: {_format_count(class_count, 'token')}.")
    else:
        class_names = _format_names(dataset_info.get("classes", []), class_count)
        yield Paragraph(f"{_format_count(class_count, 'class')}: {class_names}.")
    for omission in summary["omitted"]:
        count = _format_count(omission["count"], omission["kind"])
        names = _format_names(omission["names"], omission["count"])
        yield Paragraph(f"Left out {count} ({names}): {omission['reason']}.", "warning")
    imputed = summary["imputed"]
    if imputed["cells"]:
        yield Paragraph(
            f"Filled in {_format_count(imputed['cells'], 'missing cell')} in "
            f"{_format_names(imputed['columns'], imputed['column_count'])} from the training set."
        )
    if summary["overlap_count"]:
        yield Paragraph(
            f"In both splits: {summary['overlap_count']:,} of the "
            f"{_format_count(summary['test']['examples'], 'test example')} also in the training "
            "set, so the test error may be too low.",
            "warning",
        )


def _describe_loader(loader: LoaderSummary) -> str:
    if loader["batches"] is None:
        return "a stream of unknown length"
    batches = _format_count(loader["batches"], "batch")
    if loader["examples"] is None:
        return batches
    return f"{_format_count(loader['examples'], 'example')} in {batches}"


def _describe_lr_scales(optimizer: OptimizerRecord) -> Iterator[Paragraph]:
    for group in optimizer["groups"]:
        if group["lr_scale"] != 1:
            names = _format_names(group["names"][:_MAX_LISTED_TENSORS], group["tensor_count"])
            yield Paragraph(
                f"{optimizer['name']} uses {group['lr_scale']:.4g} times the logged learning rate "
                f"for {names}."
            )


def _format_count(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    if noun == "directory":
        return f"{count:,} directories"
    return f"{count:,} {noun}{'es' if noun.endswith(('s', 'ch')) else 's'}"


def _format_names(names: Sequence[str], total_count: int) -> str:
    """List the first names on one line, with the number of the others."""
    listed_names = [
        name
        if name.isprintable() and name.strip() and len(name) <= _MAX_NAME_LENGTH
        else repr(name[:_MAX_NAME_LENGTH])
        for name in names[:MAX_LISTED_NAMES]
    ]
    unlisted_count = total_count - len(listed_names)
    suffix = f" and {unlisted_count:,} more" if unlisted_count > 0 else ""
    return ", ".join(listed_names) + suffix
