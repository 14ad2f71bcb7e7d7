"""Find the objects in your own photos and videos with a trained model.

    python predict.py checkpoints/dinosaur.pt photo.jpg --out found
    python predict.py checkpoints/video.pt clip.mp4 --out found

A photo x.jpg gives x.png, whose pixel values are slot ids, and x_overlay.jpg to look at.

A clip is an animation or a video file. For a video model, a folder of frames is a clip too. A clip named c gives
c/00000.png, c/00001.png, ... and c_overlay.gif. If the `video` extra is installed, it also gives c_overlay.mp4.

A model with a background slot also gives x_tracks.csv, with a row for each object in each frame.
From Python, call predict.find.
"""

import nanoslots  # must come before torch, which reads its thread settings only once

# isort: split
import argparse
import os
import sys
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from data import InputError, drafts_for
from nanoslots import after_training, checkpoint, cli, interface
from nanoslots.interface import Model
from nanoslots.lab.explain import explain
from nanoslots.media import frames, imaging, results
from nanoslots.prediction import inference, objects, writer
from nanoslots.prediction.objects import FrameRange
from train import Parser, as_flags, one_line, pick_device, plain_errors

# ---- From Python -------------------------------------------------------------------------------


@dataclass
class Found:
    """The result of `find`. An id has the same meaning in all of these fields, and in every frame."""

    ids: np.ndarray  # (T, H, W): each pixel's id
    slots: np.ndarray  # (T, K, D): the vector of each id's slot
    boxes: np.ndarray  # (T, K, 4): each id's box (x0, y0, x1, y1); column x1 and row y1 are outside the box
    background: bool  # True if id 0 is the background; if False, the model cannot say which slots are objects
    tracks: list[dict[str, Any]] = field(default_factory=list)  # the rows of x_tracks.csv, if `background` is True
    origin: Any = field(default=None, repr=False, compare=False)  # the model, and how to get the frames again

    def explain(self, frame: int = 0) -> Image.Image:
        """The figure of --explain for one frame. A notebook displays it. In a script, call its `save` method."""
        model, source, part = self.origin
        number = range(len(self.ids))[frame]
        with interface.evaluating(model):
            outputs = inference.run_frames(model, part.frames(source, []))
            return explain(model, *next(islice(outputs, number, None)))


def find(source: Any, run: Any = None, device: str = "auto", **changes: Any) -> Found:
    """Find the objects in a photo, a video, a folder of frames, a PIL image or an RGB array.

    An array has the shape (H, W, 3) or (T, H, W, 3).
    `run` is a run's folder, a checkpoint file, or one of this project's models. By default, the project's own
    checkpoint for photos or for video is used. Other keywords are the flags of the command:
    slots=12, stride=2, start=1.5.
    """
    parser = Parser(None)
    parser.add_settings("", FrameRange())
    after_training.add_flags(parser)
    given = vars(parser.parse_args(as_flags(changes)))
    part, changes = cli.fill(FrameRange, given), after_training.changes(given)

    taken: list[tuple[int, float]] = []
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
        is_video = not frames.is_photo(source)
    elif part.start or part.end is not None:
        raise InputError("start and end are in seconds, so they work only for a file; slice the array")
    else:
        source = imaging.as_frames(source)
        is_video = len(source) > part.stride

    model = run
    if run is None:
        model = nanoslots.ROOT / "checkpoints" / ("video.pt" if is_video else "dinosaur.pt")
    if isinstance(model, str | os.PathLike):
        model, _ = checkpoint.load_model(Path(model), pick_device(device), **changes)
    elif changes or not all(hasattr(model, name) for name in ("config", "needs", "temporal")):
        raise InputError("run must be a path, or a model of ours with no changes; for your module, use evaluate.slots")
    with interface.evaluating(model):
        found = [maps for _, maps in objects.track(model, part.frames(source, taken))]
    slots, corners = (objects.by_id([found], name)[0] for name in ("slots", "boxes"))
    background = interface.has_background(model)
    rows = []
    if background:
        for t, maps in enumerate(found):
            rows += objects.rows_of(maps, t, taken[t][1])
    ids = np.stack([maps["masks"] for maps in found])
    return Found(ids, slots, corners, background, rows, origin=(model, source, part))


# ---- The command -------------------------------------------------------------------------------


def segment_file(model: Model, path: Path, name: str, out: results.Folder, args: argparse.Namespace) -> None:
    while len(os.fsencode(name)) > 230:  # a file name has at most 255 bytes, and we still add an ending
        name = name[:-1]
    endings = results.OF_PHOTO if frames.is_photo(path) else results.OF_CLIP
    with cli.guarded(), drafts_for(out.path / name) as hidden:
        drafts = {kind: hidden / f"x{ending}" for kind, ending in endings.items()}
        found = writer.write(model, path, drafts, args)
        if args.explain:
            first = next(inference.run_frames(model, cli.fill(FrameRange, vars(args)).frames(path, [])))
            explain(model, *first).save(drafts["explained"])
        given = out.publish(drafts, name)
    note = "" if given == name else f", as the name {name} is taken"
    print(f"{path} -> {out.path / (given + endings['overlay'])}{note}\n{found}")


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint file")
    parser.add_argument("inputs", nargs="+", type=cli.path, help="photos, GIFs, video files and folders")
    parser.add_argument("--out", type=cli.path, default=Path("predictions"), help="the folder for the results")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results that have the same name")
    after_training.add_flags(parser)
    parser.add_settings("clips", FrameRange())
    parser.add_argument("--clips", action="store_true", help="treat a folder of photos as one clip, with any model")
    parser.add_argument("--keep_names", action="store_true", help="name each mask of a clip after its frame's file")
    parser.add_argument("--save_slots", action="store_true", help="also write slots and boxes, as .npz")
    parser.add_argument("--cutouts", action="store_true", help="also write objects as transparent PNGs")
    parser.add_argument("--explain", action="store_true", help="also draw what each slot does")
    parser.add_argument("--tokens", action="store_true", help="MoTok: also write token maps")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    args = parser.parse_args(argv)
    model, settings = checkpoint.load_model(args.run, pick_device(args.device), **after_training.changes(vars(args)))
    if args.tokens and (settings.get("space") != "vq" or settings["tokens"] > 256):
        raise InputError("--tokens needs a MoTok model with --space vq and at most 256 tokens")

    paths, problems = [], []
    for given in args.inputs:
        found = list(frames.find(given, model.temporal or args.clips)) if os.path.isdir(given) else [given]
        paths += found
        if not found:
            problems.append(f"{given} holds no photo or video")
    out = results.Folder(args.out, paths, args.overwrite)
    names = frames.clip_names(paths)
    for path in dict.fromkeys(paths):
        try:
            segment_file(model, path, names[path], out, args)
        except Exception as error:  # one bad file must not stop the other files
            problem = one_line(error)
            if not problem:
                raise
            problems.append(problem)
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
