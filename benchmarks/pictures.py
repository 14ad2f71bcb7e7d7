"""Remake the pictures in docs/images, from the runs of results.py.

    python benchmarks/pictures.py runs/results ASTRONAUT COFFEE CHELSEA
    python benchmarks/pictures.py runs/results              only those of the built-in clips

The photos are `astronaut` (NASA, public domain), `coffee` (Rachel Michetti, CC0) and `chelsea` (Stefan van der
Walt, CC0), from scikit-image's `data` folder, and Matplotlib's of Grace Hopper (US Navy, public domain).
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from PIL import Image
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
from nanoslots.lab.explain import main_directions, sheet
from nanoslots.media import frames, imaging
from nanoslots.prediction import inference, writer
from nanoslots.training import pictures

SIZE = 160, 160


def slots(run: Path, clip: data.Clip, t: int = 0) -> np.ndarray:
    """A run's slots over frame t."""
    model, _ = checkpoint.load_model(run)
    clip = data.Clip(clip.files, range(t + 1) if model.temporal else range(t, t + 1))
    *_, out = inference.run_clip(model, clip)
    return visualize.overlay(frame(clip, t), metrics.to_ids(out["masks"], SIZE))


def frame(clip: data.Clip, t: int = 0) -> np.ndarray:
    return visualize.pixels(clip.read("video", SIZE, [t])[0])


@torch.no_grad()
def features(run: Path, clip: data.Clip) -> np.ndarray:
    """The three main directions of a photo's features, as red, green and blue."""
    model, _ = checkpoint.load_model(run)
    x = model.encode(clip.read("video", inference.input_size(model))[None])[0, 0]
    return imaging.resized(main_directions(x)(x), SIZE)


def save(name: str, rows: list[dict[str, np.ndarray]]) -> None:
    Image.fromarray(np.vstack([visualize.titled(row) for row in rows])).save(IMAGES / name, quality=88)


def animate(name: str, film: Iterator[tuple[np.ndarray, ...]]) -> None:
    """Pillow's own choice of colours is slower than `write_gif`'s, and keeps soft shades smooth."""
    first, *rest = (Image.fromarray(np.vstack(rows)) for rows in film)
    first.save(IMAGES / name, save_all=True, append_images=rest, duration=200, loop=0)


def large(picture: np.ndarray) -> np.ndarray:
    return imaging.resized(picture, SIZE)


def rounds() -> None:
    """Lesson 1: slot attention with nothing learned, on each pixel's colour and coordinates."""
    rgb = toy.make_shapes(10**6)["rgb"][0]
    values = torch.cat([torch.from_numpy(rgb).flatten(0, 1) / 255, 0.1 * motok.coordinates(64, 64)], dim=1)[None]
    centres = values.mean(1, keepdim=True) + 0.1 * torch.randn(1, 6, 5, generator=torch.Generator().manual_seed(0))
    row = {"input": large(rgb)}
    for number in range(1, 6):
        masks, centres = motok.compete(-100 * torch.cdist(centres, values).square(), values)
        row[f"round {number}"] = PALETTE[1 + metrics.to_ids(masks.view(6, 64, 64), SIZE)]
    save("rounds.png", [row])


def flow() -> None:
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


def scores() -> None:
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


def toy_runs(runs: Path) -> None:
    """Lessons 2, 4 and 5, on the first three validation clips, which are not picked for their looks."""
    model, _ = checkpoint.load_model(runs / "motok_toy")
    clips = prepare.clips(prepare.Source(val_samples=3), "val", model)
    figures = {
        "texture.jpg": {"slots from pixels": "toy_pixels"},
        "toy_models.jpg": {"MoTok without motion": "none_full", "MoTok": "motok_toy"},
        "no_motion.jpg": {"pixels as the target": "none_full_rgb", "tokens as the target": "none_full"},
    }
    for name, columns in figures.items():
        rows = []
        for clip in clips:
            masks = {title: slots(runs / run, clip, 6) for title, run in columns.items()}
            rows.append({"input": frame(clip, 6)} | masks)
        save(name, rows)

    titles = "input", "the true tokens", "those tokens, decoded", "what the slots draw"
    panels = [pictures.panels(model, clip, 6, list(inference.run_clip(model, clip))[6]) for clip in clips[:2]]
    save("tokens.png", [{title: row[title] for title in titles} for row in panels])


def targets() -> None:
    """Lesson 5: each seed's scores, from results.json."""
    rows = json.loads((ROOT / "benchmarks" / "results.json").read_text())
    names = {"Nothing": "few_nothing", "Tokens that the slots cannot move": "few_plain", "Pixels": "few_rgb"}
    names["Tokens, as in MoTok"] = "few"
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (score, title) in zip(panels, {"fg_ari": "FG-ARI", "mbo": "mBO"}.items(), strict=True):
        for target, name in names.items():
            axes.plot([rows[name + seed]["scores"][score] for seed in ("", "@1", "@2")], [target] * 3, "o", alpha=0.7)
        axes.axvline(rows["few"]["scores"]["block_pattern"][score], color="grey", linestyle=":")
        axes.set(xlabel=f"{title} (dotted: a fixed grid)", xlim=(0, 70), ylim=(-0.5, 3.5))
    panels[0].set_ylabel("The slots reconstruct")
    figure.savefig(IMAGES / "targets.png")


def wild() -> None:
    """checkpoints/motok.pt on the first validation clips of scenes_track."""
    run = ROOT / "checkpoints" / "motok.pt"
    clips = prepare.clips(prepare.Source("scenes_track", val_samples=6), "val", checkpoint.load_model(run)[0])
    inputs = {f"clip {n}, frame 12": frame(clip, 12) for n, clip in enumerate(clips)}
    save("wild.jpg", [inputs, {f"its masks, clip {n}": slots(run, clip, 12) for n, clip in enumerate(clips)}])


def features_or_motion(runs: Path) -> None:
    """Both papers' models on the first validation clips of `scenes`, which are not picked for their looks."""
    rows = []
    for folder in rendered.cached("scenes", "val", 4, prepare.Source().cache):
        clip = data.npy_clip(folder, {"truth": "segment"}, optional=[])
        truth = clip.read("truth", SIZE, [6])[0].numpy()
        row = {"input": frame(clip, 6), "truth": visualize.overlay(frame(clip, 6), truth, background=True)}
        row["DINOSAUR"] = slots(runs / "dinosaur_scenes", clip, 6)
        row["MoTok"] = slots(runs / "motok_scenes", clip, 6)
        rows.append(row)
    save("features_or_motion.jpg", rows)


def shapes(runs: Path) -> None:
    """MoTok on the first validation clips of `shapes`, which are not picked for their looks."""
    model, _ = checkpoint.load_model(ROOT / "checkpoints" / "shapes.pt")
    clips = prepare.clips(prepare.Source("shapes", val_samples=2), "val", model)
    visualize.curves(checkpoint.load(runs / "motok_shapes")["log"], IMAGES)
    predict.find(toy.make_shapes(10**6 + 2)["rgb"], "checkpoints/shapes.pt").explain(3).save(IMAGES / "explained.png")
    experiments.edits(model).save(IMAGES / "edits.png")
    experiments.occlusion(model).save(IMAGES / "occlusion.png")

    def panels(clip: data.Clip) -> Iterator[np.ndarray]:
        outs = list(inference.run_clip(model, clip))
        areas = torch.stack([out["masks"] for out in outs]).sum((0, 2, 3))
        largest = int(areas.argsort()[-2])  # after the background
        for t, out in enumerate(outs):
            masks = visualize.overlay(frame(clip, t), metrics.to_ids(out["masks"], SIZE))
            row = {"a clip, with no labels": frame(clip, t), "each slot's mask": masks}
            for title, without in {"what the slots draw": None, "with one slot left out": largest}.items():
                row[title] = imaging.resized(visualize.pixels(inference.drawing(model, out, without)), SIZE)
            yield visualize.titled(row)

    animate("slots.gif", zip(*map(panels, clips), strict=True))


def forming(runs: Path) -> None:
    film = frames.read(runs / "shapes_pixels" / "forming.gif")
    animate("forming.gif", ((picture[:, : 3 * (visualize.TILE + 2)],) for picture in film))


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


def real_photos(runs: Path, photos: list[data.Clip]) -> None:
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
    for picture in rounds, flow, scores, targets, wild:
        picture()
    for of_runs in shapes, forming, toy_runs, features_or_motion:
        of_runs(Path(sys.argv[1]))
    if sys.argv[3:]:
        crossing(Path(sys.argv[2]), Path(sys.argv[3]))
        real_photos(Path(sys.argv[1]), [data.Clip({"video": Path(path)}) for path in sys.argv[2:]])
