"""What the three commands share: flags made from settings, the choice of device, and one-line errors."""

import argparse
import dataclasses
import inspect
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn, get_args, get_origin

import torch

EXTRAS = {"cv2": "video", "pycocotools": "coco"}
MAY_BE_ZERO = "seed warmup workers sample top_k extra_iterations smooth dice motion_weight contrast_weight".split()


class Parser(argparse.ArgumentParser):
    """Flags that are not given are left out of the result, so that presets and checkpoints can fill them."""

    def __init__(self, description: str | None, **options: Any) -> None:
        options |= {"formatter_class": argparse.RawDescriptionHelpFormatter, "argument_default": argparse.SUPPRESS}
        super().__init__(description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")

    def add_settings(
        self, title: str, settings: Any, only: Callable[[str], bool] = lambda name: True, defaults: bool = True
    ) -> None:
        """A group with one flag for each field of a dataclass instance. The field's comment is its help."""
        group, source = self.add_argument_group(title), inspect.getsource(type(settings))
        comments = dict(re.findall(r"^    (\w+): .*  # (.*)$", source, re.MULTILINE))
        for field in dataclasses.fields(settings):
            if not only(field.name):
                continue
            kind, default = field.type, getattr(settings, field.name)
            options: dict[str, Any]
            if get_origin(kind) is Literal:
                options = {"choices": get_args(kind)}
            elif kind is bool:
                options = {"action": argparse.BooleanOptionalAction}
            else:
                base = (get_args(kind) or [kind])[0]  # int, from `int | None`
                numeric = {"type": number(base, field.name in MAY_BE_ZERO), "metavar": "N"}
                options = {} if base is str else numeric
            text = comments.get(field.name, "") + ("" if default is None or not defaults else f" [{default}]")
            group.add_argument(f"--{field.name}", help=text.replace("%", "%%"), **options)


def number(kind: Any, zero: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (0 <= value < math.inf and (value or zero)):
            raise argparse.ArgumentTypeError(f"must be {'0 or more' if zero else 'above 0'}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its message
    return parse


def fill(kind: Any, settings: dict[str, Any]) -> Any:
    """A dataclass, from those of the settings that are its fields."""
    return kind(**{field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings})


def pick_device(name: str) -> torch.device:
    if name == "auto":
        mps = torch.backends.mps.is_available() and "RANK" not in os.environ  # torchrun cannot share it
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def explain(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
        return f'{error.name} is missing: in the nanoslots folder, run pip install ".[{EXTRAS[error.name]}]"'
    if isinstance(error, RuntimeError):
        return "out of memory: to train, add --resume and a higher --grad_accum, which splits each batch"
    return str(error).strip().rpartition("\n")[2]  # a loader process puts its traceback above the message


@contextmanager
def plain_errors() -> Iterator[None]:
    """Bad input ends a command with one line. `python -X dev train.py` shows the traceback instead."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # a damaged video gets our line, not FFmpeg's
    try:
        yield
    except (OSError, ValueError, FloatingPointError, ModuleNotFoundError, RuntimeError) as error:
        bug = isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error))
        if bug or sys.flags.dev_mode:
            raise
        sys.exit(f"error: {explain(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
