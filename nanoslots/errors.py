"""What a user is shown: one line for bad input, and progress bars."""

import io
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from tqdm import tqdm

from data import InputError

EXTRAS = {"av": "video", "cv2": "video", "pycocotools": "coco", "tensorboard": "tensorboard"}
# Ctrl-C, a cluster's time limit, and a closed terminal, which Windows has no signal for.
STOP_SIGNALS = [stop for stop in signal.Signals if stop.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Stopped(KeyboardInterrupt):
    """A run was told to stop, and has saved its checkpoint."""


def is_input_error(error: BaseException) -> bool:
    """Is it the input's fault? Any other error is a bug, perhaps in new code of yours, and keeps its traceback."""
    if isinstance(error, ModuleNotFoundError):
        return error.name in EXTRAS
    if isinstance(error, RuntimeError):
        return bool(re.search("out of memory|allocate memory", str(error)))
    # A model's file imports nothing from here. It starts its message with the flag that is to blame.
    names_a_flag = isinstance(error, ValueError) and str(error).startswith("--")
    return names_a_flag or isinstance(error, InputError | OSError | FloatingPointError | MemoryError)


def one_line(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        return f'{error.name} is missing: in the nanoslots folder, run pip install ".[{EXTRAS[error.name]}]"'
    if isinstance(error, RuntimeError | MemoryError):
        return "out of memory: lower --refine or --zoom; to train, raise --grad_accum, with --resume if it has saved"
    last_line = str(error).strip().rpartition("\n")[2]  # a loader process puts its traceback above the message
    return re.sub(r"^[\w.]+Error: ", "", last_line)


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


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends a command with one line. `python -X dev train.py` shows the traceback instead."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console may lack the letters of a file's name
    # By default a signal ends Python on the spot, which would leave half-written drafts behind.
    try:
        with on_stop(lambda number, _: sys.exit(128 + number)):
            yield
    except Exception as error:
        if sys.flags.dev_mode or not is_input_error(error):
            raise
        sys.exit(f"error: {one_line(error)}")
    except Stopped as stopped:
        sys.exit(str(stopped) or 0)
    except KeyboardInterrupt:
        sys.exit(130)


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> Any:
    """A progress bar that is wiped when it ends. Output that goes to a file gets none."""
    return tqdm(items, title, **{"leave": False, "disable": None} | options)


@lru_cache(maxsize=256)  # a file may be read several times, and its warning is given once
def warn(text: str) -> None:
    tqdm.write(f"warning: {text}", file=sys.stderr)
