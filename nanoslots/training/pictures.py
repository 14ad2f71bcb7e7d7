"""The pictures that a run draws of its model and its data."""

import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

import data
from data import Clip
from nanoslots import interface
from nanoslots.interface import Model
from nanoslots.media import frames, imaging
from nanoslots.media.results import PALETTE
from nanoslots.prediction import inference
from nanoslots.visualize import TILE, overlay, pixels, stack, titled, write_gif, write_png


def panels(model: Model, clip: Clip) -> list[dict[str, np.ndarray]]:
    """For each frame: input, truth, masks, what the slots draw, and the tokens with their own picture, if any."""
    size, rows = (TILE, TILE * model.config.width // model.config.height), []
    for t, out in zip(clip.frames, inference.run_clip(model, clip), strict=True):
        rgb = pixels(data.read(clip, "video", size, [t])[0])
        row = {"input": rgb}
        if "truth" in clip.files:
            row["truth"] = overlay(rgb, data.read(clip, "truth", size, [t])[0].numpy(), background=True)
        ids = inference.id_map(out, size).numpy()
        row["the slots' masks"] = overlay(rgb, ids, interface.has_background(model))
        if interface.draws_frames(model):
            row["what the slots draw"] = imaging.resized(pixels(inference.drawing(model, out)), size)
        if "tokens" in out:
            row["the true tokens"] = PALETTE[imaging.resized(out["tokens"].byte().cpu().numpy(), size)]
        if "reconstruction" in out:  # a model with tokens makes it from those, and no slot has a part in it
            title = "those tokens, decoded" if "tokens" in out else "what the slots draw"
            row[title] = imaging.resized(pixels(out["reconstruction"], low=-1), size)
        rows.append(row)
    return rows


def masks(model: Model, clips: list[Clip], out: Path, with_png: bool = True) -> None:
    """masks.png of the first few samples and, for video, masks.gif."""
    shown = clips[: 8 if clips[0].is_photo else 4]
    shown = [replace(clip, frames=clip.frames[: 48 if model.temporal else 6]) for clip in shown]
    drawn = [list(map(titled, panels(model, clip))) for clip in shown]
    if with_png:
        write_png(out / "masks.png", stack([rows[len(rows) // 2] for rows in drawn]))
    length = max(map(len, drawn))
    if length > 1:
        write_gif(out / "masks.gif", (stack([rows[min(t, len(rows) - 1)] for rows in drawn]) for t in range(length)))


def forming(model: Model, clips: list[Clip], path: Path, step: int, steps: int, kept: int) -> int:
    """Add a picture of a few first frames to a run's film, after the first `kept`. Returns how many it now has."""
    if step not in {math.ceil(steps * (n / 30) ** 2) for n in range(1, 31)}:  # most happens early
        return kept
    columns = []
    for clip in clips[:5]:
        with interface.evaluating(model):
            (row,) = panels(model, replace(clip, frames=clip.frames[:1]))
        row[f"masks at step {step}"] = row["the slots' masks"]
        titles = [title for title in ("input", f"masks at step {step}", "what the slots draw") if title in row]
        columns.append(np.vstack([titled({title: row[title]}) for title in titles]))
    pictures = list(islice(frames.read(path), kept)) if path.exists() else []  # a killed run may have left more
    write_gif(path, [*pictures, np.hstack(columns)], rate=4)
    return len(pictures) + 1


def motion(batches: data.Batches, out: Path) -> None:
    """motion.png: what the motion loss will teach, on the first 12 training samples."""
    size, tiles = (TILE, TILE * batches.size[1] // batches.size[0]), []
    for sample in map(replace(batches, names=["video", "motion"]).sample, range(12)):
        rgb, ids = pixels(sample["video"][0]), sample["motion"][0].numpy()
        tiles.append(overlay(imaging.resized(rgb, size), imaging.resized(ids, size), background=True))
    write_png(out / "motion.png", np.vstack([np.hstack(tiles[i : i + 4]) for i in (0, 4, 8)]))
    if not any(data.read(clip, "motion").any() for clip in islice(batches.clips, 100)):
        print("warning: there is no motion mask in the first training clips, so the motion loss teaches nothing there")
