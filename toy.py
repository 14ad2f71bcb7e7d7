"""The built-in clips: textured blobs that drift, spin and cover each other under a moving camera.

Blobs and ground are painted from the same kind of texture, so no colour gives an object away, and
4 in 10 blobs stand still, so motion alone does not find them all.
"""

import numpy as np

VERSION = 1  # part of the cache's key: raise it when the clips change
FRAMES, SIZE = 12, 64


def paint(rng: np.random.Generator, z: np.ndarray) -> np.ndarray:
    """A random texture at the points z: a colour with three ripples and a grid of spots, (..., 3)."""
    waves = (rng.normal(size=5) + 1j * rng.normal(size=5)) * rng.uniform(0.15, 0.6)
    ripples = np.sin((z[..., None] * waves.astype(np.complex64)).real + rng.random(5, np.float32) * 6.28)
    ripples[..., 3] = np.sign(ripples[..., 3] * ripples[..., 4])
    base, tints = rng.uniform(0.1, 0.9, 3), rng.normal(0, 0.08, (4, 3))
    colours = base.astype(np.float32) + ripples[..., :4] @ tints.astype(np.float32)
    return (colours.clip(0, 1) * 255).astype(np.uint8)


def make_clip(seed: int) -> dict[str, np.ndarray]:
    """The arrays of one clip, by their file names in the npy layout (docs/data.md)."""
    rng = np.random.default_rng([seed, VERSION])

    def heading(low: float, high: float) -> complex:
        return complex(rng.uniform(low, high) * np.exp(2j * np.pi * rng.random()))

    # A point is the complex number x + iy, so that to turn or to zoom is to multiply.
    t, y, x = np.mgrid[:FRAMES, :SIZE, :SIZE].astype(np.float32)
    t, pixel = t - FRAMES / 2, x - SIZE / 2 + 1j * (y - SIZE / 2)
    pan, zoom = heading(0.1, 0.9), 1 + rng.normal(0, 0.005)
    world = pixel / zoom**t + pan * t  # where each pixel looks
    goes_to = world.copy()  # where the thing that it sees will be in the next frame
    rgb = paint(rng, world / 2)
    segment, moving = np.zeros((2, *t.shape), np.uint8)

    for i in range(1, rng.integers(3, 7) + 1):  # each blob lies on top of those before
        centre, radius = complex(*rng.uniform(-22, 22, 2)), rng.uniform(6, 10.5)
        moves = rng.random() < 0.6
        velocity, spin = moves * heading(0.9, 2), moves * rng.uniform(-0.03, 0.03)
        offset = world - centre - velocity * t
        near = np.nonzero(abs(offset) < 1.3 * radius)
        own = offset[near] * np.exp(-1j * spin * t[near])  # in the blob's own coordinates
        outline = radius * (1 + rng.uniform(0, 0.25) * np.sin(rng.integers(2, 6) * np.angle(own * heading(1, 1))))
        inside = abs(own) < outline
        at = tuple(index[inside] for index in near)
        rgb[at], segment[at], moving[at] = paint(rng, own[inside]), i, i * moves
        goes_to[at] = centre + velocity * (t[at] + 1) + offset[at] * np.exp(1j * spin)

    flow = (goes_to - pan * (t + 1)) * zoom ** (t + 1) - pixel
    return {
        "rgb": rgb,
        "segment": segment[..., None],
        "moving": moving[..., None],
        "forward_flow": np.stack([flow.imag, flow.real], -1).astype(np.float16),
        "depth": ((8 - segment) / zoom**t)[..., None].astype(np.float16),
    }
