"""The command line: flags made from settings, and the choice of device."""

import argparse
import dataclasses
import inspect
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import torch

from plumbing import moved
from plumbing.errors import InputError

Settings = dict[str, Any]  # every flag's value, by its name
# These must be above 0. Any other number may be 0, as those of the second list are, and so a new one.
SIZES = """slots channels blocks memory dim tokens token_dim iterations layers hidden heads stages doublings
height width frames steps batch_size lr half_life clip zoom vit_every stride
save_every eval_every grad_accum train_samples val_samples""".split()
MAY_BE_ZERO = "seed warmup workers sample top_k extra_iterations smooth dice motion_weight contrast_weight".split()

# ---- Flags from dataclasses --------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """Flags that are not given are left out of the result, so that presets and checkpoints can fill them."""

    def __init__(self, description: str | None, exits: bool = True, **options: Any) -> None:
        options |= {"formatter_class": argparse.RawDescriptionHelpFormatter, "argument_default": argparse.SUPPRESS}
        super().__init__(description=description, allow_abbrev=False, **options)
        self.exits = exits

    def error(self, message: str) -> NoReturn:
        if not self.exits:
            raise InputError(message)
        self.exit(2, f"error: {message} (see --help)\n")

    def add_settings(
        self, title: str, settings: Any, only: Callable[[str], bool] = lambda name: True, defaults: bool = True
    ) -> None:
        """A group with one flag for each field of a dataclass instance. The field's comment is its help."""
        group = self.add_argument_group(title)
        comments: dict[str, str] = {}
        for kind in reversed(type(settings).__mro__):
            with suppress(OSError, TypeError):  # a class from a notebook's cell has no source to read
                comments |= re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(kind), re.MULTILINE)
        kinds = get_type_hints(type(settings))  # field.type may be a mere string
        for field in dataclasses.fields(settings):
            if not only(field.name):
                continue
            default, text = getattr(settings, field.name), comments.get(field.name, "")
            if defaults and default is not None:
                text += f" [{default}]"
            options = flag_options(field.name, kinds[field.name])
            group.add_argument(f"--{field.name}", help=text.replace("%", "%%"), **options)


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
        elif value is False and name != "resume":
            flags.append(f"--no-{name}")
        elif value is not None and value is not False:
            flags.append(f"--{name}={value}")
    return flags


def pick_device(name: str) -> torch.device:
    if name == "auto":
        mps = torch.backends.mps.is_available() and "RANK" not in os.environ  # torchrun cannot share it
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


# ---- How to run --------------------------------------------------------------------------------


@dataclass
class Run:
    """How to run. What to train is in each model's Config, and on what in prepare.Source."""

    out: str | None = None  # the run's folder; default: runs/MODEL_DATA
    init_from: str | None = None  # start from this run's weights; frame size and slots may differ
    seed: int = 0  # decides the first weights, the order of the samples and all noise
    save_every: int | None = None  # steps between checkpoints; default: a tenth of the run, at most 1000
    eval_every: int | None = None  # steps between scores; default: a quarter of the run, at most 10000
    device: str = "auto"  # cpu, cuda or mps; auto takes the best there is
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto: 16 bits on CUDA
    grad_accum: int = 1  # split each batch into this many parts, to fit it in memory
    workers: int | None = None  # processes that load data; default: 0 on a CPU, else up to 8
    compile: bool = False  # torch.compile: minutes to start, then faster steps
    overwrite: bool = False  # replace the run that is in --out
    tensorboard: bool = False  # also write the log for TensorBoard; needs the tensorboard extra
    partial: bool = False  # with --init_from: take the weights that fit this model, and list the others
    film: bool = False  # also write forming.gif, of the masks as they form in training
    share_cores: bool = False  # drop threads while other programs hold the cores; the run then cannot be repeated


__getattr__ = moved(
    __name__,
    {
        "plumbing.errors": "EXTRAS Stopped is_input_error explain plain_errors progress",
        "plumbing.flags": "MAY_CHANGE read_flags check_data_dir check_resume",
    },
)
