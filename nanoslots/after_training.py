"""Steps that improve a trained model's masks. They change no weight, so any run can be given them afterwards."""

from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import dinosaur
import metrics
from additions import common_fate, motok_plus
from baselines import dinosaur_resnet
from data import Clip
from nanoslots import cli
from nanoslots.cli import Settings
from nanoslots.interface import device_of


@dataclass
class Steps:
    """By default all are off."""

    refine: int = 0  # any model: fit masks to edges in the picture, resized to a short side of N pixels; 0 is off
    zoom: float = 1.0  # DINOSAUR: enlarge photos by this much, for finer masks
    extra_iterations: int = 0  # DINOSAUR: let the slots compete for this many more rounds
    smooth: int = 0  # DINOSAUR: average each patch's mask with those of similar, nearby patches this many times
    vit_every: int = 1  # common_fate: the ViT sees every nth frame; the masks between are blended
    regroup: bool = False  # common_fate: slots come and go, and tracks.py gives their objects lasting ids


CHANGES = {  # the settings that a trained model may be given anew
    Steps: ["refine", "zoom", "extra_iterations", "smooth"],
    dinosaur.Config: ["slots", "masks", "encoder"],
    motok_plus.Config: ["tidy"],
    common_fate.Config: ["vit_every", "photo_bias"],
}


def add_flags(parser: Any) -> None:
    """Give a train.Parser the flags that change a trained model."""
    for config, names in CHANGES.items():
        title = f"changes to the trained model (from {config.__module__.split('.')[-1]}.py; not for every model)"
        parser.add_settings(title, config(), names, defaults=False)


def changes(settings: Settings) -> Settings:
    """Those of these settings that may change after training."""
    return {name: x for name, x in settings.items() if name in chain(*CHANGES.values())}


def offered(config: Any) -> Settings:
    """The steps that suit a model with this kind of Config, each with its default. Those in the Config are left out."""
    is_dinosaur = issubclass(config, dinosaur.Config) and not issubclass(config, dinosaur_resnet.Config)
    names = CHANGES[Steps] if is_dinosaur else ["refine"]
    own = {field.name for field in fields(config)}
    return {name: getattr(Steps, name) for name in names if name not in own}


def give(model: Any, settings: Settings) -> None:
    """The papers' Configs know nothing of these steps, so the model keeps them beside its Config."""
    model.after_training = {name: settings.get(name, off) for name, off in offered(type(model.config)).items()}


def settings_of(model: Any) -> Settings:
    return vars(model.config) | getattr(model, "after_training", {})


def of(model: Any) -> Steps:
    steps: Steps = cli.fill(Steps, settings_of(model))
    return steps


def thinned(clip: Clip, model: Any) -> Clip:
    """The clip with only those frames that the model's ViT sees."""
    return replace(clip, frames=clip.frames[:: of(model).vit_every])


def smoothed(masks: Tensor, features: Tensor, steps: int) -> Tensor:
    """Smooth masks (B, K, N) by a random walk on the features (B, h, w, E).

    Spare slots cut large objects into parts. So each patch takes, again and again, the mean mask of
    the patches that are like it and near it. Cuts inside an object fade; its outline is not crossed.
    """
    h, w = features.shape[1:3]
    x = F.normalize(features.flatten(1, 2), dim=-1)  # (B, N, E)
    likeness = x @ x.mT  # (B, N, N)
    grid = torch.cartesian_prod(torch.arange(h), torch.arange(w)).to(x.device) / min(h, w)  # (N, 2)
    distance = torch.cdist(grid, grid).square()
    walk = (10 * (likeness - distance)).softmax(dim=-1)
    for _ in range(steps):
        masks = masks @ walk.mT
    return masks


def with_more_rounds(model: Any, sample: dict[str, Tensor], rounds: int) -> metrics.Frame:
    config = getattr(model, "own_module", model).config  # see own_model.py
    config.iterations += rounds
    try:
        return next(metrics.run_model(model, [sample]))
    finally:
        config.iterations -= rounds


@torch.no_grad()
def run_photo(model: Any, sample: dict[str, Tensor]) -> metrics.Frame:
    """An image model's output for one photo, with the extra rounds and the smoothing that it was given."""
    steps, device = of(model), device_of(model)
    if steps.smooth and "features" not in sample:
        sample["features"] = model.encode(sample["video"][None].to(device))[0]
    if steps.extra_iterations:
        out = with_more_rounds(model, sample, steps.extra_iterations)
    else:
        out = next(metrics.run_model(model, [sample]))
    if steps.smooth and out["masks"].shape[1:] == sample["features"].shape[1:3]:  # masks of another size stay
        masks = smoothed(out["masks"].flatten(1)[None], sample["features"].to(device).float(), steps.smooth)
        out["masks"] = masks.view_as(out["masks"])
    return out
