"""What the slots draw. Good masks do not show that a slot holds its object, and these two scores do."""

from collections.abc import Callable

import numpy as np

from data import Clip
from metrics import add_tables
from nanoslots import interface
from nanoslots.interface import Model
from nanoslots.prediction import inference
from nanoslots.scoring import slots
from nanoslots.scoring.samples import Report


def drawing_errors(drawn: np.ndarray, frame: np.ndarray) -> tuple[float, float]:
    """The squared error of a drawing (3, H, W), and that of the frame's mean colour: the error to beat."""
    flat = frame.mean((1, 2), keepdims=True)
    return float(np.square(drawn - frame).mean()), float(np.square(flat - frame).mean())


def field_errors(painted: np.ndarray, field: np.ndarray) -> tuple[float, float]:
    """The same for flow or depth. The error to beat is that of each row's mean.

    The floor's depth changes from row to row. So a model could beat one flat value without drawing any object.
    """
    rows = field.mean(2, keepdims=True)
    return float(np.square(painted - field).mean()), float(np.square(rows - field).mean())


def removal(drawn: np.ndarray, without: np.ndarray, inside: np.ndarray) -> tuple[float, float]:
    """How much a drawing (3, H, W) changes inside an object (H, W), and outside it, `without` that object's slot."""
    change = abs(drawn - without).mean(0)
    return float(change[inside].mean()), float(change[~inside].mean())


class Drawings:
    """How well the slots reconstruct their frames, flow or depth. It takes no labels, but for `removal`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.errors = np.zeros((0, 2))  # of the drawing and of the flat colour, by the frame's place in its clip
        self.changes = np.zeros(2)
        self.token_errors = np.zeros(2)  # the same two errors, for the picture that the VQ-VAE makes alone

    def add(self, clip: Clip, t: int, out: inference.Frame) -> None:
        self.errors = add_tables(self.errors, np.zeros((len(clip.frames), 2)))
        if fields := inference.fields(self.model, clip, clip.frames[t], out):
            self.errors[t] += field_errors(fields[0].numpy(), fields[1].numpy())
        if not interface.draws_frames(self.model):
            return
        drawn = inference.drawing(self.model, out).numpy()
        size, frames = (drawn.shape[1], drawn.shape[2]), [clip.frames[t]]
        frame = clip.read("video", size, frames)[0].numpy()
        self.errors[t] += drawing_errors(drawn, frame)
        if hasattr(self.model, "vqvae") and "reconstruction" in out:
            from_tokens = (out["reconstruction"].float().cpu().numpy() / 2 + 0.5).clip(0, 1)
            self.token_errors += drawing_errors(from_tokens, frame)

        if "truth" in clip.files and t == len(clip.frames) // 2 and len(out["slots"]) > 1:
            truth = clip.read("truth", size, frames)[0].numpy()
            objects = [(i, slot) for i, (slot, _) in slots.best_slots(out, truth).items() if i]
            if objects and (truth != truth[0, 0]).any():
                largest, slot = objects[0]
                self.changes += removal(drawn, inference.drawing(self.model, out, slot).numpy(), truth == largest)

    def report(self) -> Report:
        """Ratios, not percent. A frame of one colour has no error to beat, and gives none."""
        errors = self.errors[self.errors[:, 1] > 1e-8]
        if not len(errors):
            return {}
        ratios = {"error": errors[:, 0].sum() / errors[:, 1].sum(), "worst_frame": max(errors[:, 0] / errors[:, 1])}
        if self.changes[1]:
            ratios["removal"] = self.changes[0] / self.changes[1]
        if self.token_errors[1]:
            ratios["vqvae_error"] = self.token_errors[0] / self.token_errors[1]
        return {"drawing": {name: round(float(ratio), 3) for name, ratio in ratios.items()}}


def report(model: Model, clips: list[Clip], watch: Callable) -> Report:
    """`Drawings` alone, for clips that have no labels. `watch` is as in `discovery.report`."""
    drawn = Drawings(model)
    for clip in clips:
        for t, out in enumerate(inference.run_clip(model, clip)):
            drawn.add(clip, t, out)
            watch(clip, clip.frames[t], out)
    return drawn.report()
