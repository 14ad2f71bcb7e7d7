"""What the package's commands share. train.py has their parser, and turns their errors into one line."""

import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from data import InputError

Settings = dict[str, Any]  # every flag's value, by its name
EXTRAS = {"av": "video", "cv2": "video", "pycocotools": "coco", "tensorboard": "tensorboard"}
STOP_SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]  # Windows has two


def path(text: str | Path) -> Path:
    """A shell expands ~ only at the start of a word, and Python's callers not at all."""
    return Path(os.path.expanduser(text))


def fill(kind: Any, settings: Settings) -> Any:
    """A dataclass, from those of the settings that are its fields."""
    return kind(**{field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings})


@contextmanager
def on_stop(handler: Callable[[int, Any], object], stops: list[signal.Signals] = STOP_SIGNALS) -> Iterator[None]:
    """Call `handler` on Ctrl-C, at a cluster's time limit, or when the terminal is closed, but not under nohup."""
    with ExitStack() as undo:
        for stop in stops:
            if threading.current_thread() is threading.main_thread() and signal.getsignal(stop) != signal.SIG_IGN:
                undo.callback(signal.signal, stop, signal.signal(stop, handler))
        yield


@contextmanager
def guarded() -> Iterator[None]:
    """Name the extra that a missing module is in. On a signal, end as on an error, so that drafts are removed."""
    fatal = [stop for stop in STOP_SIGNALS if signal.getsignal(stop) == signal.SIG_DFL]
    try:
        with on_stop(lambda number, _: sys.exit(128 + number), fatal):
            yield
    except ModuleNotFoundError as error:
        if error.name not in EXTRAS:
            raise
        cure = f'in the nanoslots folder, run pip install -e ".[{EXTRAS[error.name]}]"'
        raise InputError(f"{error.name} is missing: {cure}") from None
