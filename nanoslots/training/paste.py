"""Pictures with several objects, made from footage that has one: cut things out, and paste them over each other.

Nothing here sees a label. Motion teaches a foreground; that foreground does the cutting; and since we do
the pasting, we know which pixel is whose. Pasting to teach instances is from Ghiasi et al. 2021, and doing
so with a model's own masks from CutLER (Wang et al. 2023).
"""

import ast
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from scipy import ndimage
from torch import Tensor

import data
import metrics
from additions import common_fate
from data import Clip, InputError, Size
from nanoslots import after_training, cache, interface
from nanoslots.datasets import folders
from nanoslots.media import frames, imaging, surfaces
from nanoslots.prediction import features

SOURCE = Path(__file__).read_bytes()
DECAY = 0.15  # of the foreground that does the cutting, which sees only a few hundred frames


@dataclass
class Scene:
    """A frame or photo, and what the foreground makes of it."""

    rgb: Image.Image
    ids: Image.Image  # each connected piece of the foreground
    things: list[Image.Image]  # those pieces that look whole, on a transparent ground
    clarity: float  # the share of the foreground that is beyond doubt


# ---- Cutting -----------------------------------------------------------------------------------


def last_block(model: Any, rgb: np.ndarray) -> Tensor:
    """The features (h, w, E) of an RGB picture."""
    video = torch.from_numpy(rgb).permute(2, 0, 1)[None, None] / 255
    return model.encode(video.to(interface.device_of(model)))[0, 0, :, :, -model.frozen.dim :].half().cpu()


def taught_by_motion(features: Tensor, moving: Tensor) -> common_fate.Foreground:
    """A foreground fitted to features (n, N, E) and their moving shares (n, N). The loss has a single minimum."""
    layer = common_fate.Foreground(features.shape[-1])
    torch.nn.init.zeros_(layer.linear.bias)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=40, line_search_fn="strong_wolfe")
    features = features.float()

    def loss() -> Tensor:
        optimizer.zero_grad()
        error = layer.loss(features, moving, DECAY)
        error.backward()
        return error

    optimizer.step(loss)
    return layer.requires_grad_(False)


def cut(rgb: np.ndarray, foreground: Tensor) -> Scene:
    """A picture's pieces, from its foreground (h, w)."""
    height, width = rgb.shape[:2]
    guide = torch.from_numpy(imaging.resized(rgb, (height // 2, width // 2))).permute(2, 0, 1) / 255
    masks = surfaces.refine(torch.stack([1 - foreground, foreground]), guide)
    pieces, _ = ndimage.label(metrics.to_ids(masks, (height, width)))
    ids, things = np.zeros((height, width), np.uint8), []
    for piece, box in enumerate(ndimage.find_objects(pieces), 1):
        if (pieces == piece).mean() < 0.004:  # a speck
            continue
        inside = ndimage.binary_fill_holes(pieces == piece)
        ids[inside] = min(ids.max() + 1, 20)
        borders = sum(side.any() for side in (inside[0], inside[-1], inside[:, 0], inside[:, -1]))
        if 0.02 < inside.mean() < 0.45 and borders <= 1 and inside[box].mean() > 0.3:
            things.append(Image.fromarray(np.dstack([rgb[box], inside[box] * np.uint8(255)])))
    clarity = float((foreground > 0.65).sum() / (foreground > 0.35).sum().clamp(min=1))
    return Scene(Image.fromarray(rgb), Image.fromarray(ids), things, clarity)


def scenes(model: Any, clips: list[Clip], photos: list[Path]) -> list[list[Scene]]:
    """Up to 400 frames of the clips; and the clearer half of the photos, in which the foreground is least wrong."""
    size, patch = (model.config.height, model.config.width), model.frozen.patch
    every = [(clip, t) for clip in clips for t in after_training.thinned(clip, model).frames]
    shown, encoded, moving = [], [], []
    for clip, t in data.progress(evenly(every, 400), "learning the foreground"):
        shown.append(data.read_packed(clip, "video", size, [t], None)[0].permute(1, 2, 0).numpy())
        encoded.append(last_block(model, shown[-1]))
        moving.append(F.avg_pool2d((clip.read("motion", size, [t], None) > 0).float(), patch).flatten())
    layer = taught_by_motion(torch.stack(encoded).flatten(1, 2), torch.stack(moving))

    def scene(rgb: np.ndarray, x: Tensor) -> Scene:
        return cut(rgb, layer(x.flatten(0, 1)[None].float()).view(x.shape[:2]))

    of_photos = []
    for path in data.progress(photos, "cutting objects out"):
        try:
            rgb = imaging.read_photo(path)
        except InputError as error:  # one bad file does not stop the rest
            print(f"left out: {error}")
            continue
        sides = (round(min(size) * min(side / min(rgb.shape[:2]), 2) / patch) * patch for side in rgb.shape[:2])
        rgb = imaging.resized(rgb, tuple(sides))
        of_photos.append(scene(rgb, last_block(model, rgb)))
    of_photos.sort(key=lambda one: -one.clarity)
    return [list(map(scene, shown, encoded)), of_photos[: (len(of_photos) + 1) // 2]]


def evenly(items: list[Any], most: int) -> list[Any]:
    count = min(most, len(items))
    return [items[n * len(items) // count] for n in range(count)]


# ---- Pasting -----------------------------------------------------------------------------------


def pick(rng: np.random.Generator, kinds: list[list[Scene]]) -> Scene:
    """A frame one time in three, and else a photo: those have far more kinds of thing."""
    of_clips, photos = kinds
    takes_frame = not photos or (of_clips and rng.random() < 1 / 3)
    some = of_clips if takes_frame else photos
    return some[rng.integers(len(some))]


def bare_ground(rng: np.random.Generator, scene: Scene) -> tuple[Image.Image, Image.Image]:
    """The quarter of a scene that has least on it, of a few tried. Without these, a model would see things anywhere."""
    half = np.array(scene.ids.size) // 2
    boxes = [(*corner, *(corner + half)) for corner in rng.integers(half + 1, size=(8, 2))]
    box = min(boxes, key=lambda box: np.count_nonzero(np.array(scene.ids.crop(box))))
    return scene.rgb.crop(box), scene.ids.crop(box)


def pasted(rng: np.random.Generator, kinds: list[list[Scene]], size: Size) -> tuple[Image.Image, Image.Image]:
    """A scene with up to five more things on it, most of which touch; and the ids of all."""
    base, centring, (height, width) = pick(rng, kinds), (rng.random(), rng.random()), size
    is_bare = rng.random() < 0.15
    rgb, ids = bare_ground(rng, base) if is_bare else (base.rgb, base.ids)
    rgb = ImageOps.fit(rgb, (width, height), Image.Resampling.BICUBIC, centering=centring)
    ids = ImageOps.fit(ids, (width, height), Image.Resampling.NEAREST, centering=centring)
    count = rng.integers(3) if is_bare else rng.choice(6, p=[0.08, 0.12, 0.2, 0.25, 0.2, 0.15])

    # The row of things starts anywhere, or on what is there already.
    place, taken = rng.uniform(0.2, 0.8, 2) * (width, height), np.argwhere(np.array(ids))
    if len(taken) and rng.random() < 0.5:
        place = rng.choice(taken)[::-1]
    span = min(size) * np.exp(rng.uniform(np.log(0.19), np.log(0.63)))
    stocked = [[scene for scene in kind if scene.things] for kind in kinds]
    if not any(stocked):
        return rgb, ids
    # Copies of the scene's own thing are the hardest lesson: they differ in neither colour nor light.
    source = base if base.things and rng.random() < 0.5 else pick(rng, stocked)
    first = int(np.array(ids).max()) + 1
    for new in range(first, first + count):
        thing = source.things[rng.integers(len(source.things))]
        if rng.random() < 0.5:
            thing = ImageOps.mirror(thing)
        scale = min(span * rng.lognormal(0, 0.25) / np.sqrt(thing.width * thing.height), height / thing.height)
        thing = thing.resize([max(1, round(side * scale)) for side in thing.size], Image.Resampling.BICUBIC)
        thing = thing.rotate(rng.normal(0, 10), Image.Resampling.BICUBIC, expand=True)

        angle = rng.uniform(0, 2 * np.pi)
        place = place + span * rng.uniform(0.5, 1.2) * np.array([np.cos(angle), 0.6 * np.sin(angle)])
        place = place.clip(min(size) / 8, np.array([width, height]) - min(size) / 8)
        corner = round(place[0] - thing.width / 2), round(place[1] - thing.height / 2)
        rgb.paste(thing, corner, thing)
        ids.paste(new, corner, thing.getchannel("A").point(lambda alpha: 255 * (alpha > 127)))
        if rng.random() < 0.6:
            source = pick(rng, stocked)
    return rgb, ids


def pictures(model: Any, clips: list[Clip], folder: str | None, cache_dir: Path) -> list[Clip]:
    """The model's training set, kept in the cache. The ids of what was pasted stand in as its motion masks."""
    c = model.config
    photos = []
    if folder:
        found = list(frames.find(Path(folder).expanduser(), as_clips=False))
        photos = [path for path in evenly(found, c.paste // 2) if frames.is_photo(path)]
        if not photos:
            raise InputError(f"--photos {folder} holds no photo")
    folders.check_no_labels(photos)
    files = [file for clip in clips for file in clip.files.values() if isinstance(file, Path | np.ndarray)]
    sources = [*photos, *files, *(clip.frames for clip in clips)]
    # To paste a few pictures again we would need all the cutting. So the key has the files of what they are made
    # from, and those are checked: the motion masks, and the features of a few frames.
    few = [replace(clip, frames=clip.frames[:1]) for clip in clips[:3]]
    features.attach(model, few, (c.height, c.width), cache_dir)
    facts = *(clip.files.get("features") for clip in few), c.vit_every, c.paste, ast.unparse(ast.parse(SOURCE))
    place = cache_dir / "pasted" / cache.key(*sources, *facts)

    if not place.exists():
        kinds = scenes(model, clips, photos)
        if not any(scene.things for kind in kinds for scene in kind):
            print("warning: found no whole object to cut out of these clips, so nothing is pasted; check motion.png")
        with data.atomic(place) as draft:
            draft.mkdir()
            for n in data.progress(range(c.paste), "pasting"):
                rgb, ids = pasted(np.random.default_rng(n), kinds, (c.height, c.width))
                rgb.save(draft / f"{n}.jpg", quality=90)
                ids.save(draft / f"{n}.png")
    return [Clip({"video": place / f"{n}.jpg", "motion": place / f"{n}.png"}) for n in range(c.paste)]
