"""From a data set's name to the list of clips that data.py reads, downloading and converting as needed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import cache
import driving
import footage
import media
import motion
import movi
import photos
import toy
from data import Clip

MOVI = [f"movi_{letter}" for letter in "abcde"]
PAPER_DATA = [*MOVI, "tri_pd", "kitti", "coco", "voc"]
DATA = ["toy", *PAPER_DATA, "npy", "folder"]
# How many training and validation samples `quick` takes. A MOVi clip is about 8 MB to download.
SLICES = dict.fromkeys(MOVI, (190, 32)) | dict(coco=(3000, 500), voc=(3000, 500), tri_pd=(24, 8), kitti=(16, 200))
NPY_MOTION = {"flow": "forward_flow", "files": "estimated", "gt": "moving", "all": "segment"}


@dataclass
class Source:
    """Which data, where it is, and how much of it to use."""

    data: str = "toy"
    data_dir: str | None = None  # where the data is, or is to go; default for downloads: in the cache
    data_url: str | None = None  # a mirror to download from; for MOVi, the address that ends in /tfds
    cache_dir: str = "~/.cache/nanoslots"  # for converted data and features; safe to delete
    train_samples: int | None = None  # use only the first so many clips or photos to train
    val_samples: int | None = None  # and to score

    @property
    def cache(self) -> Path:
        path = Path(self.cache_dir).expanduser()
        path.mkdir(parents=True, exist_ok=True)
        return path

    @property
    def root(self) -> Path:
        downloads = self.data in (*MOVI, "coco", "coco_stuff", "voc")
        if self.data_dir is None and downloads:
            return self.cache / "downloads" / self.data.split("_")[0]
        where = f"; get the files from {driving.WHERE[self.data]}" if self.data in driving.WHERE else ""
        if self.data_dir is None:
            raise ValueError(f"--data {self.data} needs --data_dir{where}")
        if not (downloads or Path(self.data_dir).expanduser().exists()):
            raise FileNotFoundError(f"{self.data_dir} does not exist{where}")
        return Path(self.data_dir).expanduser()


def toy_folders(split: str, cache_dir: Path, count: int | None) -> list[Path]:
    seeds = range(count or 600) if split == "train" else range(10**6, 10**6 + (count or 64))
    folders = [cache_dir / f"toy{toy.VERSION}" / split / str(seed) for seed in seeds]
    for seed, folder in zip(tqdm(seeds, "drawing toy clips", leave=False), folders, strict=True):
        if not folder.exists():
            with cache.atomic(folder) as draft:
                draft.mkdir()
                for name, array in toy.make_clip(seed).items():
                    np.save(draft / name, array)
    return folders


def npy_folders(split: str, root: Path) -> list[Path]:
    for name in ["train"] if split == "train" else ["val", "validation", "test"]:
        if (root / name).is_dir():
            return [path for path in media.listing(root / name) if path.is_dir()]
    return []


def npy_clip(folder: Path, names: list[str], source: str, cache_dir: Path) -> Clip:
    """One folder of the npy layout. Its files are checked now, not when training first meets them."""
    stems = dict(video="rgb", flow="forward_flow", depth="depth", truth="segment", motion=NPY_MOTION.get(source))
    files = {name: folder / f"{stems[name]}.npy" for name in ["video", *names]}
    if "truth" in names:  # to score and draw, the frames alone will do
        files = {name: path for name, path in files.items() if name == "video" or path.exists()}
    arrays = {}
    for name, path in files.items():
        if not path.exists():
            why = f"; --motion {source} needs it" if name == "motion" else ""
            raise FileNotFoundError(f"{path} is missing{why}")
        try:
            arrays[name] = array = np.load(path, mmap_mode="r")
        except (ValueError, EOFError):
            raise ValueError(f"{path} is damaged, or is not a NumPy array") from None
        channels = {"rgb": 3, "forward_flow": 2}.get(path.stem, 1)
        shaped = array.ndim >= 3 and array.size and (array.shape[3:] or (1,)) == (channels,)
        if not shaped or len(array) != len(arrays["video"]):
            raise ValueError(f"{path} has shape {array.shape}, not (frames of rgb.npy, height, width, {channels})")
        if name == "video" and array.dtype != np.uint8:
            raise ValueError(f"{path} is {array.dtype}, whose range is unclear; save it as uint8, 0 to 255")
    if "motion" in files and source == "flow":
        masks = map(motion.moving_objects, arrays["motion"])
        files["motion"] = cache.stacked(cache_dir / "motion", [files["motion"], motion.VERSION], masks)
    return Clip(files, range(len(arrays["video"])))


def clips(source: Source, split: str, model: Any) -> list[Clip]:
    """The clips of "train", with what the model needs; or of "val", with labels in place of motion masks."""
    size, motion_source = (model.config.height, model.config.width), getattr(model.config, "motion", "none")
    names = [name for name in model.needs if name != "video" and (split == "train" or name != "motion")]
    name, url, cache_dir = source.data, source.data_url, source.cache
    limit = source.train_samples if split == "train" else source.val_samples
    if name == "coco":
        found = photos.coco(split, source.root, url, cache_dir, limit)
    elif name == "coco_stuff":
        found = photos.coco_stuff(source.root, url, limit)
    elif name == "voc":
        found = photos.voc(split, source.root, url, limit)
    elif name == "folder":
        names_here = [n for n in names if n != "motion" or motion_source == "flow"]
        found = footage.folder(split, source.root, cache_dir, limit, size, names_here, model.temporal)
    elif name in driving.WHERE:
        reader = driving.tri_pd if name == "tri_pd" else driving.kitti
        converted = cache_dir / "{}_{}_{}x{}".format(name, split, *size)
        found = reader(split, source.root, converted, limit, size, names, motion_source)
    else:
        if name == "toy":
            folders = toy_folders(split, cache_dir, limit)
        elif name == "npy":
            folders = npy_folders(split, source.root)[:limit]
        else:
            folders = movi.folders(name, split, source.root, url, cache_dir, limit)
        wanted = names if split == "train" else [*names, "truth"]
        progress = tqdm(folders, f"preparing {split}", leave=False)
        found = [npy_clip(folder, wanted, motion_source, cache_dir) for folder in progress]

    if split == "train":
        if not found:
            where = f"; get the files from {driving.WHERE[name]}" if name in driving.WHERE else ""
            raise FileNotFoundError(f"found nothing to train on in {source.root}; docs/data.md has the layout{where}")
        for lacking in set(names) - set(found[0].files):
            flag = f"--motion {motion_source}" if lacking == "motion" else "this --space"
            raise ValueError(f"--data {name} has no {lacking} for {flag}")
    return found
