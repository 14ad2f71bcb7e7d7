"""What does a slot know? Read it out with a linear probe, or change it and see what is drawn.

    model, _ = checkpoint.load_model("checkpoints/shapes.pt")
    probe(model)        # numbers
    edits(model)        # a picture, as is the next
    occlusion(model)

The model may be a module of your own that returns its "slots". `kind` is the data, whose labels say which slot has
which object: one of our names, or your own (videos, masks).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import metrics
from data import Clip, InputError
from nanoslots import interface, own_model, prepare, visualize
from nanoslots.lab.explain import sheet
from nanoslots.media import imaging
from nanoslots.prediction import inference
from nanoslots.scoring.slots import best_slots, of_clip


@contextmanager
def at_work(model: Any, count: int, kind: Any, **size: int) -> Iterator[tuple[Any, list[Clip]]]:
    """The model, in evaluation mode, and the first labelled validation clips."""
    source = prepare.source_of(kind, "val", val_samples=count)
    model = own_model.as_model(model, source, **size)
    clips = [clip for clip in prepare.clips(source, "val", model) if "truth" in clip.files]
    if not clips:
        raise InputError("the experiments need labelled clips: one of our names, or a pair (videos, masks)")
    with interface.evaluating(model):
        yield model, clips


def owners(out: inference.Frame, clip: Clip, t: int) -> dict[int, int]:
    """The slot of each object in frame t, by the object's id. The largest object comes first."""
    truth = clip.read("truth", None, [t])[0].numpy()
    return {i: slot for i, (slot, _) in best_slots(out, truth).items() if i}


# ---- The linear probe --------------------------------------------------------------------------


def described(model: Any, clips: list[Clip]) -> dict[str, np.ndarray]:
    """A row for each object in each frame: its slot, and its true colour, position, size and shape."""
    rows = []
    for clip in clips:
        for t, out in zip(clip.frames, of_clip(model, clip), strict=True):
            size = clip.read("video", None, [t]).shape[2:]
            labels = {name: clip.read(name, (size[0], size[1]), [t])[0].numpy() for name in clip.files}
            for i, slot in owners(out, clip, t).items():
                inside = labels["truth"] == i
                row = {"slot": out["slots"][slot].float().cpu().numpy(), "colour": labels["video"][:, inside].mean(1)}
                row |= {"position": np.argwhere(inside).mean(0), "size": np.sqrt([inside.sum()])}
                if "classes" in labels:
                    row["shape"] = labels["classes"][inside][0]
                rows.append(row)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def linear_fit(x: np.ndarray, y: np.ndarray, unseen: np.ndarray) -> np.ndarray:
    """Fit y (n, F) to x (n, D) by ridge regression, and predict it for `unseen` (m, D)."""
    mean, spread = x.mean(0), x.std(0) + 1e-8
    x, unseen = (x - mean) / spread, (unseen - mean) / spread
    weights = np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ (y - y.mean(0)))
    return unseen @ weights + y.mean(0)


def read_out(seen: dict[str, np.ndarray], unseen: dict[str, np.ndarray]) -> dict[str, float]:
    """R^2 for the amounts: 1 is perfect, and 0 no better than their mean. For shape, the share that is right."""
    scores = {}
    for name in ("colour", "position", "size"):
        errors = linear_fit(seen["slot"], seen[name], unseen["slot"]) - unseen[name]
        scores[name] = 1 - np.square(errors).mean() / (unseen[name].var(0).mean() + 1e-12)
    if "shape" in seen:
        votes = linear_fit(seen["slot"], np.eye(256)[seen["shape"]], unseen["slot"])
        scores["shape"] = np.mean(votes.argmax(1) == unseen["shape"])
    return {name: round(float(score), 2) for name, score in scores.items()}


def probe(model: Any, clips: int = 200, kind: Any = "shapes", untrained: Any = None, **size: int) -> dict[str, Any]:
    """How much can one linear layer read from a slot? It is fitted on three clips in four, and scored on the rest.

    Even random weights pass on something of their input, so the same model `untrained` stands beside it.
    One that is built from its config alone is made here. Any other, you must pass.
    """
    if untrained is None and next(iter(signature(type(model)).parameters), "") == "config" and hasattr(model, "config"):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            untrained = type(model)(model.config)
    models = {"trained": model} if untrained is None else {"trained": model, "untrained": untrained}
    scores = {}
    for name, module in models.items():
        with at_work(module, clips, kind, **size) as (ready, found):
            if len(found) < 4:
                raise InputError("the probe needs 4 clips or more")
            cut = len(found) * 3 // 4
            scores[name] = read_out(described(ready, found[:cut]), described(ready, found[cut:]))
    return scores


# ---- Changing the slots ------------------------------------------------------------------------


@torch.no_grad()
def edits(model: Any, first: int = 0, second: int = 1, kind: Any = "shapes", **size: int) -> Image.Image:
    """Remove, move and blend the largest objects of two clips' first frames. Only slots change, never pixels."""
    if not hasattr(model, "draw"):
        raise InputError("the edits need a model with draw(slots, masks), which returns (B, 3, H, W) in 0..1")
    with at_work(model, max(first, second) + 1, kind, **size) as (ready, clips):
        return edited(ready, clips[first], clips[second])


def edited(model: Any, first: Clip, second: Clip) -> Image.Image:
    a, b = next(of_clip(model, first)), next(of_clip(model, second))
    i, j = next(iter(owners(a, first, 0).values())), next(iter(owners(b, second, 0).values()))  # the largest

    def draw(out: inference.Frame, k: int, slot: Tensor, mask: Tensor) -> np.ndarray:
        """A frame's drawing, with its slot k replaced."""
        slots, masks = out["slots"].clone(), out["coarse"].clone()
        slots[k], masks[k] = slot, mask
        return visualize.pixels(model.draw(slots[None], masks[None])[0])

    row = {}
    for name, out, k, clip in ("A", a, i, first), ("B", b, j, second):
        row[f"scene {name}"] = visualize.pixels(clip.read("video", None, [0])[0])
        row[f"{name}, drawn"] = visualize.pixels(inference.drawing(model, out))
        row[f"{name} without slot {k}"] = visualize.pixels(inference.drawing(model, out, without=k))
    spare = int(b["coarse"].sum((1, 2)).argmin())
    row[f"B with A's slot {i}"] = draw(b, spare, a["slots"][i], a["coarse"][i])

    blends = {}
    for share in np.linspace(0, 1, 7).tolist():
        slot, mask = a["slots"][i].lerp(b["slots"][j], share), a["coarse"][i].lerp(b["coarse"][j], share)
        blends[f"{share:.0%}"] = draw(a, i, slot, mask)
    return sheet({"Remove an object, or move it to another scene": row, f"Blend A's slot {i} into B's {j}": blends})


def deepest_dip(clip: Clip) -> tuple[float, int]:
    """The object that is most hidden in mid-clip: its least area, over the lesser of its first and last; and its id."""
    truth = clip.read("truth").flatten(1)
    areas = torch.stack([frame.bincount(minlength=256) for frame in truth])[:, 1:]  # (T, ids)
    ends = areas[0].minimum(areas[-1])
    left = torch.where(ends > 30, areas.amin(0) / ends, 1.0)
    return float(left.min()), 1 + int(left.argmin())


def occlusion(model: Any, clips: int = 64, kind: Any = "shapes", **size: int) -> Image.Image:
    """The deepest occlusion in these clips, and the one slot that had the object in the first frame."""
    with at_work(model, clips, kind, **size) as (ready, found):
        clip = min(found, key=deepest_dip)
        outs = list(inference.run_clip(ready, clip))
    _, hidden = deepest_dip(clip)
    slot = owners(outs[0], clip, 0)[hidden]
    frames, masks = {}, {}
    for t, out in enumerate(outs):
        title, rgb = f"frame {t}", visualize.pixels(clip.read("video", None, [t])[0])
        frames[title] = imaging.resized(rgb, (192, 192))
        held = metrics.to_ids(out["masks"], (192, 192)) == slot
        masks[title] = np.where(held[..., None], frames[title], 192 + frames[title] // 4)
    return sheet({"An object passes behind another": frames, f"What slot {slot} holds": masks})
