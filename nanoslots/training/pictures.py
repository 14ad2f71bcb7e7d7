"""The moving pictures of a run. Their panels are those of masks.png, and MoTok's tokens."""

import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import metrics
from data import Clip
from metrics import Frame, stack, titled
from nanoslots import interface
from nanoslots.interface import Model
from nanoslots.media import frames, imaging
from nanoslots.prediction import inference
from nanoslots.visualize import pixels, token_colours, write_gif


def panels(model: Model, clip: Clip, t: int, out: Frame, with_tokens: bool = True) -> dict[str, np.ndarray]:
    size = metrics.panel_size(model)
    row = metrics.panels(model, clip, t, out | {"masks": out["coarse"]}, inference.id_map(out, size))
    if fields := inference.fields(model, clip, t, out):  # flow or depth, with one scale of colours for both
        painted, true = np.hsplit(pixels(torch.cat(fields, dim=2)), 2)
        row["what the slots draw"], row["their target"] = imaging.resized(painted, size), imaging.resized(true, size)
    if with_tokens and "tokens" in out:
        tokens = imaging.resized(out["tokens"].int().cpu().numpy(), size)
        row["the true tokens"] = token_colours(model).take(tokens, axis=0, mode="wrap")
        if "reconstruction" in out:  # no slot has a part in this picture
            row["those tokens, decoded"] = imaging.resized(pixels(out["reconstruction"], low=-1), size)
    elif "reconstruction" in out and not hasattr(model, "draw"):
        row["what the slots draw"] = imaging.resized(pixels(out["reconstruction"], low=-1), size)
    return row


class Album:
    """It watches the model's outputs while they are scored, and keeps pictures of the first few samples."""

    def __init__(self, model: Model, with_gif: bool) -> None:
        self.model, self.with_gif = model, with_gif
        self.stills: list[np.ndarray] = []
        self.films: dict[int, list[np.ndarray]] = {}  # an image model gets the frames of one clip as several samples

    def watch(self, clip: Clip, t: int, out: Frame) -> None:
        if len(self.stills) < (8 if clip.is_photo else 4) and t == clip.frames[len(clip.frames) // 2]:
            self.stills.append(titled(panels(self.model, clip, t, out, with_tokens=False)))
        video = id(clip.files["video"])
        if self.with_gif and not clip.is_photo and (video in self.films or len(self.films) < 4):
            if len(self.films.setdefault(video, [])) < 48:
                self.films[video].append(titled(panels(self.model, clip, t, out)))

    def write_gif(self, path: Path) -> None:
        films = self.films.values()
        length = max(map(len, films), default=0)
        if length > 1:
            write_gif(path, (stack([film[min(t, len(film) - 1)] for film in films]) for t in range(length)))


def forming(model: Model, clips: list[Clip], path: Path, step: int, steps: int, kept: int) -> int:
    """Add a picture of a few first frames to a run's film, after the first `kept`. Returns how many it now has."""
    if step not in {math.ceil(steps * (n / 30) ** 2) for n in range(1, 31)}:  # most happens early
        return kept
    columns = []
    for clip in clips[:5]:
        with interface.evaluating(model):
            (out,) = inference.run_clip(model, replace(clip, frames=clip.frames[:1]))
            row = panels(model, clip, clip.frames[0], out)
        row[f"masks at step {step}"] = row["the slots' masks"]
        titles = [title for title in ("input", f"masks at step {step}", "what the slots draw") if title in row]
        columns.append(np.vstack([titled({title: row[title]}) for title in titles]))
    pictures = list(islice(frames.read(path), kept)) if path.exists() else []  # a killed run may have left more
    write_gif(path, [*pictures, np.hstack(columns)], rate=4)
    return len(pictures) + 1
