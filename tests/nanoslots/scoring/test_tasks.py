"""Localization and segmentation."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytest import approx

from nanoslots import prepare
from nanoslots.datasets import coco_voc
from nanoslots.prediction import inference
from nanoslots.scoring import discovery, tasks
from tests.helpers.pictures import id_map, loaded, source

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
    answer(monkeypatch, lambda clip, crop: clip.read("truth", (320, 320))[0])
    report = discovery.report(ORACLE, clips, source("coco", root, tmp_path))
    assert (report["fg_ari"], report["mbo"]) == (100, 100)

    # A mask gives its object's box only if no other object hides it.
    single = [
        (path, boxes)
        for path, boxes in coco_voc.coco_boxes(prepare.Source("coco", str(root), val_samples=20), None)
        if len(boxes) == 1
    ]
    by_path = {clip.files["video"]: clip for clip in clips}
    answer(monkeypatch, lambda clip, crop: by_path[clip.files["video"]].read("truth")[0])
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
        last.append(labels[clip.read("classes", (320, 320) if crop else None)[0]])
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


@pytest.mark.parametrize("height, is_hit", [(16, True), (30, True), (32, True), (33, False), (8, True), (7, False)])
def test_a_box_holds_all_of_its_pixels_and_needs_an_iou_of_a_half(height, is_hit):
    pred = np.full((40, 40), -1)
    pred[4:20, 6:22] = 3  # 16 x 16
    assert tasks.found_boxes(pred, [[6, 4, 22, 4 + height], [25, 25, 30, 30]]).tolist() == [is_hit, False]


def test_a_box_of_one_pixel_is_found_by_that_pixel():
    assert tasks.found_boxes([[0, 0], [0, 1]], [[1, 1, 2, 2]]).all()


def test_matched_miou_by_hand():
    table = np.array([[5.0, 3, 0], [0, 1, 4], [0, 0, 0]])  # class 2 occurs nowhere
    assert tasks.matched_miou(table, background=True) == approx(((8 / 9 + 4 / 5) / 2, 12 / 13))
    assert tasks.matched_miou(table, background=False) == approx(((5 / 8 + 4 / 5) / 2, 9 / 13))
