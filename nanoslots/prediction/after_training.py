"""Steps that improve a trained model's masks. They change no weight, so any run can be given them afterwards."""

from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor

import dinosaur
from additions import dinosaur_plus
from nanoslots.cli import Settings
from nanoslots.interface import Output


@dataclass
class Steps:
    """By default all are off."""

    refine: int = 0  # any model: fit the masks to the picture's edges, at a short side of so many pixels; 0 is off
    zoom: float = 1.0  # DINOSAUR: enlarge photos by this much, for finer masks
    extra_iterations: int = 0  # DINOSAUR: let the slots compete for this many more rounds
    smooth: int = 0  # DINOSAUR: spread the masks over similar patches this many times


def offered(config: Any) -> Settings:
    """The steps that suit a model with this kind of Config, each with its default. Those in the Config are left out."""
    steps = vars(Steps()) if issubclass(config, dinosaur.Config) else {"refine": Steps.refine}
    own = {field.name for field in fields(config)}
    return {name: default for name, default in steps.items() if name not in own}


def give(model: Any, settings: Settings) -> None:
    """Note on the model which steps it gets. interface.options reads them there."""
    model.after_training = {name: settings.get(name, x) for name, x in offered(type(model.config)).items()}


def forward(model: Any, batch: dict[str, Tensor]) -> Output:
    """An image model's output, with the extra rounds and the smoothing that it was given."""
    steps, config = Steps(**getattr(model, "after_training", {})), model.config
    if steps.extra_iterations:
        model.config = replace(config, iterations=config.iterations + steps.extra_iterations)
    try:
        out: Output = model(batch)
    finally:
        model.config = config
    if steps.smooth:
        B, T, _, h, w = out["masks"].shape
        out["masks"] = dinosaur_plus.smoothed(out["masks"], out["target"].view(B, T, h, w, -1), steps.smooth)
    return out
