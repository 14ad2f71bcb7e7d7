"""A frozen encoder's features, computed once and kept on disk: one file for each view of each photo."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

import cache
import data
from data import Clip, Size


def attach(model: Any, clips: list[Clip], size: Size, mirrored: bool, cache_dir: Path) -> bool:
    """Give each clip its "features" file, and with `mirrored` a second. False if they would not fit the disk."""
    encoder = cache.key(model.frozen.file, model.config.final_norm, size)
    views = [
        (clip, name, cache_dir / "features" / encoder / f"{cache.key(clip.files['video'], clip.frames, name)}.npy")
        for clip in clips
        for name in ["features", "features_mirrored"][: 1 + mirrored]
    ]
    todo = [view for view in views if not view[2].exists()]
    needed = len(todo) * size[0] * size[1] // model.frozen.patch**2 * model.frozen.dim * 2  # float16
    if needed > 0.9 * cache.free_space(cache_dir):
        print(f"features are computed live: their cache of {needed / 1e9:.1f} GB would not fit in {cache_dir}")
        return False

    device = next(model.parameters()).device
    with tqdm(total=len(todo), desc=f"caching {needed / 1e9:.1f} GB of features", leave=False) as bar:
        for start in range(0, len(todo), 8):
            batch = todo[start : start + 8]
            videos = [data.read(clip, "video", size) for clip, _, _ in batch]
            videos = [x.flip(-1) if "mirrored" in view[1] else x for x, view in zip(videos, batch, strict=True)]
            for (_, _, path), features in zip(batch, model.encode(torch.stack(videos).to(device)), strict=True):
                with cache.atomic(path) as draft:
                    np.save(draft, features.half().cpu().numpy())
            bar.update(len(batch))
    for clip, name, path in views:
        clip.files = clip.files | {name: path}  # a new dict: the frames of one clip shared theirs
    return True
