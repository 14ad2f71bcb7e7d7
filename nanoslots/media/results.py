"""Where the results of predict.py go, and how they are told from inputs. Only --overwrite replaces anything."""

import json
import os
import shutil
import unicodedata
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import data
from metrics import PALETTE

# What follows the input's name in each of its results.
EXTRAS = {"tracks": "_tracks.csv", "slots": "_slots.npz", "cutouts": "_cutouts", "explained": "_explained.png"}
OF_PHOTO = {"masks": ".png", "tokens": "_tokens.png", "overlay": "_overlay.jpg"} | EXTRAS
OF_CLIP = {"masks": "", "tokens": "_tokens", "overlay": "_overlay.gif", "video": "_overlay.mp4"} | EXTRAS


def save_ids(ids: np.ndarray, path: Path, receipt: str = "", palette: np.ndarray = PALETTE) -> None:
    """A palette has room for 256 ids. Past those, the PNG has 16 bits of grey. A note says that it is ours."""
    notes = PngInfo()
    notes.add_text("Software", "nanoslots")
    if receipt:
        notes.add_text("Receipt", receipt)
    if ids.max() < 256:
        image = Image.fromarray(ids.astype(np.uint8))
        image.putpalette(palette.tobytes())
    else:
        image = Image.fromarray(ids.astype(np.uint16))
    path.parent.mkdir(exist_ok=True)
    image.save(path, compress_level=3, pnginfo=notes)


def is_id_map(path: Path) -> bool:
    """Is this a PNG with our note or our palette, which no camera or other program uses?"""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        palette = bytes(image.palette.palette) if image.palette else b""
        return palette.startswith(PALETTE[:8].tobytes()) or image.info.get("Software") == "nanoslots"
    return False


def is_result(path: Path) -> bool:
    """An id map of ours is no input. Nor is anything that goes with it by name."""
    for ending in OF_PHOTO.values():
        if path.name.endswith(ending) and is_id_map(path.parent / f"{path.name.removesuffix(ending)}.png"):
            return True
    for ending in OF_CLIP.values():
        clip = path.parent / path.name.removesuffix(ending)
        if path.name.endswith(ending) and os.path.exists(f"{clip}_overlay.gif"):
            if any(map(is_id_map, clip.glob("*.png"))):
                return True
    return False


def first_id_map(masks: Path) -> Path:
    return min(masks.glob("*.png"), default=masks) if masks.is_dir() else masks


def checksums(places: dict[str, Path]) -> dict[str, int]:
    """Of each result that exists. The first id map keeps them, so of that file only the pixels count."""
    first, sums = first_id_map(places["masks"]), {}
    with Image.open(first) as image:
        start = zlib.crc32(image.tobytes())
    for kind, place in places.items():
        if os.path.lexists(place):
            sums[kind] = start
            for file in sorted(place.iterdir()) if place.is_dir() else [place]:
                if file != first:
                    sums[kind] = zlib.crc32(b"file" + file.read_bytes(), sums[kind])  # an empty file counts too
    return sums


def are_ours(places: dict[str, Path]) -> bool:
    """Is every one of these files just as predict.py wrote it? A file that the user saved or edited is not."""
    with suppress(OSError, ValueError, KeyError), Image.open(first_id_map(places["masks"])) as image:
        return checksums(places).items() <= json.loads(image.info["Receipt"]).items()
    return False


def comparable(path: Path) -> str:
    """A path as file systems see it that ignore case, and how accents are encoded."""
    return unicodedata.normalize("NFC", str(path.resolve())).casefold()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def claim(moves: dict[Path, Path]) -> bool:
    """Create each draft's place, empty. Of two runs that try this at once, the system lets only one succeed."""
    claimed = []
    try:
        for draft, place in moves.items():
            if draft.is_dir():
                place.mkdir()
            else:
                place.touch(exist_ok=False)
            claimed.append(place)
    except FileExistsError:
        for place in claimed:
            remove(place)
        return False
    return True


class Folder:
    """The folder --out. An input's results are written as drafts, and get their name once they are whole."""

    def __init__(self, path: Path, inputs: list[Path], overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self.spared = {comparable(place) for given in inputs for place in (given, given.parent)}
        self.tries: Counter[str] = Counter()
        data.sweep(path)

    def are_free(self, places: dict[str, Path]) -> bool:
        """--overwrite replaces an earlier result, and spares all else."""
        if any(comparable(place) in self.spared for place in places.values()):
            return False
        return not any(map(os.path.lexists, places.values())) or (self.overwrite and are_ours(places))

    def publish(self, drafts: dict[str, Path], name: str) -> str:
        """Move the drafts x... into place under this name, or else name_2 and so on. Returns the name that they got."""
        first = first_id_map(drafts["masks"])
        with Image.open(first) as image:
            ids = np.array(image)
        save_ids(ids, first, receipt=json.dumps(checksums(drafts)))
        while True:
            self.tries[name] += 1
            numbered = name if self.tries[name] == 1 else f"{name}_{self.tries[name]}"
            places = {kind: self.path / (numbered + draft.name.removeprefix("x")) for kind, draft in drafts.items()}
            if not self.are_free(places):
                continue
            if self.overwrite:  # also the kinds that this run did not write, which would not match its masks
                for place in places.values():
                    remove(place)
            moves = {draft: places[kind] for kind, draft in drafts.items() if draft.exists()}
            if claim(moves):
                break

        for draft, place in moves.items():
            if draft.is_dir():
                for file in draft.iterdir():
                    file.rename(place / file.name)
            else:
                draft.replace(place)
        self.spared.update(map(comparable, moves.values()))
        return numbered
