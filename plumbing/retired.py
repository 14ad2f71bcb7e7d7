"""Released functions that the project no longer calls, kept for the programs that do."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import media
from metrics import VOID
from plumbing.errors import InputError
from plumbing.video import MAX_PIXELS


def open_video(path: Path, raw: bool = False) -> Any:
    """OpenCV's reader. A `raw` one gives packets and does not decode them, which is quick."""
    import cv2

    video = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1] if raw else [])
    video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # a phone's video is turned upright; 4.11 has this off
    if video.get(cv2.CAP_PROP_FRAME_WIDTH) * video.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
        raise InputError(f"{path} is past the limit of {MAX_PIXELS // 10**6} megapixels")
    return video


def read_mask(mask: Path) -> tuple[np.ndarray, bool]:
    """A mask's ids, and whether 255 may be void in it. Grey edges go to the nearer of black and white."""
    ids = media.read_ids(mask)
    with media.opened(mask) as image:
        mode = image.mode
    if mode == "P" or (ids == media.VOC_VOID).any():
        return np.where(ids == media.VOC_VOID, VOID, ids), True
    if mode.startswith(("I", "F")) or len(values := np.unique(ids)) < 3:
        return ids, False

    # An object has an inside. The greys of a smooth edge, or of JPEG's ripples, have none.
    inside = ndimage.maximum_filter(ids, 3) == ndimage.minimum_filter(ids, 3)
    solid = np.unique(ids[inside])
    thin = len(values) - len(solid)
    two_tone = np.minimum(solid, abs(255 - solid.astype(int))).max(initial=0) < 8
    if values[-1] == 255 and two_tone and (len(solid) <= 2 or thin >= 16):
        return (ids > 127).astype(np.uint8), False
    if thin >= 16 and thin > 2 * len(solid):
        raise InputError(f"{mask} has blended edges, so its objects are unclear; save it as a PNG without smoothing")
    return ids, False
