"""Masks of the things that move, from optical flow and no labels.

MoTok's authors use a separately trained detector for this. Here it is geometry:

    frames -> flow -> less the camera's flow -> less parallax -> cut at edges in the flow -> ids

A miss costs little, since a slot without a mask is not punished. A false mask teaches the wrong
thing. So whatever a moving camera could explain is left out, even a car that drives straight ahead.

Flow is (H, W, 2): where each pixel goes in the next frame, as (dy, dx) in pixels.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, pairwise

import numpy as np
from scipy import ndimage

VERSION = 1  # part of the cache's key: raise it when the masks change
TOLERANCE = 0.5  # pixels a frame. Slower is standing still; a greater jump in the flow is an edge
SMALLEST = 0.002  # share of the frame; smaller segments are noise
FLOW_PIXELS = 432 * 240  # flow is estimated at about this size


def estimate_flow(frames: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """One flow for each RGB frame, by OpenCV's DIS (Kroeger et al. 2016). The last frame's is 0."""
    import cv2

    frames = iter(frames)
    first = next(frames)
    scale = (FLOW_PIXELS / first[..., 0].size) ** 0.5
    size = [max(32, round(side * scale)) for side in first.shape[1::-1]]
    small = (cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in chain([first], frames))
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    for now, then in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in small):
        yield dis.calc(now, then, None)[..., ::-1]  # type: ignore[call-overload]  # OpenCV has dx first
    yield np.zeros((*size[::-1], 2), np.float32)


@cache
def geometry(height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's (y, x), the 8 basic flows of a plane (pixels, 2, 8), and 400 pixels to fit on."""
    y, x = (np.mgrid[:height, :width].reshape(2, -1) - [[height / 2], [width / 2]]) / max(height, width)
    one, zero = np.ones_like(x), np.zeros_like(x)
    # However a camera moves, the flow of a plane is a mix of these (Longuet-Higgins & Prazdny 1980).
    basis = np.array([[one, y, x, zero, zero, zero, y * y, x * y], [zero, zero, zero, one, y, x, x * y, x * x]])
    some = np.random.default_rng(0).permutation(height * width)[:400]
    return np.stack([y, x], 1), np.ascontiguousarray(basis.transpose(2, 0, 1), np.float32), some


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


def fit_plane(basis: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The 8 numbers of the plane that most of the flow (pixels, 2) belongs to: the ground, or the far scene."""
    rows, fitted = basis.reshape(-1, 8).astype(float), np.sort(flow, axis=0)[len(flow) // 2]
    for _ in range(6):  # least squares, each time with less weight on the pixels that fit badly
        error = length(flow - fitted)
        weights = 1 / (1 + (error / (np.sort(error)[len(error) // 2] + 0.01)) ** 2) ** 2
        weighted = rows.T * weights.repeat(2)
        plane = np.linalg.solve(weighted @ rows + 1e-9 * np.eye(8), weighted @ flow.ravel())
        fitted = (rows @ plane).reshape(-1, 2)
    return plane.astype(np.float32)


def sideways(points: np.ndarray, rest: np.ndarray, epipoles: np.ndarray) -> np.ndarray:
    """How much of each flow runs across the line from its point to each epipole: (epipoles, pixels)."""
    line = epipoles[:, None, :2] - epipoles[:, None, 2:] * points
    return abs(line[..., 0] * rest[:, 1] - line[..., 1] * rest[:, 0]) / (length(line) + 1e-12)


def find_epipole(points: np.ndarray, rest: np.ndarray, extent: np.ndarray) -> np.ndarray | None:
    """The point (y, x, 1), up to scale, that the camera heads for; None if nothing shows parallax.

    Still things off the plane keep some flow, but all of it runs along lines through this one
    point (Irani & Anandan 1998). Any two such lines propose a point, and the others vote.
    """
    off_plane = length(rest) > TOLERANCE / 10
    points, rest = points[off_plane], rest[off_plane]
    if len(points) < 20:
        return None
    lines = np.column_stack([rest[:, 1], -rest[:, 0], rest[:, 0] * points[:, 1] - rest[:, 1] * points[:, 0]])
    proposals = np.cross(lines[:32], np.roll(lines, 1, axis=0)[:32])
    proposals = proposals[proposals.any(1)]
    votes = sideways(points, rest, proposals) < 0.15 * length(rest)
    if not votes.any():
        return None
    best = votes.sum(1).argmax()
    # One or two moving objects also agree on a point. Parallax is spread over the frame both ways.
    spread = np.linalg.eigvalsh(np.cov((points[votes[best]] / extent).T, bias=True))[0]
    return proposals[best] if votes[best].mean() > 0.4 and spread > 0.13**2 else None


def moving_objects(flow: np.ndarray) -> np.ndarray:
    """An id map (H, W) of the things that move, largest first. 0 is the rest."""
    height, width = flow.shape[:2]
    points, basis, some = geometry(height, width)
    flow = np.nan_to_num(np.asarray(flow, np.float32).reshape(-1, 2), posinf=0, neginf=0)
    camera = (basis.reshape(-1, 8) @ fit_plane(basis[some], flow[some])).reshape(-1, 2)
    rest = flow - camera
    speed = length(rest)
    # When the camera slides sideways, near things simply pass faster, in the very same direction.
    along = rest[:, 0] * camera[:, 0] + rest[:, 1] * camera[:, 1]
    speed[along > 0.9999 * speed * np.maximum(length(camera), TOLERANCE / 10)] = 0
    epipole = find_epipole(points[some], rest[some], np.array([height, width]) / max(height, width))
    if epipole is not None:
        speed = sideways(points, rest, epipole[None])[0] - 0.1 * speed
    # Most of a frame stands still, so the median speed is the flow's own noise.
    moving = (speed > max(TOLERANCE, 4 * np.median(speed[some]))).reshape(height, width)

    # Neighbours are one object if both move, and alike. On a grid of twice the size, the cells
    # between the pixels hold these links, and the objects are its connected parts.
    rest = rest.reshape(height, width, 2)
    links = np.zeros((2 * height - 1, 2 * width - 1), bool)
    links[::2, ::2] = moving
    links[1::2, ::2] = moving[1:] & moving[:-1] & (length(rest[1:] - rest[:-1]) < TOLERANCE)
    links[::2, 1::2] = moving[:, 1:] & moving[:, :-1] & (length(rest[:, 1:] - rest[:, :-1]) < TOLERANCE)
    parts = ndimage.label(links)[0][::2, ::2]
    areas = np.bincount(parts[moving], minlength=1)
    largest = np.argsort(-areas, kind="stable")[: min(np.sum(areas > SMALLEST * parts.size), 64)]
    ids = np.zeros(len(areas), np.uint8)
    ids[largest] = np.arange(1, len(largest) + 1)
    return ids[parts]
