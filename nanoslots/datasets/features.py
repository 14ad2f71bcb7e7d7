"""A frozen encoder's features, computed once and kept on disk: one file for each view of each photo or clip."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch

import data
from data import Clip, Size
from nanoslots import cache, interface
from nanoslots.errors import progress
from nanoslots.interface import Model, Pretrained
from nanoslots.prediction import inference


def probe(model: Model, size: Size) -> np.ndarray:
    """The features of one fixed picture. Each folder keeps them, so that an edit to the encoder's code is noticed."""
    assert isinstance(model, Pretrained)
    noise = torch.rand(1, 1, 3, *size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return model.encode(noise.to(interface.device_of(model)))[0].float().cpu().numpy()


def folder_for(first: Path, probed: np.ndarray) -> Path:
    """`first`; or if other code made the features there, the same name with _2, _3 and so on."""
    folder, version = first, 1
    while (folder / "probe.npy").exists():
        kept = np.load(folder / "probe.npy")
        tolerance = 0.003 * np.linalg.norm(kept)  # another device rounds a little differently
        if kept.shape == probed.shape and np.linalg.norm(kept - probed) <= tolerance:
            break
        version += 1
        folder = first.with_name(f"{first.name}_{version}")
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
    probes: dict[Path, np.ndarray] = {}
    needed = 0
    for clip in clips:
        own_size, thin = size or inference.clip_size(model, clip), data.thinned(clip, options.vit_every)
        if own_size not in folders:
            probed = probe(model, own_size)
            first = cache_dir / "features" / cache.key(vit.file, options.feature_key, own_size)
            folders[own_size] = folder_for(first, probed)
            probes[folders[own_size] / "probe.npy"] = probed
        for name in names:
            path = folders[own_size] / f"{cache.key(clip.files['video'], thin.frames, name)}.npy"
            views.append((clip, name, path))
            if not path.exists():
                todo.setdefault(own_size, {})[path] = thin, name
                needed += len(thin.frames) * own_size[0] * own_size[1] // vit.patch**2 * width * 2  # float16
    if needed > 0.9 * cache.free_space(cache_dir):
        print(f"features are computed live: their cache of {needed / 1e9:.1f} GB would not fit in {cache_dir}")
        return False

    for path, probed in probes.items():
        if not path.exists():
            cache.write_frames(path, probed)
    for own_size, missing in todo.items():
        title, total = f"caching {needed / 1e9:.1f} GB of features", sum(len(c.frames) for c, _ in missing.values())
        rows = iter(progress(data.encoded(model, list(missing.values()), own_size), title, total=total))
        for path, (clip, _) in missing.items():
            cache.write_frames(path, islice(rows, len(clip.frames)))
    for clip, name, path in views:
        clip.files = clip.files | {name: path}  # a new dict: the frames of one clip shared theirs
    return True
