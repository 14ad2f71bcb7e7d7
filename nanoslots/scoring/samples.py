"""Which samples a score is of, and how a report says so."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

import data
from data import Clip, InputError
from metrics import VOID
from nanoslots import after_training, interface
from nanoslots.datasets.own_samples import OwnSource
from nanoslots.datasets.source import Source
from nanoslots.interface import Model
from nanoslots.prediction import features, inference

Report = dict[str, Any]  # scores in percent, with "protocol" and any baselines as dicts inside


def crop_size(model: Model, short: int = 320) -> data.Size:
    """Photos are scored on the centre crop that the model sees, with this short side."""
    height, width = model.config.height, model.config.width
    return short * height // min(height, width), short * width // min(height, width)


def protocol(model: Model, **facts: Any) -> Report:
    steps = after_training.changes(after_training.settings_of(model))
    facts |= {name: x for name, x in steps.items() if name not in ("masks", "encoder")}
    if "truth" in model.needs:
        facts["uses_labels"] = "it is given the true boxes of each clip's first frame"
    source = getattr(model.config, "masks", "attention" if model.temporal else "decoder")
    return facts | {"mask_source": source, "motion": interface.motion_source(model)}


def has_labels(clip: Clip) -> bool:
    return "truth" in clip.files or "classes" in clip.files


def overlap(trained: Any, scored: list[Clip], source: Source) -> str:
    """What to add to the name of a user's own scored samples. Not all are compared, so it never says "held out"."""

    def middle(clip: Clip) -> bytes:
        return clip.read("video", (16, 16), [clip.frames[len(clip.frames) // 2]]).numpy().tobytes()

    if source.part == "the whole folder" and not source.train_samples:
        return "; not held out: these are the training samples"
    scored = list(filter(has_labels, scored))
    if source.data not in ("npy", "folder") or not scored:
        return ""
    seen = set(map(middle, islice(trained, 5000)))
    count = sum(middle(clip) in seen for clip in scored)
    return f"; not held out: {count} of the {len(scored)} {kind_of(scored)}s are training samples" if count else ""


def why_no_score(source: Source) -> str:
    if isinstance(source, OwnSource):
        return "there is no score, as only the masks of `val` are scored; pass val=(videos, masks)"
    if source.data in ("npy", "folder"):
        files = sorted(source.root.glob("*.json")) + sorted(source.root.glob("*/instances*.json"))
        files += sorted(source.root.glob("[aA]nnotations/*.json"))
        if files:
            name = files[0].name
            return f"there is no score: labels in {name} cannot be read here; save them as PNGs in a folder masks/"
    return f"there is no score, as --data {source.data} has no masks for validation samples here"


def kind_of(clips: list[Clip]) -> str:
    if clips[0].is_photo:
        return "photo"
    return "clip" if any(len(clip.frames) > 1 for clip in clips) else "frame"


def pixel_counts(clip: Clip) -> Iterator[np.ndarray]:
    """How many pixels each id has, in each frame that has a mask."""
    for t in clip.frames:
        ids = clip.read("truth" if "truth" in clip.files else "classes", None, [t]).numpy()
        if (ids != VOID).any():
            yield np.bincount(ids.ravel(), minlength=VOID + 1)


def objects_in(counts: np.ndarray) -> set[int]:
    return set(np.flatnonzero(counts).tolist()) - {0, VOID}


def count_objects(clip: Clip) -> int:
    return len(set().union(*map(objects_in, pixel_counts(clip))))


def labelled(clips: list[Clip], source: Source) -> list[Clip]:
    """The clips that can be scored. The others are noted in `source.left_out`."""
    kept = list(filter(has_labels, clips))
    for flag, value in {"mask_ignore": VOID, "mask_background": 0}.items():
        given = getattr(source, flag)
        if kept and given not in (None, "none") and not any(x[value] for clip in kept for x in pixel_counts(clip)):
            raise InputError(f"--{flag} {given} matches no pixel of the masks; it takes one number, or one colour")
    if kept and not any(map(count_objects, kept)):
        raise InputError(
            f"there is no score: the masks of --data {source.data} show no object, only background and ignored pixels"
        )
    if source.left_out and not kept:
        raise InputError(f"there is no score: {source.left_out[0]}")
    if 0 < len(kept) < len(clips):
        source.left_out.append(f"{len(clips) - len(kept)} without masks")
    if source.data in ("tri_pd", "kitti") or source.protocol == "motok":
        clips, kept = kept, [clip for clip in kept if count_objects(clip) > 1]
        if len(kept) < len(clips):
            source.left_out.append(f"{len(clips) - len(kept)} with fewer than two objects, as by MoTok's authors")
    return kept


def for_model(model: Model, clips: list[Clip], source: Source) -> list[Clip]:
    """The labelled validation clips as this model is scored on them: whole, or as photos."""
    clips = labelled(clips, source)
    if not (model.temporal or source.whole_clips):
        clips = data.as_photos(clips, model.config.frames)
    with interface.evaluating(model):
        if data.has_fixed_features(model):
            sizes = [inference.clip_size(model, clip) for clip in clips]
            for size in set(sizes):  # only frames of one size can share a batch
                alike = [clip for clip, own in zip(clips, sizes, strict=True) if own == size]
                features.attach(model, alike, size, source.cache)
    return clips


def announce(clips: list[Clip], source: Source, slots: float = np.inf) -> None:
    """Say what the labels were read as, before any score rests on them."""
    objects = ignored = pixels = most = 0
    for clip in clips:
        frames: Counter[int] = Counter()  # in how many each object is labelled
        labelled_frames = 0
        for counts in pixel_counts(clip):
            frames.update(objects_in(counts))
            labelled_frames += bool(objects_in(counts))
            most = max(most, len(objects_in(counts)))
            ignored, pixels = ignored + counts[VOID], pixels + counts.sum()
        objects += len(frames)
        if labelled_frames > 1 and max(frames.values()) == 1:
            hint = "as in prompts for a tracker; each object counts as absent from the other labelled frames"
            data.warn(f"in {clip.name}, each object is labelled in one frame only, {hint}")
    facts = f"{len(clips)} {kind_of(clips)}s, {objects} objects, background {source.rule.background or 0}"
    print(f"labels: {facts}, {100 * ignored / max(pixels, 1):.2g}% ignored", flush=True)
    if most >= slots:
        print(f"warning: a frame has {most} objects and a background, which {slots} slots cannot hold; raise --slots")
