"""Labels of any data set, checked against their frames and converted once for data.py."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import data
from data import InputError, check_proportions, same_proportions
from metrics import VOID
from nanoslots import cache
from nanoslots.media import imaging, read_masks
from nanoslots.media.read_masks import GUESS, KNOWN, Mask, Rule

VERSION = 3  # part of the cache's key: raise it when the rule for labels changes


def renumbered(maps: Callable[[], Iterable[np.ndarray]], name: object, void: bool) -> Iterator[np.ndarray]:
    """A published data set's id maps, which `maps` gives anew at each call. `void` says whether 255 is void."""
    rule = replace(KNOWN, ignore=str(VOID) if void else "none")
    return read_masks.ids(lambda: map(Mask, maps()), name, rule)


def upright(ids: np.ndarray, photo: Path, name: object) -> np.ndarray:
    """Labels checked against their photo, and turned upright if they were drawn on it as it is stored."""
    turn, stored, shown = imaging.orientation(photo)
    if turn not in range(2, 9) or not same_proportions(ids.shape, stored):
        check_proportions(ids.shape, shown, name, photo)
        return ids
    if same_proportions(ids.shape, shown):
        raise InputError(f"{photo} has an EXIF rotation, and {name} may show it either way up; save the photo upright")
    turned = {5: ids.T, 6: np.rot90(ids, -1), 7: ids[::-1, ::-1].T, 8: np.rot90(ids)}
    return np.ascontiguousarray(turned[turn])


def mask_files(masks: list[Path | None], photos: list[Path], rule: Rule = GUESS) -> Iterator[np.ndarray]:
    """The ids of these files, each checked against its photo."""

    @lru_cache(maxsize=1)  # the rule goes through a clip more than once, and a photo need not be decoded again
    def fitted(file: Path, photo: Path) -> Mask:
        mask = read_masks.read(file)
        return replace(mask, values=upright(mask.values, photo, file))

    def read() -> Iterator[Mask | None]:
        return (fitted(file, photo) if file else None for file, photo in zip(masks, photos, strict=True))

    return read_masks.ids(read, next(filter(None, masks)), rule)


def photo_labels(cache_dir: Path, inputs: list[object], maps: Iterator[np.ndarray]) -> Path:
    """One id map as an image file, to be cropped like its photo. `maps` runs only if that is not there yet."""
    path = cache_dir / "labels" / f"{cache.key(VERSION, *inputs)}.png"
    if not path.exists():
        ids = next(maps)
        with data.atomic(path) as draft:
            Image.fromarray(ids).save(draft, compress_level=1)
    return path


def class_labels(mask: Path, photo: Path, cache_dir: Path) -> Path:
    """Unlike an object, a class keeps its number, which means the same in every photo."""

    def maps() -> Iterator[np.ndarray]:
        ids = upright(read_masks.stored_numbers(mask), photo, mask)
        if ids.max() > VOID:
            raise InputError(f"{mask} has colours or ids past 255; a class mask must be a grey or palette image")
        yield ids.astype(np.uint8)

    return photo_labels(cache_dir, [mask, photo, "classes"], maps())


def stored_ids(masks: list[Any], photos: list[Path], t: int) -> np.ndarray:
    """For Clip.stored_ids."""
    return upright(read_masks.stored_numbers(masks[t]), photos[t], masks[t])


def frame_of(array: Any, t: int) -> np.ndarray:
    """The same for an array (T, H, W, 1), or its file."""
    return data.as_array(array)[t]


def array_ids(file: Any, name: object, rule: Rule, cache_dir: Any) -> Any:
    """The ids of an array (T, H, W, 1). A file gives a file in the cache."""

    def maps() -> Iterator[np.ndarray]:
        array = data.as_array(file)
        if array.dtype == bool:
            array = array.view(np.uint8)
        # If the ids count on past 255, that is an id like its two neighbours.
        counts_on = all(any((ids == neighbour).any() for ids in array) for neighbour in (VOID - 1, VOID + 1))
        ignore = rule.ignore or ("none" if counts_on else str(VOID))
        yield from read_masks.ids(lambda: map(Mask, array.reshape(array.shape[:3])), name, replace(rule, ignore=ignore))

    if isinstance(file, Path):
        return cache.stacked(cache_dir / "labels", [VERSION, rule, file], maps())
    return np.stack(list(maps()))
