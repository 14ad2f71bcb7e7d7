"""Every model learns: on easy clips it ends above its untrained self, and above the block pattern."""

from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import train
from tests.helpers.models import vit_weights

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


def learns(flags, folder):
    """The scores after training, having checked that they are well above the untrained model's and the blocks'."""
    flags = dict(data="npy", warmup=10, eval_every=999, save_every=999, device="cpu") | flags
    before = train.fit(**flags | dict(steps=1, lr=1e-9), out=folder / "before")
    after = train.fit(**flags, out=folder / "after")
    assert after["mbo"] > max(before["mbo"], after["block_pattern"]["mbo"]) + 10
    return after


FROM_MOTION = {
    "motok": dict(model="motok"),
    "motok_plus": dict(model="motok_plus"),
    "motok_plus on 3D scenes": dict(
        model="motok_plus", motion="parallax", background=True, context=1, frames=1, forget=True,
        locality=2,
    ),
    "common_fate": dict(model="common_fate", dim=32, vit_every=1, refine=0, lr=3e-3),
    "steve_m": dict(model="steve", motion="flow", lr=2e-3),
}  # fmt: skip


@pytest.mark.parametrize("name", FROM_MOTION)
def test_it_learns_from_motion(name, squares, fine_encoder, tmp_path):
    flags = dict(data_dir=squares, height=32, width=32, slots=4, batch_size=8, steps=60) | FROM_MOTION[name]
    scores = learns(flags | ({"encoder": fine_encoder} if name == "common_fate" else {}), tmp_path)
    if name in ("motok_plus on 3D scenes", "common_fate"):  # the ground is in one slot
        assert scores["ari"] > 55


# Without motion, slots take thousands of steps to part on the squares. On stripes they take hundreds.


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Frames of two or of four level stripes. Each has a colour of its own, and a flow that goes with it."""
    root, rng = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for count, n in product((2, 4), range(136)):
        ids = np.tile(np.arange(count).repeat(32 // count)[:, None], (1, 1, 32))
        rgb = rng.permutation(COLOURS)[ids]
        (folder := root / str(count) / ("train" if n < 128 else "val") / str(n)).mkdir(parents=True)
        for name, array in {"rgb": rgb, "segment": ids + 1, "forward_flow": rgb[..., :2] / 128 - 1}.items():
            np.save(folder / name, array)
    return root


@pytest.fixture(scope="module")
def placed_encoder(tmp_path_factory):
    """As in a trained ViT, a feature says what is in a patch and where that is."""
    torch.manual_seed(0)
    weights = vit_weights(patch=4, depth=1)
    weights["pos_embed"][0, 1:] = torch.cartesian_prod(*[torch.linspace(-1, 1, 56)] * 2) @ torch.randn(2, 64)
    save_file(weights, path := tmp_path_factory.mktemp("vit") / "vit.safetensors")
    return path


FEATURES = dict(height=16, width=16, hidden=32, sample=0, masks="decoder", steps=200)
TRANSFORMER = FEATURES | dict(model="dinosaur", decoder="transformer", layers=1, heads=1)
PLAIN_TOKENS = dict(centre=False, colour=False, palette=False, hide=0)  # the rivals are here without their additions
BY_REDRAWING = {  # under some seeds, STEVE's and SLATE's untrained slots split the stripes by luck; not under seed 1
    "slot_attention": dict(
        model="slot_attention", slots=4, dim=32, iterations=2, channels=8, doublings=1, width=4, steps=350
    ),
    "dinosaur, mlp": FEATURES | dict(model="dinosaur", seed=1),
    "dinosaur, transformer": TRANSFORMER,
    "dinosaur, hiding": TRANSFORMER | dict(model="dinosaur_plus", narrow=32, hide=0.75),
    "dinosaur_resnet": FEATURES | dict(model="dinosaur_resnet", scratch=True, channels=8, stride=1, height=32, width=8)
    | dict(stages=4, waves=False, spotlight=False),
    "savi": dict(model="savi", slots=4, channels=8, memory=8, hidden=16, layers=2, head_start=False, lr=1e-3)
    | dict(centre=False, measure=False, guide=False, forget=False),
    "steve": dict(
        model="steve", channels=8, memory=8, tokens=16, hidden=32, heads=1, dropout=0.3, width=8, lr=1e-3,
        cooling=1000, schedule="exponential", steps=400, seed=1, patch=8, head_start=False, **PLAIN_TOKENS,
    ),
    "slate": dict(
        model="slate", slots=4, dim=32, tokens=16, cooling=50, height=16, width=4, head_start=False, batch_size=32,
        schedule="exponential", steps=400, seed=1, **PLAIN_TOKENS,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", BY_REDRAWING)
def test_it_learns_by_redrawing(name, stripes, placed_encoder, tmp_path):
    flags = dict(height=32, width=16, frames=1, slots=2, dim=16, batch_size=16, steps=300, lr=3e-3) | BY_REDRAWING[name]
    flags["data_dir"] = stripes / ("4" if flags["slots"] == 4 else "2")
    learns(flags | ({"encoder": placed_encoder} if name.startswith("dinosaur") else {}), tmp_path)


def test_savi_learns_from_the_flow_that_its_slots_measure(squares, tmp_path):
    learns(
        dict(model="savi", data_dir=squares, height=32, width=32, slots=4, lr=1e-3, batch_size=8, steps=150), tmp_path
    )


def test_motoks_slots_draw_their_objects_and_a_run_says_when_they_do_not(squares, tmp_path, capsys):
    flags = dict(data="npy", data_dir=squares, height=32, width=32, slots=4, frames=1, warmup=10, device="cpu")
    flags |= dict(eval_every=999, save_every=999, seed=1)
    assert train.fit(**flags, steps=1, out=tmp_path / "before")["drawing"]["error"] > 1
    assert "the slots do not draw" in capsys.readouterr().out
    drawing = train.fit(**flags, steps=400, out=tmp_path / "after")["drawing"]
    assert drawing["error"] < 0.75 and drawing["removal"] > 3 and "warning" not in capsys.readouterr().out
