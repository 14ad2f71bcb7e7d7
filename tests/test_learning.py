"""The video models learn: on easy clips they end above their untrained selves, and above the block pattern."""

import numpy as np
import pytest
import torch
from conftest import vit_weights
from safetensors.torch import save_file

import train

COLOURS = np.uint8([[255, 0, 0], [0, 255, 0], [0, 0, 255], [255, 255, 0], [255, 0, 255], [0, 255, 255]])


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Two flat squares of different colours slide over black, in 3 frames of 32x32."""
    root, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    for n in range(68):
        rgb, ids, flow = np.zeros((3, 32, 32, 3), np.uint8), np.zeros((3, 32, 32), np.uint8), np.zeros((3, 32, 32, 2))
        for i, colour in enumerate(rng.permutation(COLOURS)[:2], 1):
            start, step = rng.integers(2, 20, 2), [(1, 1), (-1, 1)][i - 1]
            for t in range(3):
                y, x = start + t * np.array(step)
                square = t, slice(y, y + 10), slice(x, x + 10)
                rgb[square], ids[square], flow[square] = colour, i, step
        (folder := root / ("train" if n < 60 else "val") / str(n)).mkdir(parents=True)
        for name, array in {"rgb": rgb, "segment": ids, "forward_flow": flow}.items():
            np.save(folder / name, array)
    return root


@pytest.fixture(scope="module")
def fine_encoder(tmp_path_factory):
    torch.manual_seed(0)
    save_file(vit_weights(patch=4, depth=1), path := tmp_path_factory.mktemp("vit") / "vit.safetensors")
    return path


RECIPES = {
    "motok": dict(model="motok", slots=4, steps=60),
    "motok on 3D scenes": dict(
        model="motok", slots=4, steps=60, motion="parallax", background=True, context=1, cluster_weight=1.2, frames=1,
        forget=True, locality=2,
    ),
    "common_fate": dict(model="common_fate", slots=4, dim=32, vit_every=1, refine=0, steps=60, lr=3e-3),
}  # fmt: skip


@pytest.mark.parametrize("name", RECIPES)
def test_it_learns(name, squares, fine_encoder, tmp_path):
    flags = dict(data="npy", data_dir=squares, height=32, width=32, batch_size=8, warmup=10, eval_every=999)
    flags |= RECIPES[name] | {"device": "cpu"}
    if flags["model"] == "common_fate":
        flags["encoder"] = fine_encoder
    before = train.fit(**flags | dict(steps=1, lr=1e-9), out=tmp_path / "before")
    after = train.fit(**flags, out=tmp_path / "after")
    assert after["mbo"] > max(before["mbo"], after["block_pattern"]["mbo"]) + 10
    if name in ("motok on 3D scenes", "common_fate"):  # the ground is in one slot
        assert after["ari"] > 55
