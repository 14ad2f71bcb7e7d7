"""The files that predict.py writes for one input."""

import argparse
import csv
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import data
from data import InputError
from nanoslots import cli, interface, visualize
from nanoslots.interface import Model
from nanoslots.media import frames, imaging, results, video
from nanoslots.prediction import objects
from nanoslots.prediction.objects import FrameRange, Maps


def save_cutouts(frame: np.ndarray, maps: Maps, background: bool, folder: Path, name: str) -> None:
    """Each object's box, transparent where it is not the object."""
    folder.mkdir(exist_ok=True)
    for i, (x0, y0, x1, y1), _ in objects.visible(maps, background):
        inside = maps["masks"][y0:y1, x0:x1, None] == i
        rgba = np.dstack([frame[y0:y1, x0:x1], np.full(inside.shape, 255, np.uint8)]) * inside
        Image.fromarray(rgba).save(folder / f"id{i}_{name}.png", compress_level=3)


def shrunk(array: np.ndarray, longest: int) -> np.ndarray:
    """A picture or an id map, with no side longer than this."""
    scale = longest / max(array.shape[:2])
    height, width = (max(1, round(side * scale)) for side in array.shape[:2])
    return imaging.resized(array, (height, width)) if scale < 1 else array


def draw(frame: np.ndarray, ids: np.ndarray, longest: int, background: bool) -> np.ndarray:
    """The overlay. With a `background`, the objects get boxes."""
    frame, ids = shrunk(frame, longest), shrunk(ids, longest)
    picture = visualize.see_through(frame, ids, background)
    return visualize.boxed(picture, ids) if background else picture


def overlays(files: ExitStack, path: Path, to: dict[str, Path], stride: int) -> dict[int, Callable[[np.ndarray], None]]:
    """Open an input's overlays. Returns the functions that take a picture, each by the longest side that it takes."""
    if frames.is_photo(path):
        return {2048: lambda picture: Image.fromarray(picture).save(to["overlay"], quality=90)}
    rate = frames.frame_rate(path) / stride
    writers = {640: files.enter_context(video.gif_writer(to["overlay"], rate))}  # a large GIF is huge
    if find_spec("av"):  # the video extra
        writers[4096] = files.enter_context(video.writer(to["video"], rate))  # players go no larger
    return writers


def write(model: Model, path: Path, to: dict[str, Path], args: argparse.Namespace) -> str:
    """Write an input's results to the places in `to`, frame by frame. Returns what was found."""
    part, is_photo = cli.fill(FrameRange, vars(args)), frames.is_photo(path)
    background = interface.has_background(model)
    stems = [photo.stem for photo in frames.photos_in(path)] if args.keep_names and path.is_dir() else []
    if len({stem.casefold() for stem in stems}) < len(stems):
        raise InputError(
            f"--keep_names cannot be used on {path}: two frames have the same name, apart from case or extension"
        )

    palettes = {"masks": visualize.PALETTE}
    if args.tokens:
        palettes["tokens"] = visualize.token_colours(model)
    taken: list[tuple[int, float]] = []
    seen: set[int] = set()
    kept = []
    with ExitStack() as files:
        writers = overlays(files, path, to, part.stride)
        if background:
            table = csv.DictWriter(files.enter_context(to["tracks"].open("w", newline="")), objects.COLUMNS)
            table.writeheader()
        found = data.progress(
            objects.track(model, part.frames(path, taken)), f"frames of {path.name}", part.count(path)
        )
        for t, (frame, maps) in enumerate(found):
            number, time = taken[t]
            if not args.keep_names:  # a frame that a damaged file has lost still leaves its gap
                number = (number - taken[0][0]) // part.stride
            name = stems[number] if stems else f"{number:05d}"
            seen.update(i for i, _, _ in objects.visible(maps, background))
            for kind, palette in palettes.items():
                results.save_ids(maps[kind], to[kind] if is_photo else to[kind] / f"{name}.png", palette=palette)
            overlay = draw(frame, maps["masks"], max(writers), background)
            for longest, append in writers.items():
                append(shrunk(overlay, longest))
            if background:
                table.writerows(objects.rows_of(maps, number, time))
            if args.cutouts:
                save_cutouts(frame, maps, background, to["cutouts"], name)
            if args.save_slots:
                kept.append({kind: maps[kind] for kind in ("ids", "slots", "boxes")})

    if args.save_slots:
        slots, boxes = (objects.by_id([kept], kind)[0] for kind in ("slots", "boxes"))
        np.savez_compressed(to["slots"], slots=slots, boxes=boxes)
    outcome = counted(len(seen), "object") if background else f"{counted(len(seen), 'slot')} in use"
    return outcome if is_photo else f"{outcome} in {counted(len(taken), 'frame')}"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
