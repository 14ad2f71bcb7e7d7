"""Optical flow, estimated from two RGB frames: (H, W, 2), as (dy, dx) in pixels. There are two methods.

DIS suits real video, and smears small or plain renders. Block matching suits those, and fails on real video.
docs/data.md has the figures.
"""

import numpy as np
import torch
from scipy import ndimage

from nanoslots.media import imaging, surfaces

DIS_PIXELS = 432 * 240  # DIS works at about this size
SMALL = 64  # and block matching at this short side, or at twice it for slow things


def is_plain(frame: np.ndarray) -> bool:
    """Is much of the frame one colour? In a large frame it must be exact, or a real sky would pass for a render."""
    tolerance = 38 if min(frame.shape[:2]) <= SMALL else 2  # summed over red, green and blue
    some = frame[::4, ::4].reshape(-1, 3).astype(int)
    return bool(np.mean(abs(some - np.median(some, axis=0)).sum(1) < tolerance) > 0.4)


def by_matching(first: np.ndarray, second: np.ndarray, side: int = SMALL) -> np.ndarray:
    """Try every shift of up to 4 pixels, and give each surface the one that fits it best (Yoon and Kweon 2006)."""
    scale = min(1, side / min(first.shape[:2]))
    size = round(scale * first.shape[0]), round(scale * first.shape[1])
    now, then = imaging.as_tensor(first, size), imaging.as_tensor(second, size)

    offsets = range(-4, 5)
    shifts = torch.cartesian_prod(torch.tensor(offsets), torch.tensor(offsets)).float()  # (81, 2)
    errors = torch.stack([(moved - now).abs().sum(0) for moved in surfaces.shifted(then, offsets)])  # (81, H, W)
    errors = errors.clamp(max=0.4)  # a hidden pixel fits no shift
    errors = surfaces.spread(errors, now, (1, 2, 4, 8, 4, 2, 1), sharpness=6)
    errors += 0.0012 * shifts.norm(dim=1)[:, None, None]  # in doubt, the shorter
    flow = torch.einsum("shw,sc->hwc", (-errors / 0.003).softmax(0), shifts)

    # On a plain ground any shift fits, and it would seem to flee before what moves over it.
    is_ground = (now - now.flatten(1).median(1).values[:, None, None]).abs().sum(0) < 0.15
    if is_ground.float().mean() > 0.4:
        flow[is_ground] = 0
    return flow.numpy()


def grey(frame: np.ndarray) -> np.ndarray:
    """A frame as DIS takes it."""
    import cv2

    scale = (DIS_PIXELS / frame[..., 0].size) ** 0.5
    height, width = (max(64, round(side * scale)) for side in frame.shape[:2])
    return cv2.cvtColor(cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2GRAY)


def by_dis(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Dense inverse search (Kroeger et al. 2016), between two `grey` frames."""
    import cv2

    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return dis.calc(now, then, None)[..., ::-1]  # type: ignore[call-overload]  # OpenCV has dx first


def proof(now: np.ndarray, then: np.ndarray, flow: np.ndarray, camera: np.ndarray, margin: float) -> np.ndarray:
    """On a blank road or sky any flow fits, and DIS smears that of objects far over them. So it
    counts only where it fits clearly better than the camera's, and in the gaps between."""
    import cv2

    y, x = np.indices(now.shape, np.float32)

    def mismatch(flow: np.ndarray) -> np.ndarray:
        """How much each small patch differs from where this flow says that it went, in grey levels."""
        moved = cv2.remap(then, x + flow[..., 1], y + flow[..., 0], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return cv2.blur(cv2.absdiff(now, moved).astype(np.float32), (5, 5))

    better = mismatch(camera) > 1.5 * mismatch(flow) + margin
    closed = cv2.morphologyEx(better.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((15, 15), np.uint8))
    holes = ndimage.label(np.pad(closed == 0, 1, constant_values=True))[0]
    return holes[1:-1, 1:-1] != holes[0, 0]  # all but what is open to the outside
