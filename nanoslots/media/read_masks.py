"""The one rule by which a mask becomes ids, for every data set and for predictions.

1. A pixel's value is what one sees: its grey level, or its colour. Transparent is black. One value is one object.
2. The background is black, or else a palette's first colour.
3. Void is VOC's cream; 255 in a palette, beside some other object; and MOTS's 10000.
4. The outcome is checked. Soft edges around one colour are cut halfway. Any other blend is refused,
   and so is a clip whose background seems to be another value.

The flags in `Rule` replace each guess by a fact.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ImageOps
from scipy import ndimage

import data
import metrics
from data import InputError
from metrics import VOID
from nanoslots.media import imaging, results

MAX_OBJECTS = 10_000  # in one clip or photo
COLOUR = 2**24  # a colour's value is this plus 0xRRGGBB, so that it is no grey level
VOC_VOID = 224 << 16 | 224 << 8 | 192  # the colour of void in the palette of VOC and DAVIS


@dataclass(frozen=True)
class Rule:
    """What is known about some masks. A value is a number as stored, or a colour such as 255,0,0."""

    background: str | None = None
    ignore: str | None = None  # or "none"
    exact: bool = False  # every value is an id, however much it looks like a blend
    flag: str = "--mask_background"  # for messages

    def __post_init__(self) -> None:
        for text in filter(None, [self.background, None if self.ignore == "none" else self.ignore]):
            is_colour = re.fullmatch(r"\d{1,3},\d{1,3},\d{1,3}", text) and max(map(int, text.split(","))) < 256
            if not (is_colour or re.fullmatch(r"\d{1,15}", text)):
                raise InputError(f"a mask value must be a number, or a colour such as 255,0,0, but you gave {text}")


GUESS = Rule()
KNOWN = Rule(background="0", exact=True)  # for a published data set, and for our own masks


@dataclass
class Mask:
    values: np.ndarray  # (H, W)
    palette: np.ndarray | None = None  # the value of each index
    void: bool = False  # 255 may be void in it


def packed(colours: np.ndarray) -> np.ndarray:
    """RGB or RGBA (..., channels) as values."""
    r, g, b, *alpha = np.moveaxis(colours.astype(np.int32), -1, 0)
    if alpha:
        r, g, b = (x * (alpha[0] > 0) for x in (r, g, b))
    return np.where((r == g) & (g == b), r, COLOUR | r << 16 | g << 8 | b)


def unpacked(values: np.ndarray) -> np.ndarray:
    """The colours (..., 3) of values. A grey level may have more than 8 bits."""
    values = np.asarray(values, np.int64)[..., None]
    return np.where(values >> 24 == 1, values >> [16, 8, 0] & 255, values)


def read(path: Path) -> Mask:
    with data.opened(path) as file:
        if imaging.is_deep_colour(file):
            raise InputError("it has 16 bits a colour, of which only 8 can be read; save it as 16-bit grey")
        image = ImageOps.exif_transpose(file)
    is_grey = len(image.getbands()) == 1 and image.mode != "P"
    if is_grey or results.is_id_map(path):  # our own ids go by their numbers, as those past 255 have no colour
        return Mask(np.array(image.convert("L") if image.mode == "1" else image))
    colours = np.array(image.convert("RGBA"))
    values, alpha = packed(colours), colours[..., 3]
    if alpha.min() < 255 and not values.any():  # a black shape on nothing
        return Mask(alpha)
    if len(np.unique(values[alpha > 0])) == 1:  # a shape in one colour: its soft edge is in the alpha
        values = packed(colours[..., :3] * (alpha[..., None] / 255) + 0.5)
    cream = values == COLOUR | VOC_VOID
    if image.mode != "P":
        return Mask(np.where(cream, VOID, values), void=cream.any())

    indices, palette = np.array(image), np.zeros(256, np.int64)
    listed = packed(np.reshape(image.getpalette() or [], (-1, 3)))
    palette[: len(listed)], palette[indices] = listed, values
    if not palette.any():  # saved without its colours
        palette = np.arange(256)
    if palette[VOID] or VOID >= len(listed) or (palette[indices[indices != VOID]] == 0).any():  # unless the only black
        palette[VOID] = VOID
    return Mask(np.where(cream, VOID, palette[indices]), palette, void=True)


def stored_numbers(path: Path) -> np.ndarray:
    """Where numbers mean something, as classes do: a palette's indices, grey values, or a number for each colour."""
    with data.opened(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode == "P":
        colours = {colour for _, colour in image.convert("RGB").getcolors() or []}
        if colours - {(0, 0, 0), (255, 255, 255)} or len(colours) < len(image.getcolors() or []):
            return np.array(image)
        image = image.convert("L")  # black and white, in a palette whose order means nothing
    if len(image.getbands()) == 1:
        return np.array(image.convert("L") if image.mode == "1" else image)
    r, g, b, alpha = np.moveaxis(np.array(image.convert("RGBA"), np.int32), 2, 0)
    ids = r if (r == g).all() and (g == b).all() else r << 16 | g << 8 | b
    if alpha.min() < 255 and len(np.unique(ids[alpha > 0])) == 1:  # a shape in one colour on nothing
        return alpha
    return np.where(alpha > 0, ids, 0)


def values_of(text: str, mask: Mask) -> list[int]:
    """The values that a flag's text stands for. In a palette, a number is an index too."""
    if "," in text:
        return [int(packed(np.array(text.split(","), int)))]
    if mask.palette is not None and int(text) < 256 and (mask.values == mask.palette[int(text)]).any():
        return [int(mask.palette[int(text)])]
    return [int(text)]


def one_colour(masks: Iterable[Mask], present: np.ndarray) -> np.ndarray | None:
    """If these are the shades of one colour on black, and only its ends fill any area: how much of it each has."""
    colours = unpacked(present)
    top = colours[colours.sum(1).argmax()]
    shares = colours @ top / (top @ top)
    flat = [m.values[ndimage.minimum_filter(m.values, 5) == ndimage.maximum_filter(m.values, 5)] for m in masks]
    between = abs(shares[np.searchsorted(present, np.unique(np.concatenate(flat)))] - 0.5) < 0.45
    is_ramp = top.max() >= 64 and abs(colours - shares[:, None] * top).max() < 0.1 * top.max()
    return shares if is_ramp and not between.any() else None


def ids(masks: Callable[[], Iterable[Mask | None]], name: object, rule: Rule) -> Iterator[np.ndarray]:
    """A clip's masks as the ids of data.py: 0, void, and the objects from 1 on. A frame without a mask is void."""
    present, shape, may_be_void = np.zeros(0, np.int64), None, False
    rim: Counter[int] = Counter()
    named: dict[str | None, set[int]] = {rule.background: set(), rule.ignore: set(), "0": set()}
    blends = np.zeros(2)
    for mask in filter(None, masks()):
        x, shape, may_be_void = mask.values, shape or mask.values.shape, may_be_void or mask.void
        values = np.unique(x)
        data.check_ids(values, name)
        present = np.union1d(present, values.astype(np.int64))
        if len(present) > MAX_OBJECTS and not (rule.exact and len(present) < 2**16):
            raise InputError(f"{name} is past the limit of {MAX_OBJECTS} objects; is it a picture, and no mask?")
        for text in named.keys() - {None, "none"}:
            named[text].update(values_of(str(text), mask))
        if not rule.background and len(values) > 1:
            rim.update(data.border(x).astype(np.int64).tolist())
        if not rule.exact and len(values) > 2:
            blends += data.blended(x, np.isin(x, list(named[rule.ignore])) | (mask.void & (x == VOID)))
    assert shape

    ground = named[rule.background] if rule.background else {0}
    if not rule.background and 0 not in present:  # a palette without black
        ground |= named["0"]
    void = named[rule.ignore]
    if not rule.ignore:
        others = np.setdiff1d(present, [*ground, VOID])
        void = {10_000, VOID} if may_be_void and len(others) else {10_000}
    numbers = np.where(np.isin(present, list(ground)), 0, np.arange(len(present)) + VOID + 1)
    numbers[np.isin(present, list(void - ground))] = VOID

    if blends[0] > 0.08 * blends[1]:
        shares = one_colour(filter(None, masks()), present)
        if shares is None:
            cure = "save it as a PNG without smoothing, or give --mask_ignore for an outline or --mask_exact for ids"
            raise InputError(f"{name} seems to have blended edges, so its objects are unclear; {cure}")
        numbers = (shares > 0.5) != (shares[np.isin(present, list(ground))] > 0.5).any()
    on_rim = np.array([rim[value] for value in present.tolist()]) / max(rim.total(), 1)
    most = on_rim.argmax()
    if on_rim[most] > 0.5 and on_rim[numbers == 0].sum() < 0.1 and not (rule.ignore and numbers[most] == VOID):
        value = ",".join(map(str, unpacked(present[most]))) if present[most] >> 24 == 1 else present[most]
        raise InputError(f"{name} has {value} all around, so its background is unclear; give {rule.flag} {value}, or 0")

    kind = np.uint8 if len(present) < VOID else np.uint16
    new_ids = metrics.compact(numbers).astype(kind)
    for mask_or_none in masks():
        if mask_or_none is None:
            yield np.full(shape, VOID, kind)
        else:
            yield imaging.resized(new_ids[np.searchsorted(present, mask_or_none.values)], shape)
