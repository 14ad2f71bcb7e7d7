"""From a data set's name to the list of clips that data.py reads, downloading and converting as needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import data
from data import Clip, InputError, as_array, opened
from nanoslots import interface
from nanoslots.cli import Settings
from nanoslots.datasets import coco_voc, davis, folders, movi, npy, own_samples, rendered, tri_pd_kitti
from nanoslots.datasets.source import DataRequest, Source
from nanoslots.interface import Model, Pretrained

Slice = tuple[int | None, int | None]  # how many samples to train on, and to score; None is all


@dataclass
class DataSet:
    read: Callable[[Source, DataRequest], list[Clip]]
    quick: Slice = (None, None)
    gpu: Slice = (None, None)  # within 30 GB of disk, 6 GB of features, and a quarter of an hour of two cores
    cost: str = ""  # what all of it takes, for `paper` to say before it starts


MOVI_COST = "up to 80 GB to download and 150 GB of disk, and 106 GB more for DINOSAUR's features"
DATASETS = {
    "toy": DataSet(npy.built_in, gpu=(10_000, 64)),
    "shapes": DataSet(npy.built_in, gpu=(5000, 64)),
    "scenes": DataSet(npy.built_in, gpu=(1000, 64)),
    "scenes_wild": DataSet(npy.built_in, gpu=(4000, 64)),
    "scenes_track": DataSet(npy.built_in, gpu=(4000, 64)),
    # A MOVi clip is about 8 MB to download, and 7 MB more when it is converted.
    **dict.fromkeys(movi.NAMES, DataSet(movi.read, (190, 32), (1400, 100), MOVI_COST)),
    "tri_pd": DataSet(tri_pd_kitti.tri_pd, (24, 8), (100, 51), "no download, and about 340 GB of disk"),
    "kitti": DataSet(tri_pd_kitti.kitti, (16, 200), (60, 200), "no download, and about 170 GB of disk"),
    "coco": DataSet(coco_voc.coco, (3000, 500), (15_000, 2000), "20 GB to download and up to 95 GB of disk"),
    "voc": DataSet(coco_voc.voc, (3000, 500), cost="2 GB to download and 4 GB of disk"),
    "davis": DataSet(davis.read, quick=(30, 10)),
    "npy": DataSet(npy.read),
    "folder": DataSet(folders.read),
}


def preset(name: str, data: str) -> Source:
    entry = DATASETS[data]
    train, val = {"quick": entry.quick, "gpu": entry.gpu}.get(name, (None, None))
    return Source(data, train_samples=train, val_samples=val)


def cost(source: Source, steps: int) -> str:
    """What `paper` is about to spend."""
    whole = DATASETS[source.data].cost
    data = f"; all of {source.data} takes {whole}" if whole else ""
    return f"preset paper is {steps:,} steps{data}. --preset gpu is sized for an hour on one card and 30 GB of disk."


def check_data_dir(given: Settings, settings: Settings) -> None:
    """The built-in clips need no folder. Whoever names one means other data."""
    if "data_dir" in given and "data" not in given and settings["data"] in rendered.KINDS:
        raise InputError("--data_dir needs --data, to say what is in it: folder, npy, coco and so on")


def source_of(data: Any, split: str, **flags: Any) -> Source:
    """One of our names, or a user's own samples for this split, with the flags of a Source."""
    unknown = flags.keys() - vars(Source()).keys()
    if unknown:
        raise InputError(f"{min(unknown)} is not a flag of the data, such as val_samples or cache_dir")
    if not isinstance(data, str):
        flags = {"mask_exact": True} | flags
        return own_samples.OwnSource("npy", samples=own_samples.Samples(data), split=split, **flags)
    if data not in DATASETS:
        raise InputError(f"data must be samples of your own, or one of {', '.join(DATASETS)}, not {data}")
    return Source(data, **flags)


def wanted_by(model: Model, source: Source, split: str) -> DataRequest:
    """Training takes what the model needs. Validation takes labels in place of motion masks."""
    unwanted = ["video", "features"] if split == "train" else ["video", "features", "motion"]
    names = [name for name in model.needs if name not in unwanted]
    size = model.config.height, model.config.width
    wanted = DataRequest(split, source.train_samples, names, size, interface.motion_source(model), model.temporal)
    if split == "train":
        return wanted
    temporal = model.temporal or source.whole_clips
    any_shape = temporal and isinstance(model, Pretrained)
    return replace(wanted, limit=source.val_samples, temporal=temporal, any_shape=any_shape)


def load(source: Source, wanted: DataRequest) -> Any:
    cache_dir = source.cache
    data.sweep(cache_dir, depth=3)
    if isinstance(source, own_samples.OwnSource):
        return own_samples.read(source, wanted)
    read = coco_voc.coco_stuff if source.data == "coco_stuff" else DATASETS[source.data].read
    found = read(source, wanted)
    special = []  # a photo that is no JPEG may be in a format that only the package reads
    for clip in found:
        if clip.is_photo and not clip.files["video"].is_relative_to(cache_dir):
            with opened(clip.files["video"]) as image:
                if image.format != "JPEG":
                    special.append(clip)
    read_photo = folders.photo_reader([clip.files["video"] for clip in special], None, cache_dir)
    for clip in special:
        clip.files["video"] = read_photo(clip.files["video"])
    return found


def clips(source: Source, split: str, model: Model) -> Any:
    """The clips of "train" or "val", for this model."""
    wanted = wanted_by(model, source, split)
    found = load(source, wanted)
    if split != "train":
        return found
    if source.subset != "none" and not found:
        raise InputError(f"--subset {source.subset} is for scoring only")
    if not found:
        place = source.data_dir or f"--data {source.data}"
        raise FileNotFoundError(f"found nothing to train on in {place}; docs/data.md has the layout{source.hint}")
    lacking = min(set(wanted.names) - set(found[0].files), default=None)
    if lacking:
        flag = {"motion": f"--motion {wanted.motion}", "truth": "--boxes"}.get(lacking, "this model's target")
        raise InputError(f"--data {source.data} has no {lacking} for {flag}")
    if source.motion_share < 1:
        if "motion" not in wanted.names or not isinstance(found, list):
            raise InputError("--motion_share needs a model that learns from motion masks, and clips in files or arrays")
        return with_few_motion_masks(found, source.motion_share)
    return found


@dataclass
class NoMotion:
    """Empty motion masks, made when read. A real array of zeros would be copied into every loader process."""

    frame_shape: tuple[int, ...]

    def __getitem__(self, frames: list[int]) -> np.ndarray:
        return np.zeros((len(frames), *self.frame_shape), np.uint8)


def with_few_motion_masks(found: list[Clip], share: float) -> list[Clip]:
    """The first clips keep their motion masks. In the others, nothing is marked as moving."""
    kept = max(1, round(share * len(found)))
    rest = []
    for clip in found[kept:]:
        nothing = NoMotion(as_array(clip.files["motion"]).shape[1:])
        rest.append(replace(clip, files=clip.files | {"motion": nothing}))
    return found[:kept] + rest
