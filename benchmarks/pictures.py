"""Remake the pictures in docs/images, from the runs of results.py.

    python benchmarks/pictures.py                        all of them
    python benchmarks/pictures.py tokens photos          only these; the functions below have the names

Most need a run in runs/results, and say which one is missing. The pictures of photos need `pip install scikit-image`.
From its `data` folder come `astronaut` (NASA), `coffee` (Rachel Michetti), `camera` (Lav Varshney)
and `coins` (Brooklyn Museum). Grace Hopper's photo (US Navy) is Matplotlib's. None has a known copyright restriction.
The clips are the first validation clips of their kind, so they are not picked for their looks.
"""

import argparse
import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.colors import hsv_to_rgb
from PIL import Image, ImageOps
from scipy.ndimage import distance_transform_edt

ROOT = Path(__file__).resolve().parent.parent
IMAGES = ROOT / "docs" / "images"
sys.path.insert(0, str(ROOT))

import data
import metrics
import motok
import predict
from metrics import PALETTE
from nanoslots import checkpoint, prepare, toy, visualize
from nanoslots.datasets import rendered
from nanoslots.lab import experiments
from nanoslots.lab.explain import sheet
from nanoslots.media import imaging
from nanoslots.prediction import inference, writer
from nanoslots.scoring.discovery import kmeans
from nanoslots.training import pictures
from train import plain_errors

SIZE = 160, 160
CHECKPOINTS = ROOT / "checkpoints"
PLAIN: dict[str, Any] = {"zoom": 1, "extra_iterations": 0, "smooth": 0, "refine": 0}  # no steps after training


def clips_of(kind: str, count: int) -> list[data.Clip]:
    folders = rendered.cached(kind, "val", count, prepare.Source().cache)
    stems = {"truth": "segment", "flow": "forward_flow", "depth": "depth"}
    return [data.npy_clip(folder, stems, optional=[]) for folder in folders]


def panels_of(run: Path, clip: data.Clip, t: int) -> dict[str, np.ndarray]:
    """All that a run's masks.gif would show of frame t. A video model sees the earlier frames too."""
    model, _ = checkpoint.load_model(run)
    seen = data.Clip(clip.files, range(t + 1) if model.temporal else range(t, t + 1))
    *_, out = inference.run_clip(model, seen)
    return pictures.panels(model, clip, t, out)


def compared(name: str, clips: list[data.Clip], t: int, columns: dict[str, tuple[Path, str]]) -> None:
    """A row for each clip: the input, the truth, and under each title one of a run's panels."""
    rows = []
    for clip in clips:
        row: dict[str, np.ndarray] = {}
        for title, (run, panel) in columns.items():
            panels = panels_of(run, clip, t)
            row |= {"input": panels["input"], "truth": panels["truth"], title: panels[panel]}
        rows.append(row)
    save(name, rows)


MASKS, DRAWING, TOKENS = "the slots' masks", "what the slots draw", "the true tokens"


def frame(clip: data.Clip, t: int = 0) -> np.ndarray:
    return visualize.pixels(clip.read("video", SIZE, [t])[0])


def photo(name: str) -> np.ndarray:
    return imaging.read_photo(Path(str(files("skimage.data") / name)))


def square(name: str) -> np.ndarray:
    return np.array(ImageOps.fit(Image.fromarray(photo(name)), (224, 224)))


def save(name: str, rows: list[dict[str, np.ndarray]]) -> None:
    Image.fromarray(np.vstack([visualize.titled(row) for row in rows])).save(IMAGES / name, quality=88)


def animate(name: str, film: Iterator[tuple[np.ndarray, ...]]) -> None:
    """Pillow's own choice of colours is slower than `write_gif`'s, and keeps soft shades smooth."""
    first, *rest = (Image.fromarray(np.vstack(rows)) for rows in film)
    first.save(IMAGES / name, save_all=True, append_images=rest, duration=200, loop=0)


def large(picture: np.ndarray) -> np.ndarray:
    return imaging.resized(picture, SIZE)


def rounds(_: Path) -> None:
    """Lesson 1: slot attention with nothing learned, on each pixel's colour and coordinates."""
    rgb = toy.make_shapes(10**6)["rgb"][0]
    values = torch.cat([torch.from_numpy(rgb).flatten(0, 1) / 255, 0.1 * motok.coordinates(64, 64)], dim=1)[None]
    centres = values.mean(1, keepdim=True) + 0.1 * torch.randn(1, 6, 5, generator=torch.Generator().manual_seed(0))
    row = {"input": large(rgb)}
    for number in range(1, 6):
        masks, centres = motok.compete(-100 * torch.cdist(centres, values).square(), values)
        row[f"round {number}"] = PALETTE[1 + metrics.to_ids(masks.view(6, 64, 64), SIZE)]
    save("rounds.png", [row])


def flow(_: Path) -> None:
    """Lesson 4: from optical flow to motion segments."""
    rows = []
    for seed in 10**6, 10**6 + 2:
        clip = data.make_clip(seed)
        rgb, arrows = large(clip["rgb"][6]), clip["forward_flow"][6].astype(np.float32)
        direction = np.arctan2(arrows[..., 0], arrows[..., 1]) / (2 * np.pi) % 1
        speed = (data.length(arrows) / 2).clip(max=1)
        colours = hsv_to_rgb(np.dstack([direction, speed, np.ones_like(speed)]))
        row = {"frame": rgb, "optical flow": large((255 * colours).astype(np.uint8))}
        row["motion segments"] = visualize.overlay(rgb, large(data.off_plane_objects(arrows)), background=True)
        row["true objects"] = visualize.overlay(rgb, large(clip["segment"][6, ..., 0]), background=True)
        rows.append(row)
    save("flow.png", rows)


def scores(_: Path) -> None:
    """Lesson 6: three kinds of mistake, and what each score makes of them."""
    clip = toy.make_shapes(10**6)
    rgb, truth = large(clip["rgb"][0]), large(clip["segment"][0, ..., 0])
    _, nearest = distance_transform_edt(truth == 0, return_indices=True)
    blocks = metrics.block_pattern(*SIZE, 8).astype(np.uint8)
    mistakes = {
        "Masks spill over": truth[tuple(nearest)],
        "Objects are joined": truth.clip(max=1),
        "Cut-up background": np.where(truth > 0, truth, blocks + 10),
    }
    row = {"The frame": rgb, "The truth": PALETTE[truth]}
    for name, ids in mistakes.items():
        title = f"{name}\nFG-ARI {metrics.fg_ari(ids, truth):.1f}, mBO {metrics.mbo(ids, truth):.1f}"
        row[title] = PALETTE[ids]
    sheet({"": row}).save(IMAGES / "scores.png")


def pixels(runs: Path) -> None:
    """Lesson 2: the model that reconstructs pixels, on plain shapes and on texture."""
    plain, textured = CHECKPOINTS / "pixels.pt", runs / "toy_pixels"
    compared("pixels.jpg", clips_of("shapes", 2), 0, {MASKS: (plain, MASKS), DRAWING: (plain, DRAWING)})
    compared("texture.jpg", clips_of("toy", 2), 6, {MASKS: (textured, MASKS), DRAWING: (textured, DRAWING)})


def motion(runs: Path) -> None:
    """Lesson 4."""
    columns = {"MoTok": (runs / "motok_toy", MASKS), "MoTok without motion": (runs / "none_tokens", MASKS)}
    compared("toy_models.jpg", clips_of("toy", 3), 6, columns)


def tokens(runs: Path) -> None:
    """Lesson 5, and the paper's Figure 6: the tokens of a plain VQ-VAE beside guided ones."""
    columns = {}
    for title, name in {"plain": "toy_plain", "guided": "toy_strong"}.items():
        columns[f"{title} tokens"] = runs / name, TOKENS
        columns[f"{title} tokens, decoded"] = runs / name, "those tokens, decoded"
    compared("tokens.jpg", clips_of("toy", 3), 6, columns)


def targets(runs: Path) -> None:
    """Table 1: every target's masks and drawing, on one frame."""
    (clip,) = clips_of("scenes", 1)
    rows: list[dict[str, np.ndarray]] = [{}, {}, {}]
    for name in "tokens", "pixels", "flow", "depth":
        panels = panels_of(runs / f"table_{name}", clip, 6)
        rows[0] |= {"input": panels["input"], f"target: {name}": panels.get("their target", panels["input"])}
        if name == "tokens":
            rows[0]["target: tokens"] = panels[TOKENS]
        rows[1] |= {"": np.full_like(panels["input"], 255), f"{name}: the slots draw": panels[DRAWING]}
        rows[2] |= {"truth": panels["truth"], f"{name}: the masks": panels[MASKS]}
    save("targets.jpg", rows)


def no_motion(runs: Path) -> None:
    """Lesson 5: two targets, without the motion loss."""
    columns = {}
    for name in "tokens", "pixels":
        columns[f"{name}: the masks"] = runs / f"none_{name}", MASKS
        columns[f"{name}: the slots draw"] = runs / f"none_{name}", DRAWING
    compared("no_motion.jpg", clips_of("toy", 2), 6, columns)


def drift(_: Path) -> None:
    """Lesson 8: checkpoints/motok.pt through one clip. The last row has the object that is most split between slots."""
    (clip,) = clips_of("scenes_track", 1)
    model = checkpoint.load_model(CHECKPOINTS / "motok.pt")[0]
    ids = np.stack([metrics.to_ids(out["masks"], SIZE) for out in inference.run_clip(model, clip)])
    truth = clip.read("truth", SIZE).numpy()
    areas = metrics.overlaps(ids, truth)[1:]  # (objects, slots)
    split = 1 + (areas.sum(1) - areas.max(1)).argmax()

    rows: list[dict[str, np.ndarray]] = [{}, {}, {}, {}]
    for t in 0, 6, 12, 18, 23:
        rgb = frame(clip, t)
        masks = visualize.overlay(rgb, ids[t])
        rows[0][f"input, frame {t}"] = rgb
        rows[1][f"truth, frame {t}"] = visualize.overlay(rgb, truth[t], background=True)
        rows[2][f"masks, frame {t}"] = masks
        rows[3][f"on one object, frame {t}"] = np.where(truth[t, ..., None] == split, masks, 240)
    save("drift.jpg", rows)


def features_or_motion(runs: Path) -> None:
    """Lesson 8: both papers' models on the same frames."""
    columns = {"DINOSAUR": (runs / "dinosaur_scenes", MASKS), "MoTok": (runs / "motok_scenes", MASKS)}
    compared("features_or_motion.jpg", clips_of("scenes", 4), 6, columns)


def curves(runs: Path) -> None:
    visualize.curves(checkpoint.load(runs / "motok_toy")["log"], IMAGES)


def shapes(runs: Path) -> None:
    """The README and the appendix."""
    model, _ = checkpoint.load_model(ROOT / "checkpoints" / "shapes.pt")
    clips = clips_of("shapes", 2)
    predict.find(toy.make_shapes(10**6 + 2)["rgb"], "checkpoints/shapes.pt").explain(3).save(IMAGES / "explained.png")
    experiments.edits(model).save(IMAGES / "edits.png")
    experiments.occlusion(model).save(IMAGES / "occlusion.png")

    def panels(clip: data.Clip) -> Iterator[np.ndarray]:
        outs = list(inference.run_clip(model, clip))
        areas = torch.stack([out["masks"] for out in outs]).sum((0, 2, 3))
        largest = int(areas.argsort()[-2])  # after the background
        for t, out in enumerate(outs):
            rgb = frame(clip, t)
            masks = visualize.overlay(rgb, metrics.to_ids(out["masks"], SIZE))
            truth = visualize.overlay(rgb, clip.read("truth", SIZE, [t])[0].numpy(), background=True)
            row = {"the input": rgb, "the truth, not for training": truth, "each slot's mask": masks}
            for title, without in {"what the slots draw": None, "with one slot left out": largest}.items():
                row[title] = imaging.resized(visualize.pixels(inference.drawing(model, out, without)), SIZE)
            yield visualize.titled(row)

    animate("slots.gif", zip(*map(panels, clips), strict=True))


def crossing(_: Path) -> None:
    """A made-up clip, in which things from three photos slide into each other, and what video.pt makes of it."""
    things = []
    hopper = imaging.read_photo(Path(get_sample_data("grace_hopper.jpg", asfileobj=False)))
    for rgb, height in (hopper, 170), (photo("astronaut.png"), 180), (photo("coffee.png"), 105):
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


def dinosaurs_masks(rgb: np.ndarray, slots: int = 7) -> np.ndarray:
    return visualize.overlay(rgb, predict.find(rgb, CHECKPOINTS / "dinosaur.pt", slots=slots, **PLAIN).ids[0])


def photos(_: Path) -> None:
    """Lesson 3: what colours and features say about a photo, and the paper's model on it."""
    model, settings = checkpoint.load_model(CHECKPOINTS / "dinosaur.pt", **PLAIN)
    rows = []
    for name in "astronaut.png", "camera.png", "coffee.png":
        rgb = square(name)
        features = model.encode(imaging.as_tensor(rgb, (224, 224))[None, None])[0, 0]
        clusters = kmeans(torch.from_numpy(rgb).flatten(0, 1), settings["slots"]).view(224, 224).numpy()
        row = {"photo": rgb, "pixels, grouped by colour": PALETTE[clusters]}
        row["the ViT's features"] = imaging.resized(visualize.main_directions(features)(features), (224, 224))
        rows.append(row | {"DINOSAUR's masks": dinosaurs_masks(rgb)})
    save("photos.jpg", rows)


def slot_counts(_: Path) -> None:
    """Lesson 8: where DINOSAUR fails."""
    rows = []
    for rgb in square("astronaut.png"), square("coins.png"):
        rows.append({"photo": rgb} | {f"{count} slots": dinosaurs_masks(rgb, count) for count in (3, 7, 20)})
    save("slot_counts.jpg", rows)


if __name__ == "__main__":
    of_the_course = [rounds, pixels, photos, flow, motion, tokens, no_motion, scores, curves]
    of_the_course += [features_or_motion, drift, slot_counts]
    makers = {make.__name__: make for make in [*of_the_course, targets, shapes, crossing]}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(makers)}")
    parser.add_argument("--runs", type=Path, default=Path("runs/results"), help="as for results.py")
    args = parser.parse_args()
    for name in set(args.names) - makers.keys():
        parser.error(f"there is no picture {name}")
    with plain_errors():
        for name in args.names or makers:
            makers[name](args.runs)
