"""A frozen encoder's features, computed once and kept on disk: one file for each view of each photo or clip."""

from collections.abc import Iterator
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


def attach(model: Model, clips: list[Clip], size: Size | None, mirrored: bool, cache_dir: Path) -> bool:
    """Give each clip its "features" file, and with `mirrored` a second. False if they would not fit the disk.

    With no `size`, each clip has the size at which the model takes it outside training.
    """
    assert isinstance(model, Pretrained)
    vit, options = model.frozen_encoder(), interface.options(model)
    width = options.feature_dim or vit.dim
    views: list[tuple[Clip, str, Path]] = []
    todo: dict[Size, dict[Path, tuple[Clip, str]]] = {}  # only frames of one size can share a batch
    needed = 0
    for clip in clips:
        own_size, thin = size or inference.clip_size(model, clip), data.thinned(clip, options.vit_every)
        folder = cache_dir / "features" / cache.key(vit.file, options.feature_key, own_size)
        for name in ["features", "features_mirrored"] if mirrored else ["features"]:
            path = folder / f"{cache.key(clip.files['video'], thin.frames, name)}.npy"
            views.append((clip, name, path))
            if not path.exists():
                todo.setdefault(own_size, {})[path] = thin, name
                needed += len(thin.frames) * own_size[0] * own_size[1] // vit.patch**2 * width * 2  # float16
    if needed > 0.9 * cache.free_space(cache_dir):
        print(f"features are computed live: their cache of {needed / 1e9:.1f} GB would not fit in {cache_dir}")
        return False

    for own_size, missing in todo.items():
        title, total = f"caching {needed / 1e9:.1f} GB of features", sum(len(c.frames) for c, _ in missing.values())
        rows = iter(progress(encoded(model, list(missing.values()), own_size), title, total=total))
        for path, (clip, _) in missing.items():
            cache.write_frames(path, islice(rows, len(clip.frames)))
    for clip, name, path in views:
        clip.files = clip.files | {name: path}  # a new dict: the frames of one clip shared theirs
    return True


def encoded(model: Model, views: list[tuple[Clip, str]], size: Size) -> Iterator[np.ndarray]:
    """The features of every frame of these views in turn, computed a few at a time."""
    assert isinstance(model, Pretrained)

    def frames() -> Iterator[torch.Tensor]:
        for clip, name in views:
            for t in clip.frames:
                frame = data.read(clip, "video", size, [t])
                yield frame.flip(-1) if name == "features_mirrored" else frame

    device, source = interface.device_of(model), frames()
    while batch := list(islice(source, 8)):
        yield from model.encode(torch.stack(batch).to(device))[:, 0].half().cpu().numpy()
