"""Measure the rows of docs/results.md. Stop it at any time: it goes on where it was.

    python benchmarks/results.py shapes coco_refine     measure these, and print their figures beside ours
    python benchmarks/results.py                        every row that has no figures yet
    python benchmarks/results.py --tables_only

COCO and DAVIS download themselves. Our figures are kept in benchmarks/raw/ROW.json. To replace them, delete
that file and the row's run folder.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import time
from itertools import product
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
RAW = ROOT / "benchmarks" / "raw"
sys.path.insert(0, str(ROOT))

import cache
import checkpoint
import cli
import inference
import metrics
import prepare

COCO = "train --model dinosaur --data coco --subset coco --refine 0"
PLAIN = "--zoom 1 --smooth 0 --extra_iterations 0"  # masks as the paper takes them
SMALL = "--height 112 --width 112 --zoom 2 --eval_every 2400"  # trains on a quarter as many patches
TRANSFORMER = f"{COCO} {PLAIN} {SMALL} --decoder transformer --layers 1 --optimizer adam --masks decoder"
HIDDEN = "--decoder transformer --layers 1 --heads 1 --narrow 128 --hide 0.75 --target_scale 0.5 --batch_size 8"
FEW = f"{COCO} {PLAIN} --eval_every 2400 --train_samples 1000"
# The paper's Transformer at its full depth and width, on the smaller target of its Table 12.
LONG = (
    f"{FEW} --encoder dino_vits16 --decoder transformer --layers 4 --heads 4 --target_scale 0.5 --masks decoder "
    "--optimizer adam --lr 4e-4 --warmup 300 --batch_size 8 --steps 4000 --eval_every 1000"
)
ABLATION = "train --model dinosaur_ablation --data coco --subset coco --train_samples 1000 --eval_every 9999"
TABLE_5 = f"{ABLATION} --sample 0 --steps 600 --batch_size 2 --precision bfloat16"  # a ViT that learns is slow
TABLE_5_CELLS = list(product(("frozen", "tuned", "new"), ("features", "pixels")))
UNTRAINED = "--steps 1 --lr 1e-9"
SCENES = "train --data scenes --eval_every 9999"
VIDEO = "train --model common_fate --data davis --subset davis16 --photos {photos} --eval_every 9999"
SHAPES = "train --data shapes"
SHORT = f"{SHAPES} --steps 400 --val_samples 32 --eval_every 9999"
STILL = f"{SHORT} --motion none"
BRIEF = f"{SCENES} --steps 300 --val_samples 16"
PURITY = "train --data scenes --token_weight 1 --steps 400 --eval_every 9999"
# The paper's recipe, with its Adam and its weights, at the size of `quick`.
PAPER = (
    f"{SHAPES} --preset paper --slots 8 --channels 16 --blocks 1 --memory 32 --dim 48 --token_dim 16 "
    "--height 64 --width 64 --frames 2 --batch_size 8 --warmup 200 --steps 3500"
)
HEADLINES = {  # these have three seeds
    "shapes": SHAPES,
    "coco": COCO,
    "shapes_short": SHORT,
}
SHAPES_CHANGES = {
    "no_colour": "--no-colour",
    "committed": "--commitment 1",
    "no_link": "--no-link",
    "two_way": "--token_weight 1",
    "plain": "--token_weight 1 --no-head_start",
    "plain_committed": "--token_weight 1 --no-head_start --commitment 1",
    "gt": "--motion gt",
    "all": "--motion all",
    "no_contrast": "--contrast_weight 0",
    "contrast": "--contrast_weight 13",
    "bao": "--decoder linear --space rgb",
}
KNOCK_OUTS = {
    "centroids": "--no-centroids",
    "background": "--no-background",
    "parallax": "--motion flow",
    "clusters": "--cluster_weight 0",
    "dice": "--dice 0",
    "muon": "--optimizer adam",
    "guide": "--no-guide",
}
NO_DRAWING = "--no-colour --commitment 1 --no-guide --no-head_start --token_weight 1 --token_dim 16 --redraw_clips 0"
# The comparison: each model's `quick` on `shapes`. Image models are then scored again, on whole clips.
VERSUS = f"{SHAPES} --eval_every 9999 --model"
VIDEO_MODELS = {
    "motok_none": "motok --motion none --refine 0",
    "fate": "common_fate --refine 0",
    "savi": "savi",
    "savi_depth": "savi --space flow_depth",
    "savi_boxes": "savi --boxes",
    "steve": "steve",
    "steve_m": "steve --motion flow",
    "steve_p": "steve --decoder perceiver",
}
IMAGE_MODELS = {
    "slate": "slate",
    "dinosaur": "dinosaur",
    "resnet50": "dinosaur_resnet",
    "resnet34": "dinosaur_resnet --scratch",
}
TOKENS_BARE = "--no-centre --no-colour --no-palette --hide 0"
BARE = {  # the rivals without their additions, but for Muon and --head_start
    "savi": "savi --no-centre --no-measure --no-guide --no-forget",
    "steve": f"steve {TOKENS_BARE}",
    "slate": f"slate {TOKENS_BARE}",
    "resnet34": "dinosaur_resnet --scratch --no-waves --no-spotlight",
}
ROWS = {
    **{f"{name}{f'@{n}' * (n > 0)}": f"{line} --seed {n}" for name, line in HEADLINES.items() for n in range(3)},
    "toy": "train",
    "toy_none": f"train {NO_DRAWING} --motion none",  # this one and the next are for a picture
    "toy_pixels": "train --model slot_attention",
    "shapes_no_refine": "evaluate {runs}/shapes --refine 0",
    "shapes_pixels": f"{SHAPES} --model slot_attention --film",
    "shapes_vit": f"{SHAPES} --backbone vit --refine 0 --eval_every 9999",
    **{f"vs_{name}": f"{VERSUS} {flags}" for name, flags in (VIDEO_MODELS | IMAGE_MODELS).items()},
    **{f"vs_{name}_clips": f"evaluate {{runs}}/vs_{name} --protocol clips" for name in IMAGE_MODELS},
    "vs_ablation_tuned": f"{VERSUS} dinosaur_ablation --vit tuned --batch_size 2 --steps 150",
    "vs_pixels_clips": "evaluate {runs}/shapes_pixels --protocol clips",
    **{f"vs_{name}_bare": f"{VERSUS} {flags}" for name, flags in BARE.items()},
    **{f"vs_{name}_untrained": f"{VERSUS} {(VIDEO_MODELS | IMAGE_MODELS)[name]} {UNTRAINED}" for name in BARE},
    **{f"shapes_{name}": f"{SHORT} {flags}" for name, flags in SHAPES_CHANGES.items()},
    "shapes_none": STILL,
    "shapes_rgb": f"{STILL} --space rgb",
    **{f"shapes_moving_{decoder}": f"{SHORT} --decoder {decoder}" for decoder in ("linear", "cnn", "transformer")},
    **{f"shapes_moving_{x}": f"{SHORT} --space {x}" for x in ("rgb", "flow", "depth")},
    "shapes_no_swap": f"{SHAPES} --no-swap_idle --seed 1",
    "paper_small": PAPER,
    "paper_small_literal": f"{PAPER} --no-colour --commitment 1",
    "paper_small_committed": f"{PAPER} --commitment 1",
    "purity": PURITY,
    "purity_plain": f"{PURITY} --token_weight 0",
    "scenes": SCENES,
    "scenes_brief": BRIEF,
    **{f"scenes_no_{name}": f"{BRIEF} {flags}" for name, flags in KNOCK_OUTS.items()},
    "scenes_no_tidy": "evaluate {runs}/scenes_brief --no-tidy",
    "scenes_no_refine": "evaluate {runs}/scenes_brief --refine 0",
    "footage": "train --data davis --subset davis16 --eval_every 9999",
    "video": VIDEO,
    "video_several": "evaluate {runs}/video --subset davis17",
    "video_several_random": "evaluate {runs}/video_random.pt --subset davis17",
    "video_coco": "evaluate {runs}/video --data coco --subset coco",
    "coco_refine": "evaluate {runs}/coco --refine 160",
    "coco_pixels": "train --model slot_attention --data coco --subset coco",
    "coco_adam": f"{COCO} --eval_every 2400 --optimizer adam",
    "coco_untrained": f"{COCO} {UNTRAINED}",
    **{f"coco_redraw_{target}": f"{ABLATION} --target {target}" for target in ("features", "pixels")},
    **{f"coco_{vit}_{target}": f"{TABLE_5} --vit {vit} --target {target}" for vit, target in TABLE_5_CELLS},
    "coco_few": FEW,
    "coco_few_vits16": f"{FEW} --encoder dino_vits16",
    "coco_few_vitb16": f"{FEW} --encoder dino_vitb16",
    "coco_few_supervised": f"{FEW} --encoder supervised_vitb16 --supervised_block 0",
    "coco_few_supervised_9": f"{FEW} --encoder supervised_vitb16",
    "coco_resnet50": "train --model dinosaur_resnet --data coco --subset coco --steps 810 --eval_every 9999",
    "coco_mlp": f"evaluate {{runs}}/coco {PLAIN} --masks decoder",
    "coco_transformer": TRANSFORMER,
    "coco_transformer_attention": "evaluate {runs}/coco_transformer --masks attention",
    "coco_hidden": f"{COCO} {PLAIN} {HIDDEN} --eval_every 2400 --masks decoder",
    "coco_hidden_attention": "evaluate {runs}/coco_hidden --masks attention",
    "coco_long": LONG,
    "coco_long_attention": "evaluate {runs}/coco_long --masks attention",
    "coco_long_mlp": "evaluate {runs}/coco_few_vits16 --masks decoder",
    "coco_plain": f"evaluate {{runs}}/coco {PLAIN}",
    "coco_no_zoom": "evaluate {runs}/coco --zoom 1",
    "coco_no_smooth": "evaluate {runs}/coco --smooth 0",
    "coco_no_extra": "evaluate {runs}/coco --extra_iterations 0",
    **{f"coco_slots{k}": f"evaluate {{runs}}/coco --slots {k}" for k in (4, 11)},
    "coco_boxes": "evaluate {runs}/coco --task localization --zoom 1",
}


def still_and_moving(run: Path) -> dict[str, float]:
    """The mean best IoU of the objects that stand still, and of those that move."""
    model, settings = checkpoint.load_model(run)
    best: dict[str, list[float]] = {"still": [], "moving": []}
    for clip in prepare.clips(cli.fill(prepare.Source, settings), "val", model):
        truth, moving = (np.load(clip.files["video"].with_name(name)) for name in ("segment.npy", "moving.npy"))
        pred = torch.stack([inference.harden(out["masks"], (64, 64)) for out in inference.run(model, clip)])
        ious = metrics.iou(metrics.overlaps(pred, truth)).max(1)
        for i in np.unique(truth[truth > 0]):
            best["moving" if i in moving else "still"].append(ious[i])
    return {name: round(100 * float(np.mean(ious)), 2) for name, ious in best.items()}


def knock_out_slots(run: Path, to: Path) -> None:
    """A copy of a common_fate run with all weights drawn anew, but for the foreground's."""
    saved = checkpoint.load(run)
    torch.manual_seed(1)
    fresh = checkpoint.weights(checkpoint.build(saved["settings"]))
    foreground = {name: x for name, x in saved["weights"].items() if name.startswith("foreground.")}
    checkpoint.save(to, saved | {"weights": fresh | foreground})


def coco_photos(args: argparse.Namespace) -> Path:
    """A folder with just the training photos of the COCO subset, for --photos."""
    folder = Path(args.runs) / "photos"
    if not folder.exists():
        source = prepare.Source("coco", args.coco, cache_dir=args.cache_dir, subset="coco")
        with cache.atomic(folder) as draft:
            draft.mkdir()
            for photo in source.chosen("train", None) or []:
                shutil.copy(photo, draft)
    return folder


def command(name: str, args: argparse.Namespace) -> tuple[str, list[str]]:
    """A row's script and flags. If it scores another row's run, that one is trained first."""
    runs = Path(args.runs)
    for earlier in re.findall(r"{runs}/(\w+)", ROWS[name].replace("_random.pt", "")):
        if not (runs / earlier / "metrics.json").exists():
            measure(earlier, args)
    if name == "video_several_random":
        knock_out_slots(runs / "video", runs / "video_random.pt")
    photos = coco_photos(args) if "{photos}" in ROWS[name] else None
    script, *flags = (word.format(runs=runs, photos=photos) for word in ROWS[name].split())
    for data, folder in {"coco": args.coco, "davis": args.davis}.items():
        if folder and f"--subset {data}" in ROWS[name]:
            flags += ["--data_dir", folder]
    return script, flags


def measure(name: str, args: argparse.Namespace) -> None:
    script, flags = command(name, args)
    out = Path(args.runs) / name
    resumed = script == "train" and (out / "checkpoint.pt").exists()
    if script == "train":
        flags = ["--resume", str(out)] if resumed else [*flags, "--out", str(out)]
    else:
        out.mkdir(parents=True, exist_ok=True)
        flags += ["--json", str(out / "metrics.json")]
    start = time.perf_counter()
    if subprocess.run([sys.executable, str(ROOT / f"{script}.py"), *flags, "--cache_dir", args.cache_dir]).returncode:
        sys.exit(f"row {name} has no figures")
    seconds = None if resumed else round(time.perf_counter() - start)

    scores = json.loads((out / "metrics.json").read_text())
    if script == "evaluate":
        (scores,) = scores.values()
    else:  # the last twentieth of the log, since one step's loss is noisy
        log = checkpoint.load(out)["log"][-5:]
        losses = [key for key in log[0] if key.startswith("loss")]
        scores["last"] = {key: round(float(np.mean([row[key] for row in log])), 4) for key in losses}
    if name.partition("@")[0] in ("shapes", "shapes_none"):
        scores |= still_and_moving(out)

    if (file := RAW / f"{name}.json").exists():
        ours = json.loads(file.read_text())["scores"]
        for key in [key for key in scores if key in ours and isinstance(scores[key], float)]:
            print(f"{name} {key}: {scores[key]}, ours {ours[key]}")
    else:
        hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else args.hardware
        facts = {"command": ROWS[name], "seconds": seconds, "hardware": hardware, "threads": torch.get_num_threads()}
        RAW.mkdir(exist_ok=True)
        file.write_text(json.dumps(facts | {"scores": scores}, indent=1) + "\n")


def cell(row: str, path: str) -> str:
    """One figure of a row; over several seeds, their mean and standard deviation."""
    if path == "-":  # a cell to leave empty
        return ""
    values = []
    for file in [*RAW.glob(f"{row}.json"), *RAW.glob(f"{row}@*.json")]:
        facts = json.loads(file.read_text())
        value = facts["scores"] | {"minutes": facts["seconds"] and facts["seconds"] / 60}
        for key in path.split("."):
            value = value[key]
        values.append(value)
    if values and isinstance(values[0], int):  # a count
        return f"{values[0]:,}"
    digits = 2 if path.startswith(("drawing.error", "drawing.worst", "last.")) else 1  # these are not percent
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(set(values)) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}" if values else "not run"


def write_tables() -> None:
    """A table row that ends in <!-- ROW a b --> has its last cells set to that row's figures a and b."""

    def refill(match: re.Match[str]) -> str:
        row, *paths = match[2].split()
        kept = match[1].rsplit("|", len(paths))[0]
        return f"{kept}| {' | '.join(cell(row, path) for path in paths)} <!-- {match[2]} --> |"

    page = ROOT / "docs" / "results.md"
    text = re.sub(r"^(\|.*)<!-- (.*) --> \|$", refill, page.read_text("utf-8"), flags=re.MULTILINE)
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--runs", default=os.path.join("runs", "results"), help="where the run folders go")
    parser.add_argument("--tables_only", action="store_true", help="only copy the kept figures into the page")
    parser.add_argument("--cache_dir", default=prepare.Source.cache_dir, help="as for train.py")
    parser.add_argument("--hardware", default=platform.machine(), help="the CPU's name, for the record")
    parser.add_argument("--coco", metavar="DIR", help="where COCO is, or is to go; default: in the cache")
    parser.add_argument("--davis", metavar="DIR", help="the same for DAVIS")
    args = parser.parse_args()
    if unknown := set(args.rows) - ROWS.keys():
        parser.error(f"there is no row {unknown.pop()}")
    unmeasured = [row for row in ROWS if not (RAW / f"{row}.json").exists()]
    for row in [] if args.tables_only else args.rows or unmeasured:
        measure(row, args)
    write_tables()
