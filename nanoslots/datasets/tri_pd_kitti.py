"""TRI-PD and KITTI, in their official layouts and those of MoTok's authors, converted once for data.py."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import data
from data import Clip, InputError, Size, progress, warn
from nanoslots import cache, motion
from nanoslots.datasets import folders, ground_truth, npy
from nanoslots.datasets.source import WHERE, DataRequest, Source
from nanoslots.media import frames, imaging, read_masks

PD_SIZE, KITTI_SIZE = (480, 968), (368, 1248)  # the paper's; scores are taken at a quarter of them
PD_CAMERAS = [f"camera_0{n}" for n in (1, 5, 6, 7, 8, 9)]
PD_BANNED = {  # scenes that the authors leave out for their extreme light or weather
    "train": {
        2, 8, 12, 18, 29, 38, 40, 43, 44, 49, 50, 53, 63, 79, 90, 94, 100, 103, 106, 111, 112, 124, 125, 127,
        148, 159, 166, 169, 170, 171, 187, 191, 200, 202, 217, 218, 225, 229, 232, 236, 237, 245, 249,
    },
    "val": {25, 31},
}  # fmt: skip
PD_MASKS = {"files": "est_masks", "gt": "moving_masks", "all": "ari_masks"}
BYTES = {"video": 3, "motion": 1, "flow": 8, "depth": 4}  # for each converted pixel


def objects(masks: list[Path], photos: list[Path] | None = None) -> Iterator[np.ndarray]:
    """The ids of these files, which have no void. Masks to score by are checked against their photos."""

    def maps() -> Iterator[np.ndarray]:
        for t, mask in enumerate(masks):
            ids = read_masks.stored_numbers(mask)
            yield ground_truth.upright(ids, photos[t], mask) if photos else ids

    return ground_truth.renumbered(maps, masks[0], void=False)


def renumber(maps: Iterable[np.ndarray], smallest: int = 0) -> Iterator[np.ndarray]:
    """Ids as 1, 2, ... in each frame, without objects that have not yet been larger than `smallest` pixels."""
    seen: set[int] = set()
    for ids in maps:
        areas = np.bincount(ids.ravel())
        seen |= set(np.flatnonzero(areas > smallest).tolist()) - {0}
        kept = sorted(seen.intersection(np.flatnonzero(areas).tolist()))[:254]
        table = np.zeros(len(areas), np.uint8)
        table[kept] = np.arange(1, len(kept) + 1)
        yield table[ids]


def own_cache(source: Source, wanted: DataRequest) -> Path:
    return source.cache / "{}_{}_{}x{}".format(source.data, wanted.split, *wanted.size)


def check_there(paths: list[Path], cure: str) -> None:
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing; {cure}")


def reserve(cache_dir: Path, frames: int, names: list[str], size: Size) -> None:
    """What is in the cache already need not fit again."""
    done = sum(file.stat().st_size for file in cache_dir.rglob("*.npy"))
    total = frames * size[0] * size[1] * sum(BYTES[name] for name in {"video", *names})
    if total > done:
        cache.reserve(cache_dir, total - done, "converting frames")


def pd_read(path: Path, name: str) -> np.ndarray:
    """One TRI-PD file as the paper uses it."""
    if name == "flow":  # 16 bits each for dx and dy, low byte first, spanning -1 to 1 times the frame
        with data.opened(path) as image:
            r, g, b, a = np.moveaxis(np.asarray(image, np.float32), -1, 0)
        array = (np.stack([b + 256 * a, r + 256 * g], -1) / 65535 * 2 - 1) * np.array(r.shape, np.float32)
    elif name == "depth":
        array = np.load(path)["data"].clip(0, 999).astype(np.float32)
    else:
        array = imaging.read_photo(path)
    return pd_view(array)


def pd_view(array: np.ndarray) -> np.ndarray:
    """Halved, and without the top 128 rows of sky."""
    return imaging.resized(array, (PD_SIZE[0] + 128, PD_SIZE[1]))[128:]


def pd_truth(maps: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Only objects over 500 pixels in the first frame that has any are scored; later ones are background."""
    kept = np.array([], int)
    for ids in maps:
        if not len(kept):
            kept = np.flatnonzero(np.bincount(ids.ravel())[1:] > 500)[:254] + 1
        ids = imaging.resized(ids, (PD_SIZE[0] // 4, PD_SIZE[1] // 4))
        yield np.where(np.isin(ids, kept), np.searchsorted(kept, ids) + 1, 0).astype(np.uint8)


def tri_pd(source: Source, wanted: DataRequest) -> list[Clip]:
    split, root, size, cache_dir = wanted.split, source.root, wanted.size, own_cache(source, wanted)

    def converted(name: str, paths: list[Path], rgb: list[Path]) -> Iterator[np.ndarray]:
        if name == "truth":
            return pd_truth(map(pd_view, objects(paths, rgb)))
        if name != "motion":
            arrays: Iterator[np.ndarray] = (pd_read(path, name) for path in paths)
        elif wanted.motion in npy.FROM_FLOW:
            arrays = (motion.moving_objects(pd_read(path, "flow")) for path in paths)
        else:
            arrays = renumber(map(pd_view, objects(paths)), 300)
        return (imaging.resized(array, size) for array in arrays)

    top = root / "train" if (root / "train").is_dir() else root
    if split == "val":
        top = root / "test"
    scenes = [s for s in sorted(top.glob("scene_*[0-9]")) if int(s.name.split("_")[-1]) not in PD_BANNED[split]]
    videos = [(s, camera) for s in scenes for camera in PD_CAMERAS if (s / "rgb" / camera).is_dir()][: wanted.limit]
    step = 4 if split == "val" else 1  # the paper scores at 5 frames a second
    taken = [frames.files_in(scene / "rgb" / camera, {".png"})[::step] for scene, camera in videos]
    names = ["video", "truth"] if split == "val" else ["video", *wanted.names]
    reserve(cache_dir, sum(map(len, taken)), [name for name in names if name != "truth"], size)

    jobs: dict[str, list[cache.Job]] = {name: [] for name in names}
    for (scene, camera), rgb in zip(videos, taken, strict=True):
        kinds = {"video": "rgb", "truth": "ari_masks", "flow": "motion_vectors_2d", "depth": "depth"}
        kinds["motion"] = PD_MASKS.get(wanted.motion, kinds["flow"])
        if kinds["motion"] == "est_masks" and (scene / "raft_seg").is_dir():  # its name in an earlier release
            kinds["motion"] = "raft_seg"
        for name in names:
            paths = [scene / kinds[name] / camera / (f.stem + (".npz" if name == "depth" else ".png")) for f in rgb]
            check_there(paths, f"get it from {WHERE['tri_pd']}")
            jobs[name].append(([name, size, 1, *paths], partial(converted, name, paths, rgb)))

    if "motion" in names and wanted.motion in npy.FROM_FLOW.keys() - {"flow"}:
        warn(f"a street has no ruling plane, so --motion {wanted.motion} runs the method of --motion flow")
    clips = [Clip({}, range(len(rgb))) for rgb in taken]
    for name in names:
        places = cache.checked_stacks(cache_dir, name, jobs[name], earlier=cache_dir / "driving")
        for clip, place, job in zip(progress(clips, f"converting {name}"), places, jobs[name], strict=True):
            clip.files[name] = cache.filled(place, job)
    return clips


def kitti_truth(path: Path, official: bool, photo: Path) -> Iterator[np.ndarray]:
    """Officially a value is 256 * class + instance, and instance 0 is road, sky and the like."""
    ids = ground_truth.upright(read_masks.stored_numbers(path), photo, path)
    if official and ids.max() < 256:
        raise InputError(f"{path} has 8 bits, which cannot hold KITTI's class and instance; use the original file")
    ids = np.where(ids % 256 > 0, ids, 0) if official else ids
    for compact in ground_truth.renumbered(lambda: [ids], path, void=False):
        yield imaging.resized(compact, (KITTI_SIZE[0] // 4, KITTI_SIZE[1] // 4))


def kitti(source: Source, wanted: DataRequest) -> list[Clip]:
    root, size, cache_dir = source.root, wanted.size, own_cache(source, wanted)
    clips = []
    if wanted.split == "val":  # 200 single frames
        places = [root / name for name in ("training/image_2", "data_semantics/training/image_2", "test/rgb", "rgb")]
        images = frames.pictures_in(next(filter(Path.is_dir, places), places[0]))
        taken = list(images.values())[: wanted.limit]
        read = folders.clip_reader(taken, [], size, cache_dir)
        for image in taken:
            clips.append(replace(read(image), name=image.stem))
            mask = image.parent.with_name("instance") / image.name
            truth = kitti_truth(mask, official=image.parent.name == "image_2", photo=image)
            clips[-1].files["truth"] = cache.stacked(cache_dir / "driving", [mask], truth)
        return clips

    cameras = "*_sync/image_0[23]/data"  # the official layout has a folder for each date above these
    videos = sorted([*root.glob(cameras), *root.glob(f"*/{cameras}")], key=lambda path: path.parts[-3:])[: wanted.limit]
    reserve(cache_dir, sum(len(folders.sources(video)) for video in videos), wanted.names, size)
    estimated = [name for name in wanted.names if name != "motion" or wanted.motion in npy.FROM_FLOW]
    read = folders.clip_reader(videos, estimated, size, cache_dir)
    for video in progress(videos, "converting train"):
        clips.append(read(video))
        if "motion" in wanted.names and wanted.motion == "files":
            paths = [video.with_name("raft_seg") / frame.name for frame in folders.sources(video)]
            check_there(paths, f"use --motion flow, or get it from {WHERE['tri_pd'].split()[0]}")
            masks = renumber(imaging.resized(ids, size) for ids in objects(paths))
            clips[-1].files["motion"] = cache.stacked(cache_dir / "driving", [size, *paths], masks)
    return clips
