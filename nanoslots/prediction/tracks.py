"""Tracking: give each object an id that stays the same from frame to frame.

Each patch copies the id of the most similar patches in earlier frames. The slots only propose new objects.
Slots show which patches belong together in one frame, but they merge objects that overlap. Matching patches avoids
that: when a dog is partly hidden, a patch of its ear is still most similar to the same ear in an earlier frame.
If two objects look alike, a patch prefers the object that is expected nearby, given its speed.
This is label propagation (Caron et al. 2021), but no labels are given for the first frame.

Terms: a view is an object's patches in one frame. A proposal is a region that may be a new object. A shot is a
sequence of frames between two cuts of a video. A frame has h x w = N patches, and `keys` are their normalised features.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from nanoslots import interface

Frame = dict[str, Tensor]
# benchmarks/tracking.py measures the effect of each of these, except CUT and FLASH, which need clips with cuts.
SAME = 0.5  # two patches can show the same object if the cosine similarity of their features is at least this
DISTANCE = 0.4  # the largest penalty on that similarity, for a patch far from where the object is expected
VIEWS = 3  # we keep this many of an object's first views, and this many of its latest views
MEMORY = 30  # an absent object is forgotten after this many frames, counting only frames that the model sees
NEW = 0.3  # a proposal is a new object if the known objects cover less than this share of it
LEAST = 4  # the smallest number of patches in a proposal
CORE = 0.8  # a core is a connected region whose foreground score is above this; each core gets its own proposal
CUT = 0.65  # two frames belong to different shots if their patches are less similar than this
FLASH = 3  # but the shot continues if a frame at most this far ahead is similar again, as after a black frame


@dataclass(eq=False)
class Thing:
    # One tracked object. Each of its views holds the patches' features, the patches' positions, and the time.
    views: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)
    speed: Tensor = field(default_factory=lambda: torch.zeros(2))
    number: int = 0  # the object's id; 0 until it has been seen twice

    def remember(self, keys: Tensor, places: Tensor, time: int) -> None:
        if self.views:
            _, before, then = self.views[-1]
            moved = (places.mean(0) - before.mean(0)) / (time - then)
            self.speed = self.speed.lerp(moved, 0.5 if len(self.views) > 1 else 1.0)
        self.views.append((keys, places, time))
        if len(self.views) > 2 * VIEWS:  # keep the first views, as later views may include parts of other objects
            del self.views[VIEWS]

    def likeness(self, keys: Tensor, places: Tensor, time: int) -> Tensor:
        """How well each patch of a frame matches this object's stored patches: (2, N).

        Row 0 is the best cosine similarity. Row 1 subtracts a penalty for the distance from the expected position,
        and then averages the three best matches.
        """
        looks, both = [], []
        for seen, where, then in self.views:
            cosines = keys @ seen.T  # (N, that view's patches)
            misses = torch.cdist(places, where + self.speed * (time - then)).square()
            nearness = (-10 * misses / (time - then)).exp()  # an older view predicts the position less exactly
            looks.append(cosines)
            both.append(cosines - DISTANCE * (1 - nearness))
        matches = torch.cat(both, 1)
        return torch.stack([torch.cat(looks, 1).amax(1), matches.topk(min(3, matches.shape[1])).values.mean(1)])


def pieces(region: Tensor) -> list[Tensor]:
    """The connected pieces of a region (h, w), each as a mask (N,)."""
    labels, found = ndimage.label(region.numpy(), np.ones((3, 3)))
    return [torch.from_numpy(labels == i).flatten() for i in range(1, found + 1)]


def proposals(slots: Tensor, foreground: Tensor, places: Tensor) -> Iterator[Tensor]:
    """Yield the regions that may be objects: each connected piece of each slot in the id map `slots` (h, w).

    A piece with several cores is split, and each patch goes to its nearest core.
    """
    for piece in chain(*(pieces(slots == slot) for slot in slots[slots > 0].unique())):
        cores = pieces((piece & (foreground > CORE)).view_as(slots))
        cores = [core for core in cores if core.sum() >= LEAST] or [piece]
        nearest = torch.stack([torch.cdist(places, places[core]).amin(1) for core in cores]).argmin(0)
        yield from (piece & (nearest == n) for n, core in enumerate(cores) if core.sum() >= LEAST)


def carry(things: list[Thing], out: Frame, time: int) -> dict[Thing, Tensor]:
    """Return the soft mask (N,) of each object in this frame. New objects are added to `things`."""
    _, h, w = out["masks"].shape
    keys, slots, foreground = out["keys"], out["masks"].argmax(0).flatten(), out["foreground"].flatten()
    places = torch.cartesian_prod(torch.arange(h), torch.arange(w)) / min(h, w)

    masks: dict[Thing, Tensor] = {}
    if things:
        looks, matches = torch.stack([thing.likeness(keys, places, time) for thing in things], 1)  # (things, N) each
        # The factor 20 makes the sigmoid almost a hard threshold, but the outlines stay smooth.
        is_known = (20 * (looks.amax(0) - SAME)).sigmoid()
        for thing, share, match in zip(things, (20 * matches).softmax(0), matches, strict=True):
            masks[thing] = foreground * is_known * share
            # A similar object may appear elsewhere. Drop disconnected regions that belong to another slot.
            parts = sorted(pieces(masks[thing].view(h, w) > 0.5), key=lambda part: -match[part].sum().item())
            for part in parts[1:]:
                masks[thing] = masks[thing].masked_fill(part & (slots != slots[parts[0]].mode().values), 0)

    claimed = sum(masks.values(), torch.zeros(h * w))
    for piece in proposals(slots.view(h, w), foreground, places):
        if claimed[piece].mean() < NEW:
            masks = {thing: mask * ~piece for thing, mask in masks.items()}
            things.append(Thing())
            masks[things[-1]] = foreground * piece

    masks = {thing: mask for thing, mask in masks.items() if (mask > 0.5).any()}
    for thing, mask in masks.items():
        thing.remember(keys[mask > 0.5], places[mask > 0.5], time)
    return masks


def with_ids(out: Frame, masks: dict[Thing, Tensor]) -> Frame:
    """The frame with a mask and a slot for the background and for each object that has an id."""
    masks = {thing: mask for thing, mask in masks.items() if thing.number}
    ground = 1 - sum(masks.values(), torch.zeros_like(out["foreground"].flatten()))
    rows = torch.stack([ground, *masks.values()])  # (ids, N)
    # An object's slot is the mean of the model's slots, weighted by how much their masks overlap the object.
    slots = F.normalize(rows @ out["masks"].flatten(1).T, p=1, dim=1) @ out["slots"]
    ids = torch.tensor([0, *(thing.number for thing in masks)])
    return out | {"ids": ids, "masks": rows.unflatten(1, out["masks"].shape[1:]), "slots": slots}


def identified(outputs: Iterable[Frame]) -> Iterator[Frame]:
    """Yield each frame with "ids" (K,), which holds an id for each of its masks.

    A new object gets an id only if it appears in the next frame too. So each frame is yielded one frame late.
    """
    things: list[Thing] = []
    held: tuple[Frame, dict[Thing, Tensor]] | None = None
    fresh = count(1)
    for time, out in enumerate(outputs):
        if out["cut"] and not held:  # a photo, or a shot of one frame: each slot in use is an object
            in_use = out["masks"].argmax(0).unique()
            yield with_ids(out, {Thing(number=next(fresh)): out["masks"][k].flatten() for k in in_use[in_use > 0]})
            continue
        masks = carry(things, out, time)
        for thing in masks:
            if len(thing.views) > 1 and not thing.number:
                thing.number = next(fresh)
        things = [t for t in things if t in masks or t.number and time - t.views[-1][2] < MEMORY]
        if held:
            yield with_ids(*held)
        held = out, masks
        if out["cut"]:
            yield with_ids(out, masks)
            things, held = [], None


@torch.no_grad()
def in_shots(model: Any, samples: Iterable[Frame]) -> Iterator[Frame]:
    """Run the model on each frame separately. Yield its output on the CPU, with "cut" true if the frame ends a shot."""
    device, starts_shot = interface.device_of(model), True

    def encoded(sample: Frame) -> Frame:
        x = sample["features"][0] if "features" in sample else model.encode(sample["video"][None].to(device))[0, 0]
        return {"features": x, "keys": F.normalize(x.flatten(0, 1).float(), dim=1).cpu()}

    goes_on = 0  # the number of further frames that are known to belong to this shot
    ahead = map(encoded, samples)
    window = deque(islice(ahead, FLASH))
    while window:
        window.extend(islice(ahead, 1))
        now = window.popleft()
        goes_on -= 1
        for distance, later in enumerate(window, 1):
            # However the camera moves, most patches have a similar patch somewhere in a recent frame.
            if (later["keys"] @ now["keys"].T).amax(1).median() >= CUT:
                goes_on = max(goes_on, distance)
        is_cut = goes_on <= 0
        batch = {"features": now["features"][None, None].to(device)}
        if starts_shot and is_cut:
            batch["photo"] = torch.ones(())
        out, starts_shot = model(batch), is_cut
        found = {name: out[name][0, 0].float().cpu() for name in ("masks", "slots", "features", "foreground")}
        yield found | {"keys": now["keys"], "cut": torch.tensor(is_cut)}


def blended(before: Frame, after: Frame, share: float) -> Frame:
    """Interpolate between two frames: `share` is 0 at `before` and 1 at `after`. The result has the ids of both."""
    ids = torch.cat([before["ids"], after["ids"]]).unique()
    a, b = ((ids[:, None] == out["ids"]).float() for out in (before, after))  # (ids, K) each
    masks = torch.einsum("ik,khw->ihw", a, before["masks"]).lerp(torch.einsum("ik,khw->ihw", b, after["masks"]), share)
    slots = torch.where(a.any(1, keepdim=True), a @ before["slots"], b @ after["slots"])
    return before | {"ids": ids, "masks": masks, "slots": slots}
