"""Measure the rows of docs/results.md. Stop it at any time: it goes on where it was.

    python benchmarks/results.py shapes_short shapes_none     measure these, and print their figures beside ours
    python benchmarks/results.py --coco DIR --voc DIR ...     every row that has no figures yet, and whose data is given
    python benchmarks/results.py --tables_only

Our figures are kept in benchmarks/raw/ROW.json. To replace them, delete that file and the row's run folder.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
RAW = ROOT / "benchmarks" / "raw"
sys.path.insert(0, str(ROOT))

import checkpoint
import cli
import inference
import metrics
import optimize
import prepare
import train
from benchmarks.speed import alone, peak_gb

COCO = "train --model dinosaur --data coco --data_dir {coco} --refine 0"
PLAIN = "--zoom 1 --smooth 0 --extra_iterations 0"  # masks as the paper takes them
SMALL = "--height 112 --width 112 --zoom 2 --eval_every 2400"  # trains on a quarter as many patches
TRANSFORMER = f"{COCO} {PLAIN} {SMALL} --decoder transformer --layers 1 --optimizer adam --masks decoder"
FEW = f"{COCO} {PLAIN} --eval_every 2400 --train_samples 1000"
UNTRAINED = "--steps 1 --lr 1e-9"
SCENES = "train --data movi_e --data_dir {scenes_e} --preset quick --eval_every 9999"
VIDEO = "train --model common_fate --data davis --data_dir {davis16} --photos {coco}/train2017 --eval_every 9999"
SHAPES = "train --data shapes"
SHORT = f"{SHAPES} --steps 400 --val_samples 32 --eval_every 9999"
STILL = f"{SHORT} --motion none"
BRIEF = f"{SCENES} --steps 300"
PURITY = "train --data scenes --token_weight 1 --steps 400 --eval_every 9999"
# The paper's recipe, with its Adam and its weights, at the size of `quick`.
PAPER = (
    f"{SHAPES} --preset paper --slots 8 --channels 16 --blocks 1 --memory 32 --dim 48 --token_dim 16 "
    "--height 64 --width 64 --frames 2 --batch_size 8 --warmup 200 --steps 3500"
)
HEADLINES = {  # these have three seeds
    "shapes": SHAPES,
    "coco": COCO,
    "scenes": SCENES,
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
    "context": "--context 0",
    "clusters": "--cluster_weight 0",
    "dice": "--dice 0",
    "muon": "--optimizer adam",
    "decay": "--weight_decay 0",
    "flip": "--no-flip",
    "guide": "--no-guide",
    "singles": "--frames 2 --batch_size 4 --redraw_clips 2 --no-forget",
}
# The comparison. Each of these rows trains for as many steps as fit in the budget on this machine.
BUDGET = 180  # seconds
NO_DRAWING = "--no-colour --commitment 1 --no-guide --no-head_start --token_weight 1 --token_dim 16 --redraw_clips 0"
VIDEO_MODELS = {
    "motok": f"motok {NO_DRAWING}",
    "motok_none": f"motok {NO_DRAWING} --motion none",
    "fate": "common_fate --train_samples 64",
    "savi": "savi",
    "savi_depth": "savi --space flow_depth --frames 2",
    "steve": "steve",
    "steve_m": "steve --motion parallax",
    "steve_p": "steve --decoder perceiver",
}
IMAGE_MODELS = {
    "pixels": "slot_attention",
    "slate": "slate",
    "dinosaur": f"dinosaur {PLAIN} --refine 0",
    "resnet50": "dinosaur_resnet",
    "resnet34": "dinosaur_resnet --scratch --encoder dinov2_small --stride 4 --batch_size 8",
}
HIDDEN = "--decoder transformer --layers 1 --heads 1 --narrow 128 --hide 0.75 --target_scale 0.5 --batch_size 8"
ONCE = "--preset quick --eval_every 99999"
ON_SCENES = f"train --data movi_e --data_dir {{scenes_e}} --protocol clips {ONCE}"
ON_COCO = f"train --data coco --data_dir {{coco}} {ONCE}"
ON_TOY = f"train --val_samples 4 {ONCE}"  # these are for a picture
RIVALS = {
    **{f"vs_scenes_{name}": f"{ON_SCENES} --model {flags}" for name, flags in VIDEO_MODELS.items()},
    **{f"vs_scenes_{name}": f"{ON_SCENES} --model {flags} --frames 4" for name, flags in IMAGE_MODELS.items()},
    **{f"vs_coco_{name}": f"{ON_COCO} --model {flags}" for name, flags in IMAGE_MODELS.items()},
    "vs_coco_transformer": f"{ON_COCO} --model {IMAGE_MODELS['dinosaur']} {HIDDEN}",
    **{f"vs_toy_{name}": f"{ON_TOY} --model {flags}" for name, flags in (VIDEO_MODELS | IMAGE_MODELS).items()},
}
RIVALS["vs_scenes_pixels"] += " --slots 24"  # as the others have; its own preset has 7
del RIVALS["vs_toy_motok_none"], RIVALS["vs_toy_fate"]
ROWS = {
    **RIVALS,
    **{f"{name}{f'@{n}' * (n > 0)}": f"{line} --seed {n}" for name, line in HEADLINES.items() for n in range(3)},
    "toy": "train",
    "toy_none": f"train {NO_DRAWING} --motion none",  # for a picture
    "shapes_no_refine": "evaluate {runs}/shapes --refine 0",
    **{f"shapes_{name}": f"{SHORT} {flags}" for name, flags in SHAPES_CHANGES.items()},
    "shapes_none": STILL,
    **{f"shapes_{decoder}": f"{STILL} --decoder {decoder}" for decoder in ("linear", "cnn", "transformer")},
    **{f"shapes_{x}": f"{STILL} --space {x}" for x in ("rgb", "flow", "depth", "flow_depth", "vq_flow")},
    **{f"shapes_moving_{decoder}": f"{SHORT} --decoder {decoder}" for decoder in ("linear", "cnn", "transformer")},
    **{f"shapes_moving_{x}": f"{SHORT} --space {x}" for x in ("rgb", "flow", "depth")},
    "paper_small": PAPER,
    "paper_small_literal": f"{PAPER} --no-colour --commitment 1",
    "paper_small_committed": f"{PAPER} --commitment 1",
    "purity": PURITY,
    "purity_plain": f"{PURITY} --token_weight 0",
    **{f"scenes_no_{name}": f"{BRIEF} {flags}" for name, flags in KNOCK_OUTS.items()},
    "scenes_long_no_context": f"{SCENES} --context 0",
    "shapes_no_swap": f"{SHAPES} --no-swap_idle --seed 1",
    "scenes_brief": BRIEF,
    "scenes_no_tidy": "evaluate {runs}/scenes_brief --no-tidy",
    "scenes_no_refine": "evaluate {runs}/scenes_brief --refine 0",
    "footage": "train --data davis --data_dir {davis16} --eval_every 9999",
    "scenes_fate": f"{SCENES} --model common_fate --train_samples 64 --steps 400",
    "video": VIDEO,
    "video_several": "evaluate {runs}/video --data folder --data_dir {davis17}",
    "video_several_random": "evaluate {runs}/video_random.pt --data folder --data_dir {davis17}",
    "video_coco": "evaluate {runs}/video --data coco --data_dir {coco}",
    "coco_refine": "evaluate {runs}/coco --refine 160",
    "shapes_pixels": f"{SHAPES} --model slot_attention --film",
    "toy_pixels": "train --model slot_attention",
    "toy_features": "train --model dinosaur",
    "coco_pixels": "train --model slot_attention --data coco --data_dir {coco}",
    "coco_adam": f"{COCO} --eval_every 2400 --optimizer adam",
    "coco_mlp": f"evaluate {{runs}}/coco {PLAIN} --masks decoder",
    "coco_mlp_untrained": f"{COCO} {PLAIN} --masks decoder {UNTRAINED}",
    "coco_transformer": TRANSFORMER,
    "coco_transformer_attention": "evaluate {runs}/coco_transformer --masks attention",
    "coco_transformer_untrained": f"{TRANSFORMER} {UNTRAINED}",
    "coco_hidden": f"{COCO} {PLAIN} {HIDDEN} --eval_every 2400 --masks decoder",
    "coco_hidden_attention": "evaluate {runs}/coco_hidden --masks attention",
    "coco_untrained": f"{COCO} {UNTRAINED}",
    "coco_few": FEW,
    "coco_few_supervised": f"{FEW} --encoder supervised_vitb16 --supervised_block 0",
    "coco_few_supervised_9": f"{FEW} --encoder supervised_vitb16",
    "coco_plain": f"evaluate {{runs}}/coco {PLAIN}",
    "coco_no_zoom": "evaluate {runs}/coco --zoom 1",
    "coco_no_smooth": "evaluate {runs}/coco --smooth 0",
    "coco_no_extra": "evaluate {runs}/coco --extra_iterations 0",
    **{f"coco_slots{k}": f"evaluate {{runs}}/coco --slots {k}" for k in (4, 11)},
    "coco_boxes": "evaluate {runs}/coco --task localization --zoom 1",
    "stuff": "evaluate {runs}/coco --task segmentation --zoom 1 --data coco_stuff --data_dir {coco_stuff}",
    "voc_classes": "evaluate {runs}/coco --task segmentation --zoom 1 --data voc --data_dir {voc}",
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


def trial(flags: list[str], steps: int = 30) -> dict[str, float]:
    """A row's weights, the time of a step with its loading, and the memory that training takes."""
    settings, _ = train.parse(flags)
    with optimize.Machine(cli.fill(cli.Run, settings), settings["batch_size"]) as machine:
        machine.take(model := train.make_model(settings, None))
        batches = train.make_batches(model, cli.fill(prepare.Source, settings), machine.part_size, 0)
        optimizers, times = optimize.optimizers(model, model.config), [time.perf_counter()]
        for batch in machine.load(batches, 0, steps):
            machine.backward(loss := machine.forward(batch)["loss"])
            torch.nn.utils.clip_grad_norm_(model.parameters(), model.config.clip)
            machine.update(optimizers)
            model.zero_grad()
            loss.item()  # wait for a GPU
            times.append(time.perf_counter())
    weights = sum(p.numel() for p in model.parameters() if p.requires_grad)
    step_ms = 1000 * float(np.median(np.diff(times)))
    return {"thousand_weights": round(weights / 1000), "step_ms": round(step_ms), "peak_gb": round(peak_gb(), 2)}


def measure(name: str, places: dict[str, Any]) -> None:
    script, *flags = (word.format(**places) for word in ROWS[name].split())
    out = Path(places["runs"]) / name
    resumed = script == "train" and (out / "checkpoint.pt").exists()
    costs = {}
    if name == "video_several_random":
        knock_out_slots(out.with_name("video"), out.with_name("video_random.pt"))
    if name in RIVALS:
        trial([*flags, "--cache_dir", places["cache_dir"]], 1)  # fills the caches, which is outside the budget
        costs = alone(trial, [*flags, "--cache_dir", places["cache_dir"]])
        flags += ["--steps", str(10 * round(100 * BUDGET / costs["step_ms"]))]
    if script == "train":
        flags = ["--resume", str(out)] if resumed else [*flags, "--out", str(out)]
    else:
        out.mkdir(parents=True, exist_ok=True)
        flags += ["--json", str(out / "metrics.json")]
    flags += ["--cache_dir", places["cache_dir"]]
    start = time.perf_counter()
    subprocess.run([sys.executable, str(ROOT / f"{script}.py"), *flags], check=True)
    seconds = None if resumed else round(time.perf_counter() - start)
    scores = json.loads((out / "metrics.json").read_text())
    scores = next(iter(scores.values())) if script == "evaluate" and len(scores) == 1 else scores
    if name.partition("@")[0] in ("shapes", "shapes_none"):
        scores |= still_and_moving(out)
    if costs:
        scores |= costs | {"steps": checkpoint.load(out)["step"]}
    RAW.mkdir(exist_ok=True)
    hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else places["hardware"]
    facts = {"command": ROWS[name], "seconds": seconds, "hardware": hardware, "threads": torch.get_num_threads()}
    facts["scores"] = scores
    if (file := RAW / f"{name}.json").exists():
        ours = json.loads(file.read_text())["scores"]
        for key in [key for key in scores if key in ours and isinstance(scores[key], float)]:
            print(f"{name} {key}: {scores[key]}, ours {ours[key]}")
    else:
        file.write_text(json.dumps(facts, indent=1) + "\n")


def cell(row: str, path: str) -> str:
    """One figure of a row; over several seeds, their mean and standard deviation."""
    if path == "-":  # a cell to leave empty
        return ""
    values = []
    for file in [*RAW.glob(f"{row}.json"), *RAW.glob(f"{row}@*.json")]:
        value = json.loads(file.read_text())["scores"]
        for key in path.split("."):
            value = value[key]
        values.append(value)
    if values and isinstance(values[0], int):  # a count
        return f"{values[0]:,}"
    digits = 2 if path in ("drawing.error", "drawing.worst_frame") else 1  # ratios, not percent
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
    for folder in ("scenes_e", "coco", "coco_stuff", "voc", "davis16", "davis17"):
        parser.add_argument(f"--{folder}", default=argparse.SUPPRESS, metavar="DIR")
    args = parser.parse_args()
    for row in [] if args.tables_only else args.rows or ROWS:
        if row not in ROWS:
            parser.error(f"there is no row {row}")
        if (RAW / f"{row}.json").exists() and not args.rows:
            continue
        needs = set(re.findall(r"{(\w+)}", ROWS[row]))
        for earlier in re.findall(
            r"{runs}/(\S+)", ROWS[row].replace("_random.pt", "")
        ):  # a row that rescores a run needs that run's data
            needs |= set(re.findall(r"{(\w+)}", ROWS[earlier]))
        if lacking := needs - set(vars(args)):
            print(f"{row} is left out: it needs --{lacking.pop()}")
        else:
            measure(row, vars(args))
    write_tables()
