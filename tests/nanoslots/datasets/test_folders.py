"""A user's folders of frames and masks."""

import numpy as np
import pytest
from PIL import Image

import train
from data import InputError
from nanoslots import checkpoint, prepare, toy
from nanoslots.datasets import folders
from nanoslots.datasets.source import DataRequest
from nanoslots.media import frames
from tests.helpers.commands import LESSON, fails, report, scores
from tests.helpers.pictures import DISC, TWO, Y, loaded, picture, write_clip
from tests.helpers.videos import encode


@pytest.mark.parametrize(
    "masks", [dict(SegmentationClass=DISC, SegmentationObject=TWO), dict(gt_masks=TWO), dict(x=TWO)]
)
def test_a_doubtful_folder_of_masks_is_asked_for_and_is_never_footage(mask_folders, tmp_path, run, masks):
    flags, right = mask_folders(**masks), list(masks)[-1]
    assert f"{' or '.join(masks)}; name their folder with --mask_dir" in fails(report, tmp_path, *flags)
    assert "--mask_dir" in fails(run, *flags[:4])
    for place in (right, tmp_path / "d" / right):
        assert report(tmp_path, *flags, "--mask_dir", place)["mbo"] == 100
    assert "no mask with the name" in fails(report, tmp_path, *flags, "--mask_dir", "absent")
    out = run(*flags[:4], "--mask_dir", right, "--motion", "none", "--height", 16, "--width", 16)
    assert checkpoint.load(out)["frames"] == 3 and scores(out)["protocol"]["objects"] == 2


def test_masks_elsewhere_and_other_folders_beside(mask_folders, tmp_path):
    flags = mask_folders(masks=TWO, depth=DISC)
    (tmp_path / "d/labels/c").mkdir(parents=True)
    (tmp_path / "d/labels/c/00100.txt").touch()
    found = report(tmp_path, *flags)
    assert found["mbo"] == 100 and not found["protocol"]["left_out"] and "frame 0" in found["protocol"]["j_and_f"]
    assert report(tmp_path, *flags, "--mask_dir", (tmp_path / "d/masks").rename(tmp_path / "far"))["mbo"] == 100


def test_one_line_and_a_picture_say_what_was_read(mask_folders, tmp_path, capsys):
    flags = mask_folders(masks=np.where(Y < 4, 9, np.choose(TWO, [7, 1, 2])).astype(np.uint8))
    report(tmp_path, *flags, "--mask_background", 7, "--mask_ignore", 9, "--show_labels", tmp_path / "labels.png")
    assert capsys.readouterr().out.startswith("labels: 1 clips, 2 objects, background 7, 10% ignored\n")
    assert (np.array(Image.open(tmp_path / "labels.png"))[16:28, -100] == 255).all()


def test_train_and_val_folders_with_masks_inside(tmp_path, run):
    for seed, name in enumerate(["train/{}/a", "Val/{}/b", "Val/{}/c"]):
        write_clip(tmp_path / "in" / name.format("images"), tmp_path / "in" / name.format("masks"), seed)
    flags = "--data", "folder", "--data_dir", tmp_path / "in"
    out = run(*flags, "--height", 32, "--width", 32)
    facts = scores(out)["protocol"]
    assert (checkpoint.load(out)["frames"], facts["samples"], facts["split"]) == (3, 2, "the folder's val split")

    (tmp_path / "in/Val/images/c/00001.png").write_bytes(b"")
    facts = report(tmp_path, out)["protocol"]
    assert facts["samples"] == 1 and "00001.png" in facts["left_out"][0]


def test_a_linked_clip_keeps_its_masks(tmp_path):
    write_clip(tmp_path / "elsewhere", tmp_path / "in/Annotations_unsupervised/c")
    (tmp_path / "in/JPEGImages").mkdir()
    try:
        (tmp_path / "in/JPEGImages/c").symlink_to(tmp_path / "elsewhere")
    except OSError:
        pytest.skip("this user may not make links")
    (clip,) = loaded("folder", "val", tmp_path / "in", tmp_path / "cache")
    assert np.array_equal(clip.read("truth"), toy.make_clip(0)["segment"][:3, ..., 0])


def test_a_new_reader_does_not_trust_the_old_ones_cache(tmp_path, monkeypatch):
    path = encode(tmp_path / "x.mp4", [0, 4, 8])
    with monkeypatch.context() as old:
        old.setattr(frames, "read", lambda *_: [np.zeros((8, 8, 3), np.uint8)])
        assert len(folders.clip_reader([path], [], (8, 8), tmp_path)(path).frames) == 1
    assert len(folders.clip_reader([path], [], (8, 8), tmp_path)(path).frames) == 3


def names(tmp_path, patterns, split="train"):
    for pattern in patterns:
        for n in range(3):
            picture(tmp_path / "data" / pattern.format(n))
    source = prepare.Source("folder", str(tmp_path / "data"), cache_dir=str(tmp_path / "cache"))
    return [clip.name for clip in prepare.load(source, prepare.DataRequest(split, None, [], (16, 16), temporal=False))]


@pytest.mark.parametrize(
    "photo, label",
    [
        ("0/scene_{}.png", "0/scene_{}_flat.png"),
        ("{}.jpg", "{}.png"),
        ("rgba_{}.png", "segmentation_{}.png"),
        ("rgb/{}.png", "depth/{}.png"),
        ("rgb/walk/{}.jpg", "depth_maps/walk/{}.jpg"),
        ("left/ulm_{}_leftImg8bit.png", "fine/ulm_{}_gtFine_labelIds.png"),
        ("{}.png", "{}_L.png"),
        ("s_{}.png", "s_{}_shadow_0001.png"),
        ("{}.jpg", "{}_mask.jpg"),
        ("{}.tif", "{}.png"),
    ],
)
def test_labels_beside_their_photos_are_not_trained_on(tmp_path, photo, label):
    with pytest.raises(InputError, match="mixes photos"):
        names(tmp_path, [photo, label])


@pytest.mark.parametrize(
    "patterns",
    [
        ("IMG_{}.jpg", "DSC_{}.jpg"),
        ("normal/{}.png", "ill/{}.png"),
        ("a_{}.jpg", "a_{}_2.jpg"),
        ("IMG_{}.jpg", "IMG_{}-edited.jpg"),
        ("IMG_{}.jpg", "IMG_{}.tif"),
        ("{}_left.png", "{}_right.png"),
        ("with_mask/{}.jpg", "without_mask/{}.jpg"),
        ("rock_{}.jpg", "sand_{}.jpg", "flow_{}.jpg"),
        ("depth/a/{}.png", "depth/b/{}.png"),
    ],
)
def test_photos_that_only_share_their_numbers_are_all_trained_on(tmp_path, patterns):
    assert len(names(tmp_path, patterns)) == 3 * len(patterns)


def test_photos_whose_names_begin_alike_are_all_trained_on(tmp_path):
    assert len(names(tmp_path, ["cat.png", "cat_asleep.png", "cat_eating.png", "dog.png"])) == 4


@pytest.mark.parametrize(
    "folders",
    ["images/train images/val images/test", "v1/Training v1/valid", "train2017 test2017", "cars_train cars_test"],
)
def test_only_the_training_split_is_trained_on(tmp_path, folders):
    patterns = [f"{folder}/{letter}{{}}.png" for folder, letter in zip(folders.split(), "abc", strict=False)]
    assert names(tmp_path, patterns) == ["a0", "a1", "a2"]
    assert names(tmp_path, patterns, "val") == ["b0", "b1", "b2"]


def test_a_class_called_train_is_no_split_and_photos_outside_the_splits_are_named(tmp_path, capsys):
    assert len(names(tmp_path, ["train/a{}.png", "boat/b{}.png", "contest/c{}.png"])) == 9
    assert names(tmp_path, ["test/d{}.png"]) == ["a0", "a1", "a2"] and "b0.png" in capsys.readouterr().err


def test_labels_in_a_file_of_another_format_are_named(tmp_path):
    for t in range(2):
        picture(tmp_path / f"d/JPEGImages/clip/{t}.jpg")
    (tmp_path / "d/instances.json").write_text('{"videos": [], "annotations": []}')
    note = train.fit(**LESSON, steps=1, data="folder", data_dir=tmp_path / "d", out=tmp_path / "run")["note"]
    assert "instances.json" in note and "PNGs" in note


@pytest.mark.parametrize("kind", ["npy", "folder"])
@pytest.mark.parametrize("place", ["d", "d/all.npz"])
def test_arrays_in_one_file_are_sent_to_fit(tmp_path, run, kind, place):
    (tmp_path / "d").mkdir()
    np.savez(tmp_path / "d/all.npz", x=np.zeros((2, 8, 8, 3), np.uint8))
    assert "train.fit" in fails(run, "--data", kind, "--data_dir", tmp_path / place)


def test_one_mask_beside_its_photo_is_not_trained_on(tmp_path):
    picture(tmp_path / "data" / "cat0_mask.png")
    with pytest.raises(InputError, match="mixes photos"):
        names(tmp_path, ["cat{}.jpg"])


@pytest.mark.parametrize("layout", ["{split}/{kind}/0", "{kind}/{split}/0", "{split}/0/{kind}"])
def test_mask_dir_finds_masks_beside_frames_of_any_name(layout, tmp_path):
    for split in "train", "validation":
        write_clip(*(tmp_path / "in" / layout.format(split=split, kind=kind) for kind in ("rgb", "seg")))
    source = prepare.Source("folder", str(tmp_path / "in"), cache_dir=str(tmp_path / "cache"), mask_dir="seg")
    (taught,), (scored,) = (prepare.load(source, DataRequest(split, None, [], (32, 32))) for split in ("train", "val"))
    assert scored.read("truth").any() and taught.read("video").mean() > 0.2
