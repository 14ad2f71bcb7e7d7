"""evaluate.py: its tasks, protocols and reports."""

import json

import numpy as np
import pytest
import torch

import evaluate
import metrics
import train
from nanoslots import checkpoint, records, toy
from tests.helpers.commands import LESSON, fails, report
from tests.helpers.pictures import TWO_BOXES, id_map, labelled_clip, picture
from tests.helpers.project import ROOT


@pytest.mark.parametrize("model", ["motok", "dinosaur"])
def test_every_task_on_another_data_set(coco, voc, run, encoder, tmp_path, model):
    out = run("--model", model, "--data", "coco", "--data_dir", coco, *["--encoder", encoder] * (model == "dinosaur"))

    def report(*flags):
        given = [out, "--vit", encoder, "--slots", 9, "--device", "cpu", *flags]
        evaluate.main([str(x) for x in (*given, "--overwrite", "--json", tmp_path / "r.json")])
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


def test_a_resnet_borrows_a_vit_for_segmentation(voc, run, resnet50, encoder, tmp_path):
    flags = "--data", "voc", "--data_dir", voc, "--height", 32, "--width", 32
    out = run("--model", "dinosaur_resnet", "--encoder", resnet50, *flags)
    evaluate.main(
        [str(out), "--task", "segmentation", "--vit", encoder, "--json", str(tmp_path / "r.json"), "--device", "cpu"]
    )
    assert json.loads((tmp_path / "r.json").read_text())["objects"]["pixel_accuracy"] > 50


def test_a_score_of_the_training_samples_says_so(tmp_path, run, capsys):
    labelled_clip(tmp_path / "in/images", tmp_path / "in/masks", TWO_BOXES)
    folder = run("--model", "slot_attention", "--data", "folder", "--data_dir", tmp_path / "in", "--eval_every", 1)
    evaluate.main([str(folder), "--device", "cpu"])
    records.main([str(folder), "--out", str(tmp_path / "p.png")])
    lines = [line for line in capsys.readouterr().out.splitlines() if "training samples" in line]
    assert all(any(line.startswith(start) for line in lines) for start in ("discovery", "1 "))
    assert sum("FG-ARI" in line for line in lines) == 2  # after each of the two steps


def test_what_a_run_noted_of_its_samples_is_repeated_only_for_those(tmp_path, run, npy_labels):
    folder = run("--model", "slot_attention", *npy_labels(clips=2))
    assert report(tmp_path, folder)["protocol"]["split"].endswith("2 of the 2 clips are training samples")
    assert report(tmp_path, folder, "--val_samples", 1)["protocol"]["split"] == "the folder's val split"
    np.save(tmp_path / "npy/val/0/rgb.npy", toy.make_clip(1)["rgb"][:4])
    assert report(tmp_path, folder)["protocol"]["split"] == "the folder's val split"


def test_a_note_on_the_val_that_fit_was_given_is_not_repeated_for_other_samples(tmp_path, npy_labels):
    clip = toy.make_clip(0)
    val = clip["rgb"][None, :4], clip["segment"][None, :4]
    trained = train.fit(**LESSON, steps=1, data="npy", data_dir=npy_labels()[3], val=val, out=tmp_path / "run")
    assert "not held out" in trained["protocol"]["split"]
    assert report(tmp_path, tmp_path / "run")["protocol"]["split"] == "the folder's val split"


def test_too_few_slots_are_named(tmp_path, capsys):
    for slots in (2, 12):
        report(tmp_path, ROOT / "checkpoints/pixels.pt", "--val_samples", 1, "--slots", slots)
        assert ("slots cannot hold" in capsys.readouterr().out) == (slots == 2)


def test_motoks_own_protocol_scores_the_test_split_on_the_attentions_grid(movi_tree, server, tmp_path):
    shipped, flags = ROOT / "tests/format1/toy.pt", ["--data", "movi_e", "--protocol", "motok", "--device", "cpu"]
    evaluate.main([str(x) for x in (shipped, *flags, "--data_dir", server.root, "--json", tmp_path / "r.json")])
    report, clip = json.loads((tmp_path / "r.json").read_text())["discovery"], toy.make_clip(4)
    assert (report["protocol"]["split"], report["protocol"]["mask_size"]) == ("test", "16x16")
    model, _ = checkpoint.load_model(shipped)
    masks = model({"video": torch.from_numpy(clip["rgb"][None, :3]).movedim(4, 2) / 255})["masks"]
    assert report["fg_ari"] == pytest.approx(
        100 * metrics.fg_ari(masks.argmax(2), clip["segment"][:3, ::4, ::4]), abs=0.01
    )


def test_reports_and_plots_replace_nothing_unless_told_to(tmp_path, run):
    out = run()
    for flag in "--json", "--show_labels":
        command = [str(out), "--device", "cpu", flag, str(file := tmp_path / flag[2:])]
        evaluate.main(command)
        file.write_bytes(edited := file.read_bytes() + b" ")
        assert "--overwrite" in fails(evaluate.main, command) and file.read_bytes() == edited
        evaluate.main([*command, "--overwrite"])
        assert file.read_bytes() != edited
    for ending in ("png", "pdf", "svg"):
        (plot := tmp_path / f"plot.{ending}").write_text("mine")
        for _ in range(2):
            records.main([str(out), "--out", str(plot)])
        assert plot.read_text() == "mine" and len(list(tmp_path.glob(f"plot*.{ending}"))) == 3
    records.main([str(out), "--out", str(plot), "--overwrite"])
    assert plot.read_text() != "mine" and str(plot) in fails(checkpoint.main, [str(out), str(plot)])
