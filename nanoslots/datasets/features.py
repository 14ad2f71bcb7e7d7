"""A frozen encoder's features, computed once and kept on disk: one file for each view of each photo or clip."""

from itertools import count, islice
from pathlib import Path

import numpy as np
import torch

import data
from data import Clip, Size
from nanoslots import cache, interface
from nanoslots.errors import progress
from nanoslots.interface import Model, Pretrained
from nanoslots.prediction import inference


def folder_for(model: Model, size: Size, cache_dir: Path) -> Path:
    """Where the features at this size are kept. After an edit to the encoder's code, that is a new folder.

    The edit shows in the features of one fixed picture, which are kept in each folder.
    """
    assert isinstance(model, Pretrained)
    noise = torch.rand(1, 1, 3, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        probe = model.encode(noise.to(interface.device_of(model)))[0].float().cpu().numpy()
    name = cache.key(model.frozen_encoder().file, interface.options(model).feature_key, size)
    folder = cache_dir / "features" / name
    for version in count(2):
        kept = np.load(cache.stacked(folder, ["probe"], probe))
        # Another device rounds a little differently.
        if kept.shape == probe.shape and not np.linalg.norm(kept - probe) > 0.003 * np.linalg.norm(kept):
            break
        folder = folder.with_name(f"{name}_{version}")
    return folder


def attach(model: Model, clips: list[Clip], names: list[str], size: Size | None, cache_dir: Path) -> bool:
    """data.store_features, with files that are kept for later runs. False if they would not fit the disk.

    With no `size`, each clip has the size at which the model takes it outside training.
    """
    assert isinstance(model, Pretrained)
    vit, options = model.frozen_encoder(), interface.options(model)
    width = options.feature_dim or vit.dim
    views: list[tuple[Clip, str, Path]] = []
    todo: dict[Size, dict[Path, tuple[Clip, str]]] = {}  # only frames of one size can share a batch
    folders: dict[Size, Path] = {}
    needed = 0
    for clip in clips:
        own_size, thin = size or inference.clip_size(model, clip), data.thinned(clip, options.vit_every)
        if own_size not in folders:
            folders[own_size] = folder_for(model, own_size, cache_dir)
        for name in names:
            path = folders[own_size] / f"{cache.key(clip.files['video'], thin.frames, name)}.npy"
            views.append((clip, name, path))
            if not path.exists():
                todo.setdefault(own_size, {})[path] = thin, name
                needed += len(thin.frames) * own_size[0] * own_size[1] // vit.patch**2 * width * 2  # float16
    if needed > 0.9 * cache.free_space(cache_dir):
        print(f"features are computed live: their cache of {needed / 1e9:.1f} GB would not fit in {cache_dir}")
        return False

    for own_size, missing in todo.items():
        title, total = f"caching {needed / 1e9:.1f} GB of features", sum(len(c.frames) for c, _ in missing.values())
        rows = iter(progress(data.encoded(model, list(missing.values()), own_size), title, total=total))
        for path, (clip, _) in missing.items():
            cache.write_frames(path, islice(rows, len(clip.frames)))
    for clip, name, path in views:
        clip.files = clip.files | {name: path}  # a new dict: the frames of one clip shared theirs
    return True
