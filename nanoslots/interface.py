"""What the rest of the project asks of a model. A model's own file need not import this."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

# What a forward pass returns:
#     loss            the number to make small
#     losses          its terms by name, for the log
#     slots           (B, T, K, D)
#     masks           (B, T, K, h, w), summing to 1 over K
#     state           temporal models only: what the next frames go on from
#     tokens          optional, (B, T, h, w)
#     reconstruction  optional, (B, T, channels, H, W) in -1..1: from the tokens if there are any, else from the slots
Output = dict[str, Any]


@dataclass
class Recipe:
    """The settings that every Config must have. The defaults are for a module that comes without one."""

    slots: int = 8  # blocks in the pattern that the scores are set beside
    height: int = 64  # frames are resized to this many rows
    width: int = 64  # and this many columns
    frames: int = 2  # frames in a training clip
    flip: bool = False  # mirror half of the training samples
    steps: int = 2000  # updates of the weights
    batch_size: int = 8  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 1e-3  # peak learning rate
    warmup: int = 40  # steps over which the rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "linear"  # how the rate then falls
    half_life: int = 50_000  # steps in which the exponential schedule halves the rate
    clip: float = 1.0  # largest gradient norm allowed


@dataclass
class Options:
    """What else a model may say of itself, with what holds if it does not. These are settings in its Config:"""

    crop: bool = False  # crop photos at random
    frame_gap: int = 1  # the frames of a training clip lie up to this far apart
    weight_decay: float = 0.0  # of Muon's matrices
    slow_lr: float = 1.0  # a factor on Muon's learning rate for the `slow_parts`
    motion: str = "none"  # where "motion" in `needs` comes from
    masks: str | None = None  # whose masks the model gives, for the record
    background: bool = False  # slot 0 is the background
    refine: int = 0  # fit the masks to the frame's edges, at a short side of this many pixels
    zoom: float = 1.0  # this one and the next three are for Pretrained models
    extra_iterations: int = 0
    smooth: int = 0
    vit_every: int = 1
    regroup: bool = False  # slots come and go, and tracks.py gives their objects lasting ids
    paste: int = 0  # train on so many pasted pictures; see paste.py
    # And these are attributes of the model:
    mask_source: str | None = None  # in place of `masks`
    draws_frames: bool = False  # it has draw(slots (B, K, D), masks (B, K, h, w)), which gives (B, 3, H, W) in 0..1
    whole_clips: bool = False  # it is temporal, but takes no state, so it must see a clip in one piece
    channels_last: bool = True  # its weights may be laid out for faster convolutions
    own_rates: dict[str, float] | None = None  # parts, by their names' start, with Adam and a share of the rate
    slow_parts: tuple[str, ...] = ()  # parts, by their names' start, for --slow_lr
    reads_pixels: bool = False  # Pretrained: a batch holds "video" beside the cached "features"


class Model(torch.nn.Module):
    """What Model(config) makes. It need not inherit from this."""

    config: Recipe
    needs: list[str]  # what a training batch must hold, by the names in data.py
    temporal: bool  # true if its forward takes clips and a state; else it takes frames as photos


@runtime_checkable
class Pretrained(Protocol):
    """What a model adds if it works on a frozen encoder. Then the encoder stays out of its
    checkpoints, its features are cached, and a batch may hold "features" in place of "video"."""

    def frozen_encoder(self) -> Any:
        """The submodule `frozen`. Any module will do that has a `file`, a `patch` size and a width `dim`."""

    def encode(self, video: Tensor) -> Tensor:
        """Frames (B, T, 3, H, W) give features (B, T, H / patch, W / patch, dim)."""


def options(model: Any) -> Options:
    names = list(Options.__annotations__)
    first_attribute = names.index("mask_source")
    found = vars(options(model.own_module)) if hasattr(model, "own_module") else {}  # see own_model.py
    for holder, own in (getattr(model, "config", None), names[:first_attribute]), (model, names[first_attribute:]):
        found |= {name: getattr(holder, name) for name in own if hasattr(holder, name)}
    return Options(**found | getattr(model, "after_training", {}))  # see after_training.py


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device
