"""Deferring SIGINT and SIGTERM until a run has saved a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def capture_stop_signals() -> Iterator[list[int]]:
    """Record SIGINT and SIGTERM inside the block. A second SIGINT raises `KeyboardInterrupt`.

    Yields:
        The numbers of the signals received so far. The list stays empty outside the main thread,
        which alone can install handlers.
    """
    received_signals: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, record_signal)
    try:
        yield received_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
