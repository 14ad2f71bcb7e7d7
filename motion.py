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
from scipy import linalg, ndimage

VERSION = 1  # part of the cache's key: raise it when the masks change
TOLERANCE = 0.5  # pixels a frame. Slower is standing still; a greater jump in the flow is an edge
SMALLEST = 0.002  # share of the frame; smaller segments are noise
FLOW_PIXELS = 432 * 240  # flow is estimated at about this size

# ---- The camera --------------------------------------------------------------------------------


@cache
def geometry(height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each pixel's (y, x), the 8 basic flows of a plane (pixels, 2, 8), and 400 pixels to fit on."""
    y, x = (np.mgrid[:height, :width].reshape(2, -1) - [[height / 2], [width / 2]]) / max(height, width)
    o, i = np.zeros_like(x), np.ones_like(x)
    # However a camera moves, the flow of a plane is a mix of these.
    basis = np.array([[i, y, x, o, o, o, y * y, x * y], [o, o, o, i, y, x, x * y, x * x]])
    some = np.random.default_rng(0).permutation(height * width)[:400]
    return np.stack([y, x], 1), np.ascontiguousarray(basis.transpose(2, 0, 1), np.float32), some


def length(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


def median(values: np.ndarray) -> np.ndarray:
    return np.sort(values, axis=0)[len(values) // 2]  # on so few values, much faster than np.median


def trust(error: np.ndarray) -> np.ndarray:
    """Weights for the next round of least squares: next to none on the pixels that fit badly."""
    return 1 / (1 + (error / (median(error) + 0.01)) ** 2) ** 2


def camera_flow(flow: np.ndarray) -> np.ndarray:
    """The flow of the plane that most of the frame moves with: the ground, or the far scene."""
    _, basis, some = geometry(*flow.shape[:2])
    rows, seen = basis[some].reshape(-1, 8).astype(float), flow.reshape(-1, 2)[some]
    fitted = median(seen)
    for _ in range(6):
        weighted = rows.T * trust(length(seen - fitted)).repeat(2)
        plane = np.linalg.solve(weighted @ rows + 1e-9 * np.eye(8), weighted @ seen.ravel())
        fitted = (rows @ plane).reshape(-1, 2)
    return (basis.reshape(-1, 8) @ plane.astype(np.float32)).reshape(flow.shape)


# ---- Parallax ----------------------------------------------------------------------------------
# Still things off that plane keep some flow. But all of it runs along lines through one point, the
# epipole, which the camera heads for. Only flow across those lines is motion.


def lines(points: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The line that each flow runs along. Its product with a point (y, x, 1) on it is 0."""
    return np.column_stack([flow[:, 1], -flow[:, 0], flow[:, 0] * points[:, 1] - flow[:, 1] * points[:, 0]])


def distances(points: np.ndarray, epipoles: np.ndarray) -> np.ndarray:
    """From points to epipoles, up to scale. It turns the product above into pixels across the line."""
    return length(epipoles[..., None, :2] - epipoles[..., None, 2:] * points) + 1e-12


def vote_epipole(points: np.ndarray, rest: np.ndarray, extent: np.ndarray) -> np.ndarray | None:
    """For things that stand on a plane: any two propose an epipole, and the others vote. None if they disagree."""
    off_plane = length(rest) > TOLERANCE / 10
    points, rest = points[off_plane], rest[off_plane]
    along = lines(points, rest)
    proposals = np.cross(along[:32], np.roll(along, 1, axis=0)[:32])
    proposals = proposals[proposals.any(1)]
    if len(proposals) < 20:
        return None
    votes = abs(proposals @ along.T) / distances(points, proposals) < 0.15 * length(rest)
    best = votes.sum(1).argmax()
    if votes[best].mean() < 0.4:
        return None
    # One or two moving objects also agree on a point. Parallax is spread over the frame both ways.
    spread = np.linalg.eigvalsh(np.cov((points[votes[best]] / extent).T))[0]
    return proposals[best] if spread > 0.13**2 else None


def across_rigid_scene(points: np.ndarray, rest: np.ndarray, some: np.ndarray) -> np.ndarray:
    """For a scene with no ruling plane, such as a street: each flow's part that no camera motion explains.

    In any still scene, lines . epipole is a quadratic in (y, x). Both are fitted.
    """
    y, x = points.T
    along, quadratic = lines(points, rest), np.column_stack([x**0, y, x, y * y, x * y, x * x])
    by_flow = np.array([[x**0, 0 * x, -y], [0 * x, x**0, -x]])[..., some]  # how noise in the flow enters `along`
    weights = trust(length(rest[some])) ** 0.25
    for _ in range(10):
        root = weights[:, None] ** 0.5
        fit = np.linalg.lstsq(quadratic[some] * root, along[some] * root, rcond=None)[0]
        left = along[some] - quadratic[some] @ fit
        epipole = linalg.eigh((left.T * weights) @ left, np.einsum("ain,ajn,n->ij", by_flow, by_flow, weights))[1][:, 0]
        weights = trust(abs(left @ epipole) / distances(points[some], epipole))
    far = distances(points, epipole)  # close to the epipole, dividing by this would magnify the fit's error
    return abs((along - quadratic @ fit) @ epipole) / np.maximum(far, median(far[some]))


# ---- From flow to masks ------------------------------------------------------------------------


def own_speed(flow: np.ndarray, camera: np.ndarray) -> np.ndarray:
    """How fast each pixel surely moves by itself, (H, W)."""
    shape = flow.shape[:2]
    points, _, some = geometry(*shape)
    rest, camera = (flow - camera).reshape(-1, 2), camera.reshape(-1, 2)
    off_plane = speed = length(rest)
    if median(off_plane[some]) > TOLERANCE:
        speed = across_rigid_scene(points, rest, some) - 0.1 * off_plane
    elif (epipole := vote_epipole(points[some], rest[some], np.array(shape) / max(shape))) is not None:
        speed = abs(lines(points, rest) @ epipole) / distances(points, epipole) - 0.1 * off_plane
    # When the camera slides sideways, near things simply pass faster, in the very same direction.
    ahead = rest[:, 0] * camera[:, 0] + rest[:, 1] * camera[:, 1]
    return np.where(ahead > 0.9999 * off_plane * np.maximum(length(camera), TOLERANCE / 10), 0, speed).reshape(shape)


def moving_objects(flow: np.ndarray, proven: np.ndarray | bool = True) -> np.ndarray:
    """An id map (H, W) of the things that move, largest first, among the `proven` pixels. 0 is the rest."""
    flow = np.nan_to_num(np.asarray(flow, np.float32), posinf=0, neginf=0)
    camera = camera_flow(flow)
    moving, rest = (own_speed(flow, camera) > TOLERANCE) & proven, flow - camera

    # Neighbours are one object if both move, and alike. On a grid of twice the size, the cells
    # between the pixels hold these links, and the objects are its connected parts.
    edge = np.maximum(TOLERANCE, 0.25 * length(rest))  # fast things vary more within themselves
    links = np.zeros((2 * moving.shape[0] - 1, 2 * moving.shape[1] - 1), bool)
    links[::2, ::2] = moving
    links[1::2, ::2] = moving[1:] & moving[:-1] & (length(rest[1:] - rest[:-1]) < edge[1:])
    links[::2, 1::2] = moving[:, 1:] & moving[:, :-1] & (length(rest[:, 1:] - rest[:, :-1]) < edge[:, 1:])
    parts = ndimage.label(links)[0][::2, ::2]
    areas = np.bincount(parts[moving], minlength=1)
    largest = np.argsort(-areas, kind="stable")[: min(np.sum(areas > SMALLEST * parts.size), 64)]
    ids = np.zeros(len(areas), np.uint8)
    ids[largest] = np.arange(1, len(largest) + 1)
    return ids[parts]


# ---- From frames to flow -----------------------------------------------------------------------


def estimate_flow(frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each RGB frame, its flow by DIS (Kroeger et al. 2016) and where that is proven. The last frame has none."""
    import cv2

    frames = iter(frames)
    first = next(frames)
    scale = (FLOW_PIXELS / first[..., 0].size) ** 0.5
    height, width = (max(64, round(side * scale)) for side in first.shape[:2])
    small = (cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA) for frame in chain([first], frames))
    y, x = np.mgrid[:height, :width].astype(np.float32)

    def mismatch(now: np.ndarray, then: np.ndarray, flow: np.ndarray) -> np.ndarray:
        """How much each small patch differs from where this flow says that it went, in grey levels."""
        moved = cv2.remap(then, x + flow[..., 1], y + flow[..., 0], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return cv2.blur(cv2.absdiff(now, moved).astype(np.float32), (5, 5))

    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    for now, then in pairwise(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in small):
        flow = dis.calc(now, then, None)[..., ::-1]  # type: ignore[call-overload]  # OpenCV has dx first
        # On a blank road or sky any flow fits, and DIS smears that of objects far over them. So it
        # counts only where it fits clearly better than the camera's, and in the gaps between.
        better = mismatch(now, then, camera_flow(flow)) > 1.5 * mismatch(now, then, flow) + 2
        closed = cv2.morphologyEx(better.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((15, 15), np.uint8))
        yield flow, ndimage.binary_fill_holes(closed)
    yield np.zeros((height, width, 2), np.float32), np.zeros((height, width), bool)
