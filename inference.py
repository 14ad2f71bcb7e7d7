"""A trained model at work: a clip goes in frame by frame, and id maps come out."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from data import Clip, Crop, Size


def input_size(model: Any, shape: Size | None = None) -> Size:
    """The size at which a model takes frames outside training.

    A model with a ViT takes any grid of patches, so it can look closer (`zoom`) and keep the
    proportions of a frame of this `shape`, up to 4 to 1. The others take what they trained on.
    """
    c = model.config
    if not hasattr(model, "frozen"):
        return c.height, c.width
    height, width = c.height, c.width
    if shape:
        height, width = (min(c.height, c.width) * min(side / min(shape), 4) for side in shape)
    patch = model.frozen.patch
    return max(1, round(height * c.zoom / patch)) * patch, max(1, round(width * c.zoom / patch)) * patch


@torch.no_grad()
def stream(model: Any, frames: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Samples of one frame each give that frame's "masks" (K, h, w) and so on. Only the state is kept."""
    state, device = None, next(model.parameters()).device
    for frame in frames:
        out = model({name: x[None].to(device) for name, x in frame.items()}, state)
        state = out["state"]
        yield {name: out[name][0, 0] for name in ("masks", "tokens", "reconstruction") if name in out}


def run(model: Any, clip: Clip, crop: Crop = (0.5, 0.5)) -> Iterator[dict[str, Tensor]]:
    """`stream` over a clip of a data set."""
    names = ["features"] if "features" in clip.files else [n for n in ("video", "flow", "depth") if n in clip.files]
    return stream(model, ({n: data.read(clip, n, input_size(model), [t], crop) for n in names} for t in clip.frames))


def harden(masks: Tensor, size: Size) -> Tensor:
    """Soft masks (K, h, w) to ids of another size. Resized before the argmax, outlines fall between cells."""
    best, ids = masks.new_full(size, -1), masks.new_zeros(size, dtype=torch.uint8)
    for k, mask in enumerate(masks):  # one at a time: a phone's photo times 24 slots would be gigabytes
        mask = F.interpolate(mask[None, None], size, mode="bilinear")[0, 0]
        ids.masked_fill_(mask > best, k)
        torch.maximum(best, mask, out=best)
    return ids.cpu()
