"""Masks of the things that move, from optical flow and no labels.

MoTok's authors use a separately trained detector for this. Here it is geometry. data.py has the simplest
way, --motion plane, on which these three build:

    moving_objects    --motion flow      what no camera motion explains; for any flow, streets too
    outlined_objects  --motion parallax  also what stands on the ground; needs a renderer's exact flow
    salient_objects   --motion salient   what moves most in footage that follows its subject

A miss costs little, since a slot without a mask is not punished. A false mask teaches the wrong
thing. So the first leaves out whatever a moving camera could explain, even a car that drives straight ahead.

Flow is (H, W, 2): where each pixel goes in the next frame, as (dy, dx) in pixels.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
from scipy import linalg, ndimage

from data import (
    SMALLEST,
    TOLERANCE,
    camera_flow,
    connected,
    geometry,
    has_walls,
    largest_first,
    length,
    median,
    off_plane_objects,
    split_by_flow,
    trust,
)
from nanoslots.media import flow as estimates
from nanoslots.media import imaging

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
    moving = (own_speed(flow, camera) > TOLERANCE) & proven
    return split_by_flow(moving, flow - camera)


def plane_or_flow(flow: np.ndarray) -> np.ndarray:
    """--motion auto. Where data.py gives up because it sees walls, we leave out their parallax."""
    return moving_objects(flow) if has_walls(flow) else off_plane_objects(flow)


# ---- Parallax as a cue -------------------------------------------------------------------------
# What stands on the ground is nearer than the ground behind it, so under a moving camera its flow
# jumps at its outline, even if it stands still. The jumps are hundredths of a pixel, which a
# renderer's flow shows and an estimate from frames does not.


def off_ground(flow: np.ndarray) -> tuple[np.ndarray, float]:
    """The flow less that of the plane that fits a third of the frame best, and the error within that third."""
    points, basis, some = geometry(*flow.shape[:2])
    # `basis` is true of small steps only. With its last two columns changed it is a homography.
    arrives = points + flow.reshape(-1, 2) / max(flow.shape[:2])
    rows, seen = basis[some].astype(float), flow.reshape(-1, 2)[some]
    rows[:, :, 6:] = arrives[some, :, None] * points[some, None, :]
    third = len(some) // 3

    # Any four pixels propose a plane. Objects may fill most of the frame, so no average will do.
    fours = np.random.default_rng(0).integers(len(some), size=(128, 4))
    a, b = rows[fours].reshape(-1, 8, 8), seen[fours].reshape(-1, 8, 1)
    planes = np.linalg.solve(a.swapaxes(1, 2) @ a + 1e-12 * np.eye(8), a.swapaxes(1, 2) @ b)[..., 0]  # (128, 8)
    proposed = (planes @ rows.reshape(-1, 8).T).reshape(len(planes), -1, 2)
    errors = length(proposed - seen)  # (128, pixels)
    error = errors[np.partition(errors, third)[:, third].argmin()]
    for _ in range(3):  # then fit it again, to all the pixels that agree
        agree = error <= 2 * np.sort(error)[third]
        plane = np.linalg.lstsq(rows[agree].reshape(-1, 8), seen[agree].ravel(), rcond=None)[0]
        error = length(rows @ plane - seen)
    affine = np.append(plane[:6], [0, 0]).astype(np.float32)
    ground = (basis.reshape(-1, 8) @ affine).reshape(-1, 2) + arrives * (points @ plane[6:])[:, None]
    return flow - ground.reshape(flow.shape).astype(np.float32), float(np.sort(error)[third])


def jumps(rest: np.ndarray, tolerance: float) -> np.ndarray:
    """Where the flow jumps between a row and the next, (H - 1, W). A slope or a crease is no jump."""
    steps = np.diff(rest, axis=0)
    padded = np.pad(steps, [(1, 1), (0, 0), (0, 0)], mode="reflect")
    above, below = padded[:-2], padded[2:]
    expected = steps.clip(np.minimum(above, below), np.maximum(above, below))
    speed = length(rest)
    return length(steps - expected) > np.maximum(tolerance, 0.03 * np.maximum(speed[1:], speed[:-1]))


def outline(parts: np.ndarray, speed: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """For each part: the length of its upper and lower outline, and of those pieces where it hides something."""
    border = parts[1:] != parts[:-1]
    around, in_front = [parts[0], parts[-1]], []  # the frame's edge is outline too
    for own, other in [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:])]:
        nearer = cuts & (speed[own] > speed[other])  # the nearer side has more parallax
        around.append(parts[own][border])
        in_front.append(parts[own][border & nearer])
    return np.stack([np.bincount(np.concatenate(ids), minlength=parts.max() + 1) for ids in (around, in_front)])


def outlined_objects(flow: np.ndarray) -> np.ndarray:
    """An id map (H, W) of the things that move or stand on the ground. With no ground, that of `moving_objects`."""
    flow = np.nan_to_num(np.asarray(flow, np.float32), posinf=0, neginf=0)
    if min(flow.shape[:2]) < 8:
        return moving_objects(flow)
    rest, error = off_ground(flow)
    # Noise changes from pixel to pixel. An error that is far greater than that change is smooth,
    # and so is no noise: either no plane is there, or the flow is an estimate.
    noise = np.median(length(np.diff(rest[::4], n=2, axis=1)))
    if error > 1.5 * noise + 1e-3:
        return moving_objects(flow)
    if error > 0.005:
        rest = ndimage.median_filter(rest, (3, 3, 1))  # it halves the noise, and keeps the jumps
        error /= 2
    speed = length(rest)
    tolerance = max(5 * error, 0.003 * np.median(length(flow[::8, ::8])), 5e-4)
    down, right = jumps(rest, tolerance), jumps(rest.swapaxes(0, 1), tolerance).T
    parts = connected(speed > tolerance, ~down, ~right)

    # A wall or a curved backdrop is off the plane too. But it fades into the ground and hides
    # nothing, whereas an object is in front along much of its outline.
    around, in_front = outline(parts, speed, down) + outline(parts.T, speed.T, right.T)
    is_object = in_front > 0.12 * around
    return largest_first(parts * is_object[parts], SMALLEST / 2)


# ---- With no flow but an estimate ---------------------------------------------------------------


@cache
def rim(height: int, width: int) -> np.ndarray:
    """400 pixels from the outer tenth of the frame."""
    some = np.random.default_rng(0).permutation(height * width)
    y, x = divmod(some, width)
    return some[(abs(y / height - 0.5) > 0.4) | (abs(x / width - 0.5) > 0.4)][:400]


def salient_objects(frame: np.ndarray, neighbours: list[np.ndarray]) -> np.ndarray:
    """An id map of what moves most against the frame's rim, given the frames before and after it.

    Whoever films a thing keeps it off the rim, so the camera is fitted there: a bus that fills the
    middle still counts as moving. Parallax is not worked out; it is just slower than the subject.
    """
    now, speeds = estimates.grey(frame), []
    for then in map(estimates.grey, neighbours):
        flow = estimates.by_dis(now, then)
        camera = camera_flow(flow, rim(*now.shape))
        speeds.append(length(flow - camera) * estimates.proof(now, then, flow, camera, margin=1))
    # Flow is smeared over what the object is about to cover. Backwards in time that is its
    # other side, so only the object itself moves both ways.
    both = np.min(speeds, axis=0)
    fastest = np.percentile(both[::3, ::3], 99)
    return largest_first(ndimage.label(both > max(0.25, 0.2 * fastest))[0])


def confirmed(matched: np.ndarray, salient: np.ndarray) -> np.ndarray:
    """A small frame may be a render or real video. In real video, block matching finds other things than DIS does."""
    a, b = matched > 0, imaging.resized(salient, matched.shape) > 0
    return matched if np.sum(a & b) > 0.4 * np.sum(a | b) else salient


def estimated(name: str, kind: str, before: Any, frame: np.ndarray, after: Any) -> np.ndarray:
    """A frame's "flow", or its "motion" of this `kind`, at some size. A neighbour that it lacks is None."""
    neighbours = [other for other in (before, after) if other is not None] or [frame]
    sign = -1 if after is None else 1  # the last frame goes on as it came
    is_plain, is_small = estimates.is_plain(frame), min(frame.shape[:2]) <= estimates.SMALL
    if (is_plain or is_small) and (name, kind) != ("motion", "salient"):
        for side in (estimates.SMALL, 2 * estimates.SMALL):
            flow = sign * estimates.by_matching(frame, neighbours[-1], side)
            if side < min(frame.shape[:2]) and length(flow).max() < 0.95:
                continue  # at this size nothing moves by a whole pixel, so slow things would be lost
            if name == "flow":
                return flow
            ids = largest_first(moving_objects(flow), smallest=0.008)  # an estimate has more specks than true flow
            return ids if is_plain else confirmed(ids, salient_objects(frame, neighbours))
    if name == "motion" and kind != "flow":  # the other kinds would need true flow
        return salient_objects(frame, neighbours)
    now, then = estimates.grey(frame), estimates.grey(neighbours[-1])
    flow = estimates.by_dis(now, then)
    if name == "flow":
        return sign * flow
    return moving_objects(flow, estimates.proof(now, then, flow, camera_flow(flow), margin=2))


def with_neighbours(frames: Iterable[np.ndarray]) -> Iterator[tuple[Any, ...]]:
    """Each frame between the one before it and the one after."""
    for (before, frame), (_, after) in pairwise(pairwise(chain([None], frames, [None]))):
        yield before, frame, after
