"""The command line: flags made from settings, the choice of device, progress bars, and one-line errors."""

import argparse
import dataclasses
import inspect
import io
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import torch
from tqdm import tqdm

Settings = dict[str, Any]  # every flag's value, by its name
EXTRAS = {"cv2": "video", "pycocotools": "coco", "tensorboard": "tensorboard"}
# These must be above 0. Any other number may be 0, as those of the second list are, and so a new one.
SIZES = """slots channels blocks memory dim tokens token_dim iterations layers hidden heads stages doublings
height width frames steps batch_size lr half_life clip zoom vit_every stride
save_every eval_every grad_accum train_samples val_samples""".split()
MAY_BE_ZERO = "seed warmup workers sample top_k extra_iterations smooth dice motion_weight contrast_weight".split()

# ---- Errors ------------------------------------------------------------------------------------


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
        group, comments = self.add_argument_group(title), {}
        with suppress(OSError, TypeError):  # a class from a notebook's cell has no source to read
            source = inspect.getsource(type(settings))
            comments = dict(re.findall(r"^    (\w+): .*  # (.*)$", source, re.MULTILINE))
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


# ---- The flags of train.py: over a preset, or over the run to resume ---------------------------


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


# On --resume these may be given anew, as files move. Any other change would make it a different run.
MAY_CHANGE = {"steps", "data_dir", "data_url", "cache_dir", "encoder", *vars(Run())} - {"seed", "init_from"}


def read_flags(
    argv: list[str] | None, description: str | None = None, exits: bool = True
) -> tuple[Settings, dict[str, Any] | None]:
    """Every setting of a training run, and the checkpoint to resume if there is one."""
    import checkpoint  # not at the top, since these two import this file
    import prepare

    # Four flags decide which other flags there are, and their defaults. They are read first.
    first = Parser(None, add_help=False)
    what = first.add_argument_group("what to train")
    what.add_argument("--model", choices=checkpoint.MODELS, help="[motok]")
    what.add_argument("--data", choices=prepare.DATASETS, help="npy and folder are your own, in --data_dir [toy]")
    presets = "minutes on a CPU, an hour on a GPU, or the paper's [paper on CUDA with a paper's data, else quick]"
    what.add_argument("--preset", choices=["quick", "gpu", "paper"], help=presets)
    what.add_argument("--resume", nargs="?", const="", metavar="RUN", help="go on with the run in --out, or with RUN")
    peek = Parser(None, exits, add_help=False, parents=[first])
    peek.add_argument("--out")
    peek.add_argument("--device")
    chosen = {"model": "motok", "data": "toy", "device": "auto"} | vars(peek.parse_known_args(argv)[0])
    out = chosen.get("resume") or chosen.get("out") or f"runs/{chosen['model']}_{chosen['data']}"

    saved = checkpoint.load(out) if "resume" in chosen else None
    if saved:
        if "optimizers" not in saved or (Path(out).is_file() and Path(out).name != "checkpoint.pt"):
            raise InputError(f"{out} is not a run's own whole checkpoint; use --init_from")
        out = str(Path(out).parent) if Path(out).is_file() else out
        settings = saved["settings"] | {"overwrite": False}
    else:
        large = chosen["data"] in prepare.PAPER_DATA and pick_device(chosen["device"]).type == "cuda"
        preset = chosen.get("preset", "paper" if large else "quick")
        config = checkpoint.MODELS[chosen["model"]].preset(preset, chosen["data"])
        settings = {"model": chosen["model"], "preset": preset}
        settings |= asdict(prepare.preset(preset, chosen["data"])) | asdict(config)

    # A setting that is newer than the checkpoint takes its default, which is the old behaviour.
    source, run = fill(prepare.Source, settings), fill(Run, settings)
    config = fill(checkpoint.MODELS[settings["model"]].Config, settings)
    settings |= asdict(source) | asdict(run) | asdict(config)
    parser = Parser(description, exits, parents=[first], usage="%(prog)s [flags]")
    parser.add_settings("data", source, lambda name: name != "data")
    parser.add_settings("the model and its training", config)
    parser.add_settings("the run", run)
    given = vars(parser.parse_args(argv))
    given.pop("resume", None)
    check_data_dir(given, settings)

    for name in given.keys() & {"data_dir", "cache_dir", "init_from", "encoder"}:  # so the run opens from anywhere
        if name != "encoder" or Path(given[name]).is_file():
            given[name] = str(Path(given[name]).expanduser().absolute())
    if saved:
        check_resume(given, settings, saved["step"], out)
    return settings | given | {"out": out}, saved


def check_data_dir(given: Settings, settings: Settings) -> None:
    """The built-in clips need no folder. Whoever names one means other data."""
    if "data_dir" in given and "data" not in given and settings["data"] in ("toy", "shapes", "scenes"):
        raise InputError("--data_dir needs --data, to say what is in it: folder, npy, coco and so on")


def check_resume(given: Settings, settings: Settings, step: int, out: str) -> None:
    for name, value in given.items():
        if name not in MAY_CHANGE and value != settings[name]:
            raise InputError(f"{out} was started with --{name} {settings[name]}; for another, use a new --out")
    if Path(given.get("out", out)).resolve() != Path(out).resolve():
        raise InputError(f"--resume goes on in {out}; leave out --out, or use --init_from")
    if given.get("steps", step) < step:
        raise InputError(f"{out} is at step {step} already, which is past --steps {given['steps']}")
    if given.get("overwrite"):
        raise InputError("--resume goes on with a run and --overwrite replaces it; give one of them")
