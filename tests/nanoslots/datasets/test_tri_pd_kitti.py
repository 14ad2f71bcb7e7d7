"""The two driving data sets."""

import numpy as np
import pytest
from PIL import Image
from pytest import approx

from nanoslots import cache
from tests.helpers.commands import fails, scores
from tests.helpers.pictures import id_map, loaded, picture


@pytest.fixture(scope="module")
def tri_pd(tmp_path_factory):
    """Five frames at full size. Object 300 is large and moves (20, -40); 5 is large; 9 is tiny; 7 comes late."""
    root, ids = tmp_path_factory.mktemp("tri_pd"), np.zeros((1216, 1936), np.uint16)
    ids[456:656, 400:800], ids[800:1000, 1000:1400], ids[300:320, :20] = 300, 5, 9
    flow = ((ids == 300)[..., None] * np.array([-40 / 1936, 20 / 1216]) / 2 + 0.5) * 65535
    rgba = flow.round().astype("<u2").view(np.uint8)  # dx low, dx high, dy low, dy high
    for scene in [root / "train/scene_000001", root / "test/scene_000003"]:
        for t in range(5 if "test" in scene.parts[-2] else 2):
            name = f"camera_01/{5 * t:018d}"
            ids[1100:, :300] = 7 * (t == 4)
            maps = {"rgb": np.dstack([ids > 0] * 3).astype(np.uint8) * 200, "ari_masks": ids}
            if t < 2:
                maps |= {"est_masks": ids, "moving_masks": ids * (ids == 300), "motion_vectors_2d": rgba}
                (scene / "depth/camera_01").mkdir(parents=True, exist_ok=True)
                np.savez_compressed(scene / f"depth/{name}", data=np.full(ids.shape, 1e5, np.float32))
            for kind, array in maps.items():
                id_map(scene / kind / f"{name}.png", array)
    for unused in ["scene_000002/rgb/camera_01", "scene_000001/rgb/camera_04"]:  # a banned scene, an unused camera
        picture(root / "train" / unused / "0.png")
    return root


@pytest.fixture
def kitti(tmp_path):
    drive = tmp_path / "kitti/2011_09_26/2011_09_26_drive_0001_sync/image_02"
    ids = np.full((94, 310), 7 * 256, np.uint16)  # road
    ids[20:60, 20:80], ids[20:60, 100:160] = 26 * 256 + 1, 24 * 256 + 1  # the first car and the first person
    for t in range(3):
        picture(drive / f"data/{t:010d}.png", 94, 310)
        id_map(drive / f"raft_seg/{t:010d}.png", (ids % 256 * 9).astype(np.uint8))
    for name, truth in {"000000_10.png": ids, "000001_10.png": ids.clip(max=25 * 256) // 256 * 256}.items():
        picture(tmp_path / "kitti/training/image_2" / name, 94, 310)
        id_map(tmp_path / "kitti/training/instance" / name, truth)
    return tmp_path / "kitti"


@pytest.mark.parametrize("source, objects", [("files", 2), ("gt", 1), ("flow", 1)])
def test_tri_pd_at_the_papers_size(tri_pd, tmp_path, source, objects):
    (clip,) = loaded("tri_pd", "train", tri_pd, tmp_path, None, (480, 968), ["motion", "flow", "depth"], source)
    motion = clip.read("motion")[0]
    assert motion.max() == objects and motion[100:200, 200:400].all() and not motion[99].any()
    assert clip.read("flow")[0, :, 150, 300].tolist() == approx([10, -20], abs=0.02)
    assert clip.read("depth").max() == 999


def test_tri_pd_protocol(tri_pd, tmp_path):
    (clip,) = loaded("tri_pd", "val", tri_pd, tmp_path, None, (48, 96), [], "files")
    truth = clip.read("truth")
    assert truth.shape == (2, 120, 242) and truth.unique().tolist() == [0, 1, 2]


def test_kitti_instances_official_and_relabelled(kitti, tmp_path):
    official = loaded("kitti", "val", kitti, tmp_path, None, (32, 96), [], "none")[0].read("truth")[0]
    assert official.shape == (92, 312) and official[[0, 40, 40], [0, 50, 130]].tolist() == [0, 2, 1]
    picture(tmp_path / "ref/rgb/0.png", 92, 312)
    id_map(tmp_path / "ref/instance/0.png", official.byte().numpy() * 50)
    assert (
        loaded("kitti", "val", tmp_path / "ref", tmp_path, None, (32, 96), [], "none")[0]
        .read("truth")[0]
        .equal(official)
    )


@pytest.mark.parametrize(
    "spoil, cause", [(lambda ids: ids[:, :100], "does not fit"), (lambda ids: (ids >> 8).astype(np.uint8), "8 bits")]
)
def test_a_kitti_mask_of_another_shape_or_depth_is_named(kitti, tmp_path, spoil, cause):
    mask = kitti / "training/instance/000000_10.png"
    id_map(mask, spoil(np.array(Image.open(mask))))
    with pytest.raises(ValueError, match=f"000000_10.png.* {cause}"):
        loaded("kitti", "val", kitti, tmp_path, None, (32, 96), [], "none")


def test_tri_pd_masks_in_colour_or_of_another_shape(tmp_path):
    scene, colours = tmp_path / "test/scene_000003", np.zeros((152, 242, 3), np.uint8)
    colours[50:90, 20:60], colours[50:90, 100:140] = (255, 255, 0), (0, 0, 255)
    picture(scene / "rgb/camera_01/0.png", 152, 242)
    id_map(scene / "ari_masks/camera_01/0.png", colours)
    (clip,) = loaded("tri_pd", "val", tmp_path, tmp_path / "cache", None, (48, 96), [], "files")
    assert clip.read("truth").unique(return_counts=True)[1][1:].tolist() == [1600, 1600]
    id_map(scene / "ari_masks/camera_01/0.png", colours[:100])
    with pytest.raises(ValueError, match="does not fit"):
        loaded("tri_pd", "val", tmp_path, tmp_path / "cache", None, (48, 96), [], "files")


def test_from_tri_pd_to_kitti(tri_pd, kitti, run):
    first = run("--data", "tri_pd", "--data_dir", tri_pd)
    assert scores(first)["protocol"]["mask_size"] == "120x242"
    flags = "--data", "kitti", "--data_dir", kitti / "2011_09_26"  # the authors' layout has no date folder
    assert "no score" in scores(run(*flags, "--motion", "files", name="reference"))["note"]
    second = run("--data", "kitti", "--data_dir", kitti, "--init_from", first, name="second")
    assert scores(second)["protocol"]["samples"] == 1  # the second image has no objects
    next(kitti.rglob("raft_seg/*")).unlink()
    assert "--motion flow" in fails(run, *flags, "--motion", "files", "--out", kitti / "out")


@pytest.mark.curves
def test_real_kitti_frames(samples, run):
    out = run("--data", "kitti", "--data_dir", samples / "kitti")
    assert Image.open(out / "masks.gif").n_frames == 8 and "no score" in scores(out)["note"]


@pytest.mark.parametrize("kind", ["tri_pd", "kitti"])
def test_frames_that_an_earlier_release_converted_are_taken_over(kind, tri_pd, kitti, tmp_path):
    """To convert them again takes hours, and hundreds of gigabytes. These are that release's names."""
    root, motion = {"tri_pd": (tri_pd, "gt"), "kitti": (kitti, "plane")}[kind]
    (clip,) = loaded(kind, "train", root, tmp_path / "first", None, (48, 96), ["motion"], motion)
    old = {}
    for name, folder in {"video": "rgb", "motion": "moving_masks"}.items():
        key = cache.key(name, (48, 96), 1, *sorted((tri_pd / f"train/scene_000001/{folder}/camera_01").iterdir()))
        place = f"tri_pd_train_48x96/driving/{key}.npy"
        if kind == "kitti":
            key = cache.key(name, (48, 96), 1, 3, *sorted(kitti.glob("*/*/*/data/*.png")))
            place = f"kitti_train_48x96/footage/{key}.npy"
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        old[name] = clip.files[name].rename(tmp_path / place).stat().st_mtime_ns
    (clip,) = loaded(kind, "train", root, tmp_path, None, (48, 96), ["motion"], motion)
    assert {name: file.stat().st_mtime_ns for name, file in clip.files.items()} == old
