"""What a user is shown: one line for bad input, and progress bars."""

import io
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

EXTRAS = {"av": "video", "cv2": "video", "pycocotools": "coco", "tensorboard": "tensorboard"}


class InputError(ValueError):
    """Something is wrong with a flag or a file, not with the code. A command shows it as one line."""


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
    return names_a_flag or isinstance(error, InputError | OSError | FloatingPointError)


def explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        return f'{error.name} is missing: in the nanoslots folder, run pip install ".[{EXTRAS[error.name]}]"'
    if isinstance(error, RuntimeError):
        return "out of memory: to train, add --resume and a higher --grad_accum, which splits each batch"
    last_line = str(error).strip().rpartition("\n")[2]  # a loader process puts its traceback above the message
    return re.sub(r"^[\w.]+Error: ", "", last_line)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends a command with one line. `python -X dev train.py` shows the traceback instead."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console may lack the letters of a file's name
    # By default these two end Python on the spot, which would leave half-written drafts behind.
    stops = [stop for stop in signal.Signals if stop.name in ("SIGTERM", "SIGHUP")]
    stops = [stop for stop in stops if signal.getsignal(stop) == signal.SIG_DFL]
    stops = stops if threading.current_thread() is threading.main_thread() else []
    for stop in stops:
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except Exception as error:
        if sys.flags.dev_mode or not is_input_error(error):
            raise
        sys.exit(f"error: {explain(error)}")
    except Stopped as stopped:
        sys.exit(str(stopped) or 0)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        for stop in stops:
            signal.signal(stop, signal.SIG_DFL)


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> Any:
    """A progress bar that is wiped when it ends. Output that goes to a file gets none."""
    return tqdm(items, title, **{"leave": False, "disable": None} | options)
