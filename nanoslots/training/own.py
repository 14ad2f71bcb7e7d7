"""A user's own module, tensors or Dataset, as the flags that stand for them."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from nanoslots import own_model, prepare
from nanoslots.cli import Settings
from nanoslots.datasets import arrays
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError


def data_flags(keywords: Settings) -> tuple[Settings, arrays.Stored | None]:
    """The keywords, with folders in place of any samples in `data`, `val` and `motion`."""
    flags, stored = dict(keywords), None
    source = Source(cache_dir=str(flags.get("cache_dir") or Source.cache_dir))
    motion = None if isinstance(flags.get("motion", ""), str) else flags.pop("motion")
    if not isinstance(flags.get("data"), str | None):
        stored = arrays.store(flags["data"], "train", source.cache, motion)
        flags |= {"data": "npy", "data_dir": stored.folder}
    elif motion is not None:
        raise InputError("motion masks of your own go with data of your own, as a tensor, an array or a Dataset")
    val = flags.pop("val", None)
    if val is not None:
        flags["val_dir"] = arrays.store(val, "val", source.cache).folder
    if motion is not None:
        flags["motion"] = "files"
    return flags, stored


def own_model_and_data(keywords: Settings, models: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    """The keywords of train.fit as plain values, and the table of models with the user's in it."""
    flags, stored = data_flags(keywords)
    if flags.get("seeds") is not None:
        flags["seeds"] = list(flags["seeds"])
    if flags.get("resume") is False:
        del flags["resume"]
    model = flags.get("model") or "motok"
    takes_motion = not isinstance(model, str) or model in ("motok", "motok_plus", "common_fate")
    if stored and stored.has_motion and takes_motion:
        flags.setdefault("motion", "files")
    if isinstance(model, str):
        return flags, models

    if isinstance(model, nn.Module) and flags.get("seeds"):
        raise InputError("each seed needs new weights, so model must be a function that makes them: lambda: MyModel()")
    if "slots" in flags:
        raise InputError("a module has the slots that it was built with, so give that number to the module")
    make = model if callable(model) and not isinstance(model, nn.Module) else lambda: model
    with torch.random.fork_rng([]):
        module = make()
    shape = stored.shape if stored else None
    config = own_model.config_for(module, shape, as_paper=flags.get("preset") == "paper")
    if flags.get("data") in ("coco", "voc") or (shape and shape[0] == 1):  # photos
        config.frames, config.motion = 1, "none"

    name = type(module).__name__
    entry = SimpleNamespace(__name__="own_model", Config=own_model.Config, preset=lambda *_: config)
    entry.Model = lambda config: own_model.to_train(make(), config)
    # Not all code is safe in 16 bits, so a module gets them only if it asks.
    return {"precision": "float32"} | flags | {"model": name}, models | {name: entry}


def for_use(module: Any, data: Any, split: str, **flags: Any) -> tuple[Any, Source]:
    """A trained module as a model, and one of our names or the user's samples as a source of this split."""
    sizes = {name: flags.pop(name) for name in ("height", "width") if name in flags}
    source, shape = Source(data if isinstance(data, str) else "npy", **flags), None
    if not isinstance(data, str):
        folder, shape, _ = arrays.store(data, split, source.cache)
        source.data_dir = str(folder)
    elif data not in prepare.DATASETS:
        raise InputError(f"data must be samples of your own, or one of {', '.join(prepare.DATASETS)}, not {data}")
    if all(hasattr(module, name) for name in ("config", "needs", "temporal")):  # it is a whole model already
        return module, source
    config = own_model.Config(**vars(own_model.config_for(module, shape)) | sizes)
    return own_model.adapted(module, config), source
