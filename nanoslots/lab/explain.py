"""One figure of what a model does with one frame: `predict.py --explain`, and `predict.find(...).explain()`.

Each panel is the output of the part that its title names. Rows are added for the parts that a model has.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

import dinosaur
import metrics
import motok
from additions import common_fate
from nanoslots import after_training, interface, visualize
from nanoslots.media import imaging
from nanoslots.prediction import inference
from nanoslots.prediction.inference import Frame
from nanoslots.visualize import main_directions

Row = dict[str, np.ndarray]  # RGB pictures by their titles
MOST = 8  # slots that are shown one by one


def sheet(rows: dict[str, Row]) -> Image.Image:
    """Rows of titled pictures, each under its heading. All are shown in the proportions of the first."""
    columns = max(map(len, rows.values()))
    height, width = next(iter(next(iter(rows.values())).values())).shape[:2]
    shape = min(max(height / width, 0.25), 2)
    figure = Figure(figsize=(1.55 * max(columns, 4), (1.45 * shape + 0.55) * len(rows)), dpi=100, layout="constrained")
    for part, (heading, row) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows.items(), strict=True):
        part.suptitle(heading, x=0.004, ha="left", weight="bold", size=12)
        cells = part.subplots(1, columns, squeeze=False)[0]
        for axes in cells:
            axes.set_axis_off()
        for axes, (title, picture) in zip(cells, row.items(), strict=False):
            axes.imshow(picture, extent=(0, 1, 0, shape))
            axes.set_title(title, size=10, pad=3)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")


def over_ground(model: Any, out: Frame, slot: int, ground: int) -> np.ndarray:
    """MoTok's slot with only the ground's beside it. With nobody to share the frame with, it would fill all of it."""
    kept = [slot, ground] if slot != ground else [ground]
    masks = torch.stack([out["coarse"][slot], 1 - out["coarse"][slot]])[: len(kept)]
    return visualize.pixels(model.draw(out["slots"][None, kept], masks[None])[0])


def under_mask(model: Any, out: Frame, slot: int) -> np.ndarray:
    """What a slot paints by itself, as far as it wins the right to."""
    mask = out["coarse"][None, [slot]]
    painted = model.draw(out["slots"][None, [slot]], mask)
    return visualize.pixels((painted * F.interpolate(mask, painted.shape[2:]))[0])


def drawings(model: Any, out: Frame, shown: list[int], left_out: int) -> tuple[Row, dict[str, Row]]:
    """For a model whose slots paint: more panels for the first row, and a further row."""
    first = {"all slots draw": visualize.pixels(inference.drawing(model, out))}
    if len(out["slots"]) > 1:
        first[f"all but slot {left_out}"] = visualize.pixels(inference.drawing(model, out, left_out))
    if not isinstance(model, motok.MoTok):
        each = {f"slot {k}": under_mask(model, out, k) for k in shown}
        return first, {"What each slot draws alone, times its mask": each}
    if "tokens" in out:
        _, drawn = model.vqvae.quantizer(model.decoder(out["slots"][None], out["coarse"][None]))
        colours = visualize.token_colours(model)
        first["the slots' tokens"] = colours[drawn[0].cpu().numpy()]
        first["the true tokens"] = colours[out["tokens"].cpu().numpy()]
    each = {f"slot {k}": over_ground(model, out, k, ground=shown[0]) for k in shown}
    return first, {f"What each slot draws, with only the largest, slot {shown[0]}, beside it": each}


def reconstructed_features(
    model: Any, out: Frame, frame: np.ndarray, rgb: np.ndarray, shown: list[int], left_out: int
) -> tuple[Row, dict[str, Row]]:
    """The same for DINOSAUR, which paints features. They are all seen along the same three directions."""
    video = imaging.as_tensor(frame, inference.input_size(model, frame.shape[:2])).to(interface.device_of(model))
    features = model.encode(video[None, None])[0, 0].float()  # (h, w, E)
    h, w, _ = features.shape
    target, colours = features.flatten(0, 1)[None], main_directions(features)

    def decode(kept: list[int]) -> tuple[np.ndarray, Tensor]:
        y, masks = model.decoder(out["slots"][None, kept], features[None])
        return colours(y.view(h, w, -1)), masks.view(-1, h, w, 1).cpu()

    everyone = list(range(len(out["slots"])))
    together, shares = decode(everyone)
    first = {"the ViT's features": colours(features), "all slots reconstruct": together}
    if len(everyone) > 1:
        first[f"all but slot {left_out}"] = decode([k for k in everyone if k != left_out])[0]
    each = {f"slot {k}": (decode([k])[0] * shares[k].numpy()).astype(np.uint8) for k in shown}

    rounds, slots = {}, model.slot_attention.first_slots(1, len(everyone))
    count = model.config.warm_iterations + model.config.iterations + after_training.of(model).extra_iterations
    for n in range(count):
        slots, attention = model.slot_attention(slots, model.project(target), iterations=1)
        ids = metrics.to_ids(attention.view(-1, h, w), rgb.shape[:2])
        if n < MOST - 1 or n == count - 1:  # the first rounds, and the last
            rounds[f"round {n + 1}"] = visualize.overlay(rgb, ids)
    return first, {"What each slot reconstructs alone, where the decoder asks it": each, "Slot attention": rounds}


@torch.no_grad()
def explain(model: Any, frame: np.ndarray, out: Frame) -> Image.Image:
    """The figure for an RGB frame and its output, as `inference.run_frames` gives them."""
    # Small frames are enlarged, or the white outlines would hide them.
    scale = 240 / max(frame.shape[:2])
    height, width = (max(1, round(side * scale)) for side in frame.shape[:2])
    rgb = imaging.resized(frame, (height, width))
    ids = metrics.to_ids(out["masks"], (height, width))
    areas = np.bincount(ids.ravel(), minlength=len(out["masks"]))
    shown = [int(k) for k in np.argsort(-areas, kind="stable")[:MOST] if areas[k]]  # the largest first
    left_out = shown[min(1, len(shown) - 1)]

    numbers = inference.ids_of(out)  # as in the other results
    masks = visualize.overlay(rgb, numbers[ids], interface.has_background(model))
    first, soft = {"input": rgb, "the slots' masks": masks}, {}
    for k in shown:
        coloured = out["coarse"][k, ..., None].float().cpu().numpy() * visualize.PALETTE[numbers[k] % 256]
        soft[f"{'id' if 'ids' in out else 'slot'} {numbers[k]}"] = coloured.astype(np.uint8)

    more: Row = {}
    rows: dict[str, Row] = {}
    if interface.draws_frames(model):
        more, rows = drawings(model, out, shown, left_out)
    elif isinstance(model, dinosaur.Dinosaur) and "features" not in model.needs:  # Table 5's reads more
        more, rows = reconstructed_features(model, out, frame, rgb, shown, left_out)
    elif isinstance(model, common_fate.Model):
        more = {"the ViT's features": main_directions(out["features"])(out["features"])}
        if model.config.regroup:  # it means nothing on the ground, which is dimmed
            features = out["features"].to(model.first_slots.device)
            x = model.embed(features[None])[0].unflatten(0, features.shape[:2]).cpu()
            foreground = 1 - out["coarse"][0, ..., None]
            colours = main_directions((x - x.mean((0, 1))) * foreground)(x - x.mean((0, 1)))
            more["the embedding"] = (colours * foreground.cpu().numpy()).astype(np.uint8)
    elif "reconstruction" in out:
        title = "the tokens, decoded" if "tokens" in out else "all slots draw"
        more = {title: visualize.pixels(out["reconstruction"], low=-1)}
    in_use = f"{np.count_nonzero(areas)} of {model.config.slots} slots win a pixel"
    return sheet({"The frame": first | more, f"Each slot's soft mask ({in_use}; the largest first)": soft} | rows)
