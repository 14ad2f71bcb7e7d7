"""The contract: what the rest of the project asks of a model. A model's own file need not import this."""

from collections.abc import Iterator
from contextlib import contextmanager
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

    slots: int = 8  # number of blocks in the block pattern, the baseline that scores are compared with
    height: int = 64  # frames are resized to this many rows
    width: int = 64  # and this many columns
    frames: int = 2  # frames in a training clip
    flip: bool = False  # mirror half of the training samples
    steps: int = 2000  # updates of the weights
    batch_size: int = 8  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 1e-3  # peak learning rate
    warmup: int = 40  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "linear"  # how the learning rate falls after warmup
    half_life: int = 50_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed


class Model(torch.nn.Module):
    """What Model(config) makes. It need not inherit from this."""

    config: Recipe
    needs: list[str]  # what a training batch must hold, by the names in data.py
    temporal: bool  # true if its forward takes clips and a state; else it takes frames as photos
    # It may also have draw(slots (B, K, D), masks (B, K, h, w)), which gives a frame (B, 3, H, W) in 0..1.


@runtime_checkable
class Pretrained(Protocol):
    """What a model adds if it works on a frozen encoder. Then the encoder stays out of its
    checkpoints, its features are cached, and a batch may hold "features" in place of "video".
    To get the pixels too, put "video" and "features" in `needs`."""

    def frozen_encoder(self) -> Any:
        """The submodule `frozen`. Any module will do that has a `patch` size."""

    def encode(self, video: Tensor) -> Tensor:
        """Frames (B, T, 3, H, W) give features (B, T, H / patch, W / patch, E)."""


def motion_source(model: Any) -> str:
    """The value of --motion, for a model that learns from motion masks."""
    return str(model.config.motion) if "motion" in model.needs else "none"


def draws_frames(model: Any) -> bool:
    """Do the model's slots paint the frame? A model that reconstructs flow or depth paints those."""
    return hasattr(model, "draw") and not {"flow", "depth"} & set(model.needs)


def paints_fields(model: Any) -> bool:
    """Do the model's slots paint flow or depth, which we can compare with its `target`?"""
    return hasattr(model, "paint") and hasattr(model, "target") and not draws_frames(model)


def has_background(model: Model) -> bool:
    """A Config may say that slot 0 is the background."""
    return getattr(model.config, "background", False)


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Evaluation mode for a while. Each part then gets back the mode that it had."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode
