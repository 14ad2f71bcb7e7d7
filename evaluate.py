"""Score a trained model under the papers' protocols, on its own data set or on another.

    python evaluate.py runs/motok_toy
    python evaluate.py runs/dinosaur_coco --data voc --task localization

discovery      Do the slots match the objects?            FG-ARI and mBO
localization   Do their boxes match the objects' boxes?   CorLoc and detection rate (coco, voc)
segmentation   Clustered, do they match the classes?      mIoU and pixel accuracy (coco, coco_stuff, voc)
"""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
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
from metrics import VOID

Report = dict[str, Any]  # scores in percent, with "protocol" and any baselines as dicts inside


def crop_size(model: Any, short: int = 320) -> data.Size:
    """Photos are scored on the centre crop that the model sees, with this short side."""
    height, width = model.config.height, model.config.width
    return short * height // min(height, width), short * width // min(height, width)


def percent(scores: dict[str, list[float]]) -> dict[str, float]:
    """Means over the samples that have a score; a sample without objects has no mBO."""
    return {name: round(100 * float(np.nanmean(x)), 2) for name, x in scores.items() if not np.isnan(x).all()}


def kmeans(x: Tensor, k: int, restarts: int = 1) -> Tensor:
    """The cluster of each point (N, F), from the restart with the least squared error."""
    generator, tries = torch.Generator().manual_seed(0), []
    for _ in range(restarts):
        centres, gap = x.new_zeros(k, x.shape[1]), x.new_full([len(x)], 1e30)
        for i in range(k):  # k-means++: a far point is more likely to become a centre
            centres[i] = x[torch.multinomial(gap + 1e-30, 1, generator=generator)]
            gap = gap.minimum((x - centres[i]).square().sum(1))
        for _ in range(50):
            gap, nearest = torch.cdist(x, centres).min(1)
            members = F.one_hot(nearest, k).T.float()  # (k, N)
            before, centres = centres, (members @ x).div(members.sum(1, True)).where(members.any(1, True), centres)
            if torch.equal(before, centres):
                break
        tries.append((gap.square().sum().item(), nearest))
    return min(tries, key=lambda found: found[0])[1]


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


def baselines(model: Any, clip: Clip, size: data.Size) -> dict[str, Tensor]:
    """What can be had without training: a block pattern, and k-means on a frozen encoder's features."""
    slots = model.config.slots
    found = {"block_pattern": torch.from_numpy(metrics.block_pattern(*size, slots))}
    if hasattr(model, "frozen"):
        if "features" in clip.files:
            x = data.read(clip, "features").float()  # (1, h, w, F)
        else:
            video = data.read(clip, "video", inference.input_size(model))
            x = model.encode(video[None].to(model.frozen.mean.device))[0].cpu()
        masks = {"k_means": F.one_hot(kmeans(x.flatten(0, 2), slots)).T[None].float()}  # (1, K, N)
        if model.config.smooth:  # what the model gains by smoothing, k-means may gain too
            masks["k_means_smooth"] = dinosaur.spread(masks["k_means"], x, model.config.smooth)
        found |= {name: inference.harden(m[0].unflatten(1, x.shape[1:3]), size) for name, m in masks.items()}
    return {name: ids.expand(len(clip.frames), -1, -1) for name, ids in found.items()}


def discovery(model: Any, clips: list[Clip], source: prepare.Source, compare: bool = True) -> Report:
    """FG-ARI and mBO, and with `compare` those of the baselines. With tokens, also their purity."""
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    tokens, under_tokens, sizes = [], [], set()
    for clip in tqdm(clips, "scoring", leave=False):
        size = crop_size(model) if clip.is_photo else None
        labels = {name: data.read(clip, name, size) for name in ("truth", "classes") if name in clip.files}
        # Purity needs classes. Where there are none, the two classes are object and background.
        classes = labels.get("classes")
        if classes is None:
            classes = labels["truth"].where(labels["truth"] == VOID, labels["truth"].sign())
        size = classes.shape[1], classes.shape[2]
        sizes.add("{}x{}".format(*size))
        ids = []
        for out, known in zip(inference.run(model, clip), classes, strict=True):
            ids.append(inference.harden(out["masks"], size))
            if "tokens" in out:
                tokens.append(out["tokens"].short().cpu().numpy())
                under_tokens.append(media.resized(known.byte().numpy(), tokens[-1].shape))

        for who, pred in ({"model": torch.stack(ids)} | (baselines(model, clip, size) if compare else {})).items():
            if "truth" in labels:
                scores[who]["fg_ari"].append(metrics.fg_ari(pred, labels["truth"]))
                scores[who]["mbo"].append(metrics.mbo(pred, labels["truth"]))
                if len(pred) > 1:
                    scores[who]["fg_ari_per_frame"].append(metrics.fg_ari_per_frame(pred, labels["truth"]))
            if "classes" in labels:
                scores[who]["mbo_class"].append(metrics.mbo(pred, labels["classes"]))

    if tokens:
        under = np.concatenate(under_tokens)
        scores["model"]["token_purity"] = [metrics.purity(np.concatenate(tokens), under)]
        scores["model"]["chance_purity"] = [metrics.purity(np.zeros_like(under), under)]
    facts = {
        "data": source.data,
        "split": {"folder": "the training files", "tri_pd": "test", "npy": "held out"}.get(source.data, "validation"),
        "samples": len(clips),
        "with_instances": sum("truth" in clip.files for clip in clips),
        "sample": "centre crop of a photo" if clips[0].is_photo else "whole clip" if model.temporal else "frame",
        "mask_size": ", ".join(sorted(sizes)),
    }
    report: Report = percent(scores.pop("model"))
    return report | {who: percent(found) for who, found in scores.items()} | {"protocol": protocol(model, **facts)}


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
    crop, mask_size = (None, None) if kind == "objects" else ((0.5, 0.5), crop_size(model))
    seen, vectors, columns = crop_size(model, 224) if crop else (224, 224), [], []
    for clip in tqdm(clips, f"scoring {kind}", leave=False):
        (out,) = inference.run(model, clip, crop)
        truth = labels[data.read(clip, "classes", mask_size)[0].numpy()]
        table = metrics.overlaps(inference.harden(out["masks"], truth.shape), truth)  # (classes, slots)
        # A slot's vector is the sum of block 9's features under its mask, at unit length.
        x = vit(data.read(clip, "video", seen, crop=crop).to(vit.mean.device), depth=9)[0]  # (h, w, F)
        masks = F.interpolate(out["masks"][None], x.shape[:2], mode="bilinear")[0]
        for k in np.flatnonzero(table.any(0)):  # a slot that won no pixel has nothing to describe
            vectors.append(F.normalize(torch.einsum("hw,hwf->f", masks[k], x), dim=0).cpu())
            columns.append(np.pad(table[:, k], (0, 256 - len(table))))
    members = F.one_hot(kmeans(torch.stack(vectors), clusters, restarts=20)).numpy()  # (all slots, clusters)
    table = np.stack(columns, 1) @ members  # (classes, clusters)
    miou, accuracy = metrics.matched_miou(table, background=kind == "objects")
    facts = {
        "data": source.data,
        "samples": len(clips),
        "clusters": clusters,
        "classes_present": int(table.any(1).sum()),
        "sample": "centre crop" if crop else "whole photo",
        "mask_size": "{}x{}".format(*mask_size) if mask_size else "original",
    }
    return percent({"miou": [miou], "pixel_accuracy": [accuracy]}) | {"protocol": protocol(model, **facts)}


def show(title: str, report: Report) -> None:
    rows = {title: {k: v for k, v in report.items() if not isinstance(v, dict)}}
    for name, row in (rows | {k: v for k, v in report.items() if isinstance(v, dict)}).items():
        print(f"{name:14}", ", ".join(f"{key} {value}" for key, value in row.items()))


@cli.plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint file")
    tasks = "discovery", "localization", "segmentation"
    parser.add_argument("--task", choices=tasks, default="discovery", help="see above [discovery]")
    parser.add_argument("--data", choices=[*prepare.DATA, "coco_stuff"], help="default: the run's own slice")
    parser.add_settings("data", prepare.Source(), lambda name: name not in ("data", "train_samples"))
    parser.add_argument("--list", type=Path, default=None, help="localization: a file of COCO photos' names (COCO-20k)")
    checkpoint.add_changes(parser)
    parser.add_argument("--vit", default="dinov2_small", help="segmentation: the ViT for a model that has none")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    parser.add_argument("--json", type=Path, default=None, help="also write the scores to this file")
    args = parser.parse_args(argv)
    given, device = vars(args), cli.pick_device(args.device)
    model, settings = checkpoint.load_model(args.run, device, **checkpoint.changes(args))
    if args.list and args.task != "localization":
        raise ValueError("--list goes with --task localization")
    if given.get("data", settings["data"]).removesuffix("_stuff") != settings["data"]:
        settings |= {"data_dir": None, "data_url": None}
    if "data" in given or "data_dir" in given or args.list:
        settings["val_samples"] = None
    source = cli.fill(prepare.Source, settings | given)
    if args.task != "discovery" and source.data not in ("coco", "voc", "coco_stuff" * (args.task == "segmentation")):
        raise ValueError(f"--task {args.task} needs --data coco or voc; {source.data} has no such labels")

    if args.task == "localization":
        if args.list and source.data != "coco":
            raise ValueError("--list goes with --data coco")
        where = source.root, source.data_url, source.val_samples
        boxed = photos.voc_boxes(*where) if source.data == "voc" else photos.coco_boxes(*where, args.list)
        reports = {args.task: localization(model, boxed, source)}
    else:
        if args.task == "segmentation" and source.data == "coco" and (source.root / "stuffthingmaps/val2017").is_dir():
            source = replace(source, data="coco_stuff")
        elif args.task == "discovery" and source.data == "coco_stuff":
            raise ValueError("coco_stuff has no instances; use it with --task segmentation")
        clips = prepare.clips(source, "val", model)
        with_classes = [clip for clip in clips if "classes" in clip.files]
        clips = samples(model, clips, source) if args.task == "discovery" else with_classes
        if not clips:
            raise ValueError(f"there is no score: --data {source.data} has no labelled validation samples here")
        if args.task == "discovery":
            reports = {args.task: discovery(model, clips, source)}
        else:
            vit = getattr(model, "frozen", None) or dinosaur.ViT(args.vit).to(device)
            kinds = ["objects", "stuff27", "stuff171"] if source.data == "coco_stuff" else ["objects"]
            reports = {kind: segmentation(model, clips, source, kind, vit) for kind in kinds}
    for title, report in reports.items():
        show(title, report)
    if args.json:
        args.json.write_text(json.dumps(reports, indent=2))


if __name__ == "__main__":
    main()
