"""MOVi-A to MOVi-E (Greff et al. 2022): from the official shards to the npy layout, once."""

import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

import data
from data import Clip, InputError
from nanoslots import cache
from nanoslots.datasets import download, npy, tfrecord
from nanoslots.datasets.source import DataRequest, Source

NAMES = [f"movi_{letter}" for letter in "abcde"]
URL = "https://storage.googleapis.com/kubric-public/tfds"
CLIP_BYTES = 24 * 128 * 128 * 18  # converted: RGB 3, flow 8, depth 4, and three id maps
KEYS = {"video", "segmentations", "depth", "forward_flow", "instances/velocities"}
RANGES = {"metadata/depth_range", "metadata/forward_flow_range"}


def read_clip(record: bytes) -> dict[str, np.ndarray]:
    """One record's arrays, in real units, by their file names in the npy layout."""
    raw = tfrecord.example(record, KEYS | RANGES)

    def images(name: str) -> np.ndarray:
        return np.stack([np.atleast_3d(np.asarray(Image.open(io.BytesIO(png)))) for png in raw[name]])

    def real(name: str, values: np.ndarray) -> np.ndarray:
        low, high = raw[f"metadata/{name}_range"]  # 16 bits span each clip's own range
        return (values / 65535 * (high - low) + low).astype(np.float32)

    segment = images("segmentations")  # (T, H, W, 1); id i is row i - 1 of `instances`
    T, H, W, _ = segment.shape
    # Not `is_dynamic`, which only says "was thrown": resting objects get knocked, thrown ones stop.
    moves = np.linalg.norm(raw["instances/velocities"].reshape(-1, T, 3), axis=2) > 0.1  # (objects, T)
    moves = np.pad(moves, [(1, 0), (0, 0)])
    return {
        "rgb": images("video"),
        "segment": segment,
        "moving": np.stack([ids * moves[:, t].take(ids) for t, ids in enumerate(segment)]),
        "forward_flow": real("forward_flow", raw["forward_flow"].reshape(T, H, W, 2)),
        "depth": real("depth", images("depth")),
    }


def convert(shard: Path, folder: Path, clips: int) -> None:
    with data.atomic(folder) as draft:
        count = 0
        for count, record in enumerate(tfrecord.records(shard), 1):
            (draft / f"{count:04d}").mkdir(parents=True)
            for name, array in read_clip(record).items():
                np.save(draft / f"{count:04d}" / name, array)
        if count != clips:
            raise InputError(f"{shard} holds {count} clips, not {clips}; delete it to download it again")


def folders(name: str, split: str, root: Path, url: str | None, cache_dir: Path, limit: int | None) -> list[Path]:
    """The folders of a split's first `limit` clips, downloaded and converted where they are not yet."""
    tree = f"{name}/128x128/1.0.0"
    address, local = f"{(url or URL).rstrip('/')}/{tree}", root / tree
    info = local / "dataset_info.json"
    download.fetch(f"{address}/{info.name}", info)
    split = {"val": "validation"}.get(split, split)
    try:
        splits = {about["name"]: about for about in json.loads(info.read_bytes())["splits"]}
        if split not in splits:
            raise FileNotFoundError(f"{info} lists no {split} split, only {' and '.join(splits)}")
        about = splits[split]
        lengths = [int(n) for n in about["shardLengths"]]  # the number of shards varies by data set
        clip_bytes = int(about["numBytes"]) / sum(lengths)
    except (ValueError, KeyError, TypeError, ZeroDivisionError):
        raise InputError(f"{info} is damaged; delete it to download it again") from None

    wanted = {
        f"{name}-{split}.tfrecord-{i:05d}-of-{len(lengths):05d}": clips
        for i, clips in enumerate(lengths)
        if limit is None or sum(lengths[:i]) < limit
    }
    # Converted shards are known by name, not by date, so the originals may be deleted afterwards.
    converted = cache_dir / name / cache.key(str(local.resolve()), lengths, clip_bytes)
    todo = {shard: clips for shard, clips in wanted.items() if not (converted / shard).exists()}
    if todo:
        size = clip_bytes * sum(clips for shard, clips in todo.items() if not (local / shard).exists())
        if size:
            cache.reserve(local, size, f"downloading {name} {split}")
        taken = size if local.stat().st_dev == cache_dir.stat().st_dev else 0  # on one disk, both must fit
        cache.reserve(
            cache_dir,
            taken + CLIP_BYTES * sum(todo.values()),
            f"converting {name} {split} (plus any download to the same disk)",
        )
        for shard, clips in data.progress(todo.items(), f"shards of {name} {split}"):
            download.fetch(f"{address}/{shard}", local / shard)
            convert(local / shard, converted / shard, clips)
    return [converted / shard / f"{i + 1:04d}" for shard, clips in wanted.items() for i in range(clips)][:limit]


def read(source: Source, wanted: DataRequest) -> list[Clip]:
    split = "test" if wanted.split == "val" and source.protocol == "motok" else wanted.split
    found = folders(source.data, split, source.root, source.data_url, source.cache, wanted.limit)
    return npy.clips(found, source, wanted)
