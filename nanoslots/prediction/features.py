"""Where a frozen encoder's features are kept for later runs: one file for each view of each photo or clip."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import data
from data import Clip, Size
from nanoslots import after_training, cache, interface


def places(model: Any, size: Size, cache_dir: Path, views: list[tuple[Clip, str]]) -> list[Path]:
    """The paths for `data.store_features`. There are none if the features would not fit on the disk."""
    device = interface.device_of(model).type
    tolerance = 2e-4 if device == "cpu" else 3e-3  # the files have 16 bits, and a GPU rounds more coarsely

    def middle_frame(n: int) -> np.ndarray:
        clip, name = views[n]
        (features,) = data.encoded(
            model, [(replace(clip, frames=clip.frames[len(clip.frames) // 2 :][:1]), name)], size
        )
        return np.nan_to_num(features.astype(float))

    def is_same(n: int, path: Path) -> bool:
        stored = data.as_array(path)
        now, then = middle_frame(n), np.nan_to_num(stored[len(stored) // 2].astype(float))
        return now.shape == then.shape and bool(np.linalg.norm(now - then) <= tolerance * np.linalg.norm(now))

    # Another encoder or another block also gives other features. Those are no edit, and both are kept.
    network = getattr(model, "own_module", model)  # see own_model.py
    config = getattr(getattr(network, "config", None), "__dict__", {})
    settings = {name: x for name, x in config.items() if name not in vars(interface.Recipe())}
    made_by = cache.key(type(network).__name__, settings, device)
    names = [f"{cache.key(clip.files['video'], clip.frames, name, size)}.npy" for clip, name in views]
    paths = cache.checked(cache_dir, "features", names, is_same, views[0][0].files["video"], made_by)

    missing = sum(len(clip.frames) for (clip, _), path in zip(views, paths, strict=True) if not path.exists())
    needed = missing and missing * middle_frame(0).size * 2
    if needed > 0.9 * cache.free_space(cache_dir):
        print(f"features are computed live, because their {needed / 1e9:.1f} GB would not fit in {cache_dir}")
        return []
    return paths


def attach(model: Any, clips: list[Clip], size: Size, cache_dir: Path) -> None:
    """Give each clip the features of the frames that the ViT sees."""
    seen = [after_training.thinned(clip, model) for clip in clips]
    data.store_features(model, seen, ["features"], size, partial(places, model, size, cache_dir))
    for clip, thinned in zip(clips, seen, strict=True):
        clip.files = thinned.files
