"""More pictures than those of metrics.py: boxes, tokens, labels, GIFs and training curves."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from scipy.ndimage import find_objects, maximum_filter, minimum_filter
from torch import Tensor, nn

import data
import metrics
import motok
from data import Clip
from metrics import PALETTE, VOID, overlay, stack, titled
from nanoslots import interface
from nanoslots.media import video

TILE = 160  # the height of one panel


def see_through(rgb: np.ndarray, ids: np.ndarray, background: bool = False) -> np.ndarray:
    """An overlay for use without the input beside it: strong along the outlines, and faint inside the masks."""
    strong = overlay(rgb, ids, background)
    band = 3 + 2 * (min(ids.shape) // 100)
    is_near_outline = minimum_filter(ids, band) != maximum_filter(ids, band)
    if background:
        is_near_outline &= ids > 0
    faint = rgb - rgb // 4 + strong // 4
    return np.where(is_near_outline[..., None], strong, faint)


def boxed(picture: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The boxes of all ids but the background, each in its colour and with its number."""
    image = Image.fromarray(picture)
    pen, line = ImageDraw.Draw(image), 1 + min(image.size) // 400
    spans = {i: span for i, span in enumerate(find_objects(ids), 1) if span}
    for i, (rows, columns) in spans.items():
        x0, y0, colour = columns.start, rows.start, tuple(PALETTE[i % 256].tolist())
        pen.rectangle((x0, y0, columns.stop - 1, rows.stop - 1), outline=colour, width=line)
        if min(image.size) >= 64:  # a smaller picture would be all number
            size = max(10, min(image.size) // 18)
            corner = min(x0, image.width - size * len(str(i))), max(0, y0 - size - 2)
            pen.text(corner, str(i), "white", font_size=size, stroke_width=line, stroke_fill="black")
    return np.array(image)


def pixels(x: Tensor, low: float = 0) -> np.ndarray:
    """(channels, H, W) as an RGB frame. Flow and depth have no fixed range, and are stretched."""
    x = x.float().cpu()
    if len(x) == 3 and x.max() < 2:
        x = (x - low) / (1 - low)
    else:
        x = (x - x.min()) / (x.max() - x.min() + 1e-8)
    return metrics.pixels(x[[0, 1 % len(x), -1]])


def main_directions(features: Tensor) -> Callable[[Tensor], np.ndarray]:
    """A way to see any map (h, w, E): along the three directions in which these features (h, w, E) vary most."""
    rows = features.flatten(0, 1).float().cpu()
    mean = rows.mean(0)
    axes = torch.linalg.svd(rows - mean, full_matrices=False)[2][:3].T  # (E, 3)
    low, high = ((rows - mean) @ axes).aminmax(dim=0)

    def colours(x: Tensor) -> np.ndarray:
        along = ((x.float().cpu() - mean) @ axes - low) / (high - low + 1e-8)
        return pixels(along.clamp(0, 1).movedim(2, 0))

    return colours


@torch.no_grad()
def token_colours(model: nn.Module) -> np.ndarray:
    """A colour for each token, (M, 3). It comes from the token's vector, so similar tokens look similar."""
    for part in model.modules():
        if isinstance(part, motok.VQVAE):
            # Unused tokens lie far away, and would leave the others almost one colour. So the range of
            # colours is that of the tokens which a fixed chart of random squares gets.
            channels, codebook = part.get_parameter("encoder.0.0.weight").shape[1], part.quantizer.codebook
            squares = torch.rand(1, channels, 12, 12, generator=torch.Generator().manual_seed(0)) * 1.5 - 0.75
            with interface.evaluating(part):
                z_q, *_ = part(F.interpolate(squares, scale_factor=8).to(codebook.device))
            return main_directions(z_q[0].movedim(0, 2))(codebook[None])[0]
        if isinstance(part, nn.Embedding):  # the tokens of SLATE and STEVE
            return main_directions(part.weight[None])(part.weight[None])[0]
    return PALETTE


def write_gif(path: Path, frames: Iterable[np.ndarray], rate: float = 10) -> None:
    with data.atomic(path, skip_if_locked=True) as draft, video.gif_writer(draft, rate) as append:
        for frame in frames:
            append(frame)


def labels(clips: list[Clip]) -> np.ndarray:
    """The first labelled frame of the first samples, as it was read. The background is dim, and void is white."""
    rows = []
    for clip in clips[:6]:
        name, size = "truth" if "truth" in clip.files else "classes", (TILE, TILE * 3 // 2)
        t = next((t for t in clip.frames if (clip.read(name, None, [t]) != VOID).any()), clip.frames[0])
        rgb = pixels(clip.read("video", size, [t], None)[0])
        ids = clip.read(name, size, [t], None)[0].numpy()
        drawn = overlay(rgb, ids, background=True)
        drawn[ids == VOID] = 255
        rows.append(titled({"input": rgb, "its labels; void is white": drawn}))
    return stack(rows)


def curves(log: list[dict[str, float]], out: Path) -> None:
    """The main columns of log.csv. Each panel has the columns' names, and the labels of their lines."""
    losses = {name: name.removeprefix("loss_") for row in log for name in row if name.startswith("loss")}
    panels = {
        "losses": losses | {"loss": "total"},
        "scores in percent": {"fg_ari": "FG-ARI", "mbo": "mBO"},
        "in use": {"slots_in_use": "slots", "tokens_in_use": "tokens"},
    }
    if "drawing_error" in log[-1]:
        panels["error of the drawing"] = {"drawing_error": "the slots", "drawing_vqvae_error": "the VQ-VAE"}
    figure = Figure(figsize=(3 * len(panels), 3.4), layout="constrained")
    for axes, (title, labels) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, label in labels.items():
            if points := [(row["step"], row[name]) for row in log if name in row]:
                axes.plot(*zip(*points, strict=True), ".-", markersize=3, label=label)
        axes.set(title=title, xlabel="step", yscale="log" if title == "losses" else "linear")
        if "drawing_error" in labels:
            axes.axhline(1, color="grey", linestyle=":", label="nothing learned")
        if title != "losses":
            axes.set_ylim(bottom=0)
        if axes.lines:  # below the panel, where it hides no line
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.22), ncols=2, frameon=False)
    with data.atomic(out / "curves.png", skip_if_locked=True) as draft:
        figure.savefig(draft)


def bands(groups: dict[str, list[list[dict[str, float]]]], path: Path) -> None:
    """A panel for the loss and for each main score. A group of runs is their mean, in a band of one deviation."""
    figure = Figure(figsize=(14, 3.2), layout="constrained")
    for axes, column in zip(figure.subplots(1, 4), ["loss", "fg_ari", "mbo", "ari"], strict=True):
        for logs in groups.values():
            runs = [{row["step"]: row[column] for row in log if column in row} for log in logs]
            steps = [step for step in runs[0] if all(step in run for run in runs)]
            values = np.array([[run[step] for step in steps] for run in runs])  # (runs, steps)
            mean = values.mean(0)
            (line,) = axes.plot(steps, mean, ".-", markersize=3)
            if len(runs) > 1:
                spread = values.std(0, ddof=1)
                axes.fill_between(steps, mean - spread, mean + spread, color=line.get_color(), alpha=0.2)
        axes.set(title=column, xlabel="step")
    names = [name.replace("$", r"\$") for name in groups]  # or Matplotlib would read them as formulas
    figure.axes[0].legend(figure.axes[0].lines, names)
    figure.savefig(path)
