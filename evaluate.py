"""Score a trained model under the papers' protocols, on its own data set or on another.

    python evaluate.py runs/motok_toy
    python evaluate.py runs/dinosaur_coco --data voc --task localization

discovery      Do the slots match the objects?            FG-ARI and mBO
localization   Do their boxes match the objects' boxes?   CorLoc and detection rate (coco, voc)
segmentation   Clustered, do they match the classes?      mIoU and pixel accuracy (coco, coco_stuff, voc)
"""

import json
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.cluster.vq import kmeans2
from tqdm import tqdm

import checkpoint
import cli
import data
import dinosaur
import features
import inference
import media
import metrics
import photos
import prepare
from data import Clip

Report = dict[str, Any]  # scores in percent, with "protocol" and any baselines as dicts inside
PHOTO_MASKS = (320, 320)  # photos are scored on a centre crop of this size


def percent(scores: dict[str, list[float]]) -> dict[str, float]:
    """Means over the samples that have a score; a sample without objects has no mBO."""
    return {name: round(100 * float(np.nanmean(x)), 2) for name, x in scores.items() if not np.isnan(x).all()}


def kmeans(points: np.ndarray, k: int, restarts: int = 1) -> np.ndarray:
    """Each point's cluster, from the restart with the least squared error."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a cluster may end up empty
        tries = [kmeans2(points, min(k, len(points)), 30, minit="points", seed=seed) for seed in range(restarts)]
    return min(tries, key=lambda found: np.square(points - found[0][found[1]]).sum())[1]  # type: ignore[no-any-return]


def protocol(model: Any, **facts: Any) -> Report:
    c = model.config
    source = getattr(c, "masks", "attention" if model.temporal else "decoder")
    facts |= {name: getattr(c, name) for name in ("zoom", "extra_iterations", "smooth") if hasattr(c, name)}
    return facts | {"mask_source": source, "slots": c.slots, "motion": getattr(c, "motion", "none")}


def samples(model: Any, clips: list[Clip], source: prepare.Source) -> list[Clip]:
    """The labelled validation clips as this model is scored on them: whole, or as photos."""
    clips = [clip for clip in clips if "truth" in clip.files or "classes" in clip.files]
    if source.data in ("tri_pd", "kitti"):  # as MoTok's authors do, leave out those with one object or none
        clips = [clip for clip in clips if data.read(clip, "truth").max() > 1]
    if not model.temporal:
        clips = data.as_photos(clips, model.config.frames)
    if hasattr(model, "frozen"):
        features.attach(model, clips, inference.input_size(model), False, source.cache)
    return clips


def discovery(model: Any, clips: list[Clip], source: prepare.Source, baselines: bool = True) -> Report:
    """FG-ARI and mBO, beside a block pattern and, for a frozen encoder, k-means on its features."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    tokens, under_tokens, sizes = [], [], set()
    for clip in tqdm(clips, "scoring", leave=False):
        labels = {
            n: data.read(clip, n, PHOTO_MASKS if clip.is_photo else None)
            for n in ("truth", "classes")
            if n in clip.files
        }
        T, height, width = next(iter(labels.values())).shape
        sizes.add(f"{height}x{width}")
        ids = []
        for t, out in enumerate(inference.run(model, clip)):
            ids.append(inference.harden(out["masks"], (height, width)))
            if "tokens" in out:  # against the classes or, lacking them, object and background
                known = (
                    labels["classes"][t]
                    if "classes" in labels
                    else labels["truth"][t].where(labels["truth"][t] % metrics.VOID == 0, 1)
                )
                tokens.append(out["tokens"].cpu().numpy().astype(np.int16).ravel())
                under_tokens.append(media.resized(known.byte().numpy(), out["tokens"].shape).ravel())
        predictions: dict[str, Any] = {"model": torch.stack(ids)}

        if baselines:
            blocks = metrics.block_pattern(height, width, 11 if clip.is_photo else model.config.slots)  # Appendix C.2
            predictions["block_pattern"] = np.broadcast_to(blocks, (T, height, width))
        if baselines and hasattr(model, "frozen"):
            if "features" in clip.files:
                x = data.read(clip, "features")[0].float()  # (h, w, F)
            else:
                video = data.read(clip, "video", inference.input_size(model))
                x = model.encode(video[None].to(model.frozen.mean.device))[0, 0].cpu()
            clusters = F.one_hot(torch.from_numpy(kmeans(x.flatten(0, 1).numpy(), model.config.slots)).long()).T.float()
            for name, steps in {"k_means": 0, "k_means_smooth": model.config.smooth}.items():
                if steps or name == "k_means":  # what the model's smoothing gains, k-means may gain too
                    masks = dinosaur.spread(clusters[None], x[None], steps)[0].unflatten(1, x.shape[:2])
                    predictions[name] = inference.harden(masks, (height, width))[None]

        for who, pred in predictions.items():
            if "truth" in labels:
                scores[who]["fg_ari"].append(metrics.fg_ari(pred, labels["truth"]))
                scores[who]["mbo"].append(metrics.mbo(pred, labels["truth"]))
                if T > 1:
                    scores[who]["fg_ari_per_frame"].append(metrics.fg_ari_per_frame(pred, labels["truth"]))
            if "classes" in labels:
                scores[who]["mbo_class"].append(metrics.mbo(pred, labels["classes"]))

    report: Report = percent(scores.pop("model")) | {who: percent(found) for who, found in scores.items()}
    if tokens:
        report |= percent({"token_purity": [metrics.purity(np.concatenate(tokens), np.concatenate(under_tokens))]})
    return report | {
        "protocol": protocol(
            model,
            data=source.data,
            split="the training files" if source.data == "folder" else "validation",
            samples=len(clips),
            with_instances=sum("truth" in clip.files for clip in clips),
            sample="centre crop of a photo" if clips[0].is_photo else "whole clip" if model.temporal else "frame",
            mask_size=", ".join(sorted(sizes)),
        )
    }


def localization(model: Any, boxed: list[tuple[Path, np.ndarray]], source: prepare.Source) -> Report:
    """The whole photo is squashed to the model's size, and each slot proposes the box around its mask."""
    scores = defaultdict(list)
    for path, boxes in tqdm([pair for pair in boxed if len(pair[1])], "scoring", leave=False):
        (out,) = inference.run(model, Clip({"video": path}), crop=None)
        with media.opened(path) as image:
            found = metrics.found_boxes(inference.harden(out["masks"], (image.height, image.width)), boxes)
        scores["corloc"].append(float(found.any()))
        scores["detection_rate"].append(float(found.mean()))
    if not scores:
        raise ValueError(f"found no photo with boxes in {source.root}")
    facts = {"data": source.data, "samples": len(scores["corloc"]), "sample": "whole photo", "mask_size": "original"}
    return percent(scores) | {"protocol": protocol(model, **facts)}


@torch.no_grad()
def segmentation(model: Any, clips: list[Clip], source: prepare.Source, kind: str, vit: Any) -> Report:
    """DINOSAUR, Appendix C.3: describe each slot, cluster all slots, and give each class its best cluster."""
    stuff = source.data == "coco_stuff"
    labels = photos.stuff_labels(kind) if stuff else np.arange(256)
    clusters = 105 if source.data == "voc" else 27 if kind == "stuff27" else 172
    crop, mask_size = (None, None) if kind == "objects" else ((0.5, 0.5), PHOTO_MASKS)
    vectors, columns = [], []
    for clip in tqdm(clips, f"scoring {kind}", leave=False):
        (out,) = inference.run(model, clip, crop)
        truth = labels[data.read(clip, "classes", mask_size)[0].numpy()]
        table = metrics.overlaps(inference.harden(out["masks"], truth.shape), truth)  # (classes, slots)
        # A slot's vector is the sum of block 9's features under its mask, at unit length.
        x = vit(data.read(clip, "video", (224, 224), crop=crop).to(vit.mean.device), depth=9)[0]  # (h, w, F)
        masks = F.interpolate(out["masks"][None], x.shape[:2], mode="bilinear")[0]
        for k in np.flatnonzero(table.any(0)):  # a slot that won no pixel has nothing to describe
            vectors.append(F.normalize(torch.einsum("hw,hwf->f", masks[k], x), dim=0).cpu().numpy())
            columns.append(np.pad(table[:, k], (0, 256 - len(table))))
    table = (
        np.stack(columns, 1) @ np.eye(clusters)[kmeans(np.stack(vectors), clusters, restarts=20)]
    )  # (classes, clusters)
    miou, accuracy = metrics.matched_miou(table, background=kind == "objects")
    facts = {
        "data": source.data,
        "samples": len(clips),
        "clusters": clusters,
        "classes_present": int(table.any(1).sum()),
    }
    view = (
        {"sample": "centre crop", "mask_size": "320x320"}
        if crop
        else {"sample": "whole photo", "mask_size": "original"}
    )
    return percent({"miou": [miou], "pixel_accuracy": [accuracy]}) | {"protocol": protocol(model, **facts, **view)}


def show(title: str, report: Report) -> None:
    rows = {title: {k: v for k, v in report.items() if not isinstance(v, dict)}}
    for name, row in (rows | {k: v for k, v in report.items() if isinstance(v, dict)}).items():
        print(f"{name:14}", ", ".join(f"{key} {value}" for key, value in row.items()))


@cli.plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint file")
    parser.add_argument("--task", choices=["discovery", "localization", "segmentation"], default="discovery")
    parser.add_argument(
        "--data", choices=[*prepare.DATA, "coco_stuff"], help="default: the run's own, and its slice of it"
    )
    parser.add_settings("data", prepare.Source(), lambda name: name not in ("data", "train_samples"))
    parser.add_argument(
        "--list", type=Path, default=None, help="localization: a file of COCO image names, such as COCO-20k"
    )
    checkpoint.add_changes(parser)
    parser.add_argument("--encoder", default="dinov2_small", help="segmentation: the ViT for a model that has none")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--json", type=Path, default=None, help="also write the scores to this file")
    args = parser.parse_args(argv)
    given, device = vars(args), cli.pick_device(args.device)
    model, settings = checkpoint.load_model(args.run, device, **checkpoint.changes(args))
    if given.get("data", settings["data"]) != settings["data"]:
        settings |= {"data_dir": None, "data_url": None}
    if "data" in given or "data_dir" in given:
        settings["val_samples"] = None
    source = cli.fill(prepare.Source, settings | given)
    if args.task != "discovery" and source.data not in ("coco", "voc", "coco_stuff" * (args.task == "segmentation")):
        raise ValueError(f"--task {args.task} needs --data coco or voc; {source.data} has no such labels")

    if args.task == "localization":
        where = source.root, source.data_url, source.val_samples
        boxed = photos.voc_boxes(*where) if source.data == "voc" else photos.coco_boxes(*where, args.list)
        reports = {args.task: localization(model, boxed, source)}
    else:
        if args.task == "segmentation" and source.data == "coco" and (source.root / "stuffthingmaps").is_dir():
            source = replace(source, data="coco_stuff")
        elif args.task == "discovery" and source.data == "coco_stuff":
            raise ValueError("coco_stuff has no instances; use it with --task segmentation")
        clips = prepare.clips(source, "val", model)
        clips = (
            samples(model, clips, source) if args.task == "discovery" else [c for c in clips if "classes" in c.files]
        )
        if not clips:
            raise ValueError(f"there is no score: --data {source.data} has no labelled validation samples here")
        if args.task == "discovery":
            reports = {args.task: discovery(model, clips, source)}
        else:
            vit = getattr(model, "frozen", None) or dinosaur.ViT(args.encoder).to(device)
            kinds = ["objects", "stuff27", "stuff171"] if source.data == "coco_stuff" else ["objects"]
            reports = {kind: segmentation(model, clips, source, kind, vit) for kind in kinds}
    for title, report in reports.items():
        show(title, report)
    if args.json:
        args.json.write_text(json.dumps(reports, indent=2))


if __name__ == "__main__":
    main()
