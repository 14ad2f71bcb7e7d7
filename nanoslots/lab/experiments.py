"""What does a slot know? Read it out with a linear probe, or change it and see what is drawn.

    model, _ = checkpoint.load_model("checkpoints/shapes.pt")
    probe(model)        # numbers
    edits(model)        # a picture, as is the next
    occlusion(model)

They use validation clips of the built-in data, whose labels say which slot has which object.
"""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import data
import metrics
from data import Clip
from nanoslots import prepare, visualize
from nanoslots.lab.explain import sheet
from nanoslots.media import imaging
from nanoslots.prediction import inference


def clips_for(model: Any, count: int, kind: str) -> list[Clip]:
    return prepare.clips(prepare.Source(kind, val_samples=count), "val", model)


def owners(out: inference.Frame, truth: np.ndarray) -> dict[int, int]:
    """The slot that fits each visible object best, by the object's id. The largest object comes first."""
    table = metrics.overlaps(inference.harden(out["masks"], truth.shape), truth)  # (ids, slots)
    areas, best = table.sum(1), metrics.iou(table).argmax(1)
    return {int(i): int(best[i]) for i in np.argsort(-areas) if i and areas[i]}


# ---- The linear probe --------------------------------------------------------------------------


def described(model: Any, clips: list[Clip]) -> dict[str, np.ndarray]:
    """A row for each object in each frame: its slot, and its true colour, position, size and shape."""
    rows = []
    for clip in clips:
        for t, out in zip(clip.frames, inference.run_clip(model, clip), strict=True):
            labels = {name: data.read(clip, name, None, [t])[0].numpy() for name in clip.files}
            for i, slot in owners(out, labels["truth"]).items():
                inside = labels["truth"] == i
                row = {"slot": out["slots"][slot].float().cpu().numpy(), "colour": labels["video"][:, inside].mean(1)}
                row |= {"position": np.argwhere(inside).mean(0), "size": np.sqrt([inside.sum()])}
                rows.append(row | ({"shape": labels["classes"][inside][0]} if "classes" in labels else {}))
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
        scores[name] = 1 - np.square(errors).mean() / unseen[name].var(0).mean()
    if "shape" in seen:
        votes = linear_fit(seen["slot"], np.eye(256)[seen["shape"]], unseen["slot"])
        scores["shape"] = np.mean(votes.argmax(1) == unseen["shape"])
    return {name: round(float(score), 2) for name, score in scores.items()}


def probe(model: Any, clips: int = 200, kind: str = "shapes") -> dict[str, dict[str, float]]:
    """How much can one linear layer read from a slot? It is fitted on three clips in four, and scored on the rest.

    Even random weights pass on something of their input, so the same model untrained stands beside it.
    """
    if clips < 4:
        raise ValueError("the probe needs 4 clips or more")
    found, cut = clips_for(model, clips, kind), clips * 3 // 4
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        untrained = type(model)(model.config).eval()
    models = {"trained": model, "untrained": untrained}
    return {name: read_out(described(m, found[:cut]), described(m, found[cut:])) for name, m in models.items()}


# ---- Changing the slots ------------------------------------------------------------------------


@torch.no_grad()
def edits(model: Any, first: int = 0, second: int = 1, kind: str = "shapes") -> Image.Image:
    """Remove, move and blend the largest objects of two clips' first frames. Only slots change, never pixels."""
    clips = clips_for(model, max(first, second) + 1, kind)
    a, b = (next(inference.run_clip(model, clips[n])) for n in (first, second))
    i, j = (
        next(iter(owners(out, data.read(clips[n], "truth", None, [0])[0].numpy()).values()))
        for out, n in ((a, first), (b, second))
    )

    def draw(out: inference.Frame, k: int, slot: Tensor, mask: Tensor) -> np.ndarray:
        """A frame's drawing, with its slot k replaced."""
        slots, masks = out["slots"].clone(), out["coarse"].clone()
        slots[k], masks[k] = slot, mask
        return visualize.pixels(model.draw(slots[None], masks[None])[0])

    row = {}
    for name, out, k, n in ("A", a, i, first), ("B", b, j, second):
        row[f"scene {name}"] = visualize.pixels(data.read(clips[n], "video", None, [0])[0])
        row[f"{name}, drawn"] = visualize.pixels(inference.drawing(model, out))
        row[f"{name} less slot {k}"] = visualize.pixels(inference.drawing(model, out, without=k))
    spare = int(b["coarse"].sum((1, 2)).argmin())
    row[f"B with A's slot {i}"] = draw(b, spare, a["slots"][i], a["coarse"][i])

    blends = {}
    for share in np.linspace(0, 1, 7).tolist():
        slot, mask = a["slots"][i].lerp(b["slots"][j], share), a["coarse"][i].lerp(b["coarse"][j], share)
        blends[f"{share:.0%}"] = draw(a, i, slot, mask)
    return sheet({"Remove an object, or move it to another scene": row, f"Blend A's slot {i} into B's {j}": blends})


def deepest_dip(clip: Clip) -> tuple[float, int]:
    """The object that is most hidden in mid-clip: its least area, over the lesser of its first and last; and its id."""
    truth = data.read(clip, "truth").flatten(1)
    areas = torch.stack([frame.bincount(minlength=256) for frame in truth])[:, 1:]  # (T, ids)
    ends = areas[0].minimum(areas[-1])
    left = torch.where(ends > 30, areas.amin(0) / ends, 1.0)
    return float(left.min()), 1 + int(left.argmin())


def occlusion(model: Any, clips: int = 64, kind: str = "shapes") -> Image.Image:
    """The deepest occlusion in these clips, and the one slot that had the object in the first frame."""
    clip = min(clips_for(model, clips, kind), key=deepest_dip)
    outs, (_, hidden) = list(inference.run_clip(model, clip)), deepest_dip(clip)
    slot = owners(outs[0], data.read(clip, "truth", None, [0])[0].numpy())[hidden]
    frames, masks = {}, {}
    for t, out in enumerate(outs):
        title, rgb = f"frame {t}", visualize.pixels(data.read(clip, "video", None, [t])[0])
        frames[title] = imaging.resized(rgb, (192, 192))
        held = inference.harden(out["masks"], (192, 192)).numpy() == slot
        masks[title] = np.where(held[..., None], frames[title], 192 + frames[title] // 4)
    return sheet({"An object passes behind another": frames, f"What slot {slot} holds": masks})
