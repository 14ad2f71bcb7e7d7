"""From a data set's name to the list of clips that data.py reads, downloading and converting as needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

import cache
import driving
import footage
import media
import motion
import movi
import photos
import toy
from data import Clip, Size
from plumbing import interface, subsets
from plumbing.errors import InputError, progress
from plumbing.interface import Model, Pretrained
from plumbing.labels import GUESS, KNOWN, Rule

MOVI = [f"movi_{letter}" for letter in "abcde"]
PAPER_DATA = [*MOVI, "tri_pd", "kitti", "coco", "voc"]
FROM_FLOW = {"flow": motion.moving_objects, "parallax": motion.outlined_objects, "salient": motion.outlined_objects}
NPY_MOTION = dict.fromkeys(FROM_FLOW, "forward_flow") | {"files": "estimated", "gt": "moving", "all": "segment"}


@dataclass
class Source:
    """Which data, where it is, and how much of it to use."""

    data: str = "toy"
    data_dir: str | None = None  # where the data is, or is to go; default for downloads: in the cache
    data_url: str | None = None  # a mirror to download from; for MOVi, the address that ends in /tfds
    cache_dir: str = "~/.cache/nanoslots"  # for converted data and features; safe to delete
    train_samples: int | None = None  # use only the first so many clips or photos to train
    val_samples: int | None = None  # and to score
    protocol: Literal["own", "clips", "motok"] = "own"  # clips: any model on whole clips; motok: MOVi's test at 32x32
    mask_dir: str | None = None  # folder, davis: the folder of masks, by name or path; none if there are none
    mask_background: str | None = None  # folder, npy: the background's value in the masks, as 0 or 255,255,255
    mask_ignore: str | None = None  # folder, npy: the value that no score counts, or none
    mask_exact: bool = False  # folder, npy: every value in a mask is an object, even if it looks like a blend
    photos: str | None = None  # common_fate with --paste: a folder of photos to cut more things from
    subset: Literal["none", "coco", "davis16", "davis17"] = "none"  # take just the samples behind docs/results.md
    skip_seen: bool = False  # coco: score no photo that --subset coco trains on; on for a model that saw them

    def __post_init__(self) -> None:
        if self.protocol == "motok" and self.data not in MOVI:
            raise InputError(f"--protocol motok is for MOVi, not for --data {self.data}")
        if self.subset != "none" and not self.subset.startswith(self.data):
            raise InputError(f"--subset {self.subset} is not a part of --data {self.data}")
        if self.subset != "none" and self.mask_dir:
            raise InputError("--subset has masks of its own, and takes no --mask_dir")
        if self.mask_dir and self.data not in ("folder", "davis"):
            raise InputError(f"--mask_dir is for --data folder or davis, not for {self.data}")

    def chosen(self, split: str, limit: int | None) -> list[Path] | None:
        """The photos, or folders of frames, of --subset."""
        if self.subset == "none":
            return None
        if self.subset == "coco":
            return subsets.coco(split, self.root, self.data_url, limit)
        return subsets.davis(self.subset, split, self.root, self.data_url, self.cache, limit)

    def unseen(self, paths: list[Path]) -> set[Path]:
        """Those of these photos that may be scored. The number of the others is noted."""
        if not (self.skip_seen and self.data.startswith("coco")):
            return set(paths)
        if seen := set(filter(subsets.was_seen, paths)):
            self.left_out.append(f"{len(seen)} photos that the model may have trained on; --no-skip_seen scores them")
        return set(paths) - seen

    @property
    def rule(self) -> Rule:
        """How its masks become ids. Those of a published data set are as its makers say."""
        given = Rule(self.mask_background, self.mask_ignore, self.mask_exact)
        if self.data in ("folder", "npy") or self.data == "davis" and given != GUESS:
            return given
        if self.mask_background or self.mask_ignore:
            raise InputError(f"--mask_background and --mask_ignore are for --data folder or npy, not for {self.data}")
        return KNOWN

    @property
    def cache(self) -> Path:
        path = Path(self.cache_dir).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        return path

    @property
    def root(self) -> Path:
        downloads = self.data in (*MOVI, "coco", "coco_stuff", "voc", "davis")
        if self.data_dir is None and downloads:
            return self.cache / "downloads" / self.data.split("_")[0]
        where = f"; get the files from {driving.WHERE[self.data]}" if self.data in driving.WHERE else ""
        if self.data_dir is None:
            raise InputError(f"--data {self.data} needs --data_dir{where}")
        if not (downloads or Path(self.data_dir).expanduser().exists()):
            raise FileNotFoundError(f"{self.data_dir} does not exist{where}")
        return Path(self.data_dir).expanduser()

    @property
    def whole_clips(self) -> bool:
        """Is an image model, too, scored on whole clips?"""
        return self.protocol != "own" or self.data == "davis"

    @cached_property
    def left_out(self) -> list[str]:
        """Why each validation sample that could not be used was not. Every report repeats it."""
        return []


@dataclass
class Wanted:
    """What a data set's function is asked for. It returns a list of data.Clip, which have these files."""

    split: str  # "train", or "val", whose clips also get "truth" if there is any
    limit: int | None  # so many clips at most
    names: list[str]  # the files besides "video": "motion", "flow", "depth"
    size: Size  # the model's; data.py resizes, so convert to it only to save disk
    motion: str = "none"  # the value of --motion
    temporal: bool = True  # if not, photos are wanted, and a folder of frames is so many photos
    any_shape: bool = False  # the model takes a clip in its own proportions


# ---- The npy layout ----------------------------------------------------------------------------


def toy_folders(split: str, cache_dir: Path, count: int | None, kind: str = "toy") -> list[Path]:
    return toy.write(kind, split, cache_dir / f"{kind}{toy.VERSION}", count)


def npy_folders(split: str, root: Path) -> list[Path]:
    for name in ["train"] if split == "train" else ["val", "validation", "test"]:
        if (root / name).is_dir():
            return [path for path in media.listing(root / name) if path.is_dir()]
    return []


def npy_clip(folder: Path, names: list[str], source: str, cache_dir: Path, rule: Rule = KNOWN) -> Clip:
    """One folder of the npy layout. Its files are checked now, not when training first meets them."""
    stems = dict(video="rgb", flow="forward_flow", depth="depth", truth="segment")
    stems["motion"] = NPY_MOTION.get(source, "")
    files = {name: folder / f"{stems[name]}.npy" for name in ["video", *names]}
    if "truth" in names:  # to score and draw, the frames alone will do
        files["classes"] = folder / "classes.npy"
        files = {name: path for name, path in files.items() if name == "video" or path.exists()}
    arrays = {}
    for name, path in files.items():
        if not path.exists():
            why = f"; --motion {source} needs it" if name == "motion" else ""
            raise FileNotFoundError(f"{path} is missing{why}")
        try:
            arrays[name] = array = np.load(path, mmap_mode="r")
        except (ValueError, EOFError):
            raise InputError(f"{path} is damaged, or is not a NumPy array") from None
        if array.dtype.kind not in "buif":
            raise InputError(f"{path} holds {array.dtype.name} values, which are not numbers")
        channels = {"rgb": 3, "forward_flow": 2}.get(path.stem, 1)
        shaped = array.ndim >= 3 and array.size and (array.shape[3:] or (1,)) == (channels,)
        if not shaped or len(array) != len(arrays["video"]):
            raise InputError(f"{path} has shape {array.shape}, not (frames of rgb.npy, height, width, {channels})")
        if name == "video" and array.dtype != np.uint8:
            raise InputError(f"{path} is {array.dtype}, whose range is unclear; save it as uint8, 0 to 255")
        footage.check_proportions(array.shape[1:], arrays["video"].shape[1:], path, files["video"])
        if name in ("depth", "flow") and not all(np.isfinite(frame).all() for frame in array):
            raise InputError(f"{path} holds inf or NaN; give such pixels, the sky's for one, a finite value")
        if name == "classes" and (array.dtype.kind == "f" or not 0 <= array.min() <= array.max() <= 255):
            raise InputError(f"{path} must hold integers from 0 to 255")
        if name == "depth" and array.min() < 0:
            raise InputError(f"{path} holds {array.min():.3g}; a depth cannot be negative")

    for name in files.keys() & {"truth", "motion"}:
        if name == "motion" and source in FROM_FLOW:
            find = FROM_FLOW[source]
            key = [files[name], motion.VERSION, find.__name__]
            files[name] = cache.stacked(cache_dir / "motion", key, map(find, arrays[name]))
        else:
            taught = Rule(rule.background or "0", rule.ignore, exact=True)  # an estimate may be ragged, or all object
            files[name] = footage.npy_labels(files[name], cache_dir, rule if name == "truth" else taught)
    return Clip(files, range(len(arrays["video"])), folder.name)


def npy_clips(folders: list[Path], source: Source, wanted: Wanted) -> list[Clip]:
    names = wanted.names if wanted.split == "train" else [*wanted.names, "truth"]
    folders = progress(folders, f"preparing {wanted.split}")
    return [npy_clip(folder, names, wanted.motion, source.cache, source.rule) for folder in folders]


# ---- The data sets: one function each, and a line in the table ---------------------------------


def from_toy(source: Source, wanted: Wanted) -> list[Clip]:
    return npy_clips(toy_folders(wanted.split, source.cache, wanted.limit, source.data), source, wanted)


def from_npy(source: Source, wanted: Wanted) -> list[Clip]:
    return npy_clips(npy_folders(wanted.split, source.root)[: wanted.limit], source, wanted)


def from_movi(source: Source, wanted: Wanted) -> list[Clip]:
    split = "test" if wanted.split == "val" and source.protocol == "motok" else wanted.split
    folders = movi.folders(source.data, split, source.root, source.data_url, source.cache, wanted.limit)
    return npy_clips(folders, source, wanted)


def from_driving(source: Source, wanted: Wanted) -> list[Clip]:
    reader = driving.tri_pd if source.data == "tri_pd" else driving.kitti
    converted = source.cache / "{}_{}_{}x{}".format(source.data, wanted.split, *wanted.size)
    masks = "flow" if wanted.motion in FROM_FLOW else wanted.motion  # a street has no ruling plane
    return reader(wanted.split, source.root, converted, wanted.limit, wanted.size, wanted.names, masks)


def from_coco(source: Source, wanted: Wanted) -> list[Clip]:
    chosen = source.chosen(wanted.split, wanted.limit)
    return photos.coco(wanted.split, source.root, source.data_url, source.cache, wanted.limit, source.left_out, chosen)


def from_coco_stuff(source: Source, wanted: Wanted) -> list[Clip]:
    return photos.coco_stuff(source.root, source.data_url, wanted.limit, source.cache)


def from_voc(source: Source, wanted: Wanted) -> list[Clip]:
    return photos.voc(wanted.split, source.root, source.data_url, wanted.limit, source.cache)


def from_footage(source: Source, wanted: Wanted) -> list[Clip]:
    """A user's folder, or DAVIS. They have no flow but what is estimated, and no motion masks of their own."""
    names = [name for name in wanted.names if name != "motion" or wanted.motion in FROM_FLOW]
    size = None if wanted.any_shape else wanted.size
    split, cache_dir, masks, left_out = wanted.split, source.cache, wanted.motion, source.left_out
    labels = footage.Masks(source.mask_dir, source.rule, source.root)
    if source.data == "folder":
        return footage.folder(
            split, source.root, cache_dir, wanted.limit, size, names, wanted.temporal, masks, left_out, labels
        )
    if (paths := source.chosen(split, wanted.limit)) is None:
        paths = footage.davis(split, source.root, source.data_url)[: wanted.limit]
    if not source.mask_dir and any(
        twin.name == "Annotations_unsupervised" for p in paths[:1] for twin in footage.twins(p)
    ):
        labels = replace(labels, folder="Annotations_unsupervised")  # DAVIS 2017 may have both kinds
    return footage.convert_all(paths, split, cache_dir, size, names, True, masks, left_out, labels)


Slice = tuple[int | None, int | None]  # how many samples to train on, and to score; None is all


@dataclass
class DataSet:
    read: Callable[[Source, Wanted], list[Clip]]
    quick: Slice = (None, None)
    gpu: Slice = (None, None)  # within 30 GB of disk
    whole: str = ""  # what all of it takes, for `paper` to say before it starts


DATASETS = {
    "toy": DataSet(from_toy, gpu=(10_000, 64)),
    "shapes": DataSet(from_toy, gpu=(10_000, 64)),
    "scenes": DataSet(from_toy, gpu=(2000, 64)),
    # A MOVi clip is about 8 MB to download, and 7 MB more when it is converted.
    **dict.fromkeys(MOVI, DataSet(from_movi, (190, 32), (1400, 100), "up to 80 GB to download and 150 GB of disk")),
    "tri_pd": DataSet(from_driving, (24, 8), (100, 51), "no download, and about 340 GB of disk"),
    "kitti": DataSet(from_driving, (16, 200), (60, 200), "no download, and about 170 GB of disk"),
    "coco": DataSet(from_coco, (3000, 500), (40_000, 2000), "20 GB to download, and with features up to 95 GB of disk"),
    "voc": DataSet(from_voc, (3000, 500), whole="2 GB to download and 4 GB of disk"),
    "davis": DataSet(from_footage, quick=(30, 10)),
    "npy": DataSet(from_npy),
    "folder": DataSet(from_footage),
}
DATA = list(DATASETS)
SLICES = {name: entry.quick for name, entry in DATASETS.items() if any(entry.quick)}


def preset(name: str, data: str) -> Source:
    entry = DATASETS[data]
    train, val = {"quick": entry.quick, "gpu": entry.gpu}.get(name, (None, None))
    return Source(data, train_samples=train, val_samples=val)


def cost(source: Source, steps: int) -> str:
    """What `paper` is about to spend."""
    whole = DATASETS[source.data].whole
    data = f"; all of {source.data} takes {whole}" if whole else ""
    return f"preset paper is {steps:,} steps{data}. --preset gpu is sized for an hour on one card and 30 GB of disk."


def wanted_by(model: Model, source: Source, split: str) -> Wanted:
    """Training takes what the model needs. Validation takes labels in place of motion masks."""
    names = [name for name in model.needs if name != "video" and (split == "train" or name != "motion")]
    size = model.config.height, model.config.width
    wanted = Wanted(split, source.train_samples, names, size, interface.options(model).motion, model.temporal)
    if split == "train":
        return wanted
    temporal = model.temporal or source.whole_clips
    any_shape = temporal and isinstance(model, Pretrained)
    return replace(wanted, limit=source.val_samples, temporal=temporal, any_shape=any_shape)


def load(source: Source, wanted: Wanted) -> list[Clip]:
    _ = source.rule  # a flag that cannot apply is refused before any work
    read = from_coco_stuff if source.data == "coco_stuff" else DATASETS[source.data].read
    found = read(source, wanted)
    if wanted.split == "train":
        return found
    unseen = source.unseen([clip.files["video"] for clip in found])
    return [clip for clip in found if clip.files["video"] in unseen]


def clips(source: Source, split: str, model: Model) -> list[Clip]:
    """The clips of "train" or "val", for this model."""
    wanted = wanted_by(model, source, split)
    found = load(source, wanted)
    if split == "train":
        if source.subset != "none" and not found:
            raise InputError(f"--subset {source.subset} is for scoring only")
        if not found:
            where = f"; get the files from {driving.WHERE[source.data]}" if source.data in driving.WHERE else ""
            place = source.data_dir or f"--data {source.data}"
            raise FileNotFoundError(f"found nothing to train on in {place}; docs/data.md has the layout{where}")
        for lacking in set(wanted.names) - set(found[0].files):
            flag = {"motion": f"--motion {wanted.motion}", "truth": "--boxes"}.get(lacking, "this model's target")
            raise InputError(f"--data {source.data} has no {lacking} for {flag}")
    return found
