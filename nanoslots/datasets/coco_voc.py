"""COCO, COCO-Stuff and PASCAL VOC in their official layouts, with the labels of DINOSAUR's protocols."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path, PureWindowsPath
from typing import Any
from xml.etree import ElementTree

import numpy as np

import data
import metrics
from data import Clip, InputError, progress
from metrics import VOID
from nanoslots.datasets import download, ground_truth
from nanoslots.datasets.source import DataRequest, Source, subset
from nanoslots.media import frames, imaging
from nanoslots.media.read_masks import KNOWN

COCO_URL = "http://images.cocodataset.org"
STUFF_URL = "http://calvin.inf.ed.ac.uk/wp-content/uploads/data/cocostuffdataset"
VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC/voc2012"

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


def coco_folder(folder: Path, url: str, limit: int | None) -> list[Path]:
    """The first `limit` images of a folder, which is filled from its zip unless it came whole."""
    index = folder.with_suffix(".index")  # the zip's order: a slice stays the same when more photos arrive
    if folder.exists() and not index.exists():
        return frames.files_in(folder, frames.PHOTOS)[:limit]

    def listed() -> list[Path]:
        return [folder / name for name in index.read_text("utf-8").splitlines()[:limit]]

    if not (index.exists() and all(path.exists() for path in listed())):
        download.unzip(url, folder, folder.name, limit, index)
    return listed()


def coco_place(root: Path, split: str) -> Path:
    if (root / "images" / split).is_dir() and not (root / split).exists():  # the layout of COCO's own README
        root = root / "images"
    return root / split


def coco_images(source: Source, split: str, limit: int | None) -> list[Path]:
    if source.subset == "coco":
        return coco_subset(source, split.removesuffix("2017"), limit)
    return coco_folder(coco_place(source.root, split), f"{source.data_url or COCO_URL}/zips/{split}.zip", limit)


def coco_subset(source: Source, split: str, limit: int | None) -> list[Path]:
    """Each photo is looked for in both official folders, and downloaded if it is in neither."""
    names = [f"{number:012}.jpg" for number in subset("coco")[split][:limit]]
    parts = ["val2017", "train2017"] if split == "train" else ["val2017"]
    folders = [coco_place(source.root, part) for part in parts]

    def missing() -> list[str]:
        return [name for name in names if not any((folder / name).exists() for folder in folders)]

    for folder in folders:
        index = folder.with_suffix(".index")
        if missing() and (index.exists() or not folder.exists()):  # else the folder is the user's, and is only read
            archive = f"{source.data_url or COCO_URL}/zips/{folder.name}.zip"
            download.unzip(archive, folder, folder.name, index=index, only=set(missing()))
    if missing():
        raise FileNotFoundError(f"{source.root} lacks {len(missing())} photos of --subset coco, such as {missing()[0]}")
    return [next(folder / name for folder in folders if (folder / name).exists()) for name in names]


def coco_objects(source: Source, split: str) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The annotation file, and for each image's name its size and "objects". Crowds are left out."""
    file = source.root / "annotations" / f"instances_{split}.json"
    if not file.exists():
        archive = f"{source.data_url or COCO_URL}/annotations/annotations_trainval{split[-4:]}.zip"
        download.unzip(archive, file.parent, f"annotations/{file.name}")
    try:
        content = json.loads(file.read_bytes())
        # Labelling tools write numbers as 640, 640.0 or "640", and may put a folder in a file's name.
        images = {as_int(image["id"]): image | {"objects": []} for image in content["images"]}
        things = [thing for thing in content["annotations"] if as_int(thing.get("iscrowd") or 0) in (0, "false")]
        classes = sorted({as_int(thing.get("category_id", 1)) for thing in things}, key=str)
        # COCO's own classes keep their numbers. Others may start at 0, or pass 254.
        official = all(isinstance(number, int) and 0 < number < VOID for number in classes)
        numbers = {c: c if official else metrics.skip_void_id(i) for i, c in enumerate(classes, 1)}
        for thing in things:
            if as_int(thing["image_id"]) not in images:
                raise ValueError(
                    f"annotation {thing.get('id')} refers to image {thing['image_id']}, which is not listed"
                )
            number = numbers[as_int(thing.get("category_id", 1))]
            images[as_int(thing["image_id"])]["objects"].append(thing | {"category_id": number})
        by_name = {PureWindowsPath(image["file_name"]).name: image for image in images.values()}
        if len(by_name) < len(content["images"]):
            raise ValueError("two of its images have the same id or the same file name")
        return file, by_name
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} is damaged, or is not a COCO instances file: {error}") from None


def as_int(value: Any) -> Any:
    """7, 7.0 and "7" are one number. Other text stays text."""
    match = re.fullmatch(r"(\d+)(\.0*)?", str(value).strip())
    return int(match[1]) if match else str(value).casefold()


def coco_shape(shape: Any, size: tuple[int, int]) -> np.ndarray:
    """One "segmentation" as a mask: polygons, or run lengths as a list or packed into a string."""
    from pycocotools import mask as rle

    if not shape:
        raise ValueError('it has no "segmentation"; a box alone serves only --task localization')
    if isinstance(shape, list):
        if not isinstance(shape[0], list) or np.shape(shape[0]) == (2,):  # one polygon, without the list around it
            shape = [shape]
        polygons = [np.array(polygon, float).ravel() for polygon in shape]
        if not all(len(polygon) % 2 == 0 and (abs(polygon) < 1e6).all() for polygon in polygons):
            raise ValueError("its polygon is not pairs of numbers")  # these would crash pycocotools
        polygons = [polygon.tolist() for polygon in polygons if len(polygon) >= 6]  # two points enclose nothing
        if not polygons:
            raise ValueError("it has no polygon of three points or more; a box alone serves only --task localization")
        if max(map(max, polygons)) <= 1:
            raise ValueError("its polygon lies in 0..1; COCO's coordinates count pixels")
        shape = rle.merge(rle.frPyObjects(polygons, *size))
    elif tuple(map(as_int, shape["size"])) != size:
        raise ValueError(f"its size is {shape['size']}, and its image's {list(size)}")
    elif isinstance(shape["counts"], list):
        if sum(shape["counts"]) != size[0] * size[1] or min(shape["counts"]) < 0:
            raise ValueError("its run lengths do not add up to its size")
        shape = rle.frPyObjects(shape | {"size": size}, *size)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # its own use of NumPy
        return rle.decode(shape | {"size": size}) > 0  # type: ignore[no-any-return]


def coco_masks(image: dict[str, Any]) -> dict[str, np.ndarray]:
    """Where objects overlap, the instance map is void and the class map has the higher class."""
    size = as_int(image["height"]), as_int(image["width"])
    truth, classes = np.zeros((2, *size), np.uint16)
    seen: dict[bytes, Any] = {}  # each mask so far, and its annotation's id
    for i, thing in enumerate(image["objects"], 1):
        try:
            inside = coco_shape(thing.get("segmentation"), size)
            if not inside.any() and not 0 < float(thing.get("area") or 0) < 10:  # COCO's own specks may miss all pixels
                raise ValueError("it covers no pixel")
            bits = np.packbits(inside).tobytes()
            if bits in seen and inside.any():
                raise ValueError(f"it repeats annotation {seen[bits]}")
            seen[bits] = thing.get("id")
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"annotation {thing.get('id')} of {image.get('file_name')}: {error}") from None
        truth[inside] = np.where(truth[inside], VOID, metrics.skip_void_id(i))
        classes[inside] = classes[inside].clip(min=thing["category_id"])
    return {"truth": truth, "classes": classes}


def listed_image(path: Path, images: dict[str, dict[str, Any]], file: Path) -> dict[str, Any]:
    """A photo's entry, with the size at which it was labelled."""
    if path.name not in images:
        raise InputError(f"{path} is not listed in {file}")
    image = images[path.name]
    size = [as_int(image.get(side)) for side in ("height", "width")]
    if not all(isinstance(side, int) for side in size) or not 0 < size[0] * size[1] <= data.MAX_PIXELS:
        raise InputError(f"{file} gives {path.name} no usable height and width")
    return image | {"height": size[0], "width": size[1]}


def in_training_subset(paths: Iterable[Path]) -> set[Path]:
    """Those that --subset coco trains on. A photo's name ends in its id, in 2014 as in 2017."""
    ids = {f"{number:012}" for number in subset("coco")["train"]}
    return {path for path in paths if path.stem[-12:] in ids}


def usable(paths: list[Path], read: Callable[[Path], Any], source: Source) -> list[Any]:
    """`read` for every photo. One whose labels are unusable is named in the report; if all are, that is an error."""
    seen = in_training_subset(paths) if source.skip_seen else set()
    if seen:
        source.left_out.append(f"{len(seen)} photos that the model may have trained on; --no-skip_seen scores them")
    found, causes = [], []
    for path in progress([path for path in paths if path not in seen], "reading labels"):
        try:
            found.append(read(path))
        except InputError as error:
            causes.append(str(error))
    if causes and not found:
        raise InputError(causes[0])
    source.left_out.extend(causes)
    return found


def coco(source: Source, wanted: DataRequest) -> list[Clip]:
    if wanted.split == "train":
        return [Clip({"video": path}, name=path.stem) for path in coco_images(source, "train2017", wanted.limit)]
    file, images = coco_objects(source, "val2017")

    @lru_cache(maxsize=1)  # both maps of a photo come from one drawing
    def drawn(path: Path) -> dict[str, np.ndarray]:
        return coco_masks(listed_image(path, images, file))

    def maps(path: Path, name: str) -> Iterator[np.ndarray]:
        ids = ground_truth.upright(drawn(path)[name], path, f"its entry in {file.name}")
        if name == "truth":
            (ids,) = ground_truth.renumbered(lambda: [ids], path, void=True)
        yield ids

    def read(path: Path) -> Clip:
        files = {"video": path}
        for name in ("truth", "classes"):
            files[name] = ground_truth.photo_labels(source.cache, [file, path, name], maps(path, name))
        return Clip(files, name=path.stem)

    return usable(coco_images(source, "val2017", wanted.limit), read, source)


def coco_stuff(source: Source, wanted: DataRequest) -> list[Clip]:
    """Validation photos whose "classes" are COCO-Stuff's pixel values."""
    photos, maps = coco_images(source, "val2017", wanted.limit), source.root / "stuffthingmaps" / "val2017"
    coco_folder(maps, f"{source.data_url or STUFF_URL}/stuffthingmaps_trainval2017.zip", None)

    def read(path: Path) -> Clip:
        classes = ground_truth.class_labels(maps / f"{path.stem}.png", path, source.cache)
        return Clip({"video": path, "classes": classes}, name=path.stem)

    return usable(photos, read, source)


def coco_boxes(source: Source, listed: Path | None = None) -> list[tuple[Path, np.ndarray]]:
    """Photos with their boxes (x0, y0, x1, y1): those of val2017, or of a list such as COCO-20k."""
    lines = frames.read_text(listed).splitlines() if listed else []
    names = [PureWindowsPath(line.strip().strip('"')).stem + ".jpg" for line in lines if line.strip()]
    names = list(dict.fromkeys(names))
    if listed and not names:
        raise InputError(f"{listed} names no photo; write one photo's name on each line")
    split = "train2014" if names and "train2014" in names[0] else "val2017"
    file, images = coco_objects(source, split)
    unknown = [name for name in names if name not in images]
    if unknown:
        raise InputError(f"{listed} names {unknown[0]}, which is not in {file}")
    paths = coco_images(source, split, None if listed else source.val_samples)
    if listed:
        paths = [coco_place(source.root, split) / name for name in names][: source.val_samples]

    def read(path: Path) -> tuple[Path, np.ndarray]:
        image, boxes = listed_image(path, images, file), []
        for thing in image["objects"]:
            try:
                x, y, w, h = np.asarray_chkfinite(thing["bbox"], float)
            except (ValueError, KeyError, TypeError):
                raise InputError(f'annotation {thing.get("id")} of {path.name} has no "bbox" of 4 numbers') from None
            boxes.append([x, y, x + w, y + h])
        return path, on_photo(np.array(boxes), (image["height"], image["width"]), path, f"its entry in {file.name}")

    return usable(paths, read, source)


def on_photo(boxes: np.ndarray, size: tuple[int, int], photo: Path, name: object) -> np.ndarray:
    """Boxes that were drawn at this size, in the pixels of the upright photo."""
    # Where a mark at the origin ends up says how the labels are to be turned.
    marks = np.zeros(size, np.uint8)
    marks[0, 0] = 1
    turned = ground_truth.upright(marks, photo, name)
    if not len(boxes):
        return boxes
    corners = boxes.reshape(-1, 2, 2) / size[::-1]  # (boxes, corner, x and y), 0 to 1
    if turned.shape != size:
        corners = corners[..., ::-1]
    mirrored = np.argwhere(turned)[0, ::-1] > 0
    corners = np.sort(np.where(mirrored, 1 - corners, corners), axis=1)
    return (corners * imaging.upright_size(photo)[::-1]).reshape(-1, 4).round(6)


def voc_root(source: Source) -> Path:
    """The VOC2012 folder: --data_dir itself, or one under it, downloaded (2 GB) if there is none."""
    root, url = source.root, source.data_url
    for folder in (root, root / "VOC2012", root / "VOCdevkit" / "VOC2012"):
        if (folder / "JPEGImages").is_dir():
            return folder
    download.unpack(f"{url or VOC_URL}/VOCtrainval_11-May-2012.tar", folder, "VOCdevkit/VOC2012", keep=root)
    return folder


def voc_names(root: Path, *lists: str) -> set[str]:
    files = [root / "ImageSets" / f"{name}.txt" for name in lists]
    return {Path(word).stem for file in files if file.exists() for word in frames.read_text(file).split()}


def voc(source: Source, wanted: DataRequest) -> list[Clip]:
    root = voc_root(source)
    names = voc_names(root, "Segmentation/val")
    if not names:
        raise FileNotFoundError(
            f"{root / 'ImageSets/Segmentation/val.txt'} is missing or empty; it must list the validation photos"
        )
    if wanted.split == "train":  # the paper's list, trainaug, is not in the official archive
        listed = voc_names(root, "Segmentation/trainaug")
        if not listed:
            print("no ImageSets/Segmentation/trainaug.txt: training on all listed photos outside the validation set")
        names = (listed or voc_names(root, "Segmentation/train", "Main/train", "Main/val")) - names
    clips = []
    for name in sorted(names)[: wanted.limit]:
        photo = root / "JPEGImages" / f"{name}.jpg"
        objects, classes = (frames.pictures_in(root / f"Segmentation{kind}").get(name) for kind in ("Object", "Class"))
        files = {"video": photo}
        if objects and wanted.split == "val":
            maps = ground_truth.mask_files([objects], [photo], replace(KNOWN, ignore=str(VOID)))
            files["truth"] = ground_truth.photo_labels(source.cache, [objects, photo, "truth"], maps)
        if classes and wanted.split == "val":
            files["classes"] = ground_truth.class_labels(classes, photo, source.cache)
        clips.append(Clip(files, name=name, stored_ids=partial(ground_truth.stored_ids, [objects], [photo])))
    return clips


def voc_boxes(source: Source) -> list[tuple[Path, np.ndarray]]:
    """Photos of trainval (without that list, all annotated ones) with their boxes, the difficult ones too."""
    root = voc_root(source)
    names = voc_names(root, "Main/train", "Main/val")
    if not names:
        names = {file.stem for file in frames.files_in(root / "Annotations", {".xml"})}
    found = []
    for name in sorted(names)[: source.val_samples]:
        file = root / "Annotations" / f"{name}.xml"
        try:
            boxes = ElementTree.parse(file).findall("object/bndbox")  # not the boxes of a person's parts
            sides = [[float(box.findtext(side, "")) for side in ("xmin", "ymin", "xmax", "ymax")] for box in boxes]
            corners = np.asarray_chkfinite(sides).reshape(-1, 4) - [1, 1, 0, 0]  # VOC counts pixels from 1
            found.append((root / "JPEGImages" / f"{name}.jpg", corners))
        except (ElementTree.ParseError, ValueError) as error:
            raise InputError(f"{file} is damaged: {error}") from None
    return found
