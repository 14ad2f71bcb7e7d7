"""Being told to stop: by Ctrl-C, a cluster's time limit, or a closed terminal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has two


class Stopped(KeyboardInterrupt):
    """A run was told to stop, and has saved its checkpoint."""


@contextmanager
def on_stop(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """Call this on a signal to stop, unless that is ignored, as under nohup. Only the main thread gets signals."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {s: signal.signal(s, handler) for s in STOP_SIGNALS if signal.getsignal(s) != signal.SIG_IGN}
    try:
        yield
    finally:
        for stop, earlier in before.items():
            signal.signal(stop, earlier)
