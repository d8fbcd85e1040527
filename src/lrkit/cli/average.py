"""`lrkit average`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lrkit.cli.options import Json
from lrkit.cli.output import print_json
from lrkit.errors import StoppedError
from lrkit.report.terminal import print_blocks


def average(
    paths: Annotated[
        list[Path], Argument(metavar="PATH", help="Checkpoints, or directories of checkpoints.")
    ],
    output_path: Annotated[
        Path,
        Option(
            "--out", metavar="PATH", help="The file or directory to create, in the inputs' format."
        ),
    ],
    last: Annotated[
        int | None, Option(min=1, metavar="M", help="Average the M latest. By default, all.")
    ] = None,
    weights: Annotated[
        str,
        Option(
            metavar="W",
            help="uniform; ema:DECAY; linear, sqrt or cosine, to stand for that decay of the "
            "learning rate; or numbers with sum 1, oldest first, such as 0.25,0.75.",
        ),
    ] = "uniform",
    json: Json = False,
) -> None:
    """Average checkpoints on disk, with no model and no GPU.

    Reads Transformers checkpoints, PEFT adapters, safetensors, PyTorch and Lightning files,
    torch.distributed.checkpoint and DeepSpeed ZeRO directories, and lrkit's snapshots.
    """
    from lrkit.checkpoints import average_checkpoints
    from lrkit.report.average import build_average_summary, show_write_progress

    with _exit_on_termination(), show_write_progress() as update_progress:
        result = average_checkpoints(
            paths, output_path, last=last, weights=weights, on_progress=update_progress
        )
    if json:
        print_json(result.to_json())
    else:
        print_blocks(build_average_summary(result))


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that the partial output is removed."""

    def raise_stopped_error(signal_number: int, _: object) -> None:
        raise StoppedError("Terminated before the average was complete.", signal_number)

    previous_handler = signal.signal(signal.SIGTERM, raise_stopped_error)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
