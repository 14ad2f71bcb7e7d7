"""Remake the pictures in docs/images, from the runs of results.py.

    python benchmarks/pictures.py runs/results ASTRONAUT COFFEE CHELSEA
    python benchmarks/pictures.py runs/results              only those of `shapes` and of the rivals

The photos are `astronaut` (NASA, public domain), `coffee` (Rachel Michetti, CC0) and `chelsea` (Stefan van der
Walt, CC0), from scikit-image's `data` folder, and Matplotlib's of Grace Hopper (US Navy, public domain).
"""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
IMAGES = ROOT / "docs" / "images"
sys.path.insert(0, str(ROOT))

import data
import predict
from nanoslots import checkpoint, prepare, toy, visualize
from nanoslots.lab import experiments
from nanoslots.lab.explain import main_directions
from nanoslots.media import frames, imaging
from nanoslots.prediction import inference, writer
from nanoslots.training import pictures

SIZE = 160, 160


def slots(run: Path, clip: data.Clip, t: int = 0, **changes: Any) -> np.ndarray:
    """A run's slots over frame t."""
    model, _ = checkpoint.load_model(run, **changes)
    clip = data.Clip(clip.files, range(t + 1) if model.temporal else range(t, t + 1))
    *_, out = inference.run_clip(model, clip)
    return visualize.overlay(frame(clip, t), inference.to_ids(out["masks"], SIZE).numpy())


def frame(clip: data.Clip, t: int = 0) -> np.ndarray:
    return visualize.pixels(data.read(clip, "video", SIZE, [t])[0])


@torch.no_grad()
def features(run: Path, clip: data.Clip) -> np.ndarray:
    """The three main directions of a photo's features, as red, green and blue."""
    model, _ = checkpoint.load_model(run)
    x = model.encode(data.read(clip, "video", inference.input_size(model))[None])[0, 0]
    return imaging.resized(main_directions(x)(x), SIZE)


def save(name: str, rows: list[dict[str, np.ndarray]]) -> None:
    Image.fromarray(np.vstack([visualize.titled(row) for row in rows])).save(IMAGES / name, quality=88)


def animate(name: str, film: Iterator[tuple[np.ndarray, ...]]) -> None:
    """Pillow's own choice of colours is slower than `write_gif`'s, and keeps soft shades smooth."""
    first, *rest = (Image.fromarray(np.vstack(rows)) for rows in film)
    first.save(IMAGES / name, save_all=True, append_images=rest, duration=200, loop=0)


def rivals(runs: Path) -> None:
    """All models on one frame of each of the first two `shapes` clips."""
    first = {"MoTok": "shapes_colour", "STEVE-m": "vs_steve_m", "common_fate": "vs_fate", "SAVi": "vs_savi"}
    first |= {"SAVi++": "vs_savi_depth"}
    rest = {"STEVE": "vs_steve", "Slot Attention": "shapes_pixels", "SLATE": "vs_slate", "DINOSAUR": "vs_dinosaur"}
    rest |= {"ResNet-50": "vs_resnet50", "ResNet-34": "vs_resnet34"}
    model, _ = checkpoint.load_model(runs / "shapes")
    clips = prepare.clips(prepare.Source("shapes", val_samples=2), "val", model)
    above = [{"input": frame(c, 4)} | {k: slots(runs / v, c, 4, refine=0) for k, v in first.items()} for c in clips]
    below = [{k: slots(runs / v, c, 4) for k, v in rest.items()} for c in clips]
    save("rivals.jpg", above + below)


def shapes(runs: Path) -> None:
    """MoTok on the first validation clips of `shapes`, which are not picked for their looks."""
    model, _ = checkpoint.load_model(ROOT / "checkpoints" / "shapes.pt")
    clips = prepare.clips(prepare.Source("shapes", val_samples=2), "val", model)
    rows = zip(*(map(visualize.titled, pictures.panels(model, clip)) for clip in clips), strict=True)
    animate("motok.gif", rows)
    shutil.copy(runs / "shapes" / "curves.png", IMAGES)
    film = frames.read(runs / "shapes_pixels" / "forming.gif")
    animate("forming.gif", ((picture[:, : 3 * (visualize.TILE + 2)],) for picture in film))
    predict.find(toy.make_shapes(10**6 + 2)["rgb"], "checkpoints/shapes.pt").explain(3).save(IMAGES / "explained.png")
    experiments.edits(model).save(IMAGES / "edits.png")
    experiments.occlusion(model).save(IMAGES / "occlusion.png")

    def panels(clip: data.Clip) -> Iterator[np.ndarray]:
        outs = list(inference.run_clip(model, clip))
        areas = torch.stack([out["masks"] for out in outs]).sum((0, 2, 3))
        largest = int(areas.argsort()[-2])  # after the ground
        for t, out in enumerate(outs):
            masks = visualize.overlay(frame(clip, t), inference.to_ids(out["masks"], SIZE).numpy())
            row = {"a clip, with no labels": frame(clip, t), "each slot's mask": masks}
            for title, without in {"what the slots draw": None, "with one slot left out": largest}.items():
                row[title] = imaging.resized(visualize.pixels(inference.drawing(model, out, without)), SIZE)
            yield visualize.titled(row)

    animate("slots.gif", zip(*map(panels, clips), strict=True))


def crossing(astronaut: Path, coffee: Path) -> None:
    """A made-up clip, in which things from three photos slide into each other, and what video.pt makes of it."""
    things = []
    for path, height in (get_sample_data("grace_hopper.jpg", asfileobj=False), 170), (astronaut, 180), (coffee, 105):
        rgb = imaging.read_photo(Path(path))
        inside = predict.find(rgb, "checkpoints/video.pt", photo_bias=0).ids[0] > 0
        thing = Image.fromarray(np.dstack([rgb, inside * np.uint8(255)]))
        things.append(thing.resize((height * thing.width // thing.height, height)))
    sky = np.linspace([110, 150, 210], [215, 225, 235], 240).astype(np.uint8)[:, None].repeat(424, axis=1)

    clip = []
    for share in np.linspace(0, 1, 31):
        canvas = Image.fromarray(sky)
        for thing, x in zip(things, (95 + 50 * share, 270 - 50 * share, -45 + 85 * share), strict=True):
            canvas.paste(thing, (round(x), 240 - thing.height), thing)
        clip.append(np.array(canvas))
    found = predict.find(np.stack(clip))
    drawn = (writer.draw(rgb, ids, 640, background=True) for rgb, ids in zip(clip, found.ids, strict=True))
    visualize.write_gif(IMAGES / "video.gif", map(np.hstack, zip(clip, drawn, strict=True)), rate=8)
    predict.find(astronaut).explain().save(IMAGES / "explained_photo.jpg", quality=88)


def tutorial(runs: Path, photos: list[data.Clip]) -> None:
    model, _ = checkpoint.load_model(runs / "toy")
    clips = prepare.clips(prepare.Source(val_samples=3), "val", model)  # the first three, not the best
    Image.open(runs / "toy" / "motion.png").crop((0, 0, 640, 320)).save(IMAGES / "motion.jpg", quality=88)

    models = {"pixels (lesson zero)": "toy_pixels", "MoTok, no motion": "toy_none", "MoTok": "toy"}
    rows = [{"input": frame(c, 6)} | {k: slots(runs / v, c, 6) for k, v in models.items()} for c in clips]
    save("toy_models.jpg", rows)

    rows = []
    for photo in photos:
        row = {"input": frame(photo), "slots from pixels": slots(runs / "coco_pixels", photo)}
        row["the ViT's features"] = features(runs / "coco", photo)
        row["slots from features"] = slots(runs / "coco", photo)
        rows.append(row)
    save("photos.jpg", rows)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    shapes(Path(sys.argv[1]))
    rivals(Path(sys.argv[1]))
    if sys.argv[3:]:
        crossing(Path(sys.argv[2]), Path(sys.argv[3]))
        tutorial(Path(sys.argv[1]), [data.Clip({"video": Path(path)}) for path in sys.argv[2:]])
