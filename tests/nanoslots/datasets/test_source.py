"""Data that the user already has is used, or named. No download starts in its place."""

import shutil

import pytest

from nanoslots.datasets.source import Source
from tests.helpers.movi_shards import TREE
from tests.helpers.pictures import loaded

NOWHERE = "http://127.0.0.1:9"


def count(name, root, tmp_path):
    return [len(loaded(name, split, root, tmp_path / "cache", url=NOWHERE)) for split in ("train", "val")]


@pytest.mark.parametrize("place", ["..", "", "movi_e", "movi_e/128x128", TREE])
def test_movi_is_found_from_above_and_from_inside(place, movi_tree, server, tmp_path):
    assert count("movi_e", (server.root / place).resolve(), tmp_path) == [3, 1]


def test_movi_at_another_size_or_without_its_tree_is_named(movi_tree, server, tmp_path):
    shutil.copytree(movi_tree, tmp_path / "flat")
    movi_tree.parent.rename(movi_tree.parent.with_name("256x256"))
    for root, found in (server.root, "256x256"), (tmp_path / "flat", "flat"):
        with pytest.raises(ValueError, match=f"found .*{found}.*tfrecord.* reads .*128x128"):
            count("movi_e", root, tmp_path)


@pytest.mark.parametrize("place", ["..", "val2017", "annotations"])
def test_coco_is_found_from_above_and_from_inside(place, coco, tmp_path):
    assert count("coco", (coco / place).resolve(), tmp_path) == [3, 3]


def test_coco_is_found_from_its_folder_of_images(coco, tmp_path):
    for split in "train2017", "val2017":
        shutil.move(coco / split, coco / "images" / split)
    assert count("coco", coco / "images", tmp_path) == [3, 3]


@pytest.mark.parametrize("place", ["in/data", "in", "in/data/val2017.zip"])
def test_cocos_zips_are_read_where_they_lie(place, coco, tmp_path):
    for name, inside in {"train2017": "", "val2017": "", "annotations_trainval2017": "annotations"}.items():
        shutil.make_archive(tmp_path / "in/data" / name, "zip", coco, inside or name)
    assert count("coco", tmp_path / place, tmp_path) == [3, 3]


@pytest.mark.parametrize("place", ["..", "VOCdevkit/VOC2012/JPEGImages"])
def test_voc_is_found_from_above_and_from_inside(place, voc, tmp_path):
    assert count("voc", (voc / place).resolve(), tmp_path) == [1, 1]


@pytest.mark.parametrize("place", ["../..", "JPEGImages", "JPEGImages/480p"])
def test_davis_is_found_from_above_and_from_inside(place, davis_root, tmp_path):
    assert count("davis", (davis_root / place).resolve(), tmp_path) == [1, 1]


def test_arrays_are_found_from_above_but_one_split_is_never_taken_for_another(npy_clips, tmp_path):
    assert count("npy", tmp_path, tmp_path) == [2, 1]
    with pytest.raises(ValueError, match="train is a part of"):
        count("npy", npy_clips / "train", tmp_path)


def test_voc_is_not_taken_for_davis_in_a_shared_folder(voc):
    assert Source("davis", str(voc)).root == voc


@pytest.mark.parametrize("name, file", [("davis", "DAVIS-data.zip"), ("voc", "VOCtrainval_06-Nov-2007.tar")])
def test_another_archive_of_the_data_set_is_named(name, file, tmp_path):
    (tmp_path / file).touch()
    with pytest.raises(ValueError, match=f"found .*{file}"):
        count(name, tmp_path, tmp_path)


def test_an_empty_folder_beside_the_data_still_gets_the_download(coco):
    (coco / "new").mkdir()
    assert Source("coco", str(coco / "new")).root == coco / "new"
