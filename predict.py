"""Find the objects in your own photos and videos with a trained model.

    python predict.py checkpoints/dinosaur.pt photo.jpg --out found

A photo x.jpg gives x.png, whose pixel values are slot ids, and x_overlay.jpg to look at. A clip c (a GIF,
a video file, or for MoTok a folder of frames) gives c/00000.png, c/00001.png, ... and c_overlay.gif.
"""

import sys
import unicodedata
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

import checkpoint
import cli
import inference
import media
import visualize


def save_ids(ids: np.ndarray, path: Path) -> None:
    image = Image.fromarray(ids)
    image.putpalette(visualize.PALETTE.tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def segment(model: Any, path: Path) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
    """Each frame of a file, with its id maps at the frame's own size: "masks", and "tokens" if there are any."""
    frame: Any = None

    def inputs() -> Iterator[dict[str, torch.Tensor]]:
        nonlocal frame  # the one that the model is at
        for frame in media.frames(path):
            small = media.resized(frame, inference.input_size(model, frame.shape[:2]))
            yield {"video": torch.from_numpy(small).permute(2, 0, 1)[None] / 255}

    for out in inference.stream(model, inputs()):
        maps = {"masks": inference.harden(out["masks"], frame.shape[:2]).numpy()}
        if "tokens" in out:
            maps["tokens"] = media.resized(out["tokens"].byte().cpu().numpy(), frame.shape[:2])
        yield frame, maps


def outputs(path: Path, stem: Path) -> dict[str, Path]:
    ids, overlay = (".png", ".jpg") if media.is_photo(path) else ("", ".gif")
    endings = {"masks": ids, "tokens": f"_tokens{ids}", "overlay": f"_overlay{overlay}"}
    return {kind: stem.with_name(stem.name + ending) for kind, ending in endings.items()}


def write(model: Any, path: Path, to: dict[str, Path], tokens: bool) -> None:
    def overlays() -> Iterator[np.ndarray]:
        for t, (frame, maps) in enumerate(tqdm(segment(model, path), path.name, unit="frame", leave=False)):
            for kind in ["masks", "tokens"][: 1 + tokens]:
                save_ids(maps[kind], to[kind] if media.is_photo(path) else to[kind] / f"{t:05d}.png")
            # The overlay is only to look at; a GIF at a video's full size would be huge.
            scale = min(1, (2048 if media.is_photo(path) else 640) / max(frame.shape))
            size = max(1, round(frame.shape[0] * scale)), max(1, round(frame.shape[1] * scale))
            yield visualize.overlay(media.resized(frame, size), media.resized(maps["masks"], size))

    pictures = overlays()
    first = next(pictures)  # an unreadable input fails here, before anything is written
    if media.is_photo(path):
        Image.fromarray(first).save(to["overlay"], quality=90)
        return
    for kind in ["masks", "tokens"][: 1 + tokens]:  # an earlier result under this name may have been longer
        for stale in to[kind].glob("[0-9]" * 4 + "[0-9].png"):
            if stale.name != "00000.png":
                stale.unlink()
    visualize.write_gif(to["overlay"], chain([first], pictures))


def plan(paths: list[Path], out: Path) -> dict[Path, dict[str, Path]]:
    """Where each input's results go: x, or else x_2 and so on. Only earlier results are ever replaced."""

    def plain(path: Path) -> str:  # as file systems that ignore case and accents' encoding see it
        return unicodedata.normalize("NFC", str(path.resolve())).casefold()

    taken, planned = {plain(p) for path in paths for p in (path, path.parent)}, {}
    for path in dict.fromkeys(paths):
        name = path.resolve().name if path.is_dir() else path.stem
        for n in count(1):
            to = outputs(path, out / (name if n == 1 else f"{name}_{n}"))
            foreign = any(place.exists() for place in to.values()) and not to["overlay"].exists()
            if not foreign and taken.isdisjoint(map(plain, to.values())):
                break
        taken.update(map(plain, to.values()))
        planned[path] = to
    return planned


@cli.plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder, or a checkpoint file")
    parser.add_argument("inputs", nargs="+", type=Path, help="photos, GIFs, video files and folders")
    parser.add_argument("--out", type=Path, default=Path("predictions"), help="the folder for the results")
    checkpoint.add_changes(parser)
    parser.add_argument("--tokens", action="store_true", default=False, help="MoTok: also write token maps")
    parser.add_argument("--device", default="auto", help="cpu, cuda or mps")
    args = parser.parse_args(argv)
    model, settings = checkpoint.load_model(args.run, cli.pick_device(args.device), **checkpoint.changes(args))
    if args.tokens and (settings.get("space") != "vq" or settings["tokens"] > 256):
        raise ValueError("--tokens needs a MoTok model with --space vq and at most 256 tokens")

    paths, problems = [], []
    for given in args.inputs:
        found = list(media.find(given, model.temporal)) if given.is_dir() else [given]
        if args.out.resolve() != given.resolve() and args.out.resolve().is_relative_to(given.resolve()):
            found = [p for p in found if not p.resolve().is_relative_to(args.out.resolve())]  # earlier results
        paths += found
        if not found:
            problems.append(f"{given} holds no photo or video")
    for path, to in plan(paths, args.out).items():
        try:
            write(model, path, to, args.tokens)
            print(f"{path} -> {to['overlay']}")
        except (OSError, ValueError, ModuleNotFoundError) as error:  # one bad file must not lose the others
            problems.append(cli.explain(error))
    if problems:
        sys.exit("\n".join(f"error: {problem}" for problem in problems))


if __name__ == "__main__":
    main()
