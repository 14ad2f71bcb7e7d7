"""Score a trained model under the papers' protocols, on its own data set or on another.

    python evaluate.py runs/motok_toy
    python evaluate.py runs/dinosaur_coco --data voc --task localization
    python evaluate.py --predictions masks_of_another_program --data davis

discovery      Do the slots match the objects?            FG-ARI, mBO, ARI, F1; on videos also J and F
localization   Do their boxes match the objects' boxes?   CorLoc and detection rate (coco, voc)
segmentation   Clustered, do they match the classes?      mIoU and pixel accuracy (coco, coco_stuff, voc)
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import cache
import checkpoint
import cli
import data
import dinosaur
import features
import footage
import inference
import media
import metrics
import photos
import prepare
import visualize
from data import Clip, Size
from metrics import VOID, Tally
from plumbing import flags, interface, marks, results
from plumbing import labels as rules
from plumbing.errors import InputError, plain_errors, progress
from plumbing.interface import Model, Pretrained
from plumbing.labels import Rule

Report = dict[str, Any]  # scores in percent, with "protocol" and any baselines as dicts inside
SCORES = "fg_ari", "mbo", "ari", "f1", "foreground_j"  # those that are plotted and compared
# The code of both papers gives a sample without objects an FG-ARI of 100 on these.
EMPTY_IS_PERFECT = "coco", "voc", *prepare.MOVI


def crop_size(model: Model, short: int = 320) -> data.Size:
    """Photos are scored on the centre crop that the model sees, with this short side."""
    height, width = model.config.height, model.config.width
    return short * height // min(height, width), short * width // min(height, width)


def percent(scores: dict[str, list[float]]) -> dict[str, float]:
    """Means over the samples that have a score; a sample without objects has no mBO."""
    return {name: round(100 * float(np.nanmean(x)), 2) for name, x in scores.items() if not np.isnan(x).all()}


def kmeans(x: Tensor, k: int, restarts: int = 1) -> Tensor:
    """The cluster of each point (N, E), from the restart with the least squared error."""
    generator, tries = torch.Generator().manual_seed(0), []
    for _ in range(restarts):
        centres = x.new_zeros(k, x.shape[1])
        gap = x.new_full([len(x)], 1e30)
        for i in range(k):  # k-means++: a far point is more likely to become a centre
            centres[i] = x[torch.multinomial(gap + 1e-30, 1, generator=generator)]
            gap = gap.minimum((x - centres[i]).square().sum(1))
        for _ in range(50):
            gap, nearest = torch.cdist(x, centres).min(1)
            members = F.one_hot(nearest, k).T.float()  # (k, N)
            sizes = members.sum(1, keepdim=True)
            means = members @ x / sizes
            moved = torch.where(sizes > 0, means, centres)  # a centre with no point stays
            if torch.equal(moved, centres):
                break
            centres = moved
        tries.append((gap.square().sum().item(), nearest))
    return min(tries, key=lambda found: found[0])[1]


def protocol(model: Model, **facts: Any) -> Report:
    options = interface.options(model)
    facts |= {name: x for name, x in vars(model.config).items() if name in checkpoint.AFTER_TRAINING}
    facts = {name: x for name, x in facts.items() if name not in ("masks", "encoder")}
    source = options.masks or getattr(model, "mask_source", "attention" if model.temporal else "decoder")
    if "truth" in getattr(model, "needs", []):
        facts["uses_labels"] = "it is given the true boxes of each clip's first frame"
    return facts | {"mask_source": source, "motion": options.motion}


# ---- Discovery: the samples and the baselines --------------------------------------------------


def count_objects(clip: Clip) -> int:
    seen: set[int] = set()
    for t in clip.frames:
        seen.update(np.unique(data.read(clip, "truth" if "truth" in clip.files else "classes", None, [t])))
    return len(seen - {0, VOID})


def labelled(clips: list[Clip], source: prepare.Source) -> list[Clip]:
    """The clips that can be scored. The others are noted in `source.left_out`."""
    kept = [clip for clip in clips if "truth" in clip.files or "classes" in clip.files]
    if kept and not any(map(count_objects, kept)):
        raise InputError(f"there is no score: the masks of --data {source.data} show no object, only 0 and void")
    if source.left_out and not kept:
        raise InputError(f"there is no score: {source.left_out[0]}")
    if 0 < len(kept) < len(clips):
        source.left_out.append(f"{len(clips) - len(kept)} without masks")
    if source.data in ("tri_pd", "kitti") or source.protocol == "motok":
        clips, kept = kept, [clip for clip in kept if count_objects(clip) > 1]
        if len(kept) < len(clips):
            source.left_out.append(f"{len(clips) - len(kept)} with fewer than two objects, as by MoTok's authors")
    return kept


def samples(model: Model, clips: list[Clip], source: prepare.Source) -> list[Clip]:
    """The labelled validation clips as this model is scored on them: whole, or as photos."""
    clips = labelled(clips, source)
    if not (model.temporal or source.whole_clips):
        clips = data.as_photos(clips, model.config.frames)
    if isinstance(model, Pretrained):
        features.attach(model, clips, None, False, source.cache)
    return clips


def announce(clips: list[Clip], source: prepare.Source, picture: Path | None = None) -> None:
    """Say what the labels were read as, before any score rests on them, and draw the first of them."""
    objects = ignored = pixels = 0
    for clip in clips:
        counts = np.zeros(2**16, int)
        for t in clip.frames:
            ids = data.read(clip, "truth" if "truth" in clip.files else "classes", None, [t]).numpy()
            if (ids != VOID).any():  # a frame without a mask is counted apart, in the report
                counts += np.bincount(ids.ravel(), minlength=len(counts))
        objects += int(np.count_nonzero(np.delete(counts, [0, VOID])))
        ignored, pixels = ignored + counts[VOID], pixels + counts.sum()
    kind = "photos" if clips[0].is_photo else "clips" if whole(clips) else "frames"
    facts = f"{len(clips)} {kind}, {objects} objects, background {source.rule.background or 0}"
    print(f"labels: {facts}, {100 * ignored / max(pixels, 1):.2g}% ignored", flush=True)
    if picture:
        visualize.labels(clips, picture)


def baselines(model: Model, clip: Clip, size: Size) -> dict[str, Tensor]:
    """What can be had without training: a block pattern, and for a photo k-means on a frozen encoder's features."""
    slots, smooth = model.config.slots, interface.options(model).smooth
    found = {"block_pattern": torch.from_numpy(metrics.block_pattern(*size, slots))}
    if isinstance(model, Pretrained) and len(clip.frames) == 1:
        if "features" in clip.files:
            x = data.read(clip, "features").float()  # (1, h, w, E)
        else:
            video = data.read(clip, "video", inference.clip_size(model, clip))
            x = model.encode(video[None].to(interface.device_of(model)))[0].cpu()
        masks = {"k_means": F.one_hot(kmeans(x.flatten(0, 2), slots)).T[None].float()}  # (1, K, N)
        if smooth:  # what the model gains by smoothing, k-means may gain too
            masks["k_means_smooth"] = dinosaur.spread(masks["k_means"], x, smooth)
        found |= {name: inference.harden(m[0].unflatten(1, x.shape[1:3]), size) for name, m in masks.items()}
    return {name: ids.expand(len(clip.frames), -1, -1) for name, ids in found.items()}


# ---- Discovery: adding up ----------------------------------------------------------------------


# For a clip and the size of its labels: each frame's ids, by the name of the method that found them.
Finder = Callable[[Clip, Size], Iterator[dict[str, Any]]]


def label_size(clip: Clip, source: prepare.Source, crop: Size) -> Size:
    if clip.is_photo:
        return crop
    height, width = np.load(clip.files["truth"], mmap_mode="r").shape[1:3]
    return (height // 4, width // 4) if source.protocol == "motok" else (height, width)


def read_labels(clip: Clip, t: int, size: Size, source: prepare.Source) -> dict[str, np.ndarray]:
    if source.protocol == "motok":  # its authors take the first pixel of each 4x4 cell
        return {"truth": data.read(clip, "truth", None, [t])[0, ::4, ::4].numpy()}
    return {name: data.read(clip, name, size, [t])[0].numpy() for name in ("truth", "classes") if name in clip.files}


def score(
    find: Finder, clips: list[Clip], source: prepare.Source, crop: Size, background: bool, outlines: bool
) -> Report:
    """The scores of "model" and of any other method that `find` gives, and what was counted."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    sizes, objects, empty, blank_frames, token_table = set(), 0, 0, 0, np.zeros((1, 1))
    for clip in progress(clips, "scoring"):
        size = label_size(clip, source, crop)
        sizes.add("{}x{}".format(*size))
        wanted = count_objects(clip) if outlines and len(clip.frames) > 1 else 0
        tallies: dict[str, Tally] = {}
        for t, found in zip(clip.frames, find(clip, size), strict=True):
            labels = read_labels(clip, t, size, source)
            blank_frames += all((ids == VOID).all() for ids in labels.values())
            if "tokens" in found:
                token_table = metrics.add(token_table, token_overlaps(found.pop("tokens"), labels))
            for who, ids in found.items():
                tally = tallies.setdefault(who, Tally(background and who == "model", wanted))
                tally.add(np.asarray(ids), labels)

        there = int(tallies["model"].tables["truth"][1:].any(1).sum())
        objects += there
        empty += "truth" in clip.files and not there
        for who, tally in tallies.items():
            for name, values in tally.scores().items():
                if name != "fg_ari_per_frame" or len(clip.frames) > 1:
                    scores[who][name] += values

    if not percent(scores["model"]):
        raise InputError(f"there is no score: no object is in the {len(clips)} samples, as they are scored")
    perfect = empty and objects and source.data in EMPTY_IS_PERFECT
    for found in scores.values() if perfect else []:
        found["fg_ari_with_objects"] = found["fg_ari"]
        found["fg_ari"] = found["fg_ari"] + [1.0] * empty
    if token_table.any():
        tokens, classes, counts = metrics.cells(token_table)
        scores["model"]["token_purity"] = [metrics.purity(tokens, classes, counts)]
        scores["model"]["chance_purity"] = [metrics.purity(0 * tokens, classes, counts)]  # that of a single token

    facts = {
        "data": source.data,
        "split": split_name(source),
        "samples": len(clips),
        "with_instances": sum("truth" in clip.files for clip in clips),
        "objects": objects,
        "without_objects": f"{empty}, each 100 in fg_ari as in the papers' code" if perfect else f"{empty}, left out",
        "frames_without_masks": blank_frames,
        "left_out": list(dict.fromkeys(source.left_out)),
        "sample": "centre crop of a photo" if clips[0].is_photo else "whole clip" if whole(clips) else "frame",
        "mask_size": ", ".join(sorted(sizes)),
    }
    if "j" in scores["model"]:
        facts["j_and_f"] = "of every object in every frame; DAVIS's toolkit ignores an object that frame 0 lacks"
    report: Report = percent(scores.pop("model"))
    return report | {who: percent(found) for who, found in scores.items()} | {"protocol": facts}


def whole(clips: list[Clip]) -> bool:
    return any(len(clip.frames) > 1 for clip in clips)


def split_name(source: prepare.Source) -> str:
    if source.subset != "none":
        return f"validation, of --subset {source.subset}"
    if source.data == "folder":
        return "held out" if footage.held_out(source.root) else "all of the folder, as for training"
    if source.protocol == "motok" or source.data == "tri_pd":
        return "test"
    return "held out" if source.data == "npy" else "validation"


def token_overlaps(tokens: np.ndarray, labels: dict[str, np.ndarray]) -> np.ndarray:
    """Purity needs classes. Where there are none, the two classes are object and background."""
    classes = labels.get("classes")
    if classes is None:
        classes = np.where(labels["truth"] == VOID, VOID, labels["truth"] > 0)
    return metrics.overlaps(tokens, media.resized(classes.astype(np.int32), tokens.shape))


class Drawings:
    """How well the slots redraw their frames. It takes no labels, but for `removal`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.errors = np.zeros((0, 2))  # of the drawing and of the flat colour, by the frame's place in its clip
        self.changes = np.zeros(2)

    def add(self, clip: Clip, t: int, out: inference.Frame) -> None:
        if not interface.draws(self.model):
            return
        drawn = inference.drawing(self.model, out).numpy()
        size, frames = (drawn.shape[1], drawn.shape[2]), [clip.frames[t]]
        self.errors = metrics.add(self.errors, np.zeros((len(clip.frames), 2)))
        self.errors[t] += metrics.drawing_errors(drawn, data.read(clip, "video", size, frames)[0].numpy())

        if "truth" in clip.files and t == len(clip.frames) // 2 and len(out["slots"]) > 1:
            truth = data.read(clip, "truth", size, frames)[0].numpy()
            table = metrics.overlaps(inference.harden(out["masks"], size), truth)
            if table[1:].any() and (truth != truth[0, 0]).any():
                largest = 1 + table[1:].sum(1).argmax()
                without = inference.drawing(self.model, out, without=int(table[largest].argmax()))
                self.changes += metrics.removal(drawn, without.numpy(), truth == largest)

    def report(self) -> Report:
        """Ratios, not percent. A frame of one colour has no error to beat, and gives none."""
        errors = self.errors[self.errors[:, 1] > 1e-8]
        if not len(errors):
            return {}
        ratios = {"error": errors[:, 0].sum() / errors[:, 1].sum(), "worst_frame": max(errors[:, 0] / errors[:, 1])}
        if self.changes[1]:
            ratios["removal"] = self.changes[0] / self.changes[1]
        return {"drawing": {name: round(float(ratio), 3) for name, ratio in ratios.items()}}


def drawings(model: Model, clips: list[Clip]) -> Report:
    """`Drawings` alone, for clips that have no labels."""
    drawn = Drawings(model)
    for clip in clips if interface.draws(model) else []:
        for t, out in enumerate(inference.run(model, clip)):
            drawn.add(clip, t, out)
    return drawn.report()


def discovery(model: Model, clips: list[Clip], source: prepare.Source, compare: bool = True) -> Report:
    """The model's scores. With `compare`, also J and F on real video, the baselines', and its motion masks'."""
    drawn = Drawings(model)

    def find(clip: Clip, size: Size) -> Iterator[dict[str, Any]]:
        others = baselines(model, clip, size) if compare else {}
        for t, out in enumerate(inference.run(model, clip)):
            drawn.add(clip, t, out)
            found = {"model": inference.id_map(out, size)} | {who: ids[t] for who, ids in others.items()}
            yield found | ({"tokens": out["tokens"].cpu().numpy()} if "tokens" in out else {})

    options = interface.options(model)
    outlines = compare and source.data in ("davis", "folder")
    report = score(find, clips, source, crop_size(model), options.background, outlines)
    facts = report.pop("protocol")
    if compare and options.motion != "none" and (taught := motion_masks(model, source)):
        report["motion_masks"] = taught
    return report | drawn.report() | {"protocol": protocol(model, **facts)}


def motion_masks(model: Model, source: prepare.Source) -> dict[str, float]:
    """How good is the teaching? The validation clips' motion masks against their visible objects, frame by frame."""
    if source.data in ("tri_pd", "kitti", "coco", "voc"):  # their labelled samples have no motion
        return {}
    wanted = replace(prepare.wanted_by(model, source, "val"), names=["motion"], temporal=True)
    counts, foreground = np.zeros(3), []
    for clip in prepare.load(replace(source), wanted):
        for t in clip.frames if {"truth", "motion"} <= clip.files.keys() else []:
            truth = data.read(clip, "truth", None, [t])[0]
            table = metrics.overlaps(data.read(clip, "motion", (len(truth), truth.shape[1]), [t]), truth)
            counts += metrics.detections(table, background=True)
            if table[1:].any():
                foreground.append(table[1:, 1:].sum() / (table.sum() - table[0, 0]))
    hits, masks, objects = counts
    if not objects:
        return {}
    return percent({"precision": [hits / max(masks, 1)], "recall": [hits / objects], "foreground_iou": foreground})


def predicted_masks(folder: Path, clip: Clip) -> list[Path | None]:
    """A file for each frame: by name if they bear the frames' names, else in order. Unlabelled frames need none."""
    if clip.is_photo:
        if clip.name not in footage.masks_in(folder):
            raise InputError(f"{folder} has 0 masks for {clip.name}")
        return [footage.masks_in(folder)[clip.name]]
    place = folder / clip.name
    masks = footage.masks_in(place)
    if masks and masks.keys() <= set(clip.stems):
        for t, stem in zip(clip.frames, clip.stems, strict=True):
            if stem not in masks and (data.read(clip, "truth", None, [t]) != VOID).any():
                raise InputError(f"{place} has no mask for frame {stem}, which is labelled")
        return [masks.get(stem) for stem in clip.stems]
    if not masks and place.is_dir() and any(map(Path.is_dir, media.listing(place))):
        raise InputError(f"{place} holds folders, perhaps one for each object; it must hold one mask for each frame")
    if len(masks) != len(clip.frames):
        raise InputError(f"{place} has {len(masks)} masks for {clip.name}, which has {len(clip.frames)} frames")
    return list(masks.values())


def predicted_samples(folder: Path, source: prepare.Source) -> list[Clip]:
    """The labelled samples, as photos if `folder` has masks of photos, and else as clips."""
    if not folder.is_dir():
        raise FileNotFoundError(f"--predictions {folder} is not a folder")
    for as_clips in (False, True) if footage.masks_in(folder) else (True,):
        source.left_out.clear()
        wanted = prepare.Wanted("val", source.val_samples, [], (160, 160), temporal=as_clips)
        clips = labelled(prepare.load(source, wanted), source)
        if any(clip.name in footage.masks_in(folder) for clip in clips):
            break
        if as_clips and clips and not any(clip.name and (folder / clip.name).is_dir() for clip in clips):
            example = f"{clips[0].name}.png" if clips[0].is_photo else f"{clips[0].name}/"
            raise InputError(f"--predictions {folder} has nothing with a sample's name, such as {example}")
    if not clips:
        raise InputError(f"there is no score: --data {source.data} has no labelled validation samples here")
    if len({clip.name for clip in clips}) < len(clips) or not clips[0].name:
        raise InputError(f"--predictions needs samples with names of their own, which these of {source.data} lack")
    return clips


def predictions(
    folder: Path, source: prepare.Source, background: str | None = None, picture: Path | None = None
) -> Report:
    """Score the masks of any program: x.png for a photo x, and c/*.png for a clip c. They are read as labels are."""
    clips = predicted_samples(folder, source)
    announce(clips, source, picture)
    theirs = Rule(background, "none", source.mask_exact, flag="--predicted_background")

    def find(clip: Clip, size: Size) -> Iterator[dict[str, Any]]:
        files = predicted_masks(folder, clip)
        first = next(filter(None, files))
        rule = Rule(background or "0", "none", exact=True) if results.is_id_map(first) else theirs
        maps = rules.ids(lambda: (rules.read(file) if file else None for file in files), first, rule)
        frame = media.upright_size(clip.files["video"]) if clip.is_photo else size
        for mask, ids in zip(files, maps, strict=True):
            footage.check_proportions(ids.shape, frame, mask, Path(clip.name))
            if clip.is_photo:
                file = footage.photo_labels(source.cache, [mask, rule, "prediction"], iter([ids]))
                yield {"model": data.read(Clip({"video": file, "truth": file}), "truth", size)[0]}
            else:
                yield {"model": media.resized(ids, size)}

    report = score(find, clips, source, (320, 320), background=True, outlines=source.data in ("davis", "folder"))
    report["protocol"]["mask_source"] = str(folder)
    return report


# ---- DINOSAUR's other two tasks ----------------------------------------------------------------


def localization(model: Model, boxed: list[tuple[Path, np.ndarray]], source: prepare.Source) -> Report:
    """The whole photo is squashed to the model's size, and each slot proposes the box around its mask."""
    scores = defaultdict(list)
    for path, boxes in progress([pair for pair in boxed if len(pair[1])], "scoring"):
        (out,) = inference.run(model, Clip({"video": path}), crop=None)
        found = metrics.found_boxes(inference.harden(out["masks"], media.upright_size(path)), boxes)
        scores["corloc"].append(float(found.any()))
        scores["detection_rate"].append(float(found.mean()))
    if not scores:
        raise InputError(f"found no photo with boxes in {source.root}")
    facts = {"data": source.data, "samples": len(scores["corloc"]), "sample": "whole photo", "mask_size": "original"}
    facts |= {"without_objects": f"{len(boxed) - len(scores['corloc'])}, left out", "left_out": source.left_out}
    return percent(scores) | {"protocol": protocol(model, **facts)}


@torch.no_grad()
def segmentation(model: Model, clips: list[Clip], source: prepare.Source, kind: str, vit: Any) -> Report:
    """DINOSAUR, Appendix C.3: describe each slot, cluster all slots, and give each class its best cluster."""
    stuff = source.data == "coco_stuff"
    labels = photos.stuff_labels(kind) if stuff else np.arange(256)
    clusters = 105 if source.data == "voc" else 27 if kind == "stuff27" else 172
    crop, mask_size = (None, None) if kind == "objects" else ((0.5, 0.5), crop_size(model))
    seen, vectors, columns = crop_size(model, 224) if crop else (224, 224), [], []
    for clip in progress(clips, f"scoring {kind}"):
        (out,) = inference.run(model, clip, crop)
        classes = data.read(clip, "classes", mask_size)[0].numpy()
        if classes.max() > VOID:
            raise InputError(f"--task segmentation takes 254 classes at most, and {source.data} has more")
        truth = labels[classes]
        table = metrics.overlaps(inference.harden(out["masks"], truth.shape), truth)  # (classes, slots)
        # A slot's vector is the sum of block 9's features under its mask, at unit length.
        x = vit(data.read(clip, "video", seen, crop=crop).to(vit.mean.device), depth=9)[0]  # (h, w, E)
        masks = F.interpolate(out["masks"][None], x.shape[:2], mode="bilinear")[0]
        for k in np.flatnonzero(table.any(0)):  # a slot that won no pixel has nothing to describe
            vectors.append(F.normalize(torch.einsum("hw,hwf->f", masks[k], x), dim=0).cpu())
            columns.append(np.pad(table[:, k], (0, 256 - len(table))))
    members = F.one_hot(kmeans(torch.stack(vectors), clusters, restarts=20)).numpy()  # (all slots, clusters)
    table = np.stack(columns, 1) @ members  # (classes, clusters)
    if not table[int(kind == "objects") :].any():
        raise InputError(f"there is no score: the masks of --data {source.data} show no object, only 0 and void")
    miou, accuracy = metrics.matched_miou(table, background=kind == "objects")
    facts = {
        "data": source.data,
        "samples": len(clips),
        "left_out": source.left_out,
        "clusters": clusters,
        "classes_present": int(table.any(1).sum()),
        "sample": "centre crop" if crop else "whole photo",
        "mask_size": "{}x{}".format(*mask_size) if mask_size else "original",
    }
    return percent({"miou": [miou], "pixel_accuracy": [accuracy]}) | {"protocol": protocol(model, **facts)}


# ---- The command -------------------------------------------------------------------------------


def show(title: str, report: Report) -> None:
    rows = {title: {k: v for k, v in report.items() if not isinstance(v, dict)}}
    for name, row in (rows | {k: v for k, v in report.items() if isinstance(v, dict)}).items():
        print(f"{name:14}", ", ".join(f"{key} {value}" for key, value in row.items() if key != "left_out"))
    causes = report.get("protocol", {}).get("left_out", [])
    for cause in causes[:10]:
        print(f"left out: {cause}")
    if len(causes) > 10:
        print(f"left out: {len(causes) - 10} more, which the JSON report names")


def is_report(path: Path) -> bool:
    """JSON has no comment to hold our mark, so a report is known by its form. An empty file has nothing to lose."""
    try:
        return all("samples" in report["protocol"] for report in json.loads(path.read_bytes() or "{}").values())
    except (ValueError, AttributeError, KeyError, TypeError):
        return False


def score_run(args: argparse.Namespace) -> dict[str, Report]:
    given, device = vars(args), cli.pick_device(args.device)
    model, settings = checkpoint.load_model(args.run, device, **checkpoint.changes(args))
    flags.check_data_dir(given, settings)
    if given.get("data", settings["data"]).removesuffix("_stuff") != settings["data"]:
        settings |= {"data_dir": None, "data_url": None, "protocol": "own"}
    if "data" in given or args.list:
        settings["subset"] = "none"
    if "data_dir" in given or given.get("data", settings["data"]) != settings["data"]:  # other masks, too
        settings = {name: value for name, value in settings.items() if not name.startswith("mask_")}
    if given.keys() & {"data", "data_dir", "subset"} or args.list:
        settings["val_samples"] = None
    source = cli.fill(prepare.Source, settings | given)
    if args.task != "discovery" and source.data not in ("coco", "voc", "coco_stuff" * (args.task == "segmentation")):
        raise InputError(f"--task {args.task} needs --data coco or voc; {source.data} has no such labels")

    if args.task == "localization":
        if args.list and (source.data, source.subset) != ("coco", "none"):
            raise InputError("--list goes with --data coco, and no --subset")
        where = source.root, source.data_url, source.val_samples
        if source.data == "voc":
            return {args.task: localization(model, photos.voc_boxes(*where), source)}
        boxed = photos.coco_boxes(*where, args.list, source.left_out, source.chosen("val", source.val_samples))
        unseen = source.unseen([path for path, _ in boxed])
        return {args.task: localization(model, [pair for pair in boxed if pair[0] in unseen], source)}

    whole_coco = (source.data, source.subset) == ("coco", "none")
    if args.task == "segmentation" and whole_coco and (source.root / "stuffthingmaps/val2017").is_dir():
        source = replace(source, data="coco_stuff")
    elif args.task == "discovery" and source.data == "coco_stuff":
        raise InputError("coco_stuff has no instances; use it with --task segmentation")
    clips = prepare.clips(source, "val", model)
    with_classes = [clip for clip in clips if "classes" in clip.files]
    clips = samples(model, clips, source) if args.task == "discovery" else with_classes
    if not clips:
        raise InputError(f"there is no score: --data {source.data} has no labelled validation samples here")
    if args.task == "discovery":
        announce(clips, source, given.get("show_labels"))
        return {args.task: discovery(model, clips, source)}
    vit = model.frozen_encoder() if isinstance(model, Pretrained) else None
    if not isinstance(vit, dinosaur.ViT):
        vit = dinosaur.ViT(args.vit).to(device)
    kinds = ["objects", "stuff27", "stuff171"] if source.data == "coco_stuff" else ["objects"]
    return {kind: segmentation(model, clips, source, kind, vit) for kind in kinds}


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", nargs="?", default=None, help="a run's folder, or a checkpoint file")
    parser.add_argument("--predictions", type=cli.path, default=None, help="in place of a run: a folder of masks")
    parser.add_argument("--predicted_background", default=None, help="their background's value, if it is unclear")
    parser.add_argument("--show_labels", type=cli.path, default=None, help="draw the first labels into this PNG")
    tasks = "discovery", "localization", "segmentation"
    parser.add_argument("--task", choices=tasks, default="discovery", help="see above [discovery]")
    parser.add_argument("--data", choices=[*prepare.DATASETS, "coco_stuff"], help="default: the run's own slice")
    parser.add_settings("data", prepare.Source(), lambda name: name not in ("data", "train_samples", "photos"))
    parser.add_argument(
        "--list", type=cli.path, default=None, help="localization: a file of COCO photos' names (COCO-20k)"
    )
    checkpoint.add_changes(parser)
    parser.add_argument("--vit", default="dinov2_small", help="segmentation: the ViT for a model that has none")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--json", type=cli.path, default=None, help="also write the scores to this file")
    args = parser.parse_args(argv)
    if bool(args.run) == bool(args.predictions):
        parser.error("give a run to score, or else --predictions")
    if args.list and args.task != "localization":
        raise InputError("--list goes with --task localization")
    if args.json and args.json.is_file() and not is_report(args.json):
        raise FileExistsError(f"{args.json} is not a report of ours, so it stays; give --json another name")
    if args.show_labels and not marks.is_free(args.show_labels):
        raise FileExistsError(f"{args.show_labels} is not a picture of ours, so it stays; choose another name")
    if args.run:
        reports = score_run(args)
    elif "data" not in args or args.task != "discovery":
        raise InputError("--predictions needs --data, and is for --task discovery")
    else:
        source = cli.fill(prepare.Source, vars(args))
        reports = {args.task: predictions(args.predictions, source, args.predicted_background, args.show_labels)}
    for title, report in reports.items():
        show(title, report)
    if args.json:
        is_pipe = args.json.exists() and not args.json.is_file()
        with nullcontext(args.json) if is_pipe else cache.atomic(args.json.resolve()) as draft:
            draft.write_text(json.dumps(reports, indent=2))


if __name__ == "__main__":
    main()
