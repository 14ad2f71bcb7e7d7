"""Small photos, masks and annotations, written to files and loaded again."""

import numpy as np
from PIL import Image

import data
from nanoslots import prepare, toy
from nanoslots.datasets import folders, rendered


def loaded(name, split, root, cache_dir, limit=None, size=(32, 32), names=(), motion="none", url=None, left_out=None):
    """A data set's clips. The list `left_out` gets the causes."""
    source = prepare.Source(name, str(root), url or "http://127.0.0.1:9", str(cache_dir))
    clips = prepare.load(source, prepare.DataRequest(split, limit, list(names), size, motion))
    if left_out is not None:
        left_out += source.left_out
    return clips


def picture(path, height=40, width=60, seed=0):
    """Save a smooth random RGB image, and return it."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return image


def id_map(path, ids, palette=False):
    image = Image.fromarray(ids)
    if palette:
        image.putpalette(bytes(range(256)) * 3)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


def labelled_clip(frames, masks, ids):
    for t, mask in enumerate(ids):
        picture(frames / f"{t}.png", *mask.shape)
        id_map(masks / f"{t}.png", mask)


TWO_BOXES = np.zeros((2, 20, 30), np.uint8)
TWO_BOXES[:, 5:10, 5:10], TWO_BOXES[:, 12:17, 15:25] = 1, 2
Y, X = np.mgrid[:40, :60]
DISC = np.uint8(np.hypot(Y - 20, X - 20) < 11)
TWO = DISC + np.uint8(2 * (X > 45))


def truth_of(tmp_path, image, name="x.png"):
    picture(tmp_path / "images/x.jpg")
    (tmp_path / "masks").mkdir(exist_ok=True)
    image.save(tmp_path / "masks" / name)
    photo, source = (
        tmp_path / "images/x.jpg",
        prepare.Source("folder", str(tmp_path), cache_dir=str(tmp_path / "cache")),
    )
    clip = data.Clip({"video": photo})
    folders.add_truth(photo, clip, source)
    return np.array(Image.open(clip.files["truth"]))


def grey(ids, dtype=np.uint8):
    return Image.fromarray(ids.astype(dtype))


def write_clip(frames, masks, seed=0):
    clip = toy.make_clip(seed)
    for t in range(3):
        id_map(frames / f"{t:05d}.png", clip["rgb"][t])
        id_map(masks / f"{t:05d}.png", clip["segment"][t, ..., 0], palette=True)


COLOURS = np.uint8([[0, 0, 0], [200, 0, 0], [0, 200, 0]])
SQUARE = {"segmentation": [[10, 5, 30, 5, 30, 25, 10, 25]], "bbox": [10, 5, 20, 20], "category_id": 3}
WIDE = {"segmentation": [[25, 20, 50, 20, 50, 35, 25, 35]], "bbox": [25, 20, 25, 15], "category_id": 1}
CROWD = {
    "segmentation": {"size": [40, 60], "counts": [0, 2400]},
    "bbox": [0, 0, 60, 40],
    "category_id": 1,
    "iscrowd": 1,
}


def source(name, root, cache_dir):
    return prepare.Source(name, str(root), "http://127.0.0.1:9", str(cache_dir))


def write_clips(kind, split, root, count):
    """Built-in clips in the npy layout. Returns their folders."""
    folders = [root / split / str(seed) for seed in rendered.seeds(kind, split, count)]
    rendered.draw(kind, folders)
    return folders


def corridor(scene):
    """The flow (64, 64, 2) of a camera that walks forwards and to the side, through a scene with no object."""
    y, x = np.mgrid[-32:32, -32:32] + 0.5
    surfaces = {"corridor": [abs(y) / 32, abs(x) / 32], "room": [y / 32], "street": [y / 20, abs(x) / 48]}[scene]
    nearness = np.max(surfaces, axis=0).clip(min=0.2)
    return ((0.15 * np.stack([y, x], -1) + [0, 2]) * nearness[..., None]).astype(np.float32)
