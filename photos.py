"""COCO, COCO-Stuff and PASCAL VOC in their official layouts, with the labels of DINOSAUR's protocols."""

import json
import tarfile
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from PIL import Image
from tqdm import tqdm

import cache
import download
import media
from data import Clip
from metrics import VOID

COCO_URL = "http://images.cocodataset.org"
STUFF_URL = "http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset"
VOC_URL = "http://host.robots.ox.ac.uk/pascal/VOC/voc2012"

# The class ids of COCO-Stuff's 27 groups. The first 12 are things; together they are its 171 classes.
STUFF_GROUPS = [
    [1], range(2, 10), [10, 11, 13, 14, 15], range(16, 26), [27, 28, 31, 32, 33], range(34, 44),
    [44, *range(46, 52)], range(52, 62), [62, 63, 64, 65, 67, 70], range(72, 78), range(78, 83), range(84, 91),
    [92, 93, 104, 105, 109, 131, 137, 141, 152, 167, 168], [94, 97, 119, 124, 129, 134, 142, 163, 169],
    [95, 96, 128, 151, 158, 166], [98, 107, 108, 110, 112, 123, 130, 133, 156, 161, 165],
    [99, 113, 138, 146, 164], [100, 132, 139, 143], [101, *range(114, 119)], [102, 103], [106, 157],
    [111, 125, 126, 136, 140, 144, 145, 147, 149, 154, 159], [120, 148, 155, 178, 179], [121, 122, 153, 170],
    range(171, 178), [180, 181], [127, 135, 150, 160, 162, 182],
]  # fmt: skip


def stuff_labels(kind: str) -> np.ndarray:
    """A table from a COCO-Stuff pixel value (class id - 1) to its label: "objects", "stuff27" or "stuff171"."""
    table = np.full(256, VOID)
    for group, members in enumerate(STUFF_GROUPS):
        ids = np.array(members)
        table[ids - 1] = {"objects": ids * (group < 12), "stuff27": group, "stuff171": ids}[kind]
    return table


def coco_folder(folder: Path, url: str, prefix: str, limit: int | None) -> list[Path]:
    """The first `limit` images of a folder, which is filled from its zip unless it came whole."""
    index = folder.with_suffix(".index")  # the zip's order: a slice stays the same when more photos arrive
    if folder.exists() and not index.exists():
        return media.files(folder, media.PHOTOS)[:limit]

    def listed() -> list[Path]:
        return [folder / name for name in index.read_text("utf-8").splitlines()[:limit]]

    if not (index.exists() and all(path.exists() for path in listed())):
        download.unzip(url, folder, prefix, limit, index)
    return listed()


def coco_images(root: Path, url: str | None, split: str, limit: int | None) -> list[Path]:
    return coco_folder(root / split, f"{url or COCO_URL}/zips/{split}.zip", split, limit)


def coco_objects(root: Path, url: str | None, split: str) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The annotation file, and for each image's name its size and "objects". Crowds are left out."""
    file = root / "annotations" / f"instances_{split}.json"
    if not file.exists():
        archive = f"{url or COCO_URL}/annotations/annotations_trainval{split[-4:]}.zip"
        download.unzip(archive, file.parent, f"annotations/{file.name}")
    try:
        content, objects = json.loads(file.read_bytes()), defaultdict(list)
        for thing in content["annotations"]:
            if not thing.get("iscrowd"):
                objects[thing["image_id"]].append(thing)
        return file, {image["file_name"]: image | {"objects": objects[image["id"]]} for image in content["images"]}
    except (ValueError, KeyError) as error:
        raise ValueError(f"{file} is damaged, or is not a COCO instances file: {error}") from None


def coco_masks(image: dict[str, Any]) -> dict[str, np.ndarray]:
    """Where objects overlap, the instance map is void and the class map has the higher class."""
    from pycocotools import mask as rle

    size = image["height"], image["width"]
    truth, classes = np.zeros((2, *size), np.uint8)
    for i, thing in enumerate(image["objects"], 1):
        shape = thing["segmentation"]  # polygons, or run lengths as a list or packed into a string
        if isinstance(shape, list):
            polygons = [polygon for polygon in shape if len(polygon) >= 6]  # two points would be read as a box
            if not polygons:
                continue
            shape = rle.merge(rle.frPyObjects(polygons, *size))
        elif isinstance(shape["counts"], list):
            shape = rle.frPyObjects(shape, *size)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its own use of NumPy
            inside = rle.decode(shape) > 0
        truth[inside] = np.where(truth[inside], VOID, i)
        classes[inside] = classes[inside].clip(min=thing["category_id"])
    return {"truth": truth, "classes": classes}


def coco(split: str, root: Path, url: str | None, cache_dir: Path, limit: int | None) -> list[Clip]:
    if split == "train":
        return [Clip({"video": path}) for path in coco_images(root, url, "train2017", limit)]
    file, images = coco_objects(root, url, "val2017")
    clips = []
    for path in tqdm(coco_images(root, url, "val2017", limit), "reading labels", leave=False):
        if path.name not in images:
            raise ValueError(f"{path} is not listed in {file}")
        labels = cache_dir / "coco" / cache.key(file) / path.stem
        if not labels.exists():
            with cache.atomic(labels) as draft:
                draft.mkdir()
                for name, ids in coco_masks(images[path.name]).items():
                    Image.fromarray(ids).save(draft / f"{name}.png")
        clips.append(Clip({"video": path, "truth": labels / "truth.png", "classes": labels / "classes.png"}))
    return clips


def coco_stuff(root: Path, url: str | None, limit: int | None) -> list[Clip]:
    """Validation photos whose "classes" are COCO-Stuff's pixel values."""
    images, maps = coco_images(root, url, "val2017", limit), root / "stuffthingmaps" / "val2017"
    coco_folder(maps, f"{url or STUFF_URL}/stuffthingmaps_trainval2017.zip", "val2017", None)
    return [Clip({"video": path, "classes": maps / f"{path.stem}.png"}) for path in images]


def coco_boxes(root: Path, url: str | None, limit: int | None, listed: Path | None) -> list[tuple[Path, np.ndarray]]:
    """Photos with their boxes (x0, y0, x1, y1): those of val2017, or those on a list such as COCO-20k."""
    names = [Path(line).stem + ".jpg" for line in listed.read_text("utf-8-sig").split()] if listed else []
    split = "train2014" if names and "train2014" in names[0] else "val2017"
    file, images = coco_objects(root, url, split)
    if unknown := [name for name in names if name not in images]:
        raise ValueError(f"{listed} names {unknown[0]}, which is not in {file}")
    paths = coco_images(root, url, split, None if listed else limit)
    found = []
    for path in [root / split / name for name in names][:limit] if listed else paths:
        boxes = [thing["bbox"] for thing in images.get(path.name, {"objects": []})["objects"]]
        found.append((path, np.array([[x, y, x + w, y + h] for x, y, w, h in boxes])))
    return found


def voc_root(root: Path, url: str | None) -> Path:
    """The VOC2012 folder: `root` itself, or one under it, downloaded (2 GB) if there is none."""
    for folder in (root, root / "VOC2012", root / "VOCdevkit" / "VOC2012"):
        if (folder / "JPEGImages").is_dir():
            return folder
    file = root / "VOCtrainval_11-May-2012.tar"
    download.fetch(f"{url or VOC_URL}/{file.name}", file, announce=True)
    try:
        with cache.atomic(folder) as draft, tarfile.open(file) as archive:
            archive.extractall(draft / "all", filter="data")
            for part in (draft / "all" / "VOCdevkit" / "VOC2012").iterdir():
                part.rename(draft / part.name)
    except tarfile.TarError:
        raise ValueError(f"{file} is damaged; delete it to download it again") from None
    return folder


def voc_names(root: Path, *lists: str) -> set[str]:
    files = [root / "ImageSets" / f"{name}.txt" for name in lists]
    return {Path(word).stem for file in files if file.exists() for word in file.read_text("utf-8-sig").split()}


def voc(split: str, root: Path, url: str | None, limit: int | None) -> list[Clip]:
    root = voc_root(root, url)
    names = voc_names(root, "Segmentation/val")
    if split == "train":  # the paper's list, trainaug, is not in the official archive
        listed = voc_names(root, "Segmentation/trainaug")
        if not listed:
            print("no ImageSets/Segmentation/trainaug.txt: training on all listed photos outside the validation set")
        names = (listed or voc_names(root, "Segmentation/train", "Main/train", "Main/val")) - names
    clips = []
    for name in sorted(names)[:limit]:
        folders = {"truth": "SegmentationObject", "classes": "SegmentationClass"} if split == "val" else {}
        labels = {kind: root / folder / f"{name}.png" for kind, folder in folders.items()}
        labels = {kind: path for kind, path in labels.items() if path.exists()}
        clips.append(Clip({"video": root / "JPEGImages" / f"{name}.jpg"} | labels))
    return clips


def voc_boxes(root: Path, url: str | None, limit: int | None) -> list[tuple[Path, np.ndarray]]:
    """Photos of trainval (without that list, all annotated ones) with their boxes, the difficult ones too."""
    root = voc_root(root, url)
    names = voc_names(root, "Main/train", "Main/val") or {p.stem for p in media.files(root / "Annotations", {".xml"})}
    found = []
    for name in sorted(names)[:limit]:
        file = root / "Annotations" / f"{name}.xml"
        try:
            boxes = ElementTree.parse(file).findall("object/bndbox")  # not the boxes of a person's parts
            corners = [[float(box.findtext(side, "")) for side in ("xmin", "ymin", "xmax", "ymax")] for box in boxes]
        except (ElementTree.ParseError, ValueError) as error:
            raise ValueError(f"{file} is damaged: {error}") from None
        found.append((root / "JPEGImages" / f"{name}.jpg", np.array(corners)))
    return found
