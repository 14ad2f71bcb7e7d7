"""Measure the rows of docs/results.md. Stop it at any time: it goes on where it was.

    python benchmarks/results.py motok_toy dinosaur     measure these, and print their figures beside ours
    python benchmarks/results.py                        every row that has no figures yet
    python benchmarks/results.py --tables_only

A row is a line of benchmarks/results.json, with its command and our figures; ROW@1 is its second seed. To add one,
write a line with only its "command". COCO and DAVIS download themselves. A row with {given} in its command needs
clips that are not a part of this project, in a folder of that name under --given.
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
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

ROOT = Path(__file__).resolve().parent.parent
RAW = ROOT / "benchmarks" / "results.json"
PAGES = ROOT / "README.md", ROOT / "docs" / "results.md"
sys.path.insert(0, str(ROOT))

import data
import metrics
from nanoslots import checkpoint, cli, prepare
from nanoslots.datasets import coco_voc
from nanoslots.prediction import inference

ROWS = json.loads(RAW.read_text())
SIDE_BY_SIDE = "motok_scenes", "dinosaur_scenes", "motok_stand_in", "dinosaur_stand_in"


def on_frames(run: Path) -> dict[str, float]:
    """Scores on two frames of each clip, so that a video model and an image model are scored alike.

    "still" and "moving" are the mean best IoU of the objects that stand still in that frame, and of those that move.
    """
    model, settings = checkpoint.load_model(run)
    scores = defaultdict(list)
    for clip in prepare.clips(cli.fill(prepare.Source, settings), "val", model):
        truths, moving = (np.load(clip.files["video"].with_name(name)) for name in ("segment.npy", "moving.npy"))
        outs = list(inference.run_clip(model, clip)) if model.temporal else []  # it sees the earlier frames too
        for photo in data.as_photos([clip], 2):
            (t,) = photo.frames
            out = outs[t] if outs else next(inference.run_clip(model, photo))
            truth = truths[t].squeeze()
            pred = metrics.to_ids(out["masks"], truth.shape)
            scores["fg_ari"].append(metrics.fg_ari(pred, truth))
            scores["mbo"].append(metrics.mbo(pred, truth))
            ious = metrics.iou(metrics.overlaps(pred, truth)).max(1)
            for i in np.unique(truth[truth > 0]):
                scores["moving" if i in moving[t] else "still"].append(ious[i])
    return metrics.percent(scores)


def still_and_moving(run: Path) -> dict[str, float]:
    """The mean best IoU over whole clips, of the objects that stand still, and of those that move."""
    model, settings = checkpoint.load_model(run)
    best: dict[str, list[float]] = {"still": [], "moving": []}
    for clip in prepare.clips(cli.fill(prepare.Source, settings), "val", model):
        truth, moving = (np.load(clip.files["video"].with_name(name)) for name in ("segment.npy", "moving.npy"))
        pred = np.stack([metrics.to_ids(out["masks"], (64, 64)) for out in inference.run_clip(model, clip)])
        ious = metrics.iou(metrics.overlaps(pred, truth)).max(1)
        for i in np.unique(truth[truth > 0]):
            best["moving" if i in moving else "still"].append(ious[i])
    return metrics.percent(best)


def coco_photos(args: argparse.Namespace) -> Path:
    """A folder with just the training photos of the COCO subset, for --photos."""
    folder = Path(args.runs) / "photos"
    if not folder.exists():
        source = prepare.Source("coco", args.coco, cache_dir=args.cache_dir, subset="coco")
        with data.atomic(folder) as draft:
            draft.mkdir()
            for photo in coco_voc.coco_subset(source, "train", None):
                shutil.copy(photo, draft)
    return folder


def command(name: str, args: argparse.Namespace) -> tuple[str, list[str]]:
    """A row's script and flags. If it scores another row's run, that one is trained first."""
    runs, line = Path(args.runs), ROWS[name]["command"]
    for earlier in re.findall(r"{runs}/([\w@]+)", line):
        if not (runs / earlier / "metrics.json").exists():
            measure(earlier, args)
    photos = coco_photos(args) if "{photos}" in line else None
    if "{given}" in line and not args.given:
        sys.exit(f"row {name} needs --given: {line}")
    script, *flags = (word.format(runs=runs, photos=photos, given=args.given) for word in line.split())
    for kind, folder in {"coco": args.coco, "davis": args.davis}.items():
        if folder and f"--subset {kind}" in line:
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
        flags += ["--overwrite", "--json", str(out / "metrics.json")]
    start = time.perf_counter()
    if subprocess.run([sys.executable, str(ROOT / f"{script}.py"), *flags, "--cache_dir", args.cache_dir]).returncode:
        sys.exit(f"row {name} has no figures")
    seconds = None if resumed else round(time.perf_counter() - start)

    scores = json.loads((out / "metrics.json").read_text())
    if script == "evaluate":
        (scores,) = scores.values()
    else:  # the last twentieth of the log, since one step's loss is noisy
        log = checkpoint.load(out)["log"][-5:]
        losses = [key for key in log[0] if key.startswith(("loss", "tokens_in_use"))]
        scores["last"] = {key: round(float(np.mean([row[key] for row in log])), 4) for key in losses}
    if name.partition("@")[0] == "motok_toy":
        scores |= still_and_moving(out)
    if name.partition("@")[0] in SIDE_BY_SIDE:
        scores["frames"] = on_frames(out)

    if "scores" in ROWS[name] and not args.replace:
        ours = ROWS[name]["scores"]
        for key in [key for key in scores if key in ours and isinstance(scores[key], float)]:
            print(f"{name} {key}: {scores[key]}, ours {ours[key]}")
    else:
        hardware = torch.cuda.get_device_name() if torch.cuda.is_available() else args.hardware
        facts = {"command": ROWS[name]["command"], "seconds": seconds, "hardware": hardware}
        facts["threads"] = torch.get_num_threads()
        ROWS.update(json.loads(RAW.read_text()) | {name: facts | {"scores": scores}})  # another may be measuring too
        lines = [f"{json.dumps(row)}: {json.dumps(ROWS[row])}" for row in sorted(ROWS)]
        RAW.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def cell(row: str, path: str) -> str:
    """One figure of a row; over several seeds, their mean and standard deviation."""
    if path == "-":  # a cell to leave empty
        return ""
    values = []
    for name, facts in ROWS.items():
        if name.partition("@")[0] != row or "scores" not in facts:
            continue
        value = facts["scores"] | {"minutes": facts["seconds"] and facts["seconds"] / 60}
        for key in path.split("."):
            value = value[key]
        values.append(value)
    if values and isinstance(values[0], int):  # a count
        return f"{values[0]:,}"
    digits = 2 if path.startswith(("drawing.", "last.loss")) else 1  # these are not percent
    spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(set(values)) > 1 else ""
    return f"{np.mean(values):.{digits}f}{spread}" if values else "not run"


def filled(text: str) -> str:
    """A table row that ends in <!-- ROW a b --> has its last cells set to that row's figures a and b."""

    def refill(match: re.Match[str]) -> str:
        row, *paths = match[2].split()
        kept = match[1].rsplit("|", len(paths))[0]
        return f"{kept}| {' | '.join(cell(row, path) for path in paths)} <!-- {match[2]} --> |"

    return re.sub(r"^(\|.*)<!-- (.*) --> \|$", refill, text, flags=re.MULTILINE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--runs", default=os.path.join("runs", "results"), help="where the run folders go")
    parser.add_argument("--tables_only", action="store_true", help="only copy the kept figures into the pages")
    parser.add_argument("--replace", action="store_true", help="keep the new figures in place of ours")
    parser.add_argument("--cache_dir", default=prepare.Source.cache_dir, help="as for train.py")
    parser.add_argument("--hardware", default=platform.machine(), help="the CPU's name, for the record")
    parser.add_argument("--coco", metavar="DIR", help="where COCO is, or is to go; default: in the cache")
    parser.add_argument("--davis", metavar="DIR", help="the same for DAVIS")
    parser.add_argument("--given", metavar="DIR", help="the folder that holds kubric/, movi_real/, stand_in/ and voc/")
    args = parser.parse_args()
    for row in set(args.rows) - ROWS.keys():
        parser.error(f"there is no row {row}")
    unmeasured = [row for row in ROWS if "scores" not in ROWS[row]]
    if not args.tables_only:
        for row in args.rows or unmeasured:
            measure(row, args)
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
