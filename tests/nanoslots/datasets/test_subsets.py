"""--subset takes the listed samples from the official layouts, and no score counts a photo that a model has seen."""

import json
import shutil

import numpy as np
import pytest

import evaluate
from nanoslots import prepare
from nanoslots.datasets import coco_voc, davis
from tests.helpers.commands import fails, scores
from tests.helpers.pictures import id_map, picture

LISTS = {
    "coco": {"train": [2, 11, 4], "val": [1, 5]},
    "davis16": {"frames": 2, "train": ["bear"], "val": ["bus"]},
    "davis17": {"train": [], "val": ["bus"]},
}


@pytest.fixture
def short_lists(monkeypatch):
    monkeypatch.setattr(coco_voc, "subset", LISTS.get)
    monkeypatch.setattr(davis, "subset", LISTS.get)


def zipped(server, name, root, folder):
    shutil.make_archive(server.root / name, "zip", root, folder)


@pytest.fixture
def coco_zips(tmp_path, server):
    """Photos 1 to 5 are val2017, and 10 to 12 train2017: in a folder, and as zips on the server."""
    root, names = tmp_path / "coco", {n: f"{n:012}.jpg" for n in (1, 2, 3, 4, 5, 10, 11, 12)}
    for n, name in names.items():
        picture(root / ("val2017" if n < 10 else "train2017") / name, seed=n)
    images = [{"id": n, "file_name": names[n], "height": 40, "width": 60} for n in range(1, 6)]
    square = {"segmentation": [[10, 5, 30, 5, 30, 25, 10, 25]], "bbox": [10, 5, 20, 20], "category_id": 3}
    content = {"images": images, "annotations": [square | {"image_id": n} for n in range(1, 6)]}
    (root / "annotations").mkdir()
    (root / "annotations/instances_val2017.json").write_text(json.dumps(content))
    zipped(server, "zips/val2017", root, "val2017")
    zipped(server, "zips/train2017", root, "train2017")
    zipped(server, "annotations/annotations_trainval2017", root, "annotations")
    return root


def whole_split(source, split):
    return prepare.load(source, prepare.DataRequest(split, None, [], (32, 32), any_shape=True))


def test_the_lists_are_the_samples_behind_our_figures(samples):
    for split in ("train", "val"):
        photos = sorted((samples / "coco" / f"{split}2017").iterdir())
        assert (
            coco_voc.coco_subset(prepare.Source("coco", str(samples / "coco"), "http://127.0.0.1:9"), split, None)
            == photos
        )
    videos = {path.name for path in (samples / "davis16/JPEGImages").iterdir()} - {"stroller"}
    assert set(coco_voc.subset("davis16")["train"] + coco_voc.subset("davis16")["val"]) == videos


def test_nothing_that_is_scored_is_trained_on():
    coco, old, new = map(coco_voc.subset, ["coco", "davis16", "davis17"])
    assert len({*coco["train"], *coco["val"]}) == 2848 + 302 and len({*old["train"], *old["val"], *new["val"]}) == 31


def test_only_the_listed_photos_are_downloaded(coco_zips, server, short_lists, tmp_path):
    source = prepare.Source("coco", str(root := tmp_path / "empty"), server.url, str(tmp_path), subset="coco")
    for split, ids in LISTS["coco"].items():
        assert [int(clip.name) for clip in whole_split(source, split)] == ids
    assert sorted(int(path.stem) for path in root.glob("*/*.jpg")) == [1, 2, 4, 5, 11]
    server.requests.clear()
    assert len(whole_split(source, "train")) == 3 and not server.requests
    source.subset = "none"  # the few photos do not pass for all of COCO
    assert [len(whole_split(source, split)) for split in ("train", "val")] == [3, 5]


def test_a_users_own_folder_that_lacks_a_photo_is_left_as_it_is(coco_zips, server, short_lists, run):
    (coco_zips / "train2017/000000000011.jpg").unlink()
    message = fails(run, *f"--data coco --subset coco --data_url {server.url} --data_dir".split(), coco_zips)
    assert "000000000011.jpg" in message and not server.requests


@pytest.mark.parametrize("task", ["discovery", "localization", "segmentation"])
def test_a_model_is_not_scored_on_what_it_trained_on(coco_zips, short_lists, run, encoder, tmp_path, task):
    def protocol(folder, *flags):
        given = [folder, "--task", task, "--vit", encoder, "--device", "cpu", *flags]
        evaluate.main([str(x) for x in (*given, "--overwrite", "--json", tmp_path / "r")])
        (report,) = json.loads((tmp_path / "r").read_text()).values()
        return report["protocol"]["samples"], [cause[:8] for cause in report["protocol"]["left_out"]]

    flags = ["--model", "slot_attention", "--data", "coco", "--data_dir", coco_zips]
    first = run(*flags, "--subset", "coco")
    assert protocol(first) == (2, [])
    assert protocol(first, "--data", "coco") == (3, ["2 photos"])
    assert protocol(first, "--data", "coco", "--no-skip_seen") == (5, [])
    if task == "discovery":
        assert scores(run(*flags, "--init_from", first, name="tuned"))["protocol"]["samples"] == 3
        assert scores(run(*flags, name="other"))["protocol"]["samples"] == 5


@pytest.mark.parametrize("subset, frames, ids", [("davis16", 2, [0, 1]), ("davis17", 3, [0, 1, 2])])
def test_davis_is_cut_and_shrunk(server, short_lists, tmp_path, subset, frames, ids):
    mask = np.zeros((480, 640), np.uint8)
    mask[100:200, 100:200], mask[300:400, 300:400] = 1, 2
    for t in range(3):
        picture(tmp_path / f"DAVIS/JPEGImages/480p/bus/{t:05}.jpg", 480, 640)
        id_map(tmp_path / f"DAVIS/Annotations/480p/bus/{t:05}.png", mask, palette=True)
    zipped(server, "DAVIS-2017-trainval-480p", tmp_path, "DAVIS")
    (clip,) = whole_split(
        prepare.Source("davis", str(tmp_path / "empty"), server.url, str(tmp_path), subset=subset), "val"
    )
    truth = clip.read("truth")
    assert clip.read("video").shape == (frames, 3, 240, 320) and truth.unique().tolist() == ids
    assert ((truth > 0).numpy() == (mask[::2, ::2] > 0)).all()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--subset coco", "not a part of --data toy"),
        ("--data davis --subset davis17", "for scoring only"),
        ("--data davis --subset davis16 --mask_dir x", "--mask_dir"),
    ],
)
def test_a_subset_that_cannot_apply_gets_one_line(run, flags, cause):
    assert cause in fails(run, *flags.split(), "--data_url", "http://127.0.0.1:9")
