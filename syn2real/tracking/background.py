"""A thread that lasts as long as a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_in_background(function: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run a function in a daemon thread, and on exit signal it and wait for it to return.

    Args:
        function: Receives an event that is set when it must return.
    """
    stop_event = threading.Event()
    thread = threading.Thread(target=function, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
