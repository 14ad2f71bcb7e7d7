"""What the rest of the project asks of a model. A model's own file need not import this."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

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


class Recipe(Protocol):
    """The settings that every Config must have. The models' files say what each means."""

    slots: int
    height: int
    width: int
    frames: int
    flip: bool
    steps: int
    batch_size: int
    optimizer: str
    lr: float
    warmup: int
    schedule: str
    half_life: int
    clip: float


@dataclass
class Options:
    """The settings that a Config may have, with what holds if it does not."""

    crop: bool = False  # crop photos at random
    weight_decay: float = 0.0  # of Muon's matrices
    motion: str = "none"  # where "motion" in `needs` comes from
    masks: str | None = None  # whose masks the model gives, for the record
    background: bool = False  # slot 0 is the background
    refine: int = 0  # fit the masks to the frame's edges, at a short side of this many pixels
    zoom: float = 1.0  # this one and the next two are for Pretrained models
    smooth: int = 0
    vit_every: int = 1
    regroup: bool = False  # slots come and go; the model also returns its "features", by which objects keep their ids
    paste: int = 0  # train on so many pasted pictures; see paste.py


class Model(Protocol):
    """An nn.Module, made by Model(config). It need not inherit from this."""

    config: Recipe
    needs: list[str]  # what a training batch must hold, by the names in data.py
    temporal: bool  # true if it takes clips and a state; else it takes frames as photos

    def __call__(self, batch: dict[str, Tensor], state: Any = None) -> Output: ...

    # nn.Module has the rest.
    def named_parameters(self) -> Iterator[tuple[str, Tensor]]: ...
    def parameters(self) -> Iterator[Tensor]: ...
    def state_dict(self) -> dict[str, Tensor]: ...
    def load_state_dict(self, weights: dict[str, Tensor], /, strict: bool) -> object: ...
    def zero_grad(self) -> None: ...
    def train(self) -> object: ...
    def eval(self) -> object: ...
    def to(self, device: torch.device | str, memory_format: torch.memory_format = ...) -> object: ...


@runtime_checkable
class Pretrained(Protocol):
    """What a model adds if it works on a frozen encoder. Then the encoder stays out of its
    checkpoints, its features are cached, and a batch may hold "features" in place of "video"
    (or beside it, if the model sets `reads_pixels`)."""

    def frozen_encoder(self) -> Any:
        """The submodule `frozen`. Any module will do that has a `file`, a `patch` size and a width `dim`."""

    def encode(self, video: Tensor) -> Tensor:
        """Frames (B, T, 3, H, W) give features (B, T, H / patch, W / patch, dim)."""


def draws(model: Any) -> bool:
    """Can its slots paint the frame? Such a model sets `draws_frames`, and has `draw(slots, masks)`, which
    takes (B, K, D) and (B, K, h, w), with any K, to pictures (B, 3, H, W) in 0..1."""
    return getattr(model, "draws_frames", False)


def options(model: Model) -> Options:
    return Options(**{name: x for name, x in vars(model.config).items() if name in Options.__annotations__})


def device_of(model: Model) -> torch.device:
    return next(model.parameters()).device
