"""Made-up photos for DINOSAUR's lab. As in a real photo, texture and light change an object's colour."""

import numpy as np

from data import paint


def disc_in_shadow(seed: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A textured disc on a textured background, under bands of shadow: RGB (side, side, 3), and the disc's mask."""
    rng = np.random.default_rng([seed, 4])
    y, x = np.mgrid[-32 : 32 : side * 1j, -32 : 32 : side * 1j]
    points = x + 1j * y  # as complex numbers, so that a product turns them

    rgb = paint(rng, points / 3)
    centre = complex(*rng.uniform(-14, 14, 2))
    disc = abs(points - centre) < rng.uniform(13, 19)
    rgb[disc] = paint(rng, 2 * points[disc])

    turned = points * np.exp(6.28j * rng.random())
    wave = np.sin(turned.real / 12 + 6.28 * rng.random())
    light = 0.7 + 0.3 * np.tanh(4 * wave)
    return (rgb * light[..., None]).astype(np.uint8), disc.astype(np.uint8)
