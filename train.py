"""Train a model to find objects without labels. One loop serves every model and data set.

    python train.py                                    MoTok on the built-in toy clips
    python train.py --data npy --data_dir DIR          MoTok on your own clips; data.py describes their layout
    python train.py --model dinosaur

These commands need only five files: this one, motok.py, dinosaur.py, data.py and metrics.py.
The whole project adds more data sets, and training on several GPUs:

    python train.py --data shapes
    python train.py --model motok --data movi_e
    python train.py --model dinosaur --data coco
    torchrun --nproc_per_node 4 train.py --data movi_e

The flags below and their [defaults] depend on --model, --data and --preset, so give those together with --help.
"""

# Start reading at `train`, near the end, and then read `descend`. One training step goes through three files.
# data.py makes a batch. The model's file computes a loss from it. `descend` uses the loss to improve the weights.

import argparse
import dataclasses
import inspect
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

# In the whole project, the package `nanoslots` adds more models and data sets, logs, resuming and several GPUs.
# This file uses the package only in the lines that mention `project` or `extras`. You can skip those lines.
# After installation, this file is inside the package. In a git clone, it is next to the package.
WHOLE_PROJECT = __package__ == "nanoslots" or Path(__file__).with_name("nanoslots").joinpath("training").is_dir()
if WHOLE_PROJECT:
    from nanoslots.training import extras as project

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

import data
import dinosaur
import metrics
import motok
from data import Clip, InputError

Settings = dict[str, Any]  # every flag's value, by its name
Scores = dict[str, Any]  # what metrics.json holds

# To add a model, write a file with Config, preset and Model like dinosaur.py, and list it here.
MODELS: dict[str, Any] = {
    "motok": motok,
    "dinosaur": dinosaur,
}
DATASETS: Any = ["toy", "npy"]
FILES = "checkpoint.pt", "metrics.json", "masks.png"  # what a run writes
if WHOLE_PROJECT:
    MODELS |= project.MODELS
    DATASETS = project.DATASETS

# ---- The flags ---------------------------------------------------------------------------------

# These settings must be above 0.
SIZES = """slots channels blocks memory dim tokens token_dim iterations first_reads frame_gap layers hidden heads
stages doublings height width frames steps batch_size lr half_life clip zoom vit_every stride
train_samples val_samples eval_every save_every grad_accum""".split()
# These settings must be 0 or more. So must the loss weights, whose names end in "_weight".
AMOUNTS = "commitment dice ramp slow_lr weight_decay decay locality dropout hide tuning start end".split()


@dataclasses.dataclass
class Run:
    """The settings of every run. Each line is a flag, with its comment as help. A model's Config adds its own."""

    data_dir: str | None = None  # the folder that holds the data, or that it is downloaded to
    train_samples: int | None = None  # train on only the first N clips or photos
    val_samples: int | None = None  # score on only the first N validation clips or photos
    seed: int = 0  # decides the initial weights, the samples' order and all noise
    out: str | None = None  # the run's folder [runs/MODEL_DATA]
    overwrite: bool = False  # replace the run that is in --out
    eval_every: int | None = None  # steps between evaluations [a quarter of the run, at most 10000]
    device: str = "auto"  # cpu, cuda or mps; auto picks the best one available
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # auto is 16 bits on CUDA
    grad_accum: int = 1  # split each batch into this many micro-batches, so that it fits in memory


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line long. With exits=False, an error raises an exception instead."""

    def __init__(self, description: str | None, exits: bool = True, **options: Any) -> None:
        layout = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, allow_abbrev=False, formatter_class=layout, **options)
        self.exits = exits

    def error(self, message: str) -> NoReturn:
        if not self.exits:
            raise InputError(message)
        self.exit(2, f"error: {message} (see --help)\n")

    def add_settings(self, title: str, settings: Any, only: Iterable[str] = (), defaults: bool = True) -> None:
        """Add a flag for each field of a dataclass instance. Parsing returns only the flags that the user gave."""
        comments: dict[str, str] = {}  # the help texts, from lines like "name: type = default  # comment"
        for kind in reversed(type(settings).__mro__):
            with suppress(OSError, TypeError):  # a class from a notebook's cell has no source to read
                comments |= re.findall(r"^    (\w+): .*  # (.*)$", inspect.getsource(kind), re.MULTILINE)

        group = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
        kinds = get_type_hints(type(settings))
        for name in only or dataclasses.asdict(settings):
            default, text = getattr(settings, name), comments.get(name, "")
            if defaults and default is not None:
                text += f" [{default}]"
            group.add_argument(f"--{name}", help=text.replace("%", "%%"), **flag_options(name, kinds[name], default))


def flag_options(name: str, kind: Any, default: Any) -> dict[str, Any]:
    """The options that tell argparse how to read a setting of this type."""
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind), "type": type(get_args(kind)[0])}
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]  # int, from `int | None`
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind is str:
        return {}
    if kind not in (int, float):
        raise InputError(f"--{name} cannot be a flag: make the setting an int, float, bool, str or Literal, not {kind}")

    is_count = kind is int and (default or 0) >= 0

    def number(text: str) -> Any:
        value = kind(text)
        if not math.isfinite(value):
            raise argparse.ArgumentTypeError(f"must be finite, not {text}")
        if name in SIZES and value <= 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        if value < 0 and (is_count or name in AMOUNTS or name.endswith("_weight")):
            raise argparse.ArgumentTypeError(f"must be 0 or more, not {text}")
        return value

    number.__name__ = kind.__name__  # argparse names the type in its message
    return {"type": number, "metavar": "N"}


def make_parser(models: dict[str, Any] = MODELS, exits: bool = True) -> Parser:
    parser = Parser(__doc__, exits, add_help=False, usage="%(prog)s [flags]")
    add = parser.add_argument_group("what to train").add_argument
    add("--model", choices=list(models), default="motok", help="[motok]")
    add(
        "--data",
        choices=DATASETS,
        default="toy",
        help="the data set; data.py and docs/data.md describe the choices. npy is your own clips, in --data_dir [toy]",
    )
    presets = "quick takes minutes on a CPU, gpu takes an hour on a GPU, and paper has the paper's settings [quick]"
    add("--preset", choices=["quick", "gpu", "paper"], default="quick", help=presets)
    parser.add_settings("the run", Run())
    return parser


def read_flags(parser: Parser, models: dict[str, Any], argv: list[str] | None) -> Settings:
    """--model, --data and --preset are read first, since they decide which other flags there are."""
    chosen, _ = parser.parse_known_args(argv)
    module = models[chosen.model]
    config = module.preset(chosen.preset, chosen.data)
    parser.add_settings("the model and its training", config)
    parser.add_argument("-h", "--help", action="help", help="show this")

    settings = dataclasses.asdict(Run(out=f"runs/{chosen.model}_{chosen.data}")) | dataclasses.asdict(config)
    settings["module"] = module.__name__.removeprefix("nanoslots.")  # so that a checkpoint can find the model's file
    return settings | vars(parser.parse_args(argv))


def as_flags(keywords: dict[str, Any]) -> list[str]:
    """Turn steps=5, flip=False into --steps=5 --no-flip, so that keywords get the same checks as the command line."""
    flags = []
    for name, value in keywords.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is False:
            flags.append(f"--no-{name}")
        elif isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


# ---- The hardware ------------------------------------------------------------------------------


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cpu"
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available() and "RANK" not in os.environ:  # torchrun cannot share an Apple GPU
            name = "mps"
    try:
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError):
        raise InputError(f"--device {name} is not available here; try --device cpu") from None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def autocast_type(precision: str, device: torch.device) -> torch.dtype:
    """The number type for the forward pass. Older GPUs only emulate bfloat16, slowly, so "auto" gives them float16."""
    if precision == "auto" and device.type == "cuda":
        precision = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if precision == "float16" and device.type == "mps" and torch.__version__ < "2.8":
        raise InputError("--precision float16 on an Apple GPU needs torch 2.8 or later, for its loss scaling")
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(precision, torch.float32)


@contextmanager
def at_full_speed(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Move the model to the device, and set PyTorch up for fast steps. PyTorch's settings are restored at the end."""
    # Convolutions are fastest when a pixel's channels are next to each other in memory (channels_last).
    # But on Apple GPUs, that layout gives BatchNorm wrong gradients (pytorch/pytorch#175189).
    model.to(device, memory_format=torch.preserve_format if device.type == "mps" else torch.channels_last)
    with ExitStack() as undo:
        if device.type == "cuda":  # TF32 is faster than float32, but has only 10 bits of precision
            cudnn, tf32 = torch.backends.cudnn, dtype != torch.float32
            unchanged = {"enabled": cudnn.enabled, "deterministic": cudnn.deterministic}
            undo.enter_context(cudnn.flags(benchmark=True, allow_tf32=tf32, **unchanged))
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("high" if tf32 else "highest")
        undo.callback(torch.set_flush_denormal, False)
        # Round tiny numbers to 0. A CPU is very slow on them, and attention weights are often that tiny.
        torch.set_flush_denormal(True)

        # A small training step consists of thousands of tiny operations. After each operation, all threads wait for
        # the slowest thread. A thread is slow if it shares its core with another program. So we leave one core
        # free, which costs little time when the step is small.
        c, threads = model.config, torch.get_num_threads()
        pixels = c.batch_size * c.height * c.width * (c.frames if model.temporal else 1)
        if pixels < 150_000 and not hasattr(model, "frozen_encoder") and "OMP_NUM_THREADS" not in os.environ:
            undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(max(1, threads - 1))
        yield


# ---- The model and the data --------------------------------------------------------------------


def make_model(settings: Settings, models: dict[str, Any] = MODELS) -> Any:
    """The model with random weights."""
    module = models[settings["model"]]
    config = module.Config(**{field.name: settings[field.name] for field in dataclasses.fields(module.Config)})
    torch.manual_seed(settings["seed"])
    return module.Model(config)


def find_clips(model: Any, settings: Settings, scratch: Path) -> tuple[list[Clip], list[Clip]]:
    """The clips to train on, and the labelled validation clips to score on."""
    if (settings["data"] == "npy") != bool(settings["data_dir"]):
        raise InputError("--data npy and --data_dir go together")
    print("preparing the data", flush=True)
    folders = {}
    for split in ("train", "val"):
        count = settings[f"{split}_samples"]
        if settings["data"] == "toy":
            if (split, settings["preset"]) == ("train", "gpu"):  # a long run needs more clips
                count = count or 10_000
            folders[split] = data.toy_folders(scratch, split, count)
        else:
            folders[split] = data.npy_folders(Path(settings["data_dir"]).expanduser(), split)[:count]
    if not folders["train"]:
        raise InputError(f"found nothing to train on in {settings['data_dir']}; data.py has the layout")

    labelled = [folder for folder in folders["val"] if (folder / "segment.npy").exists()]
    clips = data.npy_clips(folders["train"], model.needs, settings.get("motion", "none"), scratch)
    return clips, data.npy_clips(labelled, ["video", "truth"], "none", scratch)


def make_batches(model: Any, clips: Any, batch_size: int, seed: int, store_features: Callable) -> data.Batches:
    """The training batches. They hold only the entries in `model.needs`, so no label can leak into training."""
    c = model.config
    size, crop = (c.height, c.width), getattr(c, "crop", False)
    names = [name for name in model.needs if name != "features"]
    # If `clips` is not a list, it is a user's Dataset, which may return different frames each time it is read.
    is_fixed = isinstance(clips, list)

    # A video model takes a short sequence of frames. An image model takes frames one by one, as photos.
    frames = c.frames if model.temporal else 1
    if is_fixed and not model.temporal:
        clips = data.as_photos(clips, c.frames)

    # A frozen encoder gives a frame the same features in every epoch, and running it is most of the work. So we
    # compute the features once. The batches then hold features instead of pixels, unless the model needs both.
    if is_fixed and not crop and data.has_fixed_features(model):
        store_features(model, clips, ["features", "features_mirrored"] if c.flip else ["features"], size)
        if "features" in clips[0].files:  # they are missing if the disk had no room for them
            names = model.needs if "features" in model.needs else ["features", *set(names) - {"video"}]

    return data.Batches(clips, names, size, batch_size, frames, c.flip, crop, seed, getattr(c, "frame_gap", 1))


# ---- The optimisers ----------------------------------------------------------------------------


def lr_factor(step: int, config: Any) -> float:
    """The learning rate at a step, divided by the peak learning rate. It is a linear warm-up times a decay."""
    done = step / config.steps
    warmup = min(1, (step + 1) / max(config.warmup, 1))
    decay = {
        "exponential": 0.5 ** (step / config.half_life),  # used by MoTok and DINOSAUR
        "cosine": (1 + math.cos(math.pi * done)) / 2,  # used by DINOSAUR's Slot Attention baseline
        "linear": min(1, (1 - done) / 0.4),  # constant, then down to 0 over the last 40%; best for short runs
    }
    return float(warmup * decay[config.schedule])


def orthogonal(x: Tensor) -> Tensor:
    """Keep the singular vectors of x, and bring all singular values near 1. This is a Newton-Schulz iteration.

    If x has more rows than columns, the result is also multiplied by sqrt(rows / columns).
    """
    if len(x) > x.shape[1]:
        return orthogonal(x.T).T * (len(x) / x.shape[1]) ** 0.5
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)  # (a + b G + c G G) x
    return x


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made orthogonal (Jordan et al. 2024). It is in neither paper.

    A gradient is dominated by a few directions. Muon steps equally far in all directions, so the weak
    directions are learned sooner. We do not use PyTorch's own Muon: it does not accept the weights of
    convolutions, and it computes in bfloat16, which is slow on a CPU.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:  # a layer that the loss does not use
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                momentum = state["momentum"].lerp_(weight.grad, 0.1)
                ahead = weight.grad.lerp(momentum, 0.9)  # Nesterov momentum looks one step ahead
                update = orthogonal(ahead.flatten(1)).reshape(weight.shape)
                if group.get("decay"):
                    weight.mul_(1 - group["lr"] * group["decay"])
                weight.sub_(update, alpha=group["lr"])


def make_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    """An optimiser turns gradients into steps. Adam scales each weight's step by the size of its recent gradients.

    With --optimizer muon, the layers' weight matrices use Muon instead. Each optimiser is created with its
    peak learning rate, and `descend` applies the schedule.
    """
    c = model.config
    learned = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    # In `own_rates`, a model may list parts that always use Adam. Each part has a factor on the learning rate.
    parts = []
    for prefix, factor in getattr(model, "own_rates", {}).items():
        names = [name for name in learned if name.startswith(prefix)]
        parts.append({"params": [learned.pop(name) for name in names], "lr": factor * c.lr})
    if c.optimizer == "adam":
        return [torch.optim.Adam([{"params": list(learned.values())}, *parts], c.lr, fused=True)]

    # A model may also list `slow_parts`. Their matrices use Muon's learning rate times --slow_lr, and no weight decay.
    # Biases, norms, codebooks and very thin matrices stay with Adam.
    slow_parts = getattr(model, "slow_parts", ())
    matrices, slow, rest = [], [], []
    for name, weight in learned.items():
        if "weight" not in name or weight.ndim < 2 or min(len(weight), weight[0].numel()) < 8:
            rest.append(weight)
        elif name.startswith(slow_parts):
            slow.append(weight)
        else:
            matrices.append(weight)
    adam = torch.optim.Adam([{"params": rest}, *parts], c.lr, betas=(0.9, 0.95), fused=True)
    muon = Muon([{"params": matrices}], {"lr": 10 * c.lr, "decay": getattr(c, "weight_decay", 0.0)})
    if slow:
        muon.add_param_group({"params": slow, "lr": 10 * c.lr * c.slow_lr, "decay": 0.0})
    return [adam, muon]


# ---- The loop ----------------------------------------------------------------------------------


def descend(
    model: Any,
    batches: Iterator[dict[str, Tensor]],
    optimizers: list[torch.optim.Optimizer],
    schedule: Iterable[float],
    clip: float = 1.0,
    micro_batches: int = 1,
    dtype: torch.dtype = torch.float32,
    scaler: torch.amp.GradScaler | None = None,
) -> Iterator[list[dict[str, Any]]]:
    """Gradient descent, with one step for each number in `schedule`. That number multiplies the peak learning rate.

    After each step it yields the model's output for each micro-batch, so write `for outs in descend(...)`.
    """
    device = next(model.parameters()).device.type
    # Small gradients round to 0 in float16, so the scaler multiplies the loss by a large factor.
    # With other number types, the scaler does nothing.
    scaler = scaler or torch.amp.GradScaler(device, enabled=dtype == torch.float16)

    for factor in schedule:
        # A batch that does not fit in memory comes as several micro-batches (--grad_accum). Usually there is one.
        outs = []
        for number in range(1, micro_batches + 1):
            batch = next(batches)

            # On several GPUs, DistributedDataParallel averages the gradients of all GPUs.
            # It is enough to do that once, after the last micro-batch.
            waits = number < micro_batches and hasattr(model, "no_sync")
            with model.no_sync() if waits else nullcontext():
                # The forward pass. The model finds its slots, and says how badly they explain the
                # batch. That loss uses no labels: the target is the input itself, or its motion.
                with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                    out = model(batch)

                # The backward pass. For each weight it works out how the loss would change if that
                # weight grew a little, and adds this gradient to weight.grad.
                loss = scaler.scale(out["loss"] / micro_batches)
                loss.backward()
            outs.append(out)

        # Clipping. When two slots swap objects the gradient can be huge, and one such step would
        # undo hundreds. A gradient whose norm is over `clip` is shortened; its direction stays.
        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        # If a float16 gradient overflowed, we skip the update, and the scaler lowers its factor.
        overflowed = scaler.is_enabled() and not norm.isfinite()

        for optimizer in optimizers:
            # The learning rate. It rises from 0, since large steps while the masks are still random
            # let one slot take everything. Later it falls, so that the weights can settle.
            for group in optimizer.param_groups:
                peak = group.setdefault("peak", group["lr"])
                group["lr"] = factor * peak

            # The update. Each weight takes a small step against its gradient, which lowers the loss.
            # Then the gradients are cleared, or the next backward pass would add to them.
            if not overflowed:
                optimizer.step()
            optimizer.zero_grad()
        scaler.update()
        yield outs


# ---- The scores and the picture ----------------------------------------------------------------


@torch.no_grad()
def find_objects(model: Any, clip: Clip, frames: range, size: data.Size) -> tuple[Tensor, dict[str, Any]]:
    """Return each pixel's slot id in these frames, as (T, *size), and the model's output for the last few frames."""
    name = "features" if "features" in clip.files else "video"
    ids, state = [], None
    for start in range(0, len(frames), 6):  # a few at a time, so that a long clip fits in memory
        x = data.read(clip, name, (model.config.height, model.config.width), frames[start : start + 6])
        batch = {name: x[None].to(next(model.parameters()).device)}
        out = model(batch, state) if model.temporal else model(batch)
        state = out.get("state")
        for masks in out["masks"][0]:  # enlarge the masks before the argmax, for outlines finer than their grid
            ids.append(F.interpolate(masks[None], size, mode="bilinear")[0].max(dim=0).indices.cpu())
    return torch.stack(ids), out


def score(model: Any, clips: list[Clip]) -> Scores:
    """FG-ARI and mBO in percent, for the model and for a baseline: a block pattern that ignores the frames."""
    ours: list[list[float]] = []
    blind: list[list[float]] = []
    for clip in clips:
        truth = data.read(clip, "truth")  # (T, H, W)
        size = truth.shape[1], truth.shape[2]
        pred, _ = find_objects(model, clip, clip.frames, size)
        blocks = np.broadcast_to(metrics.block_pattern(*size, model.config.slots), truth.shape)
        if ((truth != 0) & (truth != metrics.VOID)).any():  # a sample without objects has no score
            for rows, ids in (ours, pred), (blind, blocks):
                pairs = metrics.cells(metrics.overlaps(ids, truth))  # much smaller than the clip, with equal scores
                rows.append([metrics.fg_ari(*pairs), metrics.mbo(*pairs)])
    if not ours:
        return {"note": "there is no score, as this data has no masks of objects"}

    def means(rows: list[list[float]]) -> Scores:
        fg_ari, mbo = 100 * np.mean(rows, axis=0)
        return {"fg_ari": round(float(fg_ari), 2), "mbo": round(float(mbo), 2)}

    protocol = {"samples": len(ours), "split": "validation", "without_objects": f"{len(clips) - len(ours)}, left out"}
    return means(ours) | {"block_pattern": means(blind), "protocol": protocol}


@torch.no_grad()
def picture(model: Any, clips: list[Clip]) -> Image.Image:
    """A picture with one row for the middle frame of each clip. Look at it before you trust a score."""
    size = 160, 160 * model.config.width // model.config.height
    height, width = size
    sheet = Image.new("RGB", (4 * (width + 2), len(clips) * (height + 16)), "white")
    for row, clip in enumerate(clips):
        frames = clip.frames[: len(clip.frames) // 2 + 1]
        pred, out = find_objects(model, clip, frames, size)
        rgb = data.read(clip, "video", size, frames[-1:])[0]  # (3, H, W)

        panels = {"input": rgb}
        if "truth" in clip.files:
            panels["truth"] = tinted(rgb, data.read(clip, "truth", size, frames[-1:])[0])
        panels["the slots' masks"] = tinted(rgb, pred[-1])
        if hasattr(model, "draw"):
            panels["what the slots draw"] = model.draw(out["slots"][:, -1], out["masks"][:, -1])[0].cpu()

        for column, (title, panel) in enumerate(panels.items()):
            left, top = column * (width + 2), row * (height + 16)
            pixels = (255 * panel).byte().permute(1, 2, 0).numpy()
            sheet.paste(Image.fromarray(pixels).resize((width, height)), (left, top + 14))
            ImageDraw.Draw(sheet).text((left + 1, top + 1), title, "black")
    return sheet


def tinted(rgb: Tensor, ids: Tensor) -> Tensor:
    """The frame (3, H, W), with a colour for each id."""
    hues = 2.4 * ids + torch.tensor([0, 2.1, 4.2]).view(3, 1, 1)  # 2.4 is the golden angle, so hues do not repeat
    return 0.3 * rgb + 0.7 * (hues.cos() + 1) / 2


def report(model: Any, clips: list[Clip], shown: list[Clip], out: Path, extras: Any, is_last: bool) -> Scores:
    """Score the model, write masks.png, and print the scores."""
    model.eval()
    scores: Scores = {}
    if not extras or extras.is_plain:  # the package scores photos, real video and refined masks in its own way
        scores = score(model, clips if model.temporal else data.as_photos(clips, model.config.frames))
        picture(model, shown[:4]).save(out / "masks.png")
    if extras:
        scores = extras.report(scores, is_last)
    model.train(not is_last)

    if "mbo" in scores:
        blocks, protocol = scores["block_pattern"], scores["protocol"]
        fg_ari = f"FG-ARI {scores['fg_ari']:.1f} (blocks {blocks['fg_ari']:.1f})"
        mbo = f"mBO {scores['mbo']:.1f} (blocks {blocks['mbo']:.1f})"
        print(f"{fg_ari}, {mbo}, on {protocol['samples']} samples ({protocol['split']})", flush=True)
    elif is_last and "note" in scores:
        print(scores["note"])
    return scores


# ---- A whole run -------------------------------------------------------------------------------


def train(settings: Settings, models: dict[str, Any] = MODELS, extras: Any = None) -> Scores:
    """Train with these settings, and return the final scores. `extras` adds the features of the package."""
    out, steps, seed = Path(settings["out"]).expanduser(), settings["steps"], settings["seed"]
    eval_every = settings["eval_every"] or min(10_000, math.ceil(steps / 4))
    device = pick_device(settings["device"])
    dtype = autocast_type(settings["precision"], device)
    rank, processes = 0, 1
    # Under torchrun there is one process for each GPU. Only the process with rank 0 writes the results.
    if extras:  # reserve the run's folder
        rank, processes = extras.begin(device)
    elif not settings["overwrite"] and any((out / name).exists() for name in FILES):
        raise InputError(f"{out} holds a run already; change --out, or add --overwrite")
    micro_batches = settings["grad_accum"]
    batch_size, rest = divmod(settings["batch_size"], processes * micro_batches)
    if rest:
        raise InputError(f"--batch_size does not divide by processes x --grad_accum = {processes * micro_batches}")
    print(f"{settings['model']} on {settings['data']}, preset {settings['preset']}, device {device}, {dtype}")

    # The model.
    model = make_model(settings, models)
    if extras:  # --resume and --init_from
        extras.restore(model)
    model.train()

    with at_full_speed(model, device, dtype), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        # The data. Toy clips, motion masks and features go into a temporary folder, or into the package's cache.
        clips, val_clips = extras.find_clips(model) if extras else find_clips(model, settings, Path(scratch))
        store_features = extras.store_features if extras else partial(data.store_features, scratch=Path(scratch))
        batches = make_batches(model, clips, batch_size, seed, store_features)
        shown = val_clips or clips

        # The optimisers.
        optimizers = make_optimizers(model)
        scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        step, wrapped = 0, model
        loader = (batches[i] for i in range(steps * micro_batches))
        # The package sets the step of a resumed run, wraps the model for several GPUs,
        # and loads the same batches in worker processes.
        if extras:
            step, wrapped, loader = extras.start(batches, optimizers, scaler, partial(checkpoint_of, model, settings))
        on_device = ({name: x.to(device) for name, x in batch.items()} for batch in loader)
        schedule = [lr_factor(later, model.config) for later in range(step, steps)]
        out.mkdir(parents=True, exist_ok=True)

        # The steps.
        seed_noise(seed, step, rank, processes)
        for outs in descend(wrapped, on_device, optimizers, schedule, model.config.clip, micro_batches, dtype, scaler):
            step += 1
            is_scored = step % eval_every == 0 or step == steps
            if extras:  # write the log, save checkpoints, and stop cleanly after Ctrl-C
                extras.after_step(outs, is_scored)
            if is_scored and rank == 0:
                loss = outs[-1]["loss"].item()
                if not math.isfinite(loss):
                    raise InputError(f"the loss is not finite at step {step}; try a lower --lr")
                print(f"step {step} of {steps}, loss {loss:.4g}", flush=True)
                if not extras:  # the package has already saved a checkpoint, with all that --resume needs
                    torch.save(checkpoint_of(model, settings, step), out / "checkpoint.pt")
                if step < steps:
                    report(model, val_clips, shown, out, extras, is_last=False)
            seed_noise(seed, step, rank, processes)
        if rank > 0:
            return {}

        # The final scores. We write a draft and then rename it, so that metrics.json is never half written.
        scores = report(model, val_clips, shown, out, extras, is_last=True)
        (out / ".draft-metrics.json").write_text(json.dumps(scores, indent=2))
        (out / ".draft-metrics.json").replace(out / "metrics.json")
    print(f"look at {out / 'masks.png'}")
    return scores


def seed_noise(seed: int, step: int, rank: int, processes: int) -> None:
    """Make random numbers, such as DINOSAUR's first slots, depend only on the seed, the step and the process.

    A run that is stopped and resumed then ends with exactly the same weights as an uninterrupted run.
    """
    torch.manual_seed((seed * 10**7 + step) * processes + rank)


def checkpoint_of(model: Any, settings: Settings, step: int) -> dict[str, Any]:
    """What checkpoint.pt holds. A frozen encoder is left out: it is large, and can be downloaded again."""
    weights = dict(model.state_dict())
    if hasattr(model, "frozen_encoder") and not any(x.requires_grad for x in model.frozen_encoder().parameters()):
        weights = {name: x for name, x in weights.items() if not name.startswith("frozen.")}
    return {"format": 3, "settings": settings, "step": step, "weights": weights}


def fit(**keywords: Any) -> Scores:
    """Train from Python, with every flag as a keyword. Returns what metrics.json holds.

        scores = fit(model="motok", steps=600, out="runs/a")

    In the whole project, `model` may be a module of your own, and `data` and `val` may be tensors.
    See docs/projects.md.
    """
    if WHOLE_PROJECT:
        return project.fit(sys.modules[__name__], keywords)
    return train(read_flags(make_parser(exits=False), MODELS, as_flags(keywords)))


def main(argv: list[str] | None = None) -> None:
    """Run the command. Bad input gives a one-line error message. A bug in the code gives the full traceback."""
    try:
        if WHOLE_PROJECT:  # the package adds its flags, and can resume a run or train several seeds
            project.main(sys.modules[__name__], argv)
        else:
            train(read_flags(make_parser(), MODELS, argv))
    except (OSError, ValueError) as error:
        # A model's file does not import InputError. It raises a ValueError that starts with the name of the bad flag.
        is_input = isinstance(error, OSError | InputError) or str(error).startswith("--")
        if sys.flags.dev_mode or not is_input:
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
