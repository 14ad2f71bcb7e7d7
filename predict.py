"""Find the objects in your own photos and videos with a trained model.

    python predict.py checkpoints/dinosaur.pt photo.jpg --out found
    python predict.py checkpoints/video.pt clip.mp4 --out found

A photo x.jpg gives x.png, whose pixel values are slot ids, and x_overlay.jpg to look at. A clip c (an
animation, a video file, or for a video model a folder of frames) gives c/00000.png, c/00001.png, ...,
c_overlay.gif and, with the video extra, c_overlay.mp4. From Python, call predict.find.
"""

import os
import sys
import unicodedata
import zipfile
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import find_objects

import cache
import checkpoint
import cli
import inference
import media
import visualize
from plumbing import interface, marks, video
from plumbing.errors import InputError, explain, is_input_error, plain_errors, progress
from plumbing.interface import Model

SHIPPED = Path(__file__).parent / "checkpoints"
Maps = dict[str, np.ndarray]  # one frame's "masks" (H, W) of ids, "slots" (K, D), "boxes" (K, 4), and any "tokens"

# ---- Frames in, objects out --------------------------------------------------------------------


def boxes(ids: np.ndarray, slots: int) -> np.ndarray:
    """Each slot's (x0, y0, x1, y1), so that ids[y0:y1, x0:x1] holds it. All 0 if it has no pixel."""
    corners = np.zeros((slots, 4), np.int32)
    for slot, span in enumerate(find_objects(ids + 1)):  # it passes over id 0
        if span:
            rows, columns = span
            corners[slot] = columns.start, rows.start, columns.stop, rows.stop
    return corners


def track(model: Model, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, Maps]]:
    """Each RGB frame, with what is found in it at its own size."""
    options, source = interface.options(model), iter(frames)
    waiting: deque[np.ndarray] = deque()  # the model reads a few frames ahead of its output
    frame: Any = None

    def tensor(frame: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        return torch.from_numpy(media.resized(frame, size)).permute(2, 0, 1) / 255

    def seen() -> Iterator[dict[str, torch.Tensor]]:
        while group := list(islice(source, options.vit_every)):
            waiting.extend(group)
            yield {"video": tensor(group[0], inference.input_size(model, group[0].shape[:2]))[None]}

    def guides() -> Iterator[torch.Tensor | None]:
        nonlocal frame
        while waiting:
            frame = waiting.popleft()
            size = inference.guide_size(model, inference.input_size(model, frame.shape[:2]))
            yield tensor(frame, size) if options.refine else None

    for out in inference.follow(model, seen(), guides()):
        ids = inference.harden(out["masks"], frame.shape[:2]).numpy()
        maps = {"masks": ids, "slots": out["slots"].float().cpu().numpy(), "boxes": boxes(ids, len(out["masks"]))}
        if "tokens" in out:
            maps["tokens"] = media.resized(out["tokens"].byte().cpu().numpy(), frame.shape[:2])
        yield frame, maps


@dataclass(frozen=True)
class Part:
    """Which frames of a clip to take."""

    stride: int = 1  # take every nth frame of a clip
    start: float = 0.0  # from this second on; a folder of frames counts 24 to a second
    end: float | None = None  # and up to this second

    def numbered(self, path: Path) -> Iterator[tuple[int, np.ndarray]]:
        """Each frame, and its number in the whole clip. Times are the file's own, which need not be evenly spaced."""
        for t, (time, frame) in enumerate(media.timed_frames(path)):
            if self.end is not None and time >= self.end - 1e-6:
                break
            if time >= self.start - 1e-6:
                yield t, frame

    def frames(self, path: Path, numbers: list[int] | None = None) -> Iterator[np.ndarray]:
        """The frames that are taken. The list `numbers`, if there is one, gets the number of each."""
        numbers = [] if numbers is None else numbers
        part = Part() if media.is_photo(path) else self
        for t, frame in islice(part.numbered(path), 0, None, self.stride):
            numbers.append(t)
            yield frame
        if not numbers:
            raise InputError(f"{path} has no frame" + " between --start and --end" * (self != Part()))


def segment(model: Model, path: Path) -> Iterator[tuple[np.ndarray, Maps]]:
    """`track` over all of a file."""
    return track(model, Part().frames(path))


@dataclass
class Found:
    """What `find` found. Slot k is the same in all three arrays, and in every frame."""

    ids: np.ndarray  # (T, H, W): each pixel's slot
    slots: np.ndarray  # (T, K, D): each slot's vector
    boxes: np.ndarray  # (T, K, 4): see `boxes`
    background: bool  # slot 0 is the background; if not, the model cannot say which slots are objects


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

    frames: Iterable[np.ndarray]
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        is_video, frames = not media.is_photo(path), part.frames(path)
    elif part.start or part.end is not None:
        raise InputError("start and end are in seconds, which only a file has; slice the array")
    else:
        frames = media.as_frames(source)[:: part.stride]
        is_video = len(frames) > 1
    run = run or SHIPPED / ("video.pt" if is_video else "dinosaur.pt")
    model, _ = checkpoint.load_model(run, cli.pick_device(device), **checkpoint.changes(args))
    found = [maps for _, maps in track(model, frames)]
    ids, slots, corners = (np.stack([maps[name] for maps in found]) for name in ("masks", "slots", "boxes"))
    return Found(ids, slots, corners, interface.options(model).background)


# ---- Files -------------------------------------------------------------------------------------


def save_ids(ids: np.ndarray, path: Path) -> None:
    image = Image.fromarray(ids)
    image.putpalette(visualize.PALETTE.tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, pnginfo=visualize.png_mark(), compress_level=3)


def outputs(path: Path, stem: Path) -> dict[str, Path]:
    ids, overlay = (".png", ".jpg") if media.is_photo(path) else ("", ".gif")
    endings = {"masks": ids, "tokens": f"_tokens{ids}", "overlay": f"_overlay{overlay}", "slots": "_slots.npz"}
    endings |= {} if ids else {"video": "_overlay.mp4"}
    return {kind: stem.with_name(stem.name + ending) for kind, ending in endings.items()}


def shrunk(array: np.ndarray, longest: int) -> np.ndarray:
    """A picture or an id map, with no side longer than this."""
    scale = longest / max(array.shape[:2])
    height, width = (max(1, round(side * scale)) for side in array.shape[:2])
    return media.resized(array, (height, width)) if scale < 1 else array


def draw(frame: np.ndarray, ids: np.ndarray, longest: int, background: bool) -> np.ndarray:
    """The overlay. With a `background`, the objects get boxes."""
    frame, ids = shrunk(frame, longest), shrunk(ids, longest)
    picture = visualize.overlay(frame, ids, background)
    return visualize.boxed(picture, boxes(ids, 255)) if background else picture


def mp4(path: Path, size: tuple[int, ...], rate: float) -> Any:
    """A context that gives a function to append an RGB frame. The size is taken from the frames."""
    return video.writer(path, rate)


def save_slots(kept: dict[str, list[np.ndarray]], path: Path) -> None:
    np.savez(path, slots=kept["slots"], boxes=kept["boxes"])
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = marks.MARK.encode()


def write(
    model: Model,
    path: Path,
    to: dict[str, Path],
    tokens: bool,
    slots: bool = False,
    part: Part | None = None,
    keep_names: bool = False,
) -> None:
    """All results are written under other names, and replace earlier ones only when they are whole."""
    part, is_photo = part or Part(), media.is_photo(path)
    background = interface.options(model).background
    numbers: list[int] = []
    results = iter(progress(track(model, part.frames(path, numbers)), path.name, unit="frame"))
    first = next(results)  # an unreadable input fails here, before anything is written
    stems = [photo.stem for photo in media.photos_in(path)] if keep_names and path.is_dir() else []
    if len({stem.casefold() for stem in stems}) < len(stems):
        raise InputError(f"--keep_names cannot be used on {path}: two of its frames differ only in their ending")
    id_maps = ["masks", "tokens"] if tokens else ["masks"]
    kinds = [*id_maps, "overlay", *["slots"] * slots, *["video"] * bool("video" in to and find_spec("av"))]
    rate = media.frame_rate(path) / part.stride
    longest = 2048 if is_photo else 640  # of the overlay: a large GIF is huge
    kept: dict[str, list[np.ndarray]] = {"slots": [], "boxes": []}

    with ExitStack() as files:
        drafts = {kind: files.enter_context(marks.replacing(to[kind])) for kind in kinds}
        append = files.enter_context(video.writer(drafts["video"], rate, to["video"])) if "video" in drafts else None

        def overlays() -> Iterator[np.ndarray]:
            for t, (frame, maps) in enumerate(chain([first], results)):
                name = stems[numbers[t]] if stems else f"{numbers[t] if keep_names else t:05d}"
                for kind in id_maps:
                    with cache.writing(to[kind]):
                        save_ids(maps[kind], drafts[kind] if is_photo else drafts[kind] / f"{name}.png")
                for name in kept if slots else []:
                    kept[name].append(maps[name])
                picture = draw(frame, maps["masks"], 4096 if append else longest, background)  # players go no larger
                if append:
                    append(picture)
                yield shrunk(picture, longest)

        with cache.writing(to["overlay"]):
            if is_photo:
                Image.fromarray(next(overlays())).save(drafts["overlay"], quality=90, comment=marks.MARK)
            else:
                visualize.write_gif(drafts["overlay"], overlays(), rate)
        if slots:
            with cache.writing(to["slots"]):
                save_slots(kept, drafts["slots"])
    for kind in to.keys() - kinds:  # what an earlier run wrote besides would not match the new masks
        marks.remove(to[kind])


def plan(paths: list[Path], out: Path) -> dict[Path, dict[str, Path]]:
    """Where each input's results go: x, or else x_2 and so on. Only earlier results are ever replaced."""

    def plain(path: Path) -> str:  # as file systems that ignore case and accents' encoding see it
        return unicodedata.normalize("NFC", str(path.resolve())).casefold()

    taken, planned = {plain(p) for path in paths for p in (path, path.parent)}, {}
    numbers: dict[str, Iterator[int]] = defaultdict(lambda: count(1))  # each name goes on where it was
    for path in dict.fromkeys(paths):
        name = path.resolve().name if os.path.isdir(path) else path.stem
        while len(os.fsencode(name)) > 230:  # room for our endings, within the 255 bytes of a file's name
            name = name[:-1]
        for n in numbers[name.casefold()]:
            to = outputs(path, out / (name if n == 1 else f"{name}_{n}"))
            if all(map(marks.is_free, to.values())) and taken.isdisjoint(map(plain, to.values())):
                break
        taken.update(map(plain, to.values()))
        planned[path] = to
    return planned


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint file")
    parser.add_argument("inputs", nargs="+", type=cli.path, help="photos, GIFs, video files and folders")
    parser.add_argument("--out", type=cli.path, default=Path("predictions"), help="the folder for the results")
    checkpoint.add_changes(parser)
    parser.add_settings("clips", Part())
    parser.add_argument("--clips", action="store_true", default=False, help="any model: a folder of photos is a clip")
    parser.add_argument("--keep_names", action="store_true", default=False, help="name a clip's masks as its frames")
    parser.add_argument("--save_slots", action="store_true", default=False, help="also write slots and boxes, as .npz")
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
    for path, to in plan(paths, args.out).items():
        try:
            write(model, path, to, args.tokens, args.save_slots, cli.fill(Part, vars(args)), args.keep_names)
            print(f"{path} -> {to['overlay']}")
        except Exception as error:  # one bad file must not lose the others
            if not is_input_error(error):
                raise
            problems.append(explain(error))
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
