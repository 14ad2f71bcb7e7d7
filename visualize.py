"""Pictures: masks over frames, token maps, and training curves."""

import colorsys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import GifImagePlugin, Image, ImageDraw
from torch import Tensor

import data
import inference
import media
from data import Clip

# Steps of the golden ratio around the colour wheel keep near ids far apart.
PALETTE = np.array(
    [colorsys.hsv_to_rgb(i * 0.618 % 1, 0.9 - i // 3 % 2 * 0.35, 255 - i % 3 * 40) for i in range(256)], np.uint8
)
TILE = 160  # the height of one panel


def overlay(rgb: np.ndarray, ids: np.ndarray, background: bool = False) -> np.ndarray:
    """Each id's colour over the frame, with white outlines. With `background`, id 0 is only dimmed."""
    picture = rgb[..., 1:2] // 2 + PALETTE[ids.astype(np.uint8)] // 2  # on grey, a slot's colour stays its own
    if background:
        picture[ids == 0] = rgb[ids == 0] // 2
    picture[1:][ids[1:] != ids[:-1]] = 255
    picture[:, 1:][ids[:, 1:] != ids[:, :-1]] = 255
    return picture  # type: ignore[no-any-return]


def pixels(x: Tensor, low: float = 0) -> np.ndarray:
    """(channels, H, W) as an RGB frame. Flow and depth have no fixed range, and are stretched."""
    x = x.float().cpu()
    x = (x - low) / (1 - low) if len(x) == 3 and x.max() < 2 else (x - x.min()) / (x.max() - x.min() + 1e-8)
    return (x[[0, 1 % len(x), -1]].clamp(0, 1) * 255).byte().permute(1, 2, 0).numpy()


def titled(panels: dict[str, np.ndarray]) -> np.ndarray:
    images = [
        Image.fromarray(np.pad(panel, [(14, 2), (0, 2), (0, 0)], constant_values=255)) for panel in panels.values()
    ]
    for image, title in zip(images, panels, strict=True):
        ImageDraw.Draw(image).text((1, 1), title, "black")
    return np.hstack([np.asarray(image) for image in images])


def panels(model: Any, clip: Clip) -> list[np.ndarray]:
    """For each frame: input, truth, slots, tokens and reconstruction, or those of them that there are."""
    size, rows = (TILE, TILE * model.config.width // model.config.height), []
    for t, out in zip(clip.frames, inference.run(model, clip), strict=True):
        rgb = pixels(data.read(clip, "video", size, [t])[0])
        row = {"input": rgb}
        if "truth" in clip.files:
            row["truth"] = overlay(rgb, data.read(clip, "truth", size, [t])[0].numpy(), background=True)
        row["slots"] = overlay(rgb, inference.harden(out["masks"], size).numpy())
        if "tokens" in out:
            row["tokens"] = PALETTE[media.resized(out["tokens"].byte().cpu().numpy(), size)]
        if "reconstruction" in out:
            row["reconstruction"] = media.resized(pixels(out["reconstruction"], low=-1), size)
        rows.append(titled(row))
    return rows


def stack(rows: list[np.ndarray]) -> np.ndarray:
    width = max(row.shape[1] for row in rows)  # a sample without labels has a panel less
    return np.vstack([np.pad(row, [(0, 0), (0, width - row.shape[1]), (0, 0)], constant_values=255) for row in rows])


def write_gif(path: Path, frames: Iterable[np.ndarray]) -> None:
    """One frame at a time: Image.save would hold the whole clip in memory."""
    with path.open("wb") as file:
        for t, frame in enumerate(frames):
            image = Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE)
            if t == 0:
                file.writelines(GifImagePlugin.getheader(image, info={"loop": 0})[0])
            file.writelines(GifImagePlugin.getdata(image, duration=100, include_color_table=True))
        file.write(b";")


def masks(model: Any, clips: list[Clip], out: Path) -> None:
    """masks.png of the first few samples and, for video, masks.gif."""
    shown = clips[: 8 if clips[0].is_photo else 4]
    drawn = [panels(model, replace(clip, frames=clip.frames[: 48 if model.temporal else 6])) for clip in shown]
    Image.fromarray(stack([rows[len(rows) // 2] for rows in drawn])).save(out / "masks.png")
    if (length := max(map(len, drawn))) > 1:
        write_gif(out / "masks.gif", (stack([rows[min(t, len(rows) - 1)] for rows in drawn]) for t in range(length)))


def motion(batches: data.Batches, out: Path) -> None:
    """motion.png: what the motion loss will teach, on the first 12 training samples."""
    size, tiles = (TILE, TILE * batches.size[1] // batches.size[0]), []
    for sample in map(batches.sample, range(12)):
        rgb, ids = pixels(sample["video"][0]), sample["motion"][0].numpy()
        tiles.append(overlay(media.resized(rgb, size), media.resized(ids, size), background=True))
    Image.fromarray(np.vstack([np.hstack(tiles[i : i + 4]) for i in (0, 4, 8)])).save(out / "motion.png")


def curves(log: list[dict[str, float]], out: Path) -> None:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    groups = {"losses": ("loss",), "scores in percent": ("fg_ari", "mbo"), "in use": ("slots", "tokens")}
    for axes, (title, prefixes) in zip(figure.subplots(1, 3), groups.items(), strict=True):
        names = [name for name in log[-1] if name.startswith(prefixes)]
        for name in names:
            points = [(row["step"], row[name]) for row in log if name in row]
            axes.plot(*zip(*points, strict=True), ".-", markersize=3, label=name)
        axes.set(title=title, xlabel="step", yscale="log" if title == "losses" else "linear")
        if names:
            axes.legend()
    figure.savefig(out / "curves.png")
