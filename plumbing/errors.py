"""What a user is shown: one line for bad input, and progress bars."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

EXTRAS = {"cv2": "video", "pycocotools": "coco", "tensorboard": "tensorboard"}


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
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a damaged video gets our line, not FFmpeg's
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the console may lack the letters of a file's name
    try:
        yield
    except Exception as error:
        if sys.flags.dev_mode or not is_input_error(error):
            raise
        sys.exit(f"error: {explain(error)}")
    except Stopped as stop:
        sys.exit(str(stop) or 0)
    except KeyboardInterrupt:
        sys.exit(130)


def progress(items: Iterable[Any] | None, title: str, **options: Any) -> Any:
    """A progress bar that is wiped when it ends. Output that goes to a file gets none."""
    return tqdm(items, title, **{"leave": False, "disable": None} | options)
