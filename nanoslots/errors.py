"""Bad input gets one line. A mistake in the code keeps its traceback."""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from data import InputError
from nanoslots.signals import Stopped, on_stop

EXTRAS = {"av": "video", "cv2": "video", "pycocotools": "coco", "tensorboard": "tensorboard"}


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
        return (
            "out of memory: lower --refine or --zoom; "
            "in training, raise --grad_accum, and add --resume if the run has a checkpoint"
        )
    last_line = str(error).strip().rpartition("\n")[2]  # a loader process puts its traceback above the message
    return re.sub(r"^[\w.]+Error: ", "", last_line)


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
