"""A resumed run must have the data that it had. Checkpoints keep small facts about it, to compare."""

import math
import zlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import data
from data import Clip
from nanoslots.checkpoint import Saved
from nanoslots.cli import Settings
from nanoslots.errors import InputError

WHAT = {  # each fact, and what it is about
    "frames": "the number of frames to train on",
    "samples": "the number of samples to train on",
    "looks": "the frames to train on",
    "motion": "the motion masks",
    "moving": "the motion masks",
    "val_looks": "the frames to score",
    "val_masks": "the masks to score by",
}


def some(clips: Any) -> list[Clip]:
    """Up to 256, spread evenly."""
    return [clips[n] for n in range(0, len(clips), math.ceil(len(clips) / 256))]


def thumbnails(clips: list[Clip]) -> Tensor:
    """Unlike a checksum, tiny pictures outlast another decoder's rounding."""
    return torch.cat([data.read(clip, "video", (2, 2), clip.frames[:1], None) for clip in clips]).half()


def checksum(clips: list[Clip], name: str) -> int:
    """Of the ids in each clip's first and last frame."""
    ends = (data.read(clip, name, None, [clip.frames[0], clip.frames[-1]]) for clip in clips if name in clip.files)
    return zlib.crc32(repr([zlib.crc32(ids.numpy().tobytes()) for ids in ends]).encode())


def moving_shares(clips: list[Clip]) -> Tensor:
    """How much moves in each part of the first frames, as a mean over the clips. Rounding changes that little."""
    first = [data.read(clip, "motion", (32, 32), clip.frames[:1], None) > 0 for clip in clips]
    return F.avg_pool2d(torch.cat(first).float(), 8).mean(0)


def facts_of(clips: Any, scored: list[Clip], settings: Settings) -> Saved:
    taken = some(clips)
    facts: Saved = {"looks": thumbnails(taken)}
    if settings.get("motion") in ("files", "gt", "all"):  # the other kinds are found anew, and may round otherwise
        facts["motion"] = checksum(taken, "motion")
    if isinstance(clips, list):
        facts["frames"] = sum(len(clip.frames) for clip in clips)
        if "motion" in taken[0].files:
            facts["moving"] = moving_shares(taken)
    else:  # of a Dataset that augments, only the length is known. Rare changes may take a few readings to show
        readings = [thumbnails(some(clips)) for _ in range(math.ceil(64 / len(taken)))]
        facts = facts if all(torch.equal(x, facts["looks"]) for x in readings) else {}
        facts["samples"] = len(clips)
    if scored:
        facts |= {"val_looks": thumbnails(some(scored)), "val_masks": checksum(some(scored), "truth")}
    return facts


def check(facts: Saved, saved: Saved, settings: Settings) -> None:
    rereads_masks = any(x != saved["settings"].get(name, x) for name, x in settings.items() if name.startswith("mask_"))
    facts = {"val_looks": []} | facts  # to leave out the samples to score is a change too
    for name, what in WHAT.items():
        if name not in facts.keys() & saved.keys() or (name.startswith("val_") and rereads_masks):
            continue
        before, now = torch.as_tensor(saved[name]), torch.as_tensor(facts[name])
        if before.shape != now.shape or (before - now).abs().max() > 0.02:
            counts = f", from {before} to {now}" if name in ("frames", "samples") else ""
            cure = "restore the old data, or start a new run with --init_from"
            raise InputError(f"{settings['out']} cannot be resumed: there is a change in {what}{counts}; {cure}")


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Fused Adam ignores strides, and devices lay weights out differently. So each moment takes its weight's layout."""
    optimizer.load_state_dict(saved)
    for weight, state in optimizer.state.items():
        for name, moment in state.items():
            if name != "step":
                state[name] = torch.empty_like(weight).copy_(moment.reshape(weight.shape))
