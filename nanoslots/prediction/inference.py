"""A trained model at work: a clip goes in frame by frame, and id maps come out."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import data
from data import Clip, Crop, InputError, Size
from metrics import Frame, run_model, to_ids
from nanoslots import after_training, interface, own_model
from nanoslots.interface import Model, Pretrained
from nanoslots.media import imaging, surfaces
from nanoslots.prediction import tracks

Sample = dict[str, Tensor]  # as in data.py, of one frame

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
    patch, zoom = model.frozen_encoder().patch, after_training.of(model).zoom
    height, width = (max(1, round(side * zoom / patch)) * patch for side in sides)
    return height, width


def clip_size(model: Model, clip: Clip) -> Size:
    """`input_size` for a sample of a data set: a photo is cropped, and a whole clip keeps its proportions."""
    if len(clip.frames) == 1 and (clip.is_photo or not model.temporal):
        return input_size(model)
    return input_size(model, data.as_array(clip.files["video"]).shape[1:3])


def guide_size(model: Model, size: Size) -> Size:
    """The size at which the masks of an input of this size are fitted to its edges."""
    short = after_training.of(model).refine
    return short * size[0] // min(size), short * size[1] // min(size)


# ---- Through time ------------------------------------------------------------------------------


@torch.no_grad()
def run_samples(model: Model, samples: Iterable[Sample]) -> Iterator[Frame]:
    """A clip's frames give the model's output for each."""
    if model.temporal:
        if isinstance(model, own_model.Adapter) and not model.takes_state:  # it must see the whole clip at once
            yield from run_model(model, samples, at_once=None)
        else:
            yield from run_model(model, samples, at_once=1 if isinstance(model, Pretrained) else 6)
        return
    recent = None
    for sample in samples:
        out = after_training.run_photo(model, sample)
        order, recent = slot_order(out["masks"], recent)
        yield out | {"masks": out["masks"][order], "slots": out["slots"][order]}


def slot_order(masks: Tensor, recent: Tensor | None) -> tuple[list[int], Tensor]:
    """An image model numbers its slots anew in each frame. Returns the order in which its masks
    (K, h, w) overlap the recent ones most, and their new running mean."""
    if recent is None:
        return list(range(len(masks))), masks
    overlap = recent.flatten(1) @ masks.flatten(1).T  # (K, K)
    _, order = linear_sum_assignment(overlap.cpu().numpy(), maximize=True)
    return order.tolist(), recent.lerp(masks[order.tolist()], 0.3)


class Input(NamedTuple):
    sample: Sample
    guide: Tensor | None  # the picture (3, H, W) to fit the masks to
    rgb: Any = None


def is_unlike(a: Input, b: Input) -> bool:
    """Do two frames differ by more than half of their contrast? Unrelated pictures differ by more than all of it."""
    x, y = (F.interpolate(one.sample["video"], (16, 16), mode="area") for one in (a, b))
    contrast = (x - x.mean((2, 3), keepdim=True)).abs().mean()
    return bool((x - y).abs().mean() > contrast / 2 + 0.005)


def groups(inputs: Iterable[Input], every: int) -> Iterator[list[Input]]:
    """The model sees only the first frame of a group. One starts at every nth frame, and at any that is unlike it."""
    group: list[Input] = []
    for t, one in enumerate(inputs):
        if group and (t % every == 0 or is_unlike(group[0], one)):
            yield group
            group = []
        group.append(one)
    if group:
        yield group


def run_inputs(model: Model, inputs: Iterable[Input]) -> Iterator[tuple[Input, Frame]]:
    """Each input with its output, also those that the model does not see under --vit_every.

    The masks as the model gave them stay under "coarse". If its slots come and go, each mask's id is in "ids".
    """
    steps = after_training.of(model)
    waiting: deque[list[Input]] = deque()  # the model reads a few frames ahead of its output

    def seen() -> Iterator[Sample]:
        for group in groups(inputs, steps.vit_every):
            waiting.append(group)
            yield group[0].sample

    outputs = tracks.identified(tracks.in_shots(model, seen())) if steps.regroup else run_samples(model, seen())
    for before, after in pairwise(chain(outputs, [{}])):
        group = waiting.popleft()
        for t, one in enumerate(group):
            towards, share = before, 0.0
            if t > 0 and after and not before.get("cut") and not is_unlike(waiting[0][0], one):
                towards, share = after, t / len(group)
            if steps.regroup:
                out = tracks.blended(before, towards, share)
            else:
                out = before | {"masks": before["masks"].lerp(towards["masks"], share)}
            out["coarse"] = out["masks"]
            if one.guide is not None:
                out["masks"] = surfaces.refine(out["masks"], one.guide.to(out["masks"].device))
            yield one, out


def run_frames(model: Model, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Frame]]:
    """RGB frames of any size, each of which is given back with its output."""

    def read(frame: np.ndarray) -> Input:
        size = input_size(model, frame.shape[:2])
        guide = imaging.as_tensor(frame, guide_size(model, size)) if after_training.of(model).refine else None
        return Input({"video": imaging.as_tensor(frame, size)[None]}, guide, frame)

    return ((one.rgb, out) for one, out in run_inputs(model, map(read, frames)))


def run_clip(model: Model, clip: Clip, crop: Crop = (0.5, 0.5)) -> Iterator[Frame]:
    """The output for each frame of a data set's clip."""
    steps, size = after_training.of(model), clip_size(model, clip)
    names = [name for name in model.needs if name in clip.files and name not in ("motion", "features")]
    cached = after_training.thinned(clip, model)

    def read(t: int) -> Input:
        sample = {name: clip.read(name, size, [t], crop) for name in names}
        if "features" in clip.files and t in cached.frames:
            sample["features"] = cached.read("features", size, [t])
        guide = clip.read("video", guide_size(model, size), [t], crop)[0] if steps.refine else None
        return Input(sample, guide)

    return (out for _, out in run_inputs(model, map(read, clip.frames)))


@torch.no_grad()
def drawing(model: Any, out: Frame, without: int | None = None) -> Tensor:
    """What the slots of a frame paint, (3, H, W); all of them, or all but one."""
    kept = [k for k in range(len(out["slots"])) if k != without]
    return model.draw(out["slots"][None, kept], out["coarse"][None, kept])[0].float().cpu()


@torch.no_grad()
def fields(model: Any, clip: Clip, t: int, out: Frame) -> tuple[Tensor, Tensor] | None:
    """The flow or depth (channels, H, W) that the slots paint for frame t, and the true one, if the clip has it."""
    names = [name for name in model.needs if name != "motion"]
    if not interface.paints_fields(model) or any(name not in clip.files for name in names):
        return None
    painted = model.paint(out["slots"][None], out["coarse"][None])[0].float().cpu()
    size = painted.shape[1], painted.shape[2]
    return painted, model.target({name: clip.read(name, size, [t])[None] for name in names})[0]


# ---- From a coarse grid to pixels --------------------------------------------------------------


def ids_of(out: Frame) -> np.ndarray:
    """The id of each of a frame's masks: its object's if the model follows objects, and else its slot's."""
    return out["ids"].numpy() if "ids" in out else np.arange(len(out["masks"]))


def id_map(out: Frame, size: Size) -> np.ndarray:
    """A frame's ids at any size."""
    winners = to_ids(out["masks"], size)
    if "ids" not in out:
        return winners
    if out["ids"].max() >= 2**16:
        raise InputError("this clip has over 65,535 objects, too many for a PNG; shorten it with --start and --end")
    ids = out["ids"].numpy().astype(np.uint8 if out["ids"].max() < 256 else np.int32)
    return ids[winners]
