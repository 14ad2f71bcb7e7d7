import json
import shutil
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import fails, id_map, loaded, picture, scores
from pytest import approx

import data
import evaluate
import metrics
from nanoslots import prepare
from nanoslots.datasets import coco_voc
from nanoslots.prediction import inference
from nanoslots.scoring import discovery, tasks

SQUARE = {"segmentation": [[10, 5, 30, 5, 30, 25, 10, 25]], "bbox": [10, 5, 20, 20], "category_id": 3}
WIDE = {"segmentation": [[25, 20, 50, 20, 50, 35, 25, 35]], "bbox": [25, 20, 25, 15], "category_id": 1}
CROWD = {
    "segmentation": {"size": [40, 60], "counts": [0, 2400]},
    "bbox": [0, 0, 60, 40],
    "category_id": 1,
    "iscrowd": 1,
}


@pytest.fixture
def coco(tmp_path):
    root, images = tmp_path / "coco", [{"id": i, "file_name": f"{i}.jpg", "height": 40, "width": 60} for i in range(3)]
    for i in range(3):
        picture(root / f"train2017/{i}.jpg", seed=i).convert("L").save(root / f"train2017/{i}.jpg")
        picture(root / f"val2017/{i}.jpg", seed=i)
    things = [SQUARE | {"image_id": 0}, WIDE | {"image_id": 0}, CROWD | {"image_id": 0}, WIDE | {"image_id": 1}]
    (root / "annotations").mkdir()
    (root / "annotations/instances_val2017.json").write_text(json.dumps({"images": images, "annotations": things}))
    return root


@pytest.fixture
def voc(tmp_path):
    root, ids = tmp_path / "voc/VOCdevkit/VOC2012", np.zeros((40, 60), np.uint8)
    ids[4:26, 9:31], ids[5:25, 10:30] = 255, 1
    for name in "ab":
        picture(root / f"JPEGImages/{name}.jpg")
    id_map(root / "SegmentationObject/b.png", ids, palette=True)
    id_map(root / "SegmentationClass/b.png", ids | 6 * (ids > 0).astype(np.uint8), palette=True)
    box = "<bndbox><xmin>11</xmin><ymin>6</ymin><xmax>30</xmax><ymax>25</ymax></bndbox>"
    xml = f"<annotation><object><difficult>1</difficult>{box}<part>{box}</part></object></annotation>"
    for name, text in {
        "ImageSets/Segmentation/train.txt": "a\r\nb\r\n",
        "ImageSets/Segmentation/val.txt": "b",
        "Annotations/b.xml": xml,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return tmp_path / "voc"


def source(name, root, cache_dir):
    return prepare.Source(name, str(root), "http://127.0.0.1:9", str(cache_dir))


def test_overlaps_crowds_and_empty_photos(coco, tmp_path):
    clips = loaded("coco", "val", coco, tmp_path, None)
    truth, classes = (data.read(clips[0], name)[0] for name in ("truth", "classes"))
    points = [10, 22, 30, 0], [15, 27, 40, 0]  # the square, both, the wide one, the crowd
    assert truth[points].tolist() == [1, 255, 2, 0] and classes[points].tolist() == [3, 3, 1, 0]
    assert not data.read(clips[2], "truth").any()


@pytest.mark.parametrize("palette", [False, True])
def test_stuff_classes_keep_their_numbers_in_a_palette_too(coco, tmp_path, palette):
    ids = np.tile(np.uint8([0, 96, 255]).repeat(20), (40, 1))
    for i in range(3):
        id_map(coco / f"stuffthingmaps/val2017/{i}.png", ids, palette)
    clips = prepare.load(source("coco_stuff", coco, tmp_path), prepare.Wanted("val", None, [], (32, 32)))
    assert data.read(clips[0], "classes")[0].tolist() == ids.tolist()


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
    truth, video = (data.read(clip, name, (32, 32), crop=crop) for name in ("truth", "video"))
    assert truth.unique().tolist() == [0, 7] and ((video[:, 0] > 0.5) != (truth == 7)).sum() <= 4


def test_an_oblong_model_is_scored_on_the_crop_that_it_sees(coco, run):
    out = run("--data", "coco", "--data_dir", coco, "--height", 32, "--width", 64)
    assert scores(out)["protocol"]["mask_size"] == "320x640"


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
    assert boxes.tolist() == [[11, 6, 30, 25]]


@pytest.mark.parametrize("model", ["motok", "dinosaur"])
def test_every_task_on_another_data_set(coco, voc, run, encoder, tmp_path, model):
    out = run("--model", model, "--data", "coco", "--data_dir", coco, *["--encoder", encoder] * (model == "dinosaur"))

    def report(*flags):
        evaluate.main(
            [
                str(x)
                for x in (out, "--vit", encoder, "--overwrite", "--json", tmp_path / "r.json", "--slots", 9, *flags)
            ]
        )
        return json.loads((tmp_path / "r.json").read_text())

    found = report("--data", "voc", "--data_dir", voc)["discovery"]
    assert found["mbo_class"] == found["mbo"] > 0  # its one object is its one class
    assert report("--task", "localization")["localization"]["protocol"]["samples"] == 2
    assert (
        report("--task", "segmentation", "--data", "voc", "--data_dir", voc)["objects"]["protocol"]["clusters"] == 105
    )
    for i in range(3):
        id_map(coco / f"stuffthingmaps/val2017/{i}.png", np.full((40, 60), i * 60, np.uint8))
    assert list(report("--task", "segmentation")) == ["objects", "stuff27", "stuff171"]

    name = "COCO_train2014_000000000001.jpg"
    picture(coco / "train2014" / name)
    text = (coco / "annotations/instances_val2017.json").read_text().replace("1.jpg", name)
    (coco / "annotations/instances_train2014.json").write_text(text)
    (tmp_path / "20k.txt").write_text(f"train2014/{name}\n")
    assert report("--task", "localization", "--list", tmp_path / "20k.txt")["localization"]["protocol"]["samples"] == 1
    assert "needs --data coco or voc" in fails(report, "--task", "localization", "--data", "toy")


def test_a_damaged_photo_or_annotation_file_is_named(coco, run):
    (coco / "train2017/1.jpg").write_bytes(b"x")
    assert "1.jpg" in fails(run, "--data", "coco", "--data_dir", coco)
    picture(coco / "train2017/1.jpg")
    shutil.copy(__file__, coco / "annotations/instances_val2017.json")
    assert "instances_val2017.json" in fails(run, "--data", "coco", "--data_dir", coco, "--out", coco / "out")


ORACLE = SimpleNamespace(needs=["video"], temporal=False, config=SimpleNamespace(slots=7, height=224, width=224))


def answer(monkeypatch, ids_of):
    """Stand in for a model: each id of `ids_of(clip, crop)` gets a slot."""

    def run(model, clip, crop=(0.5, 0.5)):
        yield {"masks": F.one_hot(ids_of(clip, crop).unique(return_inverse=True)[1]).movedim(2, 0).float()}

    monkeypatch.setattr(inference, "run_clip", run)


@pytest.mark.parametrize("real", [False, True])
def test_perfect_discovery_and_localization_score_100(request, coco, tmp_path, monkeypatch, real):
    root = request.getfixturevalue("samples") / "coco" if real else coco
    clips = loaded("coco", "val", root, tmp_path, 20)
    answer(monkeypatch, lambda clip, crop: data.read(clip, "truth", (320, 320))[0])
    report = discovery.report(ORACLE, clips, source("coco", root, tmp_path))
    assert (report["fg_ari"], report["mbo"]) == (100, 100)

    # A mask gives its object's box only if no other object hides it.
    single = [
        (path, boxes)
        for path, boxes in coco_voc.coco_boxes(prepare.Source("coco", str(root), val_samples=20), None)
        if len(boxes) == 1
    ]
    by_path = {clip.files["video"]: clip for clip in clips}
    answer(monkeypatch, lambda clip, crop: data.read(by_path[clip.files["video"]], "truth")[0])
    report = tasks.localization(ORACLE, single, source("coco", root, tmp_path))
    assert (report["corloc"], report["detection_rate"]) == (100, 100)


@pytest.mark.parametrize("kind", ["voc", "objects", "stuff27", "stuff171"])
def test_perfect_segmentation_scores_100(coco, tmp_path, monkeypatch, kind):
    name, rng = "voc" if kind == "voc" else "coco_stuff", np.random.default_rng(0)
    for i in range(3):
        patches = rng.choice([0, 2, 5, 17, 255] if kind == "voc" else [0, 2, 3, 105, 123, 156, 255], (2, 3))
        id_map(coco / f"stuffthingmaps/val2017/{i}.png", np.kron(patches, np.ones((20, 20))).astype(np.uint8))
    clips = loaded("coco_stuff", "val", coco, coco)
    labels, last = torch.arange(256) if kind == "voc" else torch.from_numpy(coco_voc.stuff_labels(kind)), []

    def ids_of(clip, crop):
        last.append(labels[data.read(clip, "classes", (320, 320) if crop else None)[0]])
        return last[-1]

    def vit(photo, depth):  # features that name the class
        return F.one_hot(last[-1], 256).float()[None]

    vit.mean = torch.zeros(1)
    answer(monkeypatch, ids_of)
    report = tasks.segmentation(ORACLE, clips, source(name, coco, tmp_path), kind.replace("voc", "objects"), vit)
    assert (report["miou"], report["pixel_accuracy"]) == (100, 100)


def test_imperfect_answers_are_scored_by_hand(coco, tmp_path, monkeypatch):
    halves = (torch.arange(60) >= 28).long().expand(40, 60)
    answer(monkeypatch, lambda clip, crop: halves)
    boxed = [(coco / "val2017/0.jpg", np.array(boxes)) for boxes in ([[0, 0, 27, 39], [40, 0, 44, 9]], [[0, 0, 5, 5]])]
    report = tasks.localization(ORACLE, boxed, source("coco", coco, tmp_path))
    assert (report["corloc"], report["detection_rate"]) == (50, 25)

    points = torch.tensor([[0.0], [1], [2], [10], [11], [30]])
    groups = discovery.kmeans(points, 3, restarts=5).tolist()
    assert groups[0] == groups[1] == groups[2] and groups[3] == groups[4] and len(set(groups)) == 3


def test_the_block_pattern_checks_the_coco_protocol(samples, tmp_path):
    truths = [data.read(clip, "truth", (320, 320)) for clip in loaded("coco", "val", samples / "coco", tmp_path, None)]
    assert len(truths) == 302
    for masks, expected in {7: [22.8, 16.6], 11: [22.9, 17.6]}.items():  # the second is the paper's, on all of COCO
        blocks = metrics.block_pattern(320, 320, masks)
        found = np.nanmean([[metrics.fg_ari(blocks, truth), metrics.mbo(blocks, truth)] for truth in truths], 0)
        assert 100 * found == approx(expected, abs=1)


def test_a_resnet_borrows_a_vit_for_segmentation(voc, run, resnet50, encoder, tmp_path):
    flags = "--data", "voc", "--data_dir", voc, "--height", 32, "--width", 32
    out = run("--model", "dinosaur_resnet", "--encoder", resnet50, *flags)
    evaluate.main([str(out), "--task", "segmentation", "--vit", encoder, "--json", str(tmp_path / "r.json")])
    assert json.loads((tmp_path / "r.json").read_text())["objects"]["pixel_accuracy"] > 50
