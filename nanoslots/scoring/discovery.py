"""Do the slots match the objects? The scores of a model, of the baselines beside it, and of its motion masks."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans2
from torch import Tensor

import data
import metrics
from data import Clip, InputError, Size
from metrics import VOID, percent
from nanoslots import after_training, interface, prepare
from nanoslots.cli import Settings
from nanoslots.datasets import movi
from nanoslots.datasets.source import Source
from nanoslots.interface import Model, Pretrained
from nanoslots.media import imaging
from nanoslots.prediction import inference
from nanoslots.scoring import drawings, samples
from nanoslots.scoring.samples import Report
from nanoslots.scoring.tally import FullTally

# The code of both papers gives a sample without objects an FG-ARI of 100 on these.
EMPTY_IS_PERFECT = "coco", "voc", *movi.NAMES
NOT_DRAWN = 0.85  # a drawing error above this is hardly better than one flat colour
# For a clip and the size of its labels: each frame's ids, by the name of the method that found them.
Finder = Callable[[Clip, Size], Iterator[dict[str, Any]]]


def kmeans(x: Tensor, k: int, restarts: int = 1) -> Tensor:
    """The cluster of each point (N, E), from the restart with the least squared error."""
    points, tries = x.double().numpy(), []
    with warnings.catch_warnings(action="ignore"):  # of a cluster that stays empty
        for seed in range(restarts):
            some = points[:: math.ceil(len(points) / 2000)]  # on more, SciPy's k-means++ takes very long
            first, _ = kmeans2(some, k, iter=1, minit="++", seed=seed)
            centres, nearest = kmeans2(points, first, iter=50, minit="matrix")
            tries.append((np.square(points - centres[nearest]).sum(), nearest))
    return torch.from_numpy(min(tries, key=lambda found: found[0])[1]).long()


def baselines(model: Model, clip: Clip, size: Size, with_k_means: bool = True) -> dict[str, np.ndarray]:
    """What can be had without training: a block pattern, and for a photo k-means on a frozen encoder's features."""
    slots, smooth = model.config.slots, after_training.of(model).smooth
    found = {"block_pattern": metrics.block_pattern(*size, slots)}
    if with_k_means and isinstance(model, Pretrained) and len(clip.frames) == 1:
        if "features" in clip.files:
            x = clip.read("features").float()  # (1, h, w, E)
        else:
            video = clip.read("video", inference.clip_size(model, clip))
            x = model.encode(video[None].to(interface.device_of(model)))[0].cpu()
        masks = {"k_means": F.one_hot(kmeans(x.flatten(0, 2), slots)).T[None].float()}  # (1, K, N)
        if smooth:  # what the model gains by smoothing, k-means may gain too
            masks["k_means_smooth"] = after_training.smoothed(masks["k_means"], x, smooth)
        found |= {name: metrics.to_ids(m[0].unflatten(1, x.shape[1:3]), size) for name, m in masks.items()}
    return found


def label_size(clip: Clip, source: Source, crop: Size) -> Size:
    if clip.is_photo:
        return crop
    height, width = data.as_array(clip.files["truth"]).shape[1:3]
    return (height // 4, width // 4) if source.protocol == "motok" else (height, width)


def read_labels(clip: Clip, t: int, size: Size, source: Source) -> dict[str, np.ndarray]:
    if source.protocol == "motok":  # its authors take the first pixel of each 4x4 cell
        return {"truth": clip.read("truth", None, [t])[0, ::4, ::4].numpy()}
    return {name: clip.read(name, size, [t])[0].numpy() for name in ("truth", "classes") if name in clip.files}


def token_overlaps(tokens: np.ndarray, labels: dict[str, np.ndarray]) -> np.ndarray:
    """Purity needs classes. Where there are none, the two classes are object and background."""
    classes = labels.get("classes")
    if classes is None:
        classes = np.where(labels["truth"] == VOID, VOID, labels["truth"] > 0)
    return metrics.overlaps(tokens, imaging.resized(classes.astype(np.int32), tokens.shape))


def token_fg_ari(tokens: np.ndarray, truth: np.ndarray) -> float:
    """A frame's map of tokens, scored as if it were masks. NaN if the frame shows no object."""
    enlarged = imaging.resized(tokens.astype(np.int32), (truth.shape[0], truth.shape[1]))
    return metrics.fg_ari_per_frame(enlarged[None], truth[None])


def purities(table: np.ndarray, has_classes: bool) -> dict[str, list[float]]:
    """From a table of classes and tokens. Chance is the purity of a single token."""
    tables = {"purity": table}
    if has_classes and table[1:].any():  # most positions are background, which can hide what the objects' tokens do
        tables["object_purity"] = table[1:]
    found = {}
    for name, part in tables.items():
        tokens, classes, counts = metrics.cells(part)
        found[f"token_{name}"] = [metrics.purity(tokens, classes, counts)]
        found[f"chance_{name}"] = [metrics.purity(0 * tokens, classes, counts)]
    return found


def score(find: Finder, clips: list[Clip], source: Source, crop: Size, background: bool, outlines: bool) -> Report:
    """The scores of "model" and of any other method that `find` gives, and what was counted."""
    sizes, blank_frames, token_table = set(), 0, np.zeros((1, 1))
    has_outlines, token_scores = False, []

    def compare(clip: Clip) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
        nonlocal blank_frames, token_table, has_outlines
        size, has_outlines = label_size(clip, source, crop), outlines and len(clip.frames) > 1
        sizes.add("{}x{}".format(*size))
        for t, found in zip(clip.frames, find(clip, size), strict=True):
            labels = read_labels(clip, t, size, source)
            blank_frames += all((ids == VOID).all() for ids in labels.values())
            if "tokens" in found:
                tokens = found.pop("tokens")
                token_table = metrics.add_tables(token_table, token_overlaps(tokens, labels))
                if "truth" in labels:
                    token_scores.append(token_fg_ari(tokens, labels["truth"]))
            yield {method: np.asarray(ids) for method, ids in found.items()}, labels

    def make_tally(method: str) -> FullTally:
        return FullTally(background and method == "model", has_outlines)

    scores = metrics.score_clips(map(compare, data.progress(clips, "scoring")), make_tally)
    counts = [found.pop("objects", []) for found in scores.values()][0]
    with_instances = sum("truth" in clip.files for clip in clips)
    objects, empty = sum(counts), with_instances - len(counts)
    if not percent(scores["model"]):
        raise InputError(
            f"there is no score: the {len(clips)} samples show no object at the size and crop used for scoring"
        )
    perfect = empty and objects and source.data in EMPTY_IS_PERFECT
    if perfect:
        for found in scores.values():
            found["fg_ari_with_objects"] = found["fg_ari"]
            found["fg_ari"] = found["fg_ari"] + [1.0] * empty
    if token_table.any():
        has_classes = all("classes" in clip.files for clip in clips) and source.protocol != "motok"
        scores["model"] |= purities(token_table, has_classes) | {"token_fg_ari": token_scores}

    facts = {
        "data": source.data,
        "split": source.part,
        "samples": len(clips),
        "with_instances": with_instances,
        "objects": objects,
        "without_objects": f"{empty}, each 100 in fg_ari as in the papers' code" if perfect else f"{empty}, left out",
        "frames_without_masks": blank_frames,
        "left_out": list(dict.fromkeys(source.left_out)),
        "sample": {"photo": "centre crop of a photo", "clip": "whole clip", "frame": "frame"}[samples.kind_of(clips)],
        "mask_size": ", ".join(sorted(sizes)),
    }
    if "j" in scores["model"]:
        facts["j_and_f"] = "of every object in every frame; DAVIS's toolkit ignores an object that frame 0 lacks"
    own: Report = percent(scores.pop("model"))
    return own | {who: percent(found) for who, found in scores.items()} | {"protocol": facts}


def report(model: Model, clips: list[Clip], source: Source, compare: bool = True, watch: Any = None) -> Report:
    """The model's scores and the blocks'. With `compare`, also k-means', its motion masks', and on video J and F.

    `watch(clip, t, out)` is shown each frame's output, so that pictures need no second pass through the model.
    """
    drawn = drawings.Drawings(model)

    def find(clip: Clip, size: Size) -> Iterator[dict[str, Any]]:
        others = baselines(model, clip, size, with_k_means=compare)
        for t, out in enumerate(inference.run_clip(model, clip)):
            drawn.add(clip, t, out)
            if watch:
                watch(clip, clip.frames[t], out)
            found = {"model": inference.id_map(out, size)} | others
            if "tokens" in out:
                found["tokens"] = out["tokens"].cpu().numpy()
            yield found

    outlines = compare and source.data in ("davis", "folder")
    scores = score(find, clips, source, samples.crop_size(model), interface.has_background(model), outlines)
    facts = scores.pop("protocol")
    if compare and "motion" in model.needs:
        scores |= motion_masks(model, source)
    return scores | drawn.report() | {"protocol": samples.protocol(model, **facts)}


def motion_masks(model: Model, source: Source) -> Report:
    """How good is the teaching? The validation clips' motion masks against their visible objects, frame by frame."""
    if source.data in ("tri_pd", "kitti", "coco", "voc"):  # their labelled samples have no motion
        return {}
    wanted = replace(prepare.wanted_by(model, source, "val"), names=["motion"], temporal=True)
    counts, foreground = np.zeros(3), []
    for clip in prepare.load(replace(source), wanted):
        if not {"truth", "motion"} <= clip.files.keys():
            continue
        for t in clip.frames:
            truth = clip.read("truth", None, [t])[0]
            table = metrics.overlaps(clip.read("motion", (len(truth), truth.shape[1]), [t]), truth)
            counts += metrics.detections(table, background=True)
            if table[1:].any():
                foreground.append(table[1:, 1:].sum() / (table.sum() - table[0, 0]))
    hits, masks, objects = counts
    if not objects:
        return {}
    found = {"precision": [hits / max(masks, 1)], "recall": [hits / objects], "foreground_iou": foreground}
    return {"motion_masks": percent(found)}


def remarks(scores: Report, settings: Settings) -> list[str]:
    """What to say before a run's last scores. The rest is in metrics.json."""
    lines = []
    if settings["preset"] == "quick" and settings["module"] != "own_model":
        lines.append("for a longer run, use --preset gpu, which takes about an hour on a GPU")
    if "mbo" in scores and scores["mbo"] < scores["block_pattern"]["mbo"] + 3:
        lines.append("warning: these masks are hardly better than the block pattern, so no objects were found")
    if settings["data"] in ("folder", "davis") and settings["model"].startswith("motok"):
        lines.append("a short MoTok run finds little in real video; try --model common_fate, which is made for that")
    error = scores.get("drawing", {}).get("error", 0)
    if error > NOT_DRAWN and settings.get("space", "rgb") not in ("vq", "rgb"):
        lines.append(
            f"warning: the slots did not learn --space {settings['space']}, so this run does not test that target: "
            f"their error is {error:.2f} times that of each row's mean"
        )
    elif error > NOT_DRAWN:
        lines.append(
            f"warning: the slots do not draw the frame: their error is {error:.2f} times that of one flat colour"
        )
    if "protocol" not in scores:
        return lines
    facts = scores["protocol"]
    if "uses_labels" in facts:
        lines.append(f"this model uses labels: {facts['uses_labels']}")
    if facts["left_out"]:
        first, *others = facts["left_out"]
        lines.append(f"left out: {first}; metrics.json names {len(others)} more" if others else f"left out: {first}")
    if "mbo" not in scores:
        blocks = scores["block_pattern"]["mbo_class"]
        counted = f"{facts['samples']} samples ({facts['split']})"
        lines.append(f"class mBO {scores['mbo_class']:.1f} (blocks {blocks:.1f}), on {counted}")
    return lines
