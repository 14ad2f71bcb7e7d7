"""The models besides the two papers', and how a stored run finds its model, also after a change of format."""

import re
import sys
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import slot_attention
from additions import common_fate, dinosaur_plus, motok_plus
from baselines import dinosaur_ablation, dinosaur_resnet, savi, slate, steve
from data import InputError
from nanoslots import ROOT, TOP_LEVEL, own_model
from nanoslots.cli import Settings
from nanoslots.interface import Recipe

OURS = motok_plus, dinosaur_plus, slot_attention, common_fate
RIVALS = savi, steve, slate, dinosaur_resnet, dinosaur_ablation
MODELS = {module.__name__.rpartition(".")[2]: module for module in OURS + RIVALS}  # each under its file's name
LIMITS = {"slots": 255, "refine": 2048, "zoom": 8, "height": 4096, "width": 4096}  # id maps have 8 bits
# Weights of the rivals' own copies of layers, and their names in the layers that they share today.
CONV_GRU = {r"^encoder\.(?=gates|candidate)": "encoder.conv_gru."}
PLACES = {r"^(embedding|decoder)\.table": r"\1.places.table"}
STEVE = {r"^slot_attention\.": "corrector.", r"^encoder\.position": "encoder.project.2.code"}
RENAMED = {"baselines.savi": CONV_GRU, "baselines.slate": PLACES, "baselines.steve": CONV_GRU | PLACES | STEVE}
# These settings say where and how a run is carried out, and not what it is.
INCIDENTAL = set("out device workers compile overwrite tensorboard film save_every eval_every".split())
INCIDENTAL |= {"cache_dir", "data_url"}
Saved = dict[str, Any]  # a checkpoint's content; docs/training.md has its keys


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


def upgraded(settings: Settings, version: int) -> Settings:
    """The settings of an earlier format, as they are written today."""
    if version == 1:
        model, gone = settings["model"], ["share_cores"]
        if model == "common_fate":  # it has since gained four settings, and lost three
            settings = {"regroup": False, "paste": 0, "early_block": 0, "photo_bias": 0.0} | settings
            gone += ["wholes", "zoom", "background"]
        settings = {name: x for name, x in settings.items() if name not in gone}
        file = MODELS.get(f"{model}_plus") or MODELS.get(model)  # no setting named it yet
        settings["module"] = file.__name__.removeprefix("nanoslots.") if file else model
    if version <= 2 and settings["module"] == f"additions.{settings['model']}_plus":  # these had the papers' names
        settings = settings | {"model": f"{settings['model']}_plus"}
    return settings


def with_old_formats(read: Callable) -> Any:
    """train.read_checkpoint, made to find the shipped checkpoints from any folder, and to upgrade what it reads."""

    def read_checkpoint(run: str | Path) -> Saved:
        is_shipped = Path(run).parent == Path("checkpoints") and not Path(run).exists()
        saved: Saved = read(ROOT / run if is_shipped else run)
        saved["settings"] = upgraded(saved["settings"], saved["format"])
        for old, new in RENAMED.get(saved["settings"]["module"], {}).items():
            saved["weights"] = {re.sub(old, new, name): x for name, x in saved["weights"].items()}
        return saved

    return read_checkpoint


def source_files(model: Any) -> dict[str, bytes]:
    """The files of all of a model's classes, by their names. train.py alone keeps only the model's own file."""
    classes = {kind for part in model.modules() for kind in type(part).__mro__}
    not_models = "torch.", "builtins", "__main__", "nanoslots.own_model"
    files = {kind.__module__: source_of(kind) for kind in classes if not kind.__module__.startswith(not_models)}
    return {module.rpartition(".")[2]: text for module, text in files.items() if text}


@cache  # you may edit a file while Python still runs its old code, so we read it only once
def source_of(kind: type) -> bytes | None:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file).read_bytes() if file else None
