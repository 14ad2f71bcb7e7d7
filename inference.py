"""A trained model at work: a clip goes in frame by frame, and id maps come out."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import data
import media
from data import Clip, Crop, Size
from plumbing import interface, tracks
from plumbing.errors import InputError
from plumbing.interface import Model, Pretrained

Frame = dict[str, Tensor]  # one frame's "masks" (K, h, w), "slots" (K, D), and any "tokens" and "reconstruction"
KEPT = "masks", "slots", "tokens", "reconstruction", "features"

# ---- Sizes -------------------------------------------------------------------------------------


def input_size(model: Model, shape: Size | None = None) -> Size:
    """The size at which a model takes frames outside training.

    A model with a ViT takes any grid of patches, so it can look closer (`zoom`) and keep the
    proportions of a frame of this `shape`, up to 4 to 1. The others take what they trained on.
    """
    size = model.config.height, model.config.width
    if not isinstance(model, Pretrained):
        return size
    sides = [min(size) * min(side / min(shape), 4) for side in shape] if shape else size
    patch, zoom = model.frozen_encoder().patch, interface.options(model).zoom
    height, width = (max(1, round(side * zoom / patch)) * patch for side in sides)
    return height, width


def clip_size(model: Model, clip: Clip) -> Size:
    """`input_size` for a sample of a data set: a photo is cropped, and a whole clip keeps its proportions."""
    if len(clip.frames) == 1 and (clip.is_photo or not model.temporal):
        return input_size(model)
    return input_size(model, np.load(clip.files["video"], mmap_mode="r").shape[1:3])


def guide_size(model: Model, size: Size) -> Size:
    """The size at which the masks of an input of this size are fitted to its edges."""
    short = interface.options(model).refine
    return short * size[0] // min(size), short * size[1] // min(size)


# ---- Through time ------------------------------------------------------------------------------


@torch.no_grad()
def stream(model: Model, frames: Iterable[dict[str, Tensor]]) -> Iterator[Frame]:
    """A clip, in samples of one frame or a few, gives the model's output for each frame."""
    state, device = None, interface.device_of(model)  # the state is all that is kept of the past
    for frame in frames:
        batch = {name: x[None].to(device) for name, x in frame.items()}
        if model.temporal:
            out = model(batch, state)
            state = out["state"]
        else:
            out = model(batch)
            order, state = slot_order(out["masks"][0, 0], state)
            out |= {"masks": out["masks"][:, :, order], "slots": out["slots"][:, :, order]}
        for t in range(out["masks"].shape[1]):
            yield {name: out[name][0, t] for name in KEPT if name in out}


def slot_order(masks: Tensor, recent: Tensor | None) -> tuple[list[int], Tensor]:
    """An image model numbers its slots anew in each frame. Returns the order in which its masks
    (K, h, w) overlap the recent ones most, and their new running mean."""
    if recent is None:
        return list(range(len(masks))), masks
    overlap = recent.flatten(1) @ masks.flatten(1).T  # (K, K)
    _, order = linear_sum_assignment(overlap.cpu().numpy(), maximize=True)
    return order.tolist(), recent.lerp(masks[order.tolist()], 0.3)


def keep_order(masks: Tensor, recent: Tensor | None) -> tuple[Tensor, Tensor]:
    """The masks in `slot_order`, and their new running mean."""
    order, recent = slot_order(masks, recent)
    return masks[order], recent


def follow(model: Model, seen: Iterable[dict[str, Tensor]], guides: Iterable[Tensor | None]) -> Iterator[Frame]:
    """`stream` over every `vit_every`th frame, with the frames between filled in.

    There is one guide for each frame: the picture (3, H, W) to fit its masks to, or None. The
    masks as the model gave them stay under "coarse". If its slots come and go, each mask's id is in "ids".
    """
    options = interface.options(model)
    every = options.vit_every
    outputs = tracks.identified(stream(model, marked(seen))) if options.regroup else stream(model, seen)
    after = next(outputs)
    for t, guide in enumerate(guides):
        share = t % every / every
        if t % every == 0:
            before, after, seen_guide = after, next(outputs, after), guide
        elif before.get("cut", False):  # two shots do not blend: this frame is of the first if it looks like it
            share = float(guide is not None and seen_guide is not None and (guide - seen_guide).abs().mean() > 0.06)
        if options.regroup:
            out = tracks.blended(before, after, share)
        else:
            out = before | {"masks": before["masks"].lerp(after["masks"], share)}
        masks = out["masks"]
        yield out | {"coarse": masks, "masks": masks if guide is None else refine(masks, guide.to(masks.device))}


def marked(seen: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """The samples of a clip. If there is but one frame in all, it is marked as a "photo"."""
    first = list(islice(seen := iter(seen), 2))
    if len(first) == 1 and all(len(x) == 1 for x in first[0].values()):
        first[0] = first[0] | {"photo": torch.ones(())}
    return chain(first, seen)


def watch(model: Model, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Frame]]:
    """`follow` over RGB frames of any size, each of which is given back with its output."""
    options, source = interface.options(model), iter(frames)
    waiting: deque[np.ndarray] = deque()  # the model reads a few frames ahead of its output
    frame: Any = None

    def seen() -> Iterator[dict[str, Tensor]]:
        while group := list(islice(source, options.vit_every)):
            waiting.extend(group)
            yield {"video": as_tensor(group[0], input_size(model, group[0].shape[:2]))[None]}

    def guides() -> Iterator[Tensor | None]:
        nonlocal frame
        while waiting:
            frame = waiting.popleft()
            yield as_tensor(frame, guide_size(model, input_size(model, frame.shape[:2]))) if options.refine else None

    for out in follow(model, seen(), guides()):
        yield frame, out


def as_tensor(frame: np.ndarray, size: Size) -> Tensor:
    return torch.from_numpy(media.resized(frame, size)).permute(2, 0, 1) / 255


def run(model: Model, clip: Clip, crop: Crop = (0.5, 0.5)) -> Iterator[Frame]:
    """`follow` over a clip of a data set."""
    options, size = interface.options(model), clip_size(model, clip)
    names = ["features"] if "features" in clip.files else [n for n in ("video", "flow", "depth") if n in clip.files]
    names += ["video"] if getattr(model, "reads_pixels", False) else []
    names += ["truth"] if "truth" in getattr(model, "needs", []) and "truth" in clip.files else []  # SAVi's --boxes
    thin = data.thinned(clip, options.vit_every)
    step = 6 if model.temporal else 1  # a few frames at once are faster, with the same result
    pieces = (thin.frames[t : t + step] for t in range(0, len(thin.frames), step))
    seen = ({name: data.read(thin, name, size, frames, crop) for name in names} for frames in pieces)
    if not options.refine:
        return follow(model, seen, repeat(None, len(clip.frames)))
    guides = (data.read(clip, "video", guide_size(model, size), [t], crop)[0] for t in clip.frames)
    return follow(model, seen, guides)


@torch.no_grad()
def drawing(model: Any, out: Frame, without: int | None = None) -> Tensor:
    """What the slots of a frame from `follow` paint, (3, H, W); all of them, or all but one."""
    kept = [k for k in range(len(out["slots"])) if k != without]
    return model.draw(out["slots"][None, kept], out["coarse"][None, kept])[0].float().cpu()


# ---- From a coarse grid to pixels --------------------------------------------------------------


def refine(masks: Tensor, picture: Tensor) -> Tensor:
    """Enlarge soft masks (K, h, w) to a picture (3, H, W) in 0..1, with their outlines moved onto its edges.

    Each pixel takes the mean mask of its neighbours, weighted by how alike their colours are, so
    a mask spreads through a surface and stops at its edge. The neighbours are far at first, then near.
    """
    size = picture.shape[1:]
    cell = size[0] / masks.shape[1]  # in pixels: how far from the truth a coarse outline may be
    refined = picture.new_zeros(len(masks), *size)
    used = masks.flatten(1).any(1)  # an empty slot would cost as much as any other
    masks = F.interpolate(masks[None, used].float(), size, mode="bilinear")[0]
    for share in (1, 0.5, 1, 0.5, 0.25, 0.125):
        reach = max(1, round(cell * share))
        total, weights = torch.zeros_like(masks), torch.zeros_like(masks[0])
        for colour, neighbour in zip(shifted(picture, reach), shifted(masks, reach), strict=True):
            likeness = (colour - picture).abs_().sum(0).mul_(-12).exp_()  # (H, W)
            total.addcmul_(neighbour, likeness)
            weights += likeness
        masks = total / weights
    refined[used] = masks
    return refined


def shifted(x: Tensor, reach: int) -> list[Tensor]:
    """Nine views of x (channels, H, W): each pixel itself, and its eight neighbours `reach` away."""
    H, W = x.shape[1:]
    padded = F.pad(x, [reach] * 4, mode="replicate")
    offsets = 0, reach, 2 * reach
    return [padded[:, top : top + H, left : left + W] for top in offsets for left in offsets]


def id_map(out: Frame, size: Size) -> Tensor:
    """A frame's ids at any size: the objects' if the model follows objects, and else the slots'."""
    winners = harden(out["masks"], size)
    if "ids" not in out:
        return winners
    if out["ids"].max() >= 2**16:
        raise InputError("this clip has more objects than the 65,535 that a PNG can tell apart; use --start and --end")
    ids = out["ids"].numpy().astype(np.uint8 if out["ids"].max() < 256 else np.int32)
    return torch.from_numpy(ids[winners.numpy()])


def harden(masks: Tensor, size: Size) -> Tensor:
    """Soft masks (K, h, w) to ids of another size. Resized before the argmax, outlines fall between cells."""
    # In strips: all slots at the size of a phone's photo would take gigabytes.
    wide = F.interpolate(masks[None], (masks.shape[1], size[1]), mode="bilinear")  # (1, K, h, W)
    strips = (strip.contiguous(memory_format=torch.channels_last) for strip in wide.split(512, dim=3))
    ids = torch.cat([F.interpolate(x, (size[0], x.shape[3]), mode="bilinear")[0].max(0)[1].byte() for x in strips], 1)
    return ids.cpu()
