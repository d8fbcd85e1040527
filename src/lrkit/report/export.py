"""The summary of an exported file."""

from typing import TYPE_CHECKING, Any

from lrkit.report.blocks import Block, Paragraph

if TYPE_CHECKING:
    from lrkit.experiments.export import ExportResult

_BYTES_PER_MEGABYTE = 1e6


def build_export_summary(result: "ExportResult") -> list[Block]:
    """Describe the file's weights, inputs and output, and the result of its check."""
    metadata = result["metadata"]
    steps = metadata["steps"]
    step_list = ", ".join(map(str, steps))
    contents = f"{metadata['combination']} of steps" if len(steps) > 1 else "weights of step"
    output = metadata["output"]
    if metadata["classes"]:
        output += f" of {len(metadata['classes'])} classes"
    return [
        Paragraph(
            f"Wrote the {contents} {step_list} to {result['path']} "
            f"({result['bytes'] / _BYTES_PER_MEGABYTE:,.1f} MB)."
        ),
        Paragraph(
            f"It takes {', '.join(map(_format_input, metadata['inputs']))}, and returns {output}. "
            f"Its outputs differ from the model's by at most {result['max_difference']:.1g}."
        ),
    ]


def _format_input(description: dict[str, Any]) -> str:
    sizes = ", ".join("*" if size is None else str(size) for size in description["shape"])
    return f"{description['name']} of shape ({sizes}) in {description['dtype']}"
