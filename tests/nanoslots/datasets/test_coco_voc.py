"""COCO and VOC, as published and as labelling tools write them."""

import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image
from pytest import approx

import data
from nanoslots import prepare
from nanoslots.datasets import coco_voc
from tests.helpers.commands import fails, report, scores
from tests.helpers.pictures import id_map, loaded, picture, source
from tests.helpers.project import SHIPPED


def test_overlaps_crowds_and_empty_photos(coco, tmp_path):
    clips = loaded("coco", "val", coco, tmp_path, None)
    truth, classes = (clips[0].read(name)[0] for name in ("truth", "classes"))
    points = [10, 22, 30, 0], [15, 27, 40, 0]  # the square, both, the wide one, the crowd
    assert truth[points].tolist() == [1, 255, 2, 0] and classes[points].tolist() == [3, 3, 1, 0]
    assert not clips[2].read("truth").any()


@pytest.mark.parametrize("palette", [False, True])
def test_stuff_classes_keep_their_numbers_in_a_palette_too(coco, tmp_path, palette):
    ids = np.tile(np.uint8([0, 96, 255]).repeat(20), (40, 1))
    for i in range(3):
        id_map(coco / f"stuffthingmaps/val2017/{i}.png", ids, palette)
    clips = prepare.load(source("coco_stuff", coco, tmp_path), prepare.DataRequest("val", None, [], (32, 32)))
    assert clips[0].read("classes")[0].tolist() == ids.tolist()


def test_run_lengths_go_down_the_columns():
    for counts in ["74201M2000004", [7, 4, 2, 4, 3, 1, 5, 1, 5, 1, 5, 1, 9]]:
        thing = {"segmentation": {"size": [6, 8], "counts": counts}, "category_id": 1}
        truth = coco_voc.coco_masks({"height": 6, "width": 8, "objects": [thing]})["truth"]
        assert truth.T.ravel().tolist()[:18] == [0] * 7 + [1] * 4 + [0] * 2 + [1] * 4 + [0]


@pytest.mark.parametrize("crop", [(0.5, 0.5), (0.1, 0.9), None])
def test_labels_are_neither_blended_nor_shifted(tmp_path, crop):
    ids = np.zeros((50, 90), np.uint8)
    ids[10:30, 25:55] = 7
    id_map(tmp_path / "ids.png", ids)
    id_map(tmp_path / "photo.png", ids * 36)
    clip = data.Clip({"video": tmp_path / "photo.png", "truth": tmp_path / "ids.png"})
    truth, video = (clip.read(name, (32, 32), crop=crop) for name in ("truth", "video"))
    assert truth.unique().tolist() == [0, 7] and ((video[:, 0] > 0.5) != (truth == 7)).sum() <= 4


def test_stuff_classes():
    assert [len(set(coco_voc.stuff_labels(kind)) - {255}) for kind in ("objects", "stuff27", "stuff171")] == [
        81,
        27,
        171,
    ]
    assert coco_voc.stuff_labels("objects")[[0, 105, 255]].tolist() == [1, 0, 255]  # person, clouds, unlabelled


def test_coco_is_downloaded_as_a_slice_and_completed_later(coco, server, run, encoder, tmp_path):
    for name, folder in {
        "zips/train2017": "train2017",
        "zips/val2017": "val2017",
        "annotations/annotations_trainval2017": "annotations",
    }.items():
        (server.root / name).parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(server.root / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted((coco / folder).iterdir(), reverse=True):
                archive.write(path, path.relative_to(coco))
    flags = (
        "--model",
        "dinosaur",
        "--encoder",
        encoder,
        "--data",
        "coco",
        "--data_url",
        server.url,
        "--data_dir",
        tmp_path / "d",
    )
    assert scores(run(*flags, "--train_samples", 2))["protocol"]["samples"] == 3
    assert len(list((tmp_path / "d/train2017").iterdir())) == 2
    assert len(loaded("coco", "train", tmp_path / "d", tmp_path, None, url=server.url)) == 3
    same = loaded("coco", "train", tmp_path / "d", tmp_path, 2, url=server.url)
    assert [clip.files["video"].name for clip in same] == ["2.jpg", "1.jpg"]
    server.requests.clear()
    run(*flags, "--crop", "--flip", name="again")
    assert server.requests == []


def test_voc_is_downloaded_and_keeps_validation_out_of_training(voc, server, tmp_path):
    with tarfile.open(server.root / "VOCtrainval_11-May-2012.tar", "w") as archive:
        archive.add(voc / "VOCdevkit", "VOCdevkit")
    assert [clip.files["video"].name for clip in loaded("voc", "train", tmp_path / "d", tmp_path, url=server.url)] == [
        "a.jpg"
    ]
    ((_, boxes),) = coco_voc.voc_boxes(prepare.Source("voc", str(tmp_path / "d"), server.url))
    y, x = np.nonzero(np.array(Image.open(voc / "VOCdevkit/VOC2012/SegmentationObject/b.png")) == 1)
    assert boxes.tolist() == [[x.min(), y.min(), x.max() + 1, y.max() + 1]] == [[10, 5, 30, 25]]  # VOC counts from 1


def test_a_damaged_photo_or_annotation_file_is_named(coco, run):
    (coco / "train2017/1.jpg").write_bytes(b"x")
    assert "1.jpg" in fails(run, "--data", "coco", "--data_dir", coco)
    picture(coco / "train2017/1.jpg")
    shutil.copy(__file__, coco / "annotations/instances_val2017.json")
    assert "instances_val2017.json" in fails(run, "--data", "coco", "--data_dir", coco, "--out", coco / "out")


def edit(root, image=lambda x: x, thing=lambda x: x):
    file = root / "annotations/instances_val2017.json"
    content = json.loads(file.read_text())
    file.write_text(
        json.dumps(
            {"images": list(map(image, content["images"])), "annotations": list(map(thing, content["annotations"]))}
        )
    )


def reshaped(how):
    return lambda x: x | {"segmentation": how(x["segmentation"][0])} if isinstance(x["segmentation"], list) else x


@pytest.mark.parametrize(
    "changes",
    [
        {"thing": lambda x: x | {"iscrowd": str(x.get("iscrowd", 0)), "image_id": str(x["image_id"])}},
        {"thing": lambda x: x | {"category_id": 1000 * x["category_id"]}},
        {"thing": reshaped(lambda polygon: polygon)},
        {"thing": reshaped(lambda polygon: np.reshape(polygon, (-1, 2)).tolist())},
        {"thing": reshaped(lambda polygon: np.reshape(polygon, (1, -1, 2)).tolist())},
        {"image": lambda x: x | {"width": 60.0, "height": "40", "file_name": f"JPEGImages\\{x['file_name']}"}},
    ],
)
def test_coco_variants_give_the_clean_labels(coco, tmp_path, changes):  # noqa: F811
    def labels():
        clip = loaded("coco", "val", coco, tmp_path, None)[0]
        return clip.read("truth").tolist(), clip.read("classes").unique(return_inverse=True)[1].tolist()

    clean = labels()
    edit(coco, **changes)
    (coco / "images").mkdir()
    (coco / "val2017").rename(coco / "images/val2017")
    assert labels() == clean


@pytest.mark.parametrize("shape", [[], None, [[1, 2, None, 4, 5, 6]], {"size": [40, 60], "counts": [5]}, "x"])
def test_an_unusable_annotation_is_named_and_its_photo_left_out(coco, tmp_path, shape):  # noqa: F811
    edit(coco, thing=lambda x: x | {"segmentation": shape, "id": 77} if x["image_id"] == 1 else x)
    flags = SHIPPED, "--data", "coco", "--data_dir", coco
    found = report(tmp_path, *flags)
    assert "annotation 77 of 1.jpg" in found["protocol"]["left_out"][0] and found["protocol"]["samples"] == 2
    assert found["fg_ari"] == approx((found["fg_ari_with_objects"] + 100) / 2, abs=0.01)  # one photo is empty
    edit(coco, thing=lambda x: x | {"segmentation": shape})
    assert "no score" in fails(report, tmp_path, *flags)


def test_coco_boxes_and_lists(coco, tmp_path):  # noqa: F811
    picture(coco / "val2017/0.jpg", 20, 30)
    assert coco_voc.coco_boxes(prepare.Source("coco", str(coco), val_samples=1), None)[0][1].tolist() == [
        [5, 2.5, 15, 12.5],
        [12.5, 10, 25, 17.5],
    ]
    (listed := tmp_path / "list.txt").write_text("1.jpg\n", "utf-16")
    with pytest.raises(ValueError, match="UTF-16"):
        coco_voc.coco_boxes(prepare.Source("coco", str(coco), val_samples=None), listed)
    for box in (None, [float("nan"), 5, 20, 20], [10, 5, float("inf"), 20], [10, None, 20, 20]):
        edit(coco, thing=lambda x, box=box: x | {"bbox": box, "id": 5})
        coco_voc.coco_boxes(source := prepare.Source("coco", str(coco)))
        assert 'annotation 5 of 0.jpg has no "bbox"' in source.left_out[0]


def test_a_photo_with_309_objects():
    squares = [[x, y, x + 2, y, x + 2, y + 2, x, y + 2] for y in range(0, 40, 2) for x in range(0, 60, 2)][:309]
    things = [{"segmentation": [square], "category_id": 1} for square in squares]
    truth = coco_voc.coco_masks({"height": 40, "width": 60, "objects": things})["truth"]
    assert len(np.unique(truth)) == 310 and 255 not in truth


def test_voc_without_its_lists(voc):  # noqa: F811
    shutil.rmtree(voc / "VOCdevkit/VOC2012/ImageSets")
    with pytest.raises(FileNotFoundError, match="val.txt is missing"):
        loaded("voc", "train", voc, voc)


@pytest.mark.parametrize(
    "shape", [[[]], [[10, 5, 20, 20]], [[0.1, 0.1, 0.9, 0.1, 0.9, 0.9]], [[70, 50, 90, 50, 90, 70]]]
)
def test_an_outline_that_encloses_nothing_is_left_out(coco, tmp_path, shape):  # noqa: F811
    edit(coco, thing=lambda x: x | {"segmentation": shape, "id": 77} if x["image_id"] == 1 else x)
    assert len(loaded("coco", "val", coco, tmp_path, left_out=(left_out := []))) == 2 and "annotation 77" in left_out[0]


def test_an_annotation_given_twice_is_left_out(coco, tmp_path):  # noqa: F811
    content = json.loads((file := coco / "annotations/instances_val2017.json").read_text())
    content["annotations"].append(content["annotations"][-1] | {"id": 78})
    file.write_text(json.dumps(content))
    assert len(loaded("coco", "val", coco, tmp_path, left_out=(left_out := []))) == 2 and "78 of 1.jpg" in left_out[0]
