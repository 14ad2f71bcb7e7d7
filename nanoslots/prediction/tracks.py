"""Ids that last. Each patch takes its id from like patches of earlier frames, and slots propose new objects.

Slots know what hangs together in one frame, but they join things that overlap. Patches do not: that of a hidden
dog's ear is still most like the ear that was seen before. Of two things that look alike, a patch prefers the one
whose speed takes it there. This is label propagation (Caron et al. 2021), with no first labels given.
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
# benchmarks/tracking.py says what each of these is worth, but for CUT, which needs clips with cuts.
SAME = 0.5  # the least cosine of two patches' features, if they show the same thing
DISTANCE = 0.4  # a match loses up to this much by lying far from where its object is expected
VIEWS = 3  # so many of an object's first views are kept, and as many of its last
MEMORY = 30  # for so many of the frames that the model sees, an absent object is waited for
NEW = 0.3  # a proposal is a new object if known ones claim less of it than this
LEAST = 4  # patches that a proposal must have
CORE = 0.8  # where the foreground falls below this between two cores, they are two proposals
CUT = 0.65  # two frames whose patches are less alike than this belong to different shots
FLASH = 3  # unless a frame at most this far ahead is alike again, as after a black frame


@dataclass(eq=False)
class Thing:
    views: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)  # its patches' features and places, and when
    speed: Tensor = field(default_factory=lambda: torch.zeros(2))
    number: int = 0  # its id, once it has been seen twice

    def remember(self, keys: Tensor, places: Tensor, time: int) -> None:
        if self.views:
            _, before, then = self.views[-1]
            moved = (places.mean(0) - before.mean(0)) / (time - then)
            self.speed = self.speed.lerp(moved, 0.5 if len(self.views) > 1 else 1.0)
        self.views.append((keys, places, time))
        if len(self.views) > 2 * VIEWS:  # the first stay: later ones may have taken in a piece of something else
            del self.views[VIEWS]

    def likeness(self, keys: Tensor, places: Tensor, time: int) -> Tensor:
        """Each patch's best match among this thing's: by looks alone, and with its place. (2, N)."""
        looks, both = [], []
        for seen, where, then in self.views:
            cosines = keys @ seen.T  # (N, that view's patches)
            misses = torch.cdist(places, where + self.speed * (time - then)).square()
            nearness = (-10 * misses / (time - then)).exp()  # the older the view, the less sure the guess
            looks.append(cosines)
            both.append(cosines - DISTANCE * (1 - nearness))
        matches = torch.cat(both, 1)
        return torch.stack([torch.cat(looks, 1).amax(1), matches.topk(min(3, matches.shape[1])).values.mean(1)])


def pieces(region: Tensor) -> list[Tensor]:
    """The connected pieces of a region (h, w), each as (N,)."""
    labels, found = ndimage.label(region.numpy(), np.ones((3, 3)))
    return [torch.from_numpy(labels == i).flatten() for i in range(1, found + 1)]


def proposals(slots: Tensor, foreground: Tensor, places: Tensor) -> Iterator[Tensor]:
    """What may be an object: each piece of each slot (h, w). One that has several sure cores is cut between them."""
    for piece in chain(*(pieces(slots == slot) for slot in slots[slots > 0].unique())):
        cores = pieces((piece & (foreground > CORE)).view_as(slots))
        cores = [core for core in cores if core.sum() >= LEAST] or [piece]
        nearest = torch.stack([torch.cdist(places, places[core]).amin(1) for core in cores]).argmin(0)
        yield from (piece & (nearest == n) for n, core in enumerate(cores) if core.sum() >= LEAST)


def carry(things: list[Thing], out: Frame, time: int) -> dict[Thing, Tensor]:
    """The soft mask (N,) of each thing in this frame. New ones are added to `things`."""
    _, h, w = out["masks"].shape
    keys, slots, foreground = out["keys"], out["masks"].argmax(0).flatten(), out["foreground"].flatten()
    places = torch.cartesian_prod(torch.arange(h), torch.arange(w)) / min(h, w)

    masks: dict[Thing, Tensor] = {}
    if things:
        looks, matches = torch.stack([thing.likeness(keys, places, time) for thing in things], 1)  # (things, N) each
        is_known = (20 * (looks.amax(0) - SAME)).sigmoid()  # 20: as good as a step, but outlines stay smooth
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
    """The frame with a mask and a slot for the background and for each thing that has an id."""
    masks = {thing: mask for thing, mask in masks.items() if thing.number}
    ground = 1 - sum(masks.values(), torch.zeros_like(out["foreground"].flatten()))
    rows = torch.stack([ground, *masks.values()])  # (ids, N)
    slots = F.normalize(rows @ out["masks"].flatten(1).T, p=1, dim=1) @ out["slots"]  # those that it lies in
    ids = torch.tensor([0, *(thing.number for thing in masks)])
    return out | {"ids": ids, "masks": rows.unflatten(1, out["masks"].shape[1:]), "slots": slots}


def identified(outputs: Iterable[Frame]) -> Iterator[Frame]:
    """Each frame with "ids" (K,) for its masks. It is held back until the next has shown which new things last."""
    things: list[Thing] = []
    held: tuple[Frame, dict[Thing, Tensor]] | None = None
    fresh = count(1)
    for time, out in enumerate(outputs):
        if out["cut"] and not held:  # a photo: there the slots are the objects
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
    """The model's output for each frame alone, on the CPU, with "cut" true if it ends a shot."""
    device, starts_shot = interface.device_of(model), True

    def encoded(sample: Frame) -> Frame:
        x = sample["features"][0] if "features" in sample else model.encode(sample["video"][None].to(device))[0, 0]
        return {"features": x, "keys": F.normalize(x.flatten(0, 1).float(), dim=1).cpu()}

    goes_on = 0  # the shot is known to last for so many more frames
    ahead = map(encoded, samples)
    window = deque(islice(ahead, FLASH))
    while window:
        window.extend(islice(ahead, 1))
        now = window.popleft()
        goes_on -= 1
        for distance, later in enumerate(window, 1):
            # However the camera moves, most patches have their like somewhere in a frame just before.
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
    """A frame between two, with the ids of both."""
    ids = torch.cat([before["ids"], after["ids"]]).unique()
    a, b = ((ids[:, None] == out["ids"]).float() for out in (before, after))  # (ids, K) each
    masks = torch.einsum("ik,khw->ihw", a, before["masks"]).lerp(torch.einsum("ik,khw->ihw", b, after["masks"]), share)
    slots = torch.where(a.any(1, keepdim=True), a @ before["slots"], b @ after["slots"])
    return before | {"ids": ids, "masks": masks, "slots": slots}
