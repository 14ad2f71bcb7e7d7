"""A frozen encoder's features, computed once and kept on disk: one file for each view of each photo or clip."""

from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import data
from data import Clip, Size
from nanoslots import after_training, cache, cli, interface


def probe(model: Any, size: Size) -> np.ndarray:
    """The features of two fixed pictures: noise, and a ramp from black to white with blocks of colour."""
    random = torch.Generator().manual_seed(0)
    blocks = F.interpolate(torch.rand(1, 3, 5, 5, generator=random), size)
    ramp = (blocks + torch.linspace(-1.2, 1.2, size[1])).clamp(0, 1)
    pictures = torch.stack([torch.rand(1, 3, *size, generator=random), ramp])
    with torch.no_grad():
        return model.encode(pictures.to(interface.device_of(model)))[:, 0].float().nan_to_num().cpu().numpy()


def folder_for(model: Any, size: Size, cache_dir: Path) -> Path:
    """The folder of what `encode` now computes. Each folder keeps a `probe`, which an edit to the encoder changes."""
    probed = probe(model, size)
    tolerance = 2e-5 if interface.device_of(model).type == "cpu" else 3e-3  # a GPU rounds more coarsely
    reading = cache.code_key(data.encoded, data.read_packed, data.read_image, data.resize, data.unpack)
    version = 0
    while True:
        version += 1
        folder = cache_dir / "features" / f"{cache.key(size, probed.shape, reading)}_{version}"
        if not folder.exists():
            with cache.atomic(folder) as draft:
                draft.mkdir()
                np.save(draft / "probe.npy", probed)
        if np.linalg.norm(np.load(folder / "probe.npy") - probed) <= tolerance * np.linalg.norm(probed):
            return folder


def attach(model: Any, clips: list[Clip], names: list[str], size: Size, cache_dir: Path) -> None:
    """data.store_features, with files that are kept for later runs. If they would not fit the disk, it does nothing."""
    folder, every = folder_for(model, size, cache_dir), after_training.of(model).vit_every
    paths, missing = [], {}
    for clip, name in product(clips, names):
        seen = data.thinned(clip, every)
        paths.append(folder / f"{cache.key(clip.files['video'], seen.frames, name)}.npy")
        if not paths[-1].exists():
            missing[paths[-1]] = seen, name

    frames = sum(len(clip.frames) for clip, _ in missing.values())
    needed = frames * np.load(folder / "probe.npy")[0].size * 2  # float16
    if needed > 0.9 * cache.free_space(cache_dir):
        print(
            "features are computed live, each time they are needed, "
            f"because a cache of {needed / 1e9:.1f} GB would not fit in {cache_dir}"
        )
        return
    rows = data.encoded(model, list(missing.values()), size)
    rows = iter(cli.progress(rows, f"caching {needed / 1e9:.1f} GB of features", total=frames))
    for path, (clip, _) in missing.items():
        cache.write_frames(path, islice(rows, len(clip.frames)))
    for (clip, name), path in zip(product(clips, names), paths, strict=True):
        clip.files = clip.files | {name: path}  # a new dict: the frames of one clip shared theirs
