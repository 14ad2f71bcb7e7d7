"""The command line: flags made from settings, and the choice of device."""

import argparse
import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import torch

from nanoslots.errors import InputError

Settings = dict[str, Any]  # every flag's value, by its name
# These must be above 0. Any other number may be 0.
SIZES = """slots channels blocks memory dim tokens token_dim iterations layers hidden heads stages doublings
height width frames steps batch_size lr half_life clip zoom vit_every stride
train_samples val_samples""".split()


class Parser(argparse.ArgumentParser):
    """argparse, with errors of one line. From Python, where `exits` is off, they are exceptions."""

    def __init__(self, description: str | None, exits: bool = True, **options: Any) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, allow_abbrev=False, formatter_class=layout, **options)
        self.exits = exits

    def error(self, message: str) -> NoReturn:
        if not self.exits:
            raise InputError(message)
        self.exit(2, f"error: {message} (see --help)\n")

    def add_settings(self, title: str, settings: Any, only: Iterable[str] = (), defaults: bool = True) -> None:
        """A group with one flag for each field of a dataclass instance. The field's comment is its help.

        Such a flag is in the result only if it is given, so that a preset or a checkpoint can fill in the rest.
        """
        group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        comments: dict[str, str] = {}
        for kind in reversed(type(settings).__mro__):
            with suppress(OSError, TypeError):  # a class from a notebook's cell has no source to read
                comments |= re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(kind), re.MULTILINE)
        kinds = get_type_hints(type(settings))  # field.type may be a mere string
        for name in only or [field.name for field in dataclasses.fields(settings)]:
            default, text = getattr(settings, name), comments.get(name, "")
            if defaults and default is not None:
                text += f" [{default}]"
            group.add_argument(f"--{name}", help=text.replace("%", "%%"), **flag_options(name, kinds[name]))


def flag_options(name: str, kind: Any) -> dict[str, Any]:
    """How argparse is to read a setting of this type."""
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]  # int, from `int | None`
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind in (int, float):
        return {"type": number(kind, zero=name not in SIZES), "metavar": "N"}
    if kind is str:
        return {}
    raise InputError(f"--{name} cannot be a flag: make the setting an int, float, bool, str or Literal, not {kind}")


def number(kind: Any, zero: bool = False) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not (0 <= value < math.inf and (value or zero)):
            raise argparse.ArgumentTypeError(f"must be {'0 or more' if zero else 'above 0'}, not {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names the type in its message
    return parse


def path(text: str | Path) -> Path:
    """A shell expands ~ only at the start of a word, and Python's callers not at all."""
    return Path(os.path.expanduser(text))


def fill(kind: Any, settings: Settings) -> Any:
    """A dataclass, from those of the settings that are its fields."""
    return kind(**{field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings})


def as_flags(keywords: dict[str, Any]) -> list[str]:
    """steps=5, flip=False as --steps=5 --no-flip, so that Python and the command line pass the same checks."""
    flags = []
    for name, value in keywords.items():
        if value is True:
            flags.append(f"--{name}")
        elif name == "seeds" and value is not None:
            flags += ["--seeds", *map(str, value)]
        elif value is False and name != "resume":
            flags.append(f"--no-{name}")
        elif value is not None and value is not False:
            flags.append(f"--{name}={value}")
    return flags


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cpu"
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available() and "RANK" not in os.environ:  # torchrun cannot share it
            name = "mps"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device
