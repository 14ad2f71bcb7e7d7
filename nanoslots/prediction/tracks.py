"""From slots, which are few and are used again, to ids, each of which is one object for good.

A slot's object takes the id of the known object that it is most like, by its features and its place. If it is
like none it gets a new id, but only if it is still there in the next frame.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from nanoslots import interface

Frame = dict[str, Tensor]
SAME = 0.78  # the least `likeness` of two views of one object
CUT = 0.65  # two frames whose patches are less alike than this belong to different shots
MEMORY = 30  # for so many of the frames that the model sees, an absent object is waited for


@dataclass
class Sight:
    """An object in one frame."""

    cells: Tensor  # (N,): true where it is
    place: Tensor  # (2,): its centre, in shares of the frame's sides
    look: Tensor  # (E,): its mean feature, at length 1
    time: int


def sights(out: Frame, time: int) -> dict[int, Sight]:
    """The object of each slot that wins a patch."""
    winners, features = out["masks"].argmax(0).cpu(), out["features"].flatten(0, 1).float().cpu()
    found = {}
    for slot in winners[winners > 0].unique().tolist():
        cells = winners == slot
        place = cells.nonzero().float().mean(0) / torch.tensor(cells.shape)
        found[slot] = Sight(cells.flatten(), place, F.normalize(features[cells.flatten()].mean(0), dim=0), time)
    return found


def likeness(old: Sight, new: Sight) -> float:
    """How alike they look. To lie on the other's last place adds to that, and to lie far from it takes away."""
    overlap = (old.cells & new.cells).sum() / (old.cells | new.cells).sum()
    staleness = new.time - old.time  # the longer it has been away, the less its place says
    return float(old.look @ new.look + (0.25 * overlap - 0.15 * old.place.dist(new.place)) / staleness)


def paired(old: dict[int, Sight], new: dict[int, Sight]) -> dict[int, int]:
    """For each new sight that is of an old object, that object's key. No two get the same."""
    gains = torch.tensor([[likeness(a, b) - SAME for a in old.values()] for b in new.values()]).view(len(new), len(old))
    rows, columns = linear_sum_assignment(gains.clamp(min=0), maximize=True)
    return {list(new)[i]: list(old)[j] for i, j in zip(rows, columns, strict=True) if gains[i, j] > 0}


def is_cut(before: Frame, after: Frame) -> bool:
    """However the camera moves, most patches have their like somewhere in the frame before."""
    a, b = (F.normalize(out["features"].flatten(0, 1).float(), dim=1) for out in (before, after))
    return bool((b @ a.T).amax(1).median() < CUT)


@torch.no_grad()
def in_shots(model: Any, samples: Iterable[Frame]) -> Iterator[Frame]:
    """The model's output for each frame, with "cut" true if it ends a shot. Each shot starts with new slots."""
    device, state = interface.device_of(model), None

    def encoded(sample: Frame) -> Frame:
        if "features" in sample:
            return {"features": sample["features"][0].to(device)}
        return {"features": model.encode(sample["video"][None].to(device))[0, 0]}

    for now, following in pairwise(chain(map(encoded, samples), [{}])):
        ends_shot = not following or is_cut(now, following)
        batch = {"features": now["features"][None, None]}
        if state is None and ends_shot:  # a shot of one frame
            batch["photo"] = torch.ones(())
        out = model(batch, state)
        state = None if ends_shot else out["state"]
        yield {name: out[name][0, 0] for name in ("masks", "slots", "features")} | {"cut": torch.tensor(ends_shot)}


def follow(model: Any, samples: Iterable[Frame]) -> Iterator[Frame]:
    return identified(in_shots(model, samples))


def identified(outputs: Iterable[Frame]) -> Iterator[Frame]:
    """Each frame with "ids" (K,), the id of each slot's object or else 0."""
    known: dict[int, Sight] = {}
    fresh, starts_shot = count(1), True
    for time, (out, following) in enumerate(pairwise(chain(outputs, [{}]))):
        ends_shot = not following or is_cut(out, following)
        now = sights(out, time)
        ids = paired(known, now)
        lasting = {} if ends_shot else paired(now, sights(following, time + 1))
        for slot in sorted(now.keys() - ids.keys()):
            if slot in lasting.values() or (starts_shot and ends_shot):  # a photo has no next frame to wait for
                ids[slot] = next(fresh)

        # A slot that holds something for one frame only holds a part of whatever was there before, or nothing.
        parts = {}
        for slot in now.keys() - ids.keys():
            shared = {i: int((known[i].cells & now[slot].cells).sum()) for i in ids.values() if i in known}
            if shared and 2 * max(shared.values()) > now[slot].cells.sum():
                parts[slot] = max(shared, key=shared.__getitem__)

        for slot, i in ids.items():  # what an object looks like is a running mean, which one bad frame cannot spoil
            if i in known:
                now[slot].look = F.normalize(known[i].look.lerp(now[slot].look, 0.4), dim=0)
            known[i] = now[slot]
        known = {i: sight for i, sight in known.items() if time - sight.time < MEMORY and not ends_shot}
        starts_shot = ends_shot
        numbers = torch.tensor([(ids | parts).get(slot, 0) for slot in range(len(out["masks"]))])
        yield out | {"ids": numbers}


def blended(before: Frame, after: Frame, share: float) -> Frame:
    """A frame between two, with one mask and one slot for the background and each id, in the order of its "ids"."""
    ids = torch.cat([before["ids"], after["ids"]]).unique()
    masks, slots = [], []
    for out in before, after:
        members = (ids[:, None] == out["ids"]).to(out["masks"])  # (ids, K)
        masks.append(torch.einsum("ik,khw->ihw", members, out["masks"]))
        areas = members * out["masks"].sum((1, 2))
        slots.append(F.normalize(areas, p=1, dim=1) @ out["slots"].float())
    vectors = torch.where(slots[0].any(1, keepdim=True), slots[0], slots[1])
    return before | {"ids": ids, "masks": masks[0].lerp(masks[1], share), "slots": vectors}
