"""The outputs of a command besides the terminal report: JSON, a plot and an HTML page."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lrkit.atomic_io import write_atomically
from lrkit.errors import InputError
from lrkit.experiments.results import COMPARISON_RECORD_NAME, REPRODUCTION_RECORD_NAME
from lrkit.output_guard import check_output_path
from lrkit.report.blocks import Block, Chart
from lrkit.runs import RunDirectory, is_reserved_path, list_run_inputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOT_DPI = 150
_MATPLOTLIB_SIGNATURE = b"Matplotlib"
_PLOT_CREATOR = "lrkit with Matplotlib"
#: Part of the header of `report/page.html`, in every version of lrkit.
_PAGE_SIGNATURE = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""
#: A PDF has its metadata before the cross-reference table at its end, other formats at the start.
_SIGNATURE_SEARCH_BYTES = 2**16


def print_json(result: Mapping[str, Any]) -> None:
    """Print `result` as strict JSON, in which a missing value is null and never NaN."""
    print(json.dumps(result, allow_nan=False))


def save_plot(path: Path, plot: "Chart | Figure") -> None:
    """Write `plot` to `path`, in the image format that its suffix names."""
    from lrkit.report.figures import draw_chart

    figure = draw_chart(plot) if isinstance(plot, Chart) else plot
    image_format = path.suffix[1:].lower()
    metadata = {"Software" if image_format == "png" else "Creator": _PLOT_CREATOR}
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=image_format, dpi=_PLOT_DPI, metadata=metadata)


def save_page(path: Path, title: str, blocks: Iterable[Block]) -> None:
    """Write `blocks` to `path` as an HTML page. Matplotlib is imported only by this call."""
    from lrkit.report.page import write_page

    write_page(path, title, list(blocks))


def check_report_paths(
    input_paths: Iterable[str | Path | None], plot: Path | None, page: Path | None
) -> None:
    """Check that writing `plot` and `page` replaces nothing but an earlier plot or page.

    Args:
        input_paths: The files and directories that the command reads. None is skipped. A run
            directory also protects the run's data and task file.
        plot: The value of --plot.
        page: The value of --page.

    Raises:
        InputError: An output would overwrite an input, a file of a run or an unrelated file.
    """
    if not (plot or page):
        return
    if plot and page and plot.resolve() == page.resolve():
        raise InputError(f"`plot` and `page` must be different files, got {plot} for both.")
    protected_paths = list_run_inputs(filter(None, input_paths))
    if plot:
        check_output_path(plot, protected_paths, parameter="plot", is_previous_output=_is_own_plot)
        _check_file_type(plot, "plot", _MATPLOTLIB_SIGNATURE)
    if page:
        check_output_path(page, protected_paths, parameter="page", is_previous_output=_is_own_page)
        _check_file_type(page, "page", _PAGE_SIGNATURE)


def _check_file_type(path: Path, parameter: str, signature: bytes) -> None:
    """Raise an `InputError` unless `path` is new, is empty or contains `signature`."""
    if is_reserved_path(path) or _is_report_of_experiment(path):
        raise InputError(
            f"`{parameter}={path}` would overwrite a file of the run in {path.parent}. Choose "
            "another path."
        )
    is_empty_file = path.is_file() and path.stat().st_size == 0
    if path.exists() and not is_empty_file and not _contains_signature(path, signature):
        raise InputError(
            f"`{parameter}={path}` would overwrite a file that is not a {parameter} of lrkit. "
            "Choose another path, or delete it."
        )


def _is_report_of_experiment(path: Path) -> bool:
    directory = RunDirectory(path.resolve().parent)
    return path.resolve() == directory.report_path and any(
        (directory.path / name).exists()
        for name in (COMPARISON_RECORD_NAME, REPRODUCTION_RECORD_NAME)
    )


def _is_own_plot(path: Path) -> bool:
    return _contains_signature(path, _PLOT_CREATOR.encode())


def _is_own_page(path: Path) -> bool:
    return _contains_signature(path, _PAGE_SIGNATURE)


def _contains_signature(path: Path, signature: bytes) -> bool:
    """Return whether `path` is a regular file with `signature` near its start or its end."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_SEARCH_BYTES)
        file.seek(max(path.stat().st_size - _SIGNATURE_SEARCH_BYTES, 0))
        return signature in head or signature in file.read()
