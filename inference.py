"""A trained model at work: a clip goes in frame by frame, and id maps come out."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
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
    """A clip, in samples of one frame or a few, gives each frame's "masks" (K, h, w) and so on."""
    state, device = None, next(model.parameters()).device  # the state is all that is kept of the past
    for frame in frames:
        batch = {name: x[None].to(device) for name, x in frame.items()}
        if model.temporal:
            out = model(batch, state)
            state = out["state"]
        else:
            out = model(batch)
            out["masks"][0, 0], state = keep_order(out["masks"][0, 0], state)
        for t in range(out["masks"].shape[1]):
            yield {name: out[name][0, t] for name in ("masks", "tokens", "reconstruction") if name in out}


def keep_order(masks: Tensor, recent: Tensor | None) -> tuple[Tensor, Tensor]:
    """An image model numbers its slots anew in each frame. Give each mask (K, h, w) the number of the
    recent one that it overlaps most, and return the masks and their new running mean."""
    if recent is None:
        return masks, masks
    overlap = recent.flatten(1) @ masks.flatten(1).T  # (K, K)
    masks = masks[linear_sum_assignment(overlap.cpu().numpy(), maximize=True)[1].tolist()]
    return masks, recent.lerp(masks, 0.3)


def run(model: Any, clip: Clip, crop: Crop = (0.5, 0.5)) -> Iterator[dict[str, Tensor]]:
    """`stream` over a clip of a data set."""
    names = ["features"] if "features" in clip.files else [n for n in ("video", "flow", "depth") if n in clip.files]
    step = 6 if model.temporal else 1  # a few frames at once are faster, with the same result
    pieces = (clip.frames[t : t + step] for t in range(0, len(clip.frames), step))
    return stream(model, ({n: data.read(clip, n, input_size(model), frames, crop) for n in names} for frames in pieces))


def harden(masks: Tensor, size: Size) -> Tensor:
    """Soft masks (K, h, w) to ids of another size. Resized before the argmax, outlines fall between cells."""
    # In strips: all slots at the size of a phone's photo would take gigabytes.
    wide = F.interpolate(masks[None], (masks.shape[1], size[1]), mode="bilinear")  # (1, K, h, W)
    strips = (strip.contiguous(memory_format=torch.channels_last) for strip in wide.split(512, dim=3))
    ids = torch.cat([F.interpolate(x, (size[0], x.shape[3]), mode="bilinear")[0].max(0)[1].byte() for x in strips], 1)
    return ids.cpu()
