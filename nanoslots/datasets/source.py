"""What every data set's function is given: which data there is, and what is wanted of it."""

import tomllib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from data import InputError, Size, warn
from nanoslots.media.read_masks import GUESS, KNOWN, Rule

WHERE = {  # the data sets that must be fetched by hand
    "tri_pd": "https://drive.google.com/drive/folders/1q5AjqhoivJb67h9MZCgUtqb4CooDrZhC "
    "(test set: https://drive.google.com/drive/folders/19NNo-EiTEXwFMFifugRakCGCxP6WcqB4)",
    "kitti": "https://www.cvlibs.net/datasets/kitti/ (the synced raw drives, and data_semantics.zip to score)",
}

# What the folder of a data set holds, unpacked or as it was downloaded.
CONTENTS = {
    "movi": ["{data}/128x128/1.0.0"],
    "coco": ["images/*201[47]", "train201[47]", "val2017", "*2017.zip", "zips/*2017.zip", "annotations/instances_*"],
    "voc": ["JPEGImages", "ImageSets/Segmentation", "VOC2012", "VOCdevkit", "VOCtrainval_11-May-2012.tar*"],
    "davis": ["JPEGImages", "ImageSets/201[67]", "DAVIS", "DAVIS-2017", "DAVIS-2017-{unsupervised}trainval-480p.zip*"],
    "npy": ["train/*/rgb.npy", "val*/*/rgb.npy", "test/*/rgb.npy"],
}
# Other forms of a data set. We cannot read these, but the user should know that before a download starts.
UNUSABLE = {
    "movi": "{data}-*.tfrecord-*",
    "voc": "VOC*",
    "davis": "DAVIS*.zip",
    "coco": "*201[47].tar*",
    "npy": "rgb.npy",
}


@dataclass
class Source:
    """Which data, where it is, and how much of it to use."""

    data: str = "toy"
    data_dir: str | None = None  # the data's folder; without it, downloads go into --cache_dir
    data_url: str | None = None  # a mirror to download from; for MOVi, the address that ends in /tfds
    cache_dir: str = "~/.cache/nanoslots"  # for converted data and features; safe to delete
    train_samples: int | None = None  # train on only the first N clips or photos
    val_samples: int | None = None  # score only the first N clips or photos
    motion_share: float = 1.0  # keep the motion masks of only this share of the training clips
    val_dir: str | None = None  # score on the clips in this folder's val/ (npy layout), not on those of --data
    protocol: Literal["own", "clips", "motok"] = "own"  # clips: score whole clips; motok: MOVi's test split at 32x32
    mask_dir: str | None = None  # for --data folder or davis: name or path of the mask folder; none for no masks
    mask_background: str | None = None  # for --data folder or npy: the background's mask value, such as 0 or 255,0,0
    mask_ignore: str | None = None  # for --data folder or npy: the mask value that scores ignore, or none
    mask_exact: bool = False  # for --data folder or npy: each mask value is an id, even on edges that look blurred
    photos: str | None = None  # for common_fate with --paste: a folder of photos to cut more objects from
    subset: Literal["none", "coco", "davis16", "davis17"] = "none"  # use the same samples as docs/results.md
    skip_seen: bool = False  # do not score the training photos of --subset coco; on if the model trained on them

    def __post_init__(self) -> None:
        if not 0 < self.motion_share <= 1:
            raise InputError("--motion_share must be above 0 and at most 1; for no motion masks, use --motion none")
        if self.protocol == "motok" and not self.data.startswith("movi_"):
            raise InputError(f"--protocol motok is for MOVi, not for --data {self.data}")
        if self.subset != "none" and not self.subset.startswith(self.data):
            raise InputError(f"--subset {self.subset} is not a part of --data {self.data}")
        if self.subset != "none" and self.mask_dir:
            raise InputError("--subset has its own masks; leave out --mask_dir")
        if self.mask_dir and self.data not in ("folder", "davis"):
            raise InputError(f"--mask_dir is for --data folder or davis, not for {self.data}")
        if (self.mask_background or self.mask_ignore) and self.data not in ("folder", "npy", "davis"):
            raise InputError(f"--mask_background and --mask_ignore are for --data folder or npy, not for {self.data}")
        self.rule  # noqa: B018  # a bad value is refused before any work

    def for_scoring(self, other: Any = None) -> "Source":
        """The source of the validation samples: the `other` one, or that of --val_dir, or this."""
        if not (other or self.val_dir):
            return self
        same = {name: getattr(self, name) for name in ("cache_dir", "val_samples", "mask_background", "mask_ignore")}
        protocol: Any = "clips" if self.protocol == "clips" else "own"
        return replace(other or Source("npy", self.val_dir), mask_exact=True, protocol=protocol, **same)

    @property
    def rule(self) -> Rule:
        """How its masks become ids. Those of a published data set are as its makers say."""
        given = Rule(self.mask_background, self.mask_ignore, self.mask_exact)
        if self.data in ("folder", "npy") or (self.data == "davis" and given != GUESS):
            return given
        return KNOWN

    @property
    def cache(self) -> Path:
        path = Path(self.cache_dir).expanduser().absolute()
        path.mkdir(parents=True, exist_ok=True)
        return path

    @cached_property
    def root(self) -> Path:
        downloads = self.data.split("_")[0] in ("movi", "coco", "voc", "davis")
        if self.data_dir is None and downloads:
            return self.cache / "downloads" / self.data.split("_")[0]
        if self.data_dir is None:
            raise InputError(f"--data {self.data} needs --data_dir{self.hint}")
        if not (downloads or Path(self.data_dir).expanduser().exists()):
            raise FileNotFoundError(f"{self.data_dir} does not exist{self.hint}")
        return self.located(Path(self.data_dir).expanduser())

    def located(self, given: Path) -> Path:
        """--data_dir may be a folder inside the data set's, or one or two above it."""
        kind = self.data.split("_")[0]
        blanks = {"data": self.data, "unsupervised": "Unsupervised-" if self.subset == "none" else ""}
        if kind not in CONTENTS or not given.exists():
            return given
        patterns = [pattern.format(**blanks) for pattern in CONTENTS[kind]]
        whole = given.absolute()
        for pattern in patterns:
            if any(given.glob(pattern)):
                return given
            for above in whole.parents[:3]:
                if any(x.is_relative_to(whole) or whole.is_relative_to(x) for x in above.glob(pattern)):
                    if kind == "npy":  # the user may mean only this split, or only this clip
                        raise InputError(f"{given} is a part of {above}; give a folder that holds train/ or val/")
                    return above
        for below in [*sorted(given.glob("*/")), *sorted(given.glob("*/*/"))]:
            if any(
                any(below.glob(pattern)) for pattern in patterns if pattern != "JPEGImages"
            ):  # many data sets have that
                warn(f"{given} does not hold {self.data} itself, so we take it from {below}")
                return below
        for depth in range(5):
            for file in given.glob("*/" * depth + UNUSABLE[kind].format(**blanks)):
                cure = "give a --data_dir DIR with that layout" + ("" if kind == "npy" else ", or an empty one")
                raise InputError(f"found {file}, but --data {self.data} reads DIR/{patterns[0]}; {cure}")
        return given

    @property
    def hint(self) -> str:
        """The end of a message about files that are not there."""
        if self.data in ("npy", "folder"):
            return "; for tensors or an .npz or .h5 file, pass the arrays to train.fit or evaluate.slots in Python"
        return f"; get the files from {WHERE[self.data]}" if self.data in WHERE else ""

    @property
    def whole_clips(self) -> bool:
        """Is an image model, too, scored on whole clips?"""
        return self.protocol != "own" or self.data == "davis"

    @cached_property
    def part(self) -> str:
        """What a score calls its samples. A data set's function may set it."""
        if self.subset != "none":
            return f"validation, of --subset {self.subset}"
        return "test" if self.protocol == "motok" or self.data == "tri_pd" else "validation"

    @cached_property
    def left_out(self) -> list[str]:
        """Why each validation sample that could not be used was not. Every report repeats it."""
        return []


@dataclass
class DataRequest:
    """What a data set's function is asked for. It returns a list of data.Clip, which have these files."""

    split: str  # "train", or "val", whose clips also get "truth" if there is any
    limit: int | None  # so many clips at most
    names: list[str]  # the files besides "video": "motion", "flow", "depth"
    size: Size  # the model's; data.py resizes, so convert to it only to save disk
    motion: str = "none"  # the value of --motion
    temporal: bool = True  # if not, photos are wanted, and a folder of frames is so many photos
    any_shape: bool = False  # the model takes a clip in its own proportions

    @property
    def with_labels(self) -> list[str]:
        return self.names if self.split == "train" else [*self.names, "truth", "classes"]


@lru_cache
def subset(name: str) -> dict[str, Any]:
    """The lists of --subset: the parts of COCO and DAVIS behind docs/results.md."""
    return dict(tomllib.loads(Path(__file__).with_name("subsets.toml").read_text("utf-8"))[name])
