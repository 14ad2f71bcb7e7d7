"""Score a trained model in the way that the papers do, on its own data set or on another.

    python evaluate.py runs/motok_toy
    python evaluate.py runs/dinosaur_coco --data voc --task localization
    python evaluate.py --predictions masks_of_another_program --data davis

There are three choices for --task:

discovery      Do the slots match the objects?                FG-ARI, mBO, ARI, F1; on videos also J and F
localization   Do the slots' boxes match the objects' boxes?  CorLoc and detection rate (coco, voc)
segmentation   Do clusters of slots match the classes?        mIoU and pixel accuracy (coco, coco_stuff, voc)

docs/evaluation.md describes these scores.
"""

import nanoslots  # noqa: F401  # must come before torch, which reads its thread settings only once

# isort: split
import argparse
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import dinosaur
from data import Clip, InputError, are_close, atomic, spread_over, thumbnails
from nanoslots import after_training, cache, checkpoint, cli, own_model, prepare, visualize
from nanoslots.cli import Settings
from nanoslots.datasets import coco_voc
from nanoslots.datasets.source import Source
from nanoslots.interface import Pretrained
from nanoslots.scoring import discovery, predictions, samples, tasks
from nanoslots.scoring.samples import Report
from nanoslots.scoring.slots import Slots, collect
from train import Parser, as_flags, pick_device, plain_errors


def slots(model: Any, data: Any = None, split: str = "val", device: str = "auto", **keywords: Any) -> Slots:
    """Return the slots of a whole split as arrays, with their masks and objects. The class Slots describes them.

    `model` is the path of a run, or a module. `data` is the name of a data set, or anything that train.fit takes
    as `val`. By default, a run uses its own data, and a module uses `shapes`.
    Other keywords are flags, such as val_samples=8 or slots=11. For a module, you can also give height and width.
    """
    parser = Parser(None)
    parser.add_settings("", Source())
    after_training.add_flags(parser)
    keywords |= vars(parser.parse_known_args(as_flags(keywords))[0])  # check the keywords like command-line flags
    sizes = {name: keywords.pop(name) for name in ("height", "width") if name in keywords}
    settings: Settings = {"data": "shapes"}
    if isinstance(model, str | os.PathLike):
        changes = {name: keywords.pop(name) for name in after_training.changes(keywords)}
        model, settings = checkpoint.load_model(Path(model), pick_device(device), **changes, **sizes)
    if data is None:
        keywords = vars(cli.fill(Source, settings)) | keywords
        data = keywords.pop("data")
    source = prepare.source_of(data, split, **keywords)
    if split == "val":
        source = source.for_scoring()
    return collect(own_model.as_model(model, source, **sizes), source, split)


def make_parser() -> Parser:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("run", nargs="?", help="a run's folder, or a checkpoint file")
    add("--predictions", type=cli.path, help="score this folder of masks instead of a run")
    add("--predicted_background", help="with --predictions: the pixel value of the background, if it is unclear")
    add("--task", choices=["discovery", "localization", "segmentation"], default="discovery", help="[discovery]")
    add(
        "--data",
        choices=[*prepare.DATASETS, "coco_stuff"],
        default=argparse.SUPPRESS,
        help="the data set to score on [the run's own validation samples]",
    )
    add("--list", type=cli.path, help="localization: a file that lists the COCO photos to score, as for COCO-20k")
    add("--rivals", action="store_true", help="localization: also score LOST and TokenCut, on DINO ViT-S/16")
    add("--vit", default="dinov2_small", help="segmentation: the ViT to use if the model has none")
    add("--device", default="auto", help="cpu, cuda or mps")
    add("--json", type=cli.path, help="also write the scores to this file")
    add("--show_labels", type=cli.path, help="draw the labels of the first samples into this PNG")
    add("--save_slots", type=cli.path, help="also write the samples' slots, masks and objects to this .npz file")
    add("--overwrite", action="store_true", help="replace the output files if they exist")
    of_data = [name for name in vars(Source()) if name not in ("data", "train_samples", "photos", "val_dir")]
    parser.add_settings("data", Source(), of_data)
    after_training.add_flags(parser)
    return parser


def choose_data(args: argparse.Namespace, settings: Settings) -> Source:
    """Start from the run's data settings, and apply the flags. Drop settings that only fit the run's own data."""
    given = vars(args)
    prepare.check_data_dir(given, settings)
    data = (settings | given)["data"]
    if data.removesuffix("_stuff") != settings["data"]:
        settings |= {"data_dir": None, "data_url": None, "protocol": "own"}
    if "data" in given or args.list:
        settings["subset"] = "none"
    if "data_dir" in given or data != settings["data"]:
        settings = {name: value for name, value in settings.items() if not name.startswith("mask_")}
    if given.keys() & {"data", "data_dir", "subset"} or args.list:
        settings["val_samples"] = settings["val_dir"] = None

    if data == "coco_stuff" and args.task != "segmentation":
        raise InputError("coco_stuff has no instances; use it with --task segmentation")
    if args.task != "discovery" and data not in ("coco", "voc", "coco_stuff"):
        raise InputError(f"--task {args.task} needs --data coco or voc; {data} has no such labels")
    return cli.fill(Source, settings | given).for_scoring()


def introduce(clips: list[Clip], source: Source, args: argparse.Namespace, slots: float = np.inf) -> None:
    if not clips:
        raise InputError(samples.why_no_score(source))
    if args.task == "discovery":
        samples.announce(clips, source, slots)
    if args.show_labels:
        with atomic(args.show_labels) as draft:
            Image.fromarray(visualize.labels(clips)).save(draft, "PNG")


def name_of_samples(clips: list[Clip], source: Source, saved: dict[str, Any]) -> str:
    """Describe the scored samples for the report.

    A checkpoint records how many of its validation samples were also used in training.
    We repeat that note only if we score the same samples now.
    """
    if not saved.get("split", "").startswith(f"{source.part};") or "val_looks" not in saved:
        return source.part
    return saved["split"] if are_close(saved["val_looks"], thumbnails(spread_over(clips))) else source.part


def score_run(args: argparse.Namespace) -> dict[str, Report]:
    device = pick_device(args.device)
    model, settings = checkpoint.load_model(args.run, device, **after_training.changes(vars(args)))
    source = choose_data(args, settings)
    is_all_of_coco = (source.data, source.subset) == ("coco", "none")

    if args.save_slots:
        with cache.new_file(args.save_slots, args.overwrite) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **vars(collect(model, replace(source), "val")))

    if args.task == "discovery":
        clips = samples.for_model(model, prepare.clips(source, "val", model), source)
        if args.save_slots and not clips:
            print(f"wrote {args.save_slots}; there is no score, as this data has no masks")
            return {}
        introduce(clips, source, args, model.config.slots)
        source.part = name_of_samples(clips, source, checkpoint.load(args.run))
        return {args.task: discovery.report(model, clips, source)}

    if args.task == "localization":
        if args.list and not is_all_of_coco:
            raise InputError("--list goes with --data coco, and no --subset")
        boxed = coco_voc.voc_boxes(source) if source.data == "voc" else coco_voc.coco_boxes(source, args.list)
        dino = dinosaur.ViT("dino_vits16").to(device) if args.rivals else None
        return {args.task: tasks.localization(model, boxed, source, dino)}

    if is_all_of_coco and (source.root / "stuffthingmaps/val2017").is_dir():
        source = replace(source, data="coco_stuff")
    clips = [clip for clip in prepare.clips(source, "val", model) if "classes" in clip.files]
    introduce(clips, source, args)
    vit = model.frozen_encoder() if isinstance(model, Pretrained) else None
    if not isinstance(vit, dinosaur.ViT):
        vit = dinosaur.ViT(args.vit).to(device)
    kinds = ["objects", "stuff27", "stuff171"] if source.data == "coco_stuff" else ["objects"]
    return {kind: tasks.segmentation(model, clips, source, kind, vit) for kind in kinds}


def score_predictions(args: argparse.Namespace) -> dict[str, Report]:
    if "data" not in args or args.task != "discovery" or args.save_slots:
        raise InputError("--predictions needs --data, is for --task discovery, and has no slots to save")
    source = cli.fill(Source, vars(args))
    clips = predictions.labelled(args.predictions, source)
    introduce(clips, source, args)
    return {args.task: predictions.report(args.predictions, clips, source, args.predicted_background)}


def show(title: str, report: Report) -> None:
    """Print the scores and the samples that they were measured on, then each baseline, then the protocol."""
    facts = report["protocol"]
    rows = {title: {name: x for name, x in report.items() if not isinstance(x, dict)}}
    rows[title]["on"] = f"{facts['samples']} samples ({facts.get('split', facts['data'])})"
    rows |= {name: x for name, x in report.items() if isinstance(x, dict)}
    for name, row in rows.items():
        print(f"{name:14}", ", ".join(f"{key} {value}" for key, value in row.items() if key != "left_out"))
    for cause in facts["left_out"][:10]:
        print(f"left out: {cause}")
    if len(facts["left_out"]) > 10:
        print(f"left out: {len(facts['left_out']) - 10} more, which the JSON report names")


@plain_errors()
@cli.guarded()
def main(argv: list[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if bool(args.run) == bool(args.predictions):
        parser.error("give a run to score, or else --predictions")
    if (args.list or args.rivals) and args.task != "localization":
        raise InputError("--list and --rivals go with --task localization")
    for file in filter(None, [args.json, args.show_labels, args.save_slots]):
        if file.is_file() and file.stat().st_size and not args.overwrite:
            raise FileExistsError(f"{file} exists already; choose another name, or add --overwrite")

    reports = score_run(args) if args.run else score_predictions(args)
    for title, report in reports.items():
        show(title, report)
    if args.json and args.json.exists() and not args.json.stat().st_size:  # a pipe or an empty file: write directly
        args.json.write_text(json.dumps(reports, indent=2))
    elif args.json:
        with cache.new_file(args.json.resolve(), args.overwrite) as draft:
            draft.write_text(json.dumps(reports, indent=2))


if __name__ == "__main__":
    main()
