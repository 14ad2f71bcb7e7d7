"""Scoring the objects that a model discovers."""

import tracemalloc

import numpy as np
import pytest
import torch
from pytest import approx

import data
import metrics
from nanoslots import checkpoint, prepare, scoring, toy
from nanoslots.scoring import discovery
from tests.helpers.commands import report, scores
from tests.helpers.models import plain_motok
from tests.helpers.pictures import DISC, TWO, loaded
from tests.helpers.project import SHIPPED


def test_samples_and_frames_without_objects_are_counted_and_left_out(npy_labels, tmp_path):
    first = report(tmp_path, SHIPPED, *npy_labels(frames=1))
    sparse = report(tmp_path, SHIPPED, *npy_labels(lambda x: np.concatenate([x[:1], np.full_like(x[1:], 255)])))
    assert sparse["fg_ari_per_frame"] == first["fg_ari"] < 99 and sparse["protocol"]["frames_without_masks"] == 3
    clean, half_empty = (
        report(tmp_path, SHIPPED, *npy_labels()),
        report(tmp_path, SHIPPED, *npy_labels(lambda x: x * 0, clips=2)),
    )
    assert half_empty["fg_ari"] == clean["fg_ari"] and half_empty["protocol"]["without_objects"] == "1, left out"


def test_only_the_models_id_0_is_its_background(tmp_path):
    np.save(tmp_path / "ids.npy", TWO[None])
    clip, ids = data.Clip({"video": tmp_path / "ids.npy", "truth": tmp_path / "ids.npy"}), (TWO + 2) % 3
    found = discovery.score(lambda *_: [{"model": ids, "other": ids}], [clip], prepare.Source(), (40, 60), True, False)
    assert [found["f1"], found["other"]["f1"]] == [50, 80]  # the disc has id 0, and the ground has not


@pytest.mark.parametrize("protocol, kept", [("motok", 1), ("own", 2)])
def test_motoks_protocol_leaves_out_clips_with_one_object(tmp_path, protocol, kept):
    for name, ids in {"one": DISC, "two": TWO}.items():
        np.save(tmp_path / name, ids[None])
    clips = [data.Clip(dict.fromkeys(["video", "truth"], tmp_path / f"{name}.npy")) for name in ("one", "two")]
    assert scoring.samples.labelled(clips, prepare.Source("movi_e", protocol=protocol)) == clips[-kept:]


def test_the_teaching_is_scored_against_the_truth(npy_labels, run):
    clip = toy.make_clip(0)
    moving, visible = (
        sum(len(np.unique(ids)) - 1 for ids in x[:4]) for x in (clip["moving"] * (clip["moving"] < 3), clip["segment"])
    )
    taught = scores(run(*npy_labels(lambda x: x * (x < 3), "moving"), "--motion", "gt"))["motion_masks"]
    assert moving < visible and (taught["precision"], taught["recall"]) == (
        100,
        approx(100 * moving / visible, abs=0.01),
    )


def test_motion_masks_that_spill_onto_the_ground_lose_iou(npy_labels, run):
    covered = np.mean(toy.make_clip(0)["segment"][:4] > 0)
    taught = scores(run(*npy_labels(np.ones_like, "moving"), "--motion", "gt"))["motion_masks"]
    assert taught["foreground_iou"] == approx(100 * covered, abs=0.01)


def test_scoring_takes_the_same_memory_at_ten_times_the_length(npy_labels, tmp_path):
    model, peaks = checkpoint.load_model(SHIPPED)[0], []
    for frames in (12, 120):
        source = prepare.Source("npy", str(npy_labels(frames=frames)[3]))
        clips = scoring.samples.for_model(model, prepare.clips(source, "val", model), source)
        tracemalloc.start()  # it sees NumPy's arrays, of which the tables are made
        discovery.report(model, clips, source, compare=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_an_oblong_model_is_scored_on_the_crop_that_it_sees(coco, run):
    out = run("--data", "coco", "--data_dir", coco, "--height", 32, "--width", 64)
    assert scores(out)["protocol"]["mask_size"] == "320x640"


def test_the_block_pattern_checks_the_coco_protocol(samples, tmp_path):
    truths = [clip.read("truth", (320, 320)) for clip in loaded("coco", "val", samples / "coco", tmp_path, None)]
    assert len(truths) == 302
    for masks, expected in {7: [22.8, 16.6], 11: [22.9, 17.6]}.items():  # the second is the paper's, on all of COCO
        blocks = metrics.block_pattern(320, 320, masks)
        found = np.nanmean([[metrics.fg_ari(blocks, truth), metrics.mbo(blocks, truth)] for truth in truths], 0)
        assert 100 * found == approx(expected, abs=1)


def test_k_means_keeps_its_best_restart():
    points = torch.rand(60, 2)

    def error(restarts):
        groups = discovery.kmeans(points, 6, restarts)
        return sum((points[groups == i] - points[groups == i].mean(0)).square().sum().item() for i in range(6))

    errors = [error(restarts) for restarts in (1, 3, 10)]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0]


@pytest.mark.parametrize("scorer", ["five files", "package"])
def test_memory_does_not_grow_with_the_length_of_a_clip(scorer, tmp_path):
    model = plain_motok().eval()

    def peak(frames):
        segment = np.zeros((frames, 200, 300, 1), np.uint8)
        segment[:, 50:100, 50:100] = 1
        data.save_clip(tmp_path / f"{frames}/val/a", {"rgb": segment.repeat(3, 3), "segment": segment})
        source = prepare.Source("npy", str(tmp_path / str(frames)), cache_dir=str(tmp_path / "cache"))
        tracemalloc.start()  # it sees NumPy's arrays
        if scorer == "package":
            discovery.report(model, prepare.clips(source, "val", model), source, compare=False)
        else:
            metrics.evaluate(model, data.npy_clips(data.npy_folders(source.root, "val"), ["truth"], None, tmp_path))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(90) < peak(12) + 0.5 * 78 * 200 * 300  # less than half a byte for each added pixel


def test_token_scores_by_hand():
    table = np.array([[90.0, 0], [3, 1], [1, 5]])  # the background and two classes, against two tokens
    found = {name: x for name, (x,) in discovery.purities(table, has_classes=True).items()}
    assert found == pytest.approx(
        {"token_purity": 0.95, "chance_purity": 0.9, "token_object_purity": 0.8, "chance_object_purity": 0.6}
    )
    assert "token_object_purity" not in discovery.purities(table[:2], has_classes=False)
    truth = np.array([[1, 1, 2, 2]] * 2)
    assert [discovery.token_fg_ari(np.array([tokens]), truth) for tokens in ([7, 300], [7, 7])] == [1, 0]
