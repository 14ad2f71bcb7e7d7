"""The models besides the two papers', and how any model is built again from a run's settings."""

import re
import sys
from dataclasses import fields
from importlib import import_module
from typing import Any

import slot_attention
from additions import common_fate, dinosaur_plus, motok_plus
from baselines import dinosaur_ablation, dinosaur_resnet, savi, slate, steve
from nanoslots import ROOT, TOP_LEVEL, after_training, cli, own_model
from nanoslots.cli import Settings
from nanoslots.errors import InputError
from nanoslots.interface import Model, Recipe

OURS = motok_plus, dinosaur_plus, slot_attention, common_fate
RIVALS = savi, steve, slate, dinosaur_resnet, dinosaur_ablation
MODELS = {module.__name__.rpartition(".")[2]: module for module in OURS + RIVALS}  # each under its file's name
LIMITS = {"slots": 255, "refine": 2048, "zoom": 8, "height": 4096, "width": 4096}  # id maps have 8 bits


def module_of(settings: Settings, table: dict[str, Any] = MODELS) -> Any:
    """The model's file. A checkpoint may come from a stranger, so it can name only ours, and those in use."""
    name, listed = settings["module"], table.get(settings["model"])
    if listed and listed.__name__.removeprefix("nanoslots.") == name:
        return listed
    if name == "own_model":
        return own_model
    if re.fullmatch(r"(additions\.|baselines\.)?\w+", name) and (ROOT / f"{name.replace('.', '/')}.py").is_file():
        is_released = name.partition(".")[0] in TOP_LEVEL  # else it is a file that a student has added to a clone
        return import_module(f"nanoslots.{name}" if is_released else name)
    if name not in sys.modules:
        raise InputError(f"this run's model, {settings['model']}, is in the module {name}; import that module first")
    return sys.modules[name]


def check(settings: Settings, module: Any) -> None:
    for name, most in LIMITS.items():
        if settings.get(name, 0) > most:
            raise InputError(f"--{name} can be {most} at most")
    for name in Recipe.__annotations__.keys() - {field.name for field in fields(module.Config)}:
        raise TypeError(f"{module.__name__}.Config lacks {name}, which training needs; add it as in interface.Recipe")


def build(settings: Settings) -> Model:
    module = module_of(settings)
    check(settings, module)
    model: Model = module.Model(cli.fill(module.Config, settings))
    after_training.give(model, settings)
    return model
