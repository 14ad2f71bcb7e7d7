"""The built-in clips of solids, drawn by a small ray tracer. nanoslots/toy.py describes each kind."""

import colorsys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import data
from data import paint
from nanoslots import cache, workers

Arrays = dict[str, np.ndarray]  # one clip, by the names of its files in the npy layout

# ---- Solids and how they move ------------------------------------------------------------------
# The ground is z = 0. Time counts frames, and has one more than the clip, for the last frame's flow.

BOX, CYLINDER, BALL = range(3)
FOCAL = 35 / 16  # MOVi's lens, in half widths of the picture
FARTHEST = 40.0  # a ray that meets no ground ends here


@dataclass
class Solid:
    shape: int
    half: np.ndarray  # (3,): half its length, width and height
    label: int  # its class, from 1
    skin: Callable[[np.ndarray], np.ndarray]  # from its own points (N, 3) to their colours, 0 to 1
    places: np.ndarray  # (T + 1, 3): its centre
    turns: np.ndarray  # (T + 1, 3, 3): its axes, as columns

    def own(self, t: int, points: np.ndarray) -> np.ndarray:
        """Points (N, 3) of the world in its own coordinates, in which it spans -1 to 1."""
        return (points - self.places[t]) @ self.turns[t] / self.half


def spread_out(rng: np.random.Generator, radii: np.ndarray, reach: float) -> np.ndarray:
    """A place on the ground (n, 2) for each disc, clear of those before it if there is room."""
    places = np.zeros((len(radii), 2))
    for i, radius in enumerate(radii):
        for _ in range(100):
            places[i] = rng.uniform(-reach, reach, 2)
            if (np.linalg.norm(places[:i] - places[i], axis=1) > radii[:i] + radius).all():
                break
    return places


def slide(places: np.ndarray, speeds: np.ndarray, radii: np.ndarray, frames: int) -> np.ndarray:
    """The paths (n, frames + 1, 2) of discs at steady speeds. One that meets another bounces off it."""
    paths, speeds = [places], speeds.copy()
    for _ in range(frames):
        now = paths[-1]
        for i in np.flatnonzero(speeds.any(1)):
            apart = now - (now[i] + speeds[i])
            distances = np.linalg.norm(apart, axis=1)
            for j in np.flatnonzero(distances < radii + radii[i]):
                way = apart[j] / distances[j]
                if j != i and speeds[i] @ way > 0:
                    speeds[i] -= 2 * (speeds[i] @ way) * way
        paths.append(now + speeds)
    return np.stack(paths, 1)


def pose(
    rng: np.random.Generator, shape: int, half: np.ndarray, path: np.ndarray, hop: float
) -> tuple[np.ndarray, np.ndarray]:
    """A solid's places and turns along a path. One that moves also spins; with a `hop`, it leaps and tumbles."""
    t = np.arange(len(path))
    spin = rng.normal(0, 0.06, 3) * [hop > 0, hop > 0, (path != path[0]).any()]
    turns = (Rotation.from_rotvec(t[:, None] * spin) * Rotation.from_euler("z", rng.uniform(0, 6.28))).as_matrix()
    x, y, z = (abs(turns[:, 2]) * half).T  # how far down each of its axes reaches
    lowest = {BOX: x + y + z, CYLINDER: np.hypot(x, y) + z, BALL: np.sqrt(x**2 + y**2 + z**2)}[shape]
    leap = hop * abs(np.sin(0.25 * t + rng.uniform(0, 3.14)))
    return np.column_stack([path, lowest + leap]).astype(np.float32), turns.astype(np.float32)


def towards(rng: np.random.Generator, lowest: float, highest: float) -> np.ndarray:
    """A random direction, between two angles above the horizon, in degrees."""
    around, up = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(lowest, highest))
    return np.array([np.cos(around) * np.cos(up), np.sin(around) * np.cos(up), np.sin(up)], np.float32)


# ---- A small ray tracer ------------------------------------------------------------------------


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", a, b)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(dot(vectors, vectors))[..., None]


def meet(solid: Solid, t: int, starts: np.ndarray, ways: np.ndarray) -> np.ndarray:
    """How far each ray (N, 3) goes until it meets the solid; infinity for a miss."""
    start, way = np.broadcast_arrays(solid.own(t, starts), ways @ solid.turns[t] / solid.half + 1e-9)
    # A box is where three slabs overlap, and a ray is inside each from one wall to the other.
    walls = (-1 - start) / way, (1 - start) / way
    enters, leaves = np.minimum(*walls).T, np.maximum(*walls).T  # (3, N)
    if solid.shape != BOX:  # two of the slabs become a tube, or all three a sphere: |start + d way| = 1
        axes = 2 if solid.shape == CYLINDER else 3
        start, way = start[:, :axes], way[:, :axes]
        a, b, c = dot(way, way), dot(start, way), dot(start, start) - 1
        root = np.sqrt(np.maximum(b**2 - a * c, 0))  # 0 for a miss, which then leaves as it enters
        enters[:axes], leaves[:axes] = (-b - root) / a, (-b + root) / a
    enter, leave = np.maximum.reduce(list(enters)), np.minimum.reduce(list(leaves))
    return np.where((enter < leave) & (enter > 0), enter, np.inf)


def normals(solid: Solid, t: int, own: np.ndarray) -> np.ndarray:
    """The way that the surface faces in the world, at its own points (N, 3)."""
    outward = own
    if solid.shape == BOX:
        outward = own * (abs(own) > 0.999)
    if solid.shape == CYLINDER:
        outward = np.where(abs(own[:, 2:]) > 0.999, own * [0, 0, 1], own * [1, 1, 0])
    return unit(outward / solid.half @ solid.turns[t].T + 1e-9)


def look(solids: list[Solid], t: int, eye: np.ndarray, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each ray from the eye: the number of the solid that it meets, or 0 for the ground, and how far that is."""
    depth = np.minimum(eye[2] / np.maximum(-rays[:, 2], 1e-6), FARTHEST)
    ids = np.zeros(len(rays), np.uint8)
    for i, solid in enumerate(solids, 1):
        to = solid.places[t] - eye
        near = np.flatnonzero((rays @ to) ** 2 > to @ to - solid.half @ solid.half)  # the others pass far from it
        found = meet(solid, t, eye[None], rays[near])
        nearer = found < depth[near]
        depth[near[nearer]], ids[near[nearer]] = found[nearer], i
    return ids, depth


def shaded(solids: list[Solid], t: int, points: np.ndarray, ids: np.ndarray, sun: np.ndarray) -> np.ndarray:
    """Which points have a solid, other than their own, between them and the sun."""
    across = points - (points @ sun)[:, None] * sun  # as the sun sees them
    squares, shadow = dot(across, across), np.zeros(len(points), bool)
    for i, solid in enumerate(solids, 1):
        centre = solid.places[t] - (solid.places[t] @ sun) * sun
        distances = squares - 2 * (across @ centre) + centre @ centre
        near = np.flatnonzero((distances < solid.half @ solid.half) & (ids != i))
        shadow[near] |= meet(solid, t, points[near], sun[None]) < np.inf
    return shadow


def film(
    solids: list[Solid], ground: Callable, eyes: np.ndarray, sun: np.ndarray, size: int, shadows: float = 1
) -> Arrays:
    """The clip of a camera that is at `eyes` (T + 1, 3) and faces the origin."""
    ahead = unit(-eyes)
    right = unit(np.cross(ahead, np.array([0, 0, 1], np.float32)))
    views = np.stack([np.cross(ahead, right), right, ahead], 1)  # (T + 1, 3, 3), with rows down, right, ahead

    # Rays pass through each pixel's centre, for its labels, and through its rim, for smooth edges.
    side = 2 * size + 1
    screen = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j].reshape(2, -1).T.astype(np.float32)  # (N, 2)
    lens = unit(np.pad(screen, [(0, 0), (0, 1)], constant_values=FOCAL))
    frames = []
    for t in range(len(eyes) - 1):
        rays = lens @ views[t]
        ids, depth = look(solids, t, eyes[t], rays)
        points = eyes[t] + rays * depth[:, None]  # (N, 3)

        colours, light = ground(points), np.full_like(depth, sun[2])
        goes_to = points.copy()  # where each point will be in the next frame
        for i, solid in enumerate(solids, 1):
            seen = np.flatnonzero(ids == i)
            own = solid.own(t, points[seen])
            colours[seen] = solid.skin(own)
            light[seen] = np.maximum(normals(solid, t, own) @ sun, 0)
            goes_to[seen] = solid.places[t + 1] + own * solid.half @ solid.turns[t + 1].T
        light[shaded(solids, t, points, ids, sun)] *= 1 - shadows
        colours *= 0.6 + 0.45 * light[:, None]

        next_view = (goes_to - eyes[t + 1]) @ views[t + 1].T
        flow = (FOCAL * next_view[:, :2] / np.maximum(next_view[:, 2:], 0.1) - screen) * size / 2
        frames.append([x.reshape(side, side, -1) for x in (colours, ids, flow, depth)])

    colours, *labels = (np.stack(x) for x in zip(*frames, strict=True))
    colours = (colours[:, :-1:2] + 2 * colours[:, 1::2] + colours[:, 2::2]) / 4
    colours = (colours[:, :, :-1:2] + 2 * colours[:, :, 1::2] + colours[:, :, 2::2]) / 4
    ids, flow, depth = (np.ascontiguousarray(x[:, 1::2, 1::2]) for x in labels)
    moves = np.array([False, *((solid.places != solid.places[0]).any() for solid in solids)])
    return {
        "rgb": (colours.clip(0, 1) * 255).round().astype(np.uint8),
        "segment": ids,
        "moving": ids * moves[ids],
        "classes": np.array([0, *(solid.label for solid in solids)], np.uint8)[ids],
        "forward_flow": flow.astype(np.float16),
        "depth": depth.astype(np.float16),
    }


# ---- The kinds of 3D clip ------------------------------------------------------------------


def plain(colour: tuple[float, ...]) -> Callable[[np.ndarray], np.ndarray]:
    return lambda points: np.tile(np.array(colour, np.float32), (len(points), 1))


def patterned(seed: int, scale: float, tint: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """`paint`, cast on a solid from aslant, so that every face has some of it. One seed is one look."""

    def skin(points: np.ndarray) -> np.ndarray:
        flat = points @ np.array([1, 1j, 0.7 + 0.7j], np.complex64) * scale
        return (paint(np.random.default_rng(seed), flat) / np.float32(255) + tint).astype(np.float32)

    return skin


def make_shapes(seed: int) -> Arrays:
    """A `shapes` clip. The classes are 1 for a box, 2 for a cylinder and 3 for a ball."""
    rng = np.random.default_rng([seed, 1, 1])
    count = rng.integers(3, 7)
    sizes = rng.uniform(0.7, 1.15, count)
    moves = rng.permutation([True, False, *(rng.random(count - 2) < 0.75)])
    starts = spread_out(rng, 1.25 * sizes, reach=2.9)
    aims = unit(rng.uniform(-3, 3, (count, 2)) - starts)  # across the scene, so that few leave it
    paths = slide(starts, aims * rng.uniform(0.2, 0.35, (count, 1)) * moves[:, None], 1.15 * sizes, frames=8)

    solids = []
    for size, path in zip(sizes, paths, strict=True):
        shape = int(rng.integers(3))
        half = np.full(3, size * {BOX: 0.8, CYLINDER: 0.9, BALL: 1.05}[shape], np.float32)
        colour = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.6, 1), rng.uniform(0.7, 1))
        solids.append(Solid(shape, half, shape + 1, plain(colour), *pose(rng, shape, half, path, hop=0)))
    eyes = np.tile(10 * towards(rng, 40, 60), (9, 1))
    return film(solids, plain((0.55, 0.55, 0.55)), eyes, towards(rng, 45, 70), size=64)


def make_scenes(seed: int) -> Arrays:
    """A `scenes` clip: 10 to 20 solids at rest and 1 to 3 that leap. Each of 12 classes has a shape and a look."""
    rng = np.random.default_rng([seed, 1, 2])
    still, thrown = rng.integers(10, 21), rng.integers(1, 4)
    moves = np.arange(thrown + still) < thrown
    sizes = rng.uniform(0.5, 1.4, len(moves))
    starts = spread_out(rng, 1.1 * sizes, reach=6)
    aims = unit(rng.uniform(-2, 2, starts.shape) - starts)
    paths = slide(starts, aims * rng.uniform(0.2, 0.4, (len(moves), 1)) * moves[:, None], sizes, frames=12)

    solids = []
    for size, path, moving in zip(sizes, paths, moves, strict=True):
        label = int(rng.integers(1, 13))
        shape = label % 3
        half = (size * np.random.default_rng(label).uniform(0.45, 1, 3)).astype(np.float32)
        skin = patterned(label, scale=8, tint=rng.normal(0, 0.04, 3))
        solids.append(Solid(shape, half, label, skin, *pose(rng, shape, half, path, hop=1.5 * moving)))
    floor = patterned(100 + seed, scale=3, tint=np.zeros(3))
    first_eye = rng.uniform(9, 12) * towards(rng, 20, 70)
    eyes = np.linspace(first_eye, first_eye + rng.uniform(0, 2) * towards(rng, -30, 30), 13, dtype=np.float32)
    sun = towards(rng, 40, 80)
    return film(solids, lambda points: 0.25 + floor(points) / 2, eyes, sun, size=128)  # a duller ground


def texture(rng: np.random.Generator, side: int, patches: int, vivid: float) -> Callable[..., np.ndarray]:
    """From coordinates u and v, in which it repeats at 1, to colours: patches, perhaps tiles, and noise."""

    def colour() -> tuple[int, ...]:
        value = np.clip(rng.normal(0.4 + 0.35 * vivid, 0.1 + 0.3 * vivid), 0.08, 1)
        rgb = colorsys.hsv_to_rgb(rng.random(), min(2 * vivid, 1) * rng.random() ** (1 / vivid), value)
        return tuple(round(255 * x) for x in rgb)

    image = Image.new("RGB", (side, side), colour())
    pen = ImageDraw.Draw(image)
    for size in sorted(np.exp(rng.uniform(-4, -0.5, patches)), reverse=True):
        corner = rng.uniform(-0.1, 0.9, 2) * side
        box = *corner, *(corner + side * size * np.exp(rng.normal(0, 0.7, 2)))
        (pen.rectangle if rng.random() < 0.7 else pen.ellipse)(box, colour())
    x = np.asarray(image, np.float32) / 255
    x += rng.uniform(0, 0.7) * (np.median(x, (0, 1)) - x)
    if rng.random() < 0.3:
        for axis in range(rng.integers(1, 3)):
            x.swapaxes(0, axis)[:: rng.integers(3, 20)] *= rng.uniform(0.5, 1.4)

    waves = np.hypot(np.fft.fftfreq(side)[:, None] * rng.lognormal(0, 0.6), np.fft.rfftfreq(side)) + 1 / side
    noise = np.fft.irfft2(np.fft.rfft2(rng.normal(size=(2, side, side))) / waves ** rng.uniform(0.2, 1.6))
    noise = ((noise - noise.mean()) / noise.std())[..., None]
    grain = np.exp(0.35 * rng.random() ** (4 * vivid) * noise[0])
    stains = np.tanh(3 * noise[1]) * rng.normal(0, 0.02, 3) * (1 - vivid)
    x = (x * grain + stains).astype(np.float32)
    return lambda u, v: x[(v * side).astype(int) % side, (u * side).astype(int) % side]


def surroundings(rng: np.random.Generator, solids: list[Solid]) -> Callable[[np.ndarray], np.ndarray]:
    """A floor, a backdrop behind it, and perhaps a sky. As in MOVi, all are only painted, and none is an object."""
    floor, far_floor = (texture(rng, 256, rng.choice([0, 0, 3, 20]), vivid=0.35) for _ in range(2))
    backdrop, sky = texture(rng, 256, rng.choice([5, 40, 200]), vivid=0.35), texture(rng, 32, 0, vivid=0.4)
    turn, scale = np.exp(6.28j * rng.random()), rng.uniform(10, 40)
    kerb, wall = rng.uniform(0, 14), rng.uniform(6, 20)
    skyline, ragged = rng.uniform(0.1, 1.2), texture(rng, 64, 10, vivid=1)
    darkness = rng.uniform(0, 0.5)

    def colours(points: np.ndarray) -> np.ndarray:
        z = (points[:, 0] + 1j * points[:, 1]) * turn
        u, v = z.real / scale + 9, z.imag / scale + 9
        x, beyond = floor(u, v), z.real > kerb
        x[beyond] = far_floor(u[beyond], v[beyond])

        distance = np.maximum(abs(z.real), abs(z.imag))
        far = distance > wall
        around, up = np.angle(z[far]) / 3.14 + 1, 1 - wall / distance[far] + points[far, 2].clip(0) / 20
        is_sky = up > skyline + 0.3 * ragged(around, 0 * up)[:, 0]
        x[far] = np.where(is_sky[:, None], 0.5 + sky(around / 4, up / 4) / 2, backdrop(2 * around, up))

        light, axes = np.ones(len(points), np.float32), np.ascontiguousarray(points.T)
        for solid in solids:  # less light reaches the ground beside a thing
            foot = np.append(solid.places[0, :2], np.float32(0))
            near = (solid.turns[0] / (solid.half + 0.2)).T @ (axes - foot[:, None])  # (3, N)
            light *= 1 - darkness * np.exp(-np.square(near).sum(0).clip(max=30) / 1.5)
        return x * light[:, None]

    return colours


def make_wild(seed: int, tracking: bool = False) -> Arrays:
    """A `scenes_wild` clip. Things are long or flat, plain or printed, and some are made of two solids."""
    rng = np.random.default_rng([seed, 1, 3])
    is_training = seed < 10**6  # to train, many scenes teach more than many frames of each
    frames = 2 if is_training else 12
    camera_speeds, pace = (0.05, 0.2), 1.0
    if tracking:
        frames = 3 if is_training else 24
        camera_speeds = 0.04, 0.17
    if tracking and is_training:  # time runs faster, so that objects move far in a short clip
        pace = rng.uniform(1, 3)
    moves = np.arange(rng.integers(6, 22)) < rng.integers(1, 4)
    sizes = rng.uniform(0.4, 1.6, len(moves)) * rng.uniform(0.8, 1.3)
    starts = spread_out(rng, 0.8 * sizes, reach=6)
    paths = slide(starts, rng.normal(0, 0.2 * pace, starts.shape) * moves[:, None], 0.7 * sizes, frames)

    solids, owners = [], [0]
    for number, (size, path, moving) in enumerate(zip(sizes, paths, moves, strict=True), 1):
        shape = int(rng.choice(3, p=[0.45, 0.3, 0.25]))
        half = (size * rng.permutation([1, rng.uniform(0.3, 1), rng.uniform(0.15, 0.8)])).astype(np.float32)
        places, turns = pose(rng, shape, half, path, hop=2.0 * moving)
        if not moving and rng.random() < 0.5:  # it lies on its side
            turns, places[:, 2] = turns[:, :, [0, 2, 1]], half[1]
        look, slant = texture(rng, 32, rng.choice([0, 0, 4, 12, 40]), vivid=0.7), rng.normal(0, 0.1, (3, 2))

        def skin(own: np.ndarray, look: Callable = look, slant: np.ndarray = slant) -> np.ndarray:
            face = abs(own).argmax(1, keepdims=True)  # each is printed along its own two axes
            flat = np.take_along_axis(own, (face + [1, 2]) % 3, axis=1)
            return look(*(flat / 3 + own @ slant + 9.5).T)

        solids.append(Solid(shape, half, shape + 1, skin, places, turns))
        owners.append(number)
        if rng.random() < 0.35:  # a handle, a lid or a heel
            beside = places + turns @ (half * rng.uniform(-0.9, 0.9, 3)).astype(np.float32)
            smaller = (size * rng.uniform(0.15, 0.6, 3)).astype(np.float32)
            solids.append(Solid(int(rng.integers(3)), smaller, shape + 1, skin, beside, turns))
            owners.append(number)

    eye = rng.uniform(8, 12) * towards(rng, 14, 65)
    step = pace * rng.uniform(*camera_speeds) * towards(rng, 0, 30)
    eyes = np.linspace(eye, eye + frames * step, frames + 1, dtype=np.float32)
    ground = surroundings(rng, [solid for solid in solids if (solid.places == solid.places[0]).all()])
    clip = film(solids, ground, eyes, towards(rng, 30, 85), size=128, shadows=rng.random() ** 2)
    light = rng.uniform(0.7, 1.2) * rng.lognormal(0, 0.08, 3)
    blur = rng.uniform(0.3, 0.8)  # as by a lens
    rgb = gaussian_filter(clip["rgb"] / 255 * light, (0, blur, blur, 0)).clip(0, 1)
    clip["rgb"] = (255 * rgb ** rng.uniform(0.7, 1.1)).round().astype(np.uint8)
    return clip | {name: np.array(owners, np.uint8)[clip[name]] for name in ("segment", "moving")}


# ---- Writing them ------------------------------------------------------------------------------

# Each kind's function, and how many clips there are by default, to train on and to score.
KINDS: dict[str, tuple[Callable[[int], Arrays], int, int]] = {
    "toy": (data.make_clip, 600, 64),
    "shapes": (make_shapes, 600, 64),
    "scenes": (make_scenes, 200, 32),
    "scenes_wild": (make_wild, 1600, 32),
    "scenes_track": (partial(make_wild, tracking=True), 2400, 32),
}


def seeds(kind: str, split: str, count: int | None) -> range:
    _, train, val = KINDS[kind]
    return data.seeds_of(split, count or (train if split == "train" else val))


def draw_one(kind: str, folder: Path) -> None:
    data.save_clip(folder, KINDS[kind][0](int(folder.name)))


def draw(kind: str, folders: list[Path]) -> None:
    """Write the clips that are not there yet. A folder's name is its clip's seed."""
    missing = [folder for folder in folders if not folder.exists()]
    workers.on_every_core(partial(draw_one, kind), missing, f"drawing {kind} clips")


def cached(kind: str, split: str, count: int | None, cache_dir: Path) -> list[Path]:
    """The folders of a split's first clips, as today's code draws them."""

    def is_same(_: int, folder: Path) -> bool:
        files = {file.stem: np.load(file) for file in folder.glob("*.npy")}
        arrays = KINDS[kind][0](int(folder.name))
        return files.keys() == arrays.keys() and all(np.array_equal(files[name], arrays[name]) for name in files)

    names = list(map(str, seeds(kind, split, count)))
    folders = cache.checked(cache_dir, kind, names, is_same, earlier=cache_dir / f"{kind}1" / split)
    draw(kind, folders)
    return folders
