"""Find the objects in your own photos and videos with a trained model.

    python predict.py checkpoints/dinosaur.pt photo.jpg --out found
    python predict.py checkpoints/video.pt clip.mp4 --out found

A photo x.jpg gives x.png, whose pixel values are slot ids, and x_overlay.jpg to look at. A clip c (an
animation, a video file, or for a video model a folder of frames) gives c/00000.png, c/00001.png, ...,
c_overlay.gif and, with the video extra, c_overlay.mp4. A model with a background also gives x_tracks.csv,
with a row for each object in each frame. From Python, call predict.find.
"""

import argparse
import csv
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import find_objects

import cache
import checkpoint
import cli
import inference
import media
import visualize
from lab.explain import explain as explain_frame
from plumbing import interface, results, video
from plumbing.errors import InputError, explain, is_input_error, plain_errors, progress
from plumbing.interface import Model

SHIPPED = Path(__file__).parent / "checkpoints"
# One frame's "masks" (H, W) of ids; by id, its "slots" (K, D), "boxes" (K, 4) and "scores" (K,); and any "tokens".
Maps = dict[str, np.ndarray]
COLUMNS = "frame time id x y area x0 y0 x1 y1 score".split()  # of x_tracks.csv

# ---- Frames in, objects out --------------------------------------------------------------------


def boxes(ids: np.ndarray, slots: int) -> np.ndarray:
    """Each slot's (x0, y0, x1, y1), so that ids[y0:y1, x0:x1] holds it. All 0 if it has no pixel."""
    corners = np.zeros((slots, 4), np.int32)
    for slot, span in enumerate(find_objects(ids.astype(np.int32) + 1)):  # it passes over id 0
        if span:
            rows, columns = span
            corners[slot] = columns.start, rows.start, columns.stop, rows.stop
    return corners


def track(model: Model, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Maps]]:
    """Each RGB frame, with what is found in it at its own size."""
    for frame, out in inference.watch(model, frames):
        ids = inference.id_map(out, frame.shape[:2]).numpy()
        numbers = out["ids"].numpy() if "ids" in out else np.arange(len(out["masks"]))
        soft = out["masks"].flatten(1).float()
        # How sure the model is of an object: the mean of its soft mask, weighted by itself.
        sureness = soft.square().sum(1) / (soft.sum(1) + 1e-8)

        maps = {"masks": ids, "boxes": boxes(ids, numbers.max() + 1)}
        for name, rows in {"slots": out["slots"], "scores": sureness}.items():
            maps[name] = np.zeros((numbers.max() + 1, *rows.shape[1:]), np.float32)
            maps[name][numbers] = rows.float().cpu().numpy()
        if "tokens" in out:
            maps["tokens"] = media.resized(out["tokens"].byte().cpu().numpy(), frame.shape[:2])
        yield frame, maps


def objects(maps: Maps, frame: int, time: float) -> list[dict[str, Any]]:
    """One frame's rows of x_tracks.csv. x and y are the mean column and row of the object's pixels."""
    rows = []
    for i in np.flatnonzero(maps["boxes"][1:, 2]) + 1:
        x0, y0, x1, y1 = maps["boxes"][i].tolist()
        ys, xs = np.nonzero(maps["masks"][y0:y1, x0:x1] == i)
        centre = round(x0 + float(xs.mean()), 2), round(y0 + float(ys.mean()), 2)
        values = frame, round(time, 4), int(i), *centre, len(xs), x0, y0, x1, y1, round(float(maps["scores"][i]), 3)
        rows.append(dict(zip(COLUMNS, values, strict=True)))
    return rows


def stacked(arrays: list[np.ndarray]) -> np.ndarray:
    """The frames' arrays (K, F) as one. K grows as new objects come, which are all 0 before."""
    most = max(map(len, arrays))
    return np.stack([np.pad(array, [(0, most - len(array)), (0, 0)]) for array in arrays])


@dataclass(frozen=True)
class Part:
    """Which frames of a clip to take."""

    stride: int = 1  # take every nth frame of a clip
    start: float = 0.0  # from this second on; a folder of frames counts 24 to a second
    end: float | None = None  # and up to this second

    def timed(self, path: Path) -> Iterator[tuple[int, float, np.ndarray]]:
        """Each frame, with its number and second in the whole clip. A file's times need not be evenly spaced."""
        for t, (time, frame) in enumerate(media.timed_frames(path)):
            if self.end is not None and time >= self.end - 1e-6:
                break
            if time >= self.start - 1e-6:
                yield t, time, frame

    def frames(self, path: Path, taken: list[tuple[int, float]] | None = None) -> Iterator[np.ndarray]:
        """The frames that are taken. The list `taken`, if there is one, gets the number and second of each."""
        taken = [] if taken is None else taken
        part = Part() if media.is_photo(path) else self
        for t, time, frame in islice(part.timed(path), 0, None, self.stride):
            taken.append((t, time))
            yield frame
        if not taken:
            raise InputError(f"{path} has no frame" + " between --start and --end" * (self != Part()))


def segment(model: Model, path: Path) -> Iterator[tuple[np.ndarray, Maps]]:
    """`track` over all of a file."""
    return track(model, Part().frames(path))


@dataclass
class Found:
    """What `find` found. Id k is the same in all of these, and in every frame."""

    ids: np.ndarray  # (T, H, W): each pixel's id
    slots: np.ndarray  # (T, K, D): the vector of each id's slot
    boxes: np.ndarray  # (T, K, 4): see `boxes`
    background: bool  # id 0 is the background; if not, the model cannot say which slots are objects
    tracks: list[dict[str, Any]] = field(default_factory=list)  # with a background: the rows of x_tracks.csv
    origin: Any = field(default=None, repr=False, compare=False)  # the model, and how to get the frames again

    def explain(self, frame: int = 0) -> Image.Image:
        """The figure of --explain, for one of the frames. A notebook shows it; else call its `save`."""
        model, frames = self.origin
        number = range(len(self.ids))[frame]
        return explain_frame(model, *next(islice(inference.watch(model, frames()), number, None)))


def find(source: Any, run: str | Path | None = None, device: str = "auto", **changes: Any) -> Found:
    """The objects in a photo, a video, a folder of frames, a PIL image, or an RGB array (H, W, 3) or (T, H, W, 3).

    With no `run`, it takes the shipped checkpoint for photos or for video. Further keywords are
    the flags of the command: slots=12, stride=2, start=1.5.
    """
    parser = cli.Parser(None, exits=False)
    parser.add_settings("", Part())
    checkpoint.add_changes(parser)
    args = parser.parse_args(cli.as_flags(changes))
    part = cli.fill(Part, vars(args))

    taken: list[tuple[int, float]] = []
    frames: Iterable[np.ndarray]
    again: Callable[[], Iterator[np.ndarray]]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        is_video, frames, again = not media.is_photo(path), part.frames(path, taken), partial(part.frames, path)
    elif part.start or part.end is not None:
        raise InputError("start and end are in seconds, which only a file has; slice the array")
    else:
        frames = media.as_frames(source)[:: part.stride]
        is_video, again = len(frames) > 1, partial(iter, frames)
        taken = [(t, t * part.stride / 24) for t in range(len(frames))]  # as for a folder of frames
    run = run or SHIPPED / ("video.pt" if is_video else "dinosaur.pt")
    model, _ = checkpoint.load_model(run, cli.pick_device(device), **checkpoint.changes(args))
    found = [maps for _, maps in track(model, frames)]
    slots, corners = (stacked([maps[name] for maps in found]) for name in ("slots", "boxes"))
    background = interface.options(model).background
    rows = [row for t, maps in enumerate(found if background else []) for row in objects(maps, t, taken[t][1])]
    return Found(np.stack([maps["masks"] for maps in found]), slots, corners, background, rows, (model, again))


# ---- Files -------------------------------------------------------------------------------------


def save_cutouts(frame: np.ndarray, maps: Maps, background: bool, folder: Path, name: str) -> None:
    """Each object's box, transparent where it is not the object."""
    folder.mkdir(exist_ok=True)
    for i in np.flatnonzero(maps["boxes"][:, 2]):
        x0, y0, x1, y1 = maps["boxes"][i]
        if i or not background:
            inside = maps["masks"][y0:y1, x0:x1, None] == i
            rgba = np.dstack([frame[y0:y1, x0:x1], np.full(inside.shape, 255, np.uint8)]) * inside
            Image.fromarray(rgba).save(folder / f"id{i}_{name}.png", compress_level=3)


def shrunk(array: np.ndarray, longest: int) -> np.ndarray:
    """A picture or an id map, with no side longer than this."""
    scale = longest / max(array.shape[:2])
    height, width = (max(1, round(side * scale)) for side in array.shape[:2])
    return media.resized(array, (height, width)) if scale < 1 else array


def draw(frame: np.ndarray, ids: np.ndarray, longest: int, background: bool) -> np.ndarray:
    """The overlay. With a `background`, the objects get boxes."""
    frame, ids = shrunk(frame, longest), shrunk(ids, longest)
    picture = visualize.overlay(frame, ids, background)
    return visualize.boxed(picture, boxes(ids, int(ids.max()) + 1)) if background else picture


def mp4(path: Path, size: tuple[int, ...], rate: float) -> Any:
    """A context that gives a function to append an RGB frame. The size is taken from the frames."""
    return video.writer(path, rate)


def write(model: Model, path: Path, to: dict[str, Path], args: argparse.Namespace) -> str:
    """Write an input's results to the places in `to`, frame by frame. Returns what was found."""
    part, is_photo = cli.fill(Part, vars(args)), media.is_photo(path)
    background = interface.options(model).background
    stems = []
    if args.keep_names and path.is_dir():
        stems = [photo.stem for photo in media.photos_in(path)]
    if len({stem.casefold() for stem in stems}) < len(stems):
        raise InputError(f"--keep_names cannot be used on {path}: two of its frames differ only in their ending")

    taken: list[tuple[int, float]] = []
    seen: set[int] = set()
    slots, corners = [], []
    with ExitStack() as files:
        if not is_photo:
            rate = media.frame_rate(path) / part.stride
            to_gif = files.enter_context(visualize.gif_writer(to["overlay"], rate))
            to_mp4 = files.enter_context(video.writer(to["video"], rate)) if find_spec("av") else None
        if background:
            table = csv.DictWriter(files.enter_context(to["tracks"].open("w", newline="")), COLUMNS)
            table.writeheader()

        for t, (frame, maps) in enumerate(progress(track(model, part.frames(path, taken)), path.name, unit="frame")):
            number = taken[t][0] if args.keep_names else t
            name = stems[number] if stems else f"{number:05d}"
            seen.update(np.flatnonzero(maps["boxes"][:, 2]))
            for kind in ["masks", "tokens"] if args.tokens else ["masks"]:
                results.save_ids(maps[kind], to[kind] if is_photo else to[kind] / f"{name}.png")
            if is_photo:
                Image.fromarray(draw(frame, maps["masks"], 2048, background)).save(to["overlay"], quality=90)
            elif to_mp4:
                overlay = draw(frame, maps["masks"], 4096, background)  # players go no larger
                to_mp4(overlay)
                to_gif(shrunk(overlay, 640))  # a large GIF is huge
            else:
                to_gif(draw(frame, maps["masks"], 640, background))
            if background:
                table.writerows(objects(maps, number, taken[t][1]))
            if args.cutouts:
                save_cutouts(frame, maps, background, to["cutouts"], name)
            if args.save_slots:
                slots.append(maps["slots"])
                corners.append(maps["boxes"])

    if args.save_slots:
        np.savez(to["slots"], slots=stacked(slots), boxes=stacked(corners))
    if args.explain:
        explain_frame(model, *next(inference.watch(model, part.frames(path)))).save(to["explained"])
    found = counted(len(seen - {0}), "object") if background else f"{counted(len(seen), 'slot')} in use"
    return found if is_photo else f"{found} in {counted(len(taken), 'frame')}"


def segment_file(model: Model, path: Path, out: results.Folder, args: argparse.Namespace) -> None:
    name = path.resolve().name if os.path.isdir(path) else path.stem
    while len(os.fsencode(name)) > 230:  # room for our endings, within the 255 bytes of a file's name
        name = name[:-1]
    endings = results.OF_PHOTO if media.is_photo(path) else results.OF_CLIP
    with cache.writing(out.path / name), out.drafts(endings) as drafts:
        found = write(model, path, drafts, args)
        given = out.publish(drafts, name)
    note = "" if given == name else f", as the name {name} is taken"
    print(f"{path} -> {out.path / (given + endings['overlay'])}{note}\n{found}")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint file")
    parser.add_argument("inputs", nargs="+", type=cli.path, help="photos, GIFs, video files and folders")
    parser.add_argument("--out", type=cli.path, default=Path("predictions"), help="the folder for the results")
    parser.add_argument("--overwrite", action="store_true", default=False, help="replace results of the same name")
    checkpoint.add_changes(parser)
    parser.add_settings("clips", Part())
    parser.add_argument("--clips", action="store_true", default=False, help="any model: a folder of photos is a clip")
    parser.add_argument("--keep_names", action="store_true", default=False, help="name a clip's masks as its frames")
    parser.add_argument("--save_slots", action="store_true", default=False, help="also write slots and boxes, as .npz")
    parser.add_argument("--cutouts", action="store_true", default=False, help="also write objects as transparent PNGs")
    parser.add_argument("--explain", action="store_true", default=False, help="also draw what each slot does")
    parser.add_argument("--tokens", action="store_true", default=False, help="MoTok: also write token maps")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    args = parser.parse_args(argv)
    model, settings = checkpoint.load_model(args.run, cli.pick_device(args.device), **checkpoint.changes(args))
    if args.tokens and (settings.get("space") != "vq" or settings["tokens"] > 256):
        raise InputError("--tokens needs a MoTok model with --space vq and at most 256 tokens")

    paths, problems = [], []
    for given in args.inputs:
        found = list(media.find(given, model.temporal or args.clips)) if os.path.isdir(given) else [given]
        if args.out.resolve() != given.resolve() and args.out.resolve().is_relative_to(given.resolve()):
            found = [p for p in found if not p.resolve().is_relative_to(args.out.resolve())]  # earlier results
        paths += found
        if not found:
            problems.append(f"{given} holds no photo or video")
    out = results.Folder(args.out, paths, args.overwrite)
    for path in dict.fromkeys(paths):
        try:
            segment_file(model, path, out, args)
        except Exception as error:  # one bad file must not lose the others
            if not is_input_error(error):
                raise
            problems.append(explain(error))
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
