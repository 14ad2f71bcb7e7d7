"""More facts about a run's data than those of `data.summary`. A resumed run must have the same."""

import math
import zlib
from typing import Any

import torch

import data
from data import Clip, spread_over, thumbnails
from nanoslots.cli import Settings
from nanoslots.models import Saved

data.FACTS |= {
    "samples": "the number of samples to train on",
    "motion": "the motion masks",
    "val_looks": "the frames to score",
    "val_masks": "the masks to score by",
}


def checksum(clips: list[Clip], name: str) -> int:
    """Of the ids in each clip's first and last frame."""
    ends = (clip.read(name, None, [clip.frames[0], clip.frames[-1]]) for clip in clips if name in clip.files)
    return zlib.crc32(repr([zlib.crc32(ids.numpy().tobytes()) for ids in ends]).encode())


def facts_of(clips: Any, scored: list[Clip], settings: Settings) -> Saved:
    facts: Saved = {"val_looks": []}  # to leave out the samples to score is a change too
    if scored:
        facts = {"val_looks": thumbnails(spread_over(scored)), "val_masks": checksum(spread_over(scored), "truth")}
    taken = spread_over(clips)
    if not isinstance(clips, list):
        # Of a Dataset that augments, only the length is known. Rare changes may take a few readings to show.
        facts["samples"], looks = len(clips), thumbnails(taken)
        if not all(torch.equal(looks, thumbnails(spread_over(clips))) for _ in range(math.ceil(64 / len(taken)))):
            return facts
        facts["looks"] = looks
    if settings.get("motion") in ("files", "gt", "all"):  # the other kinds are found anew, and may round otherwise
        facts["motion"] = checksum(taken, "motion")
    return facts
