"""Labels as people really save them give the clean file's ids, or a line that names the cause."""

import json
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
from conftest import ROOT, fails, id_map, loaded, picture, scores
from PIL import Image, ImageFilter
from pytest import approx
from test_photos import SQUARE, WIDE, coco, voc  # noqa: F401

import data
import evaluate
from nanoslots import checkpoint, datasets, prepare, scoring, toy
from nanoslots.datasets import coco_voc, folders, ground_truth
from nanoslots.scoring import discovery

SHIPPED = ROOT / "tests/format1/toy.pt"
Y, X = np.mgrid[:40, :60]
DISC = np.uint8(np.hypot(Y - 20, X - 20) < 11)
TWO = DISC + np.uint8(2 * (X > 45))


def report(tmp_path, *flags):
    evaluate.main([str(x) for x in (*flags, "--device", "cpu", "--overwrite", "--json", tmp_path / "report.json")])
    return next(iter(json.loads((tmp_path / "report.json").read_text()).values()))


def truth_of(tmp_path, image, name="x.png"):
    picture(tmp_path / "images/x.jpg")
    (tmp_path / "masks").mkdir(exist_ok=True)
    image.save(tmp_path / "masks" / name)
    photo, source = (
        tmp_path / "images/x.jpg",
        prepare.Source("folder", str(tmp_path), cache_dir=str(tmp_path / "cache")),
    )
    return np.array(Image.open(folders.truth_of(photo, data.Clip({"video": photo}), source)["truth"]))


def grey(ids, dtype=np.uint8):
    return Image.fromarray(ids.astype(dtype))


def palette(ids, colours):
    image = grey(ids)
    image.putpalette(bytes(colours))
    return image


ONE_OBJECT = {
    "0/255": grey(DISC * 255),
    "0/255 in a palette": grey(DISC * 255).convert("P"),
    "a palette with white first": palette(1 - DISC, [255] * 3 + [0] * 3),
    "0/65535": grey(DISC * 65535.0, np.uint16),
    "one bit": grey(DISC * 255).convert("1"),
    "RGB": grey(DISC * 255).convert("RGB"),
    "RGBA": grey(DISC * 255).convert("RGBA"),
    "grey with alpha": grey(DISC * 255).convert("LA"),
    "black on nothing": Image.fromarray(np.dstack([0 * DISC] * 3 + [DISC * 255])),
    "red": Image.fromarray(np.dstack([DISC * 128, 0 * DISC, 0 * DISC])),
}


@pytest.mark.parametrize("kind", ONE_OBJECT)
def test_one_object_however_it_is_saved(tmp_path, kind):
    assert np.array_equal(truth_of(tmp_path, ONE_OBJECT[kind], "x.PNG"), DISC)


@pytest.mark.parametrize("name", ["x.png", "x.jpg"])
def test_grey_edges_are_not_objects(tmp_path, name):
    ids = truth_of(tmp_path, grey(DISC * 255).filter(ImageFilter.GaussianBlur(0.8)), name)
    assert ids.max() == 1 and (ids != DISC).sum() < 8


def test_blended_objects_are_refused_and_plain_ones_kept(tmp_path):
    assert np.array_equal(truth_of(tmp_path, grey(np.choose(TWO, [0, 128, 255]))), TWO)
    assert np.array_equal(truth_of(tmp_path, Image.fromarray(np.uint8([[0, 0, 0], [0, 0, 9], [9, 0, 0]])[TWO])), TWO)
    with pytest.raises(ValueError, match="blended edges"):
        truth_of(tmp_path, grey(np.choose(TWO, [0, 128, 255])).filter(ImageFilter.GaussianBlur(1)))


def test_wide_ids_stay_distinct_and_void_stays_void(tmp_path):
    assert np.array_equal(truth_of(tmp_path, grey(np.choose(X // 15, [0, 1, 255, 257]), np.uint16)), X // 15)
    many = truth_of(tmp_path, grey(((Y // 4 * 60 + X) % 310).repeat(4, 0).repeat(4, 1), np.uint16))
    assert len(np.unique(many)) == 310 and 255 not in many
    outlined = np.choose(TWO, [0, 7, 255])
    assert np.array_equal(truth_of(tmp_path, palette(outlined, range(256)).convert("P")), np.choose(TWO, [0, 1, 255]))


def test_a_mask_is_checked_against_its_photo(tmp_path):
    assert truth_of(tmp_path, grey(DISC[::2, ::2])).shape == (20, 30)
    with pytest.raises(ValueError, match="is 40x60, which does not fit"):
        truth_of(tmp_path, grey(DISC.T))


@pytest.mark.parametrize("turn", range(2, 9))
def test_labels_follow_a_photos_exif_rotation(tmp_path, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    grey(TWO).save(photo := tmp_path / "x.png", exif=exif)
    if turn < 5:  # both ways up have one shape
        with pytest.raises(ValueError, match="either way up"):
            ground_truth.upright(TWO, photo, "mask")
        return
    shown = np.round(data.read(data.Clip({"video": photo}), "video")[0, 0].numpy() * 255)
    assert np.array_equal(ground_truth.upright(TWO, photo, "mask"), shown)
    assert np.array_equal(ground_truth.upright(shown, photo, "mask"), shown)
    y, x = np.nonzero(shown == 2)
    halved = coco_voc.on_photo(np.array([[23.0, 0, 30, 20]]), (20, 30), photo, "boxes")
    assert halved.tolist() == [[x.min(), y.min(), x.max() + 1, y.max() + 1]]


# ---- The npy layout


@pytest.fixture
def npy(tmp_path):
    def write(change=lambda ids: ids, name="segment", frames=4, clips=1):
        for n, split in np.ndindex(clips, 2):
            (folder := tmp_path / "npy" / ["train", "val"][split] / str(n)).mkdir(parents=True, exist_ok=True)
            arrays = {key: array[np.arange(frames) % 12] for key, array in toy.make_clip(0).items()}
            for key, array in (arrays | ({name: change(arrays[name])} if n == 0 else {})).items():
                np.save(folder / key, array)
        return "--data", "npy", "--data_dir", tmp_path / "npy"

    return write


def test_npy_labels_of_any_type_score_alike(npy, tmp_path):
    clean = report(tmp_path, SHIPPED, *npy())
    for change in [lambda x: x.astype(np.float32), lambda x: x.astype(np.int64) * 2_000_000, lambda x: x[..., 0]]:
        assert report(tmp_path, SHIPPED, *npy(change)) == clean
    one = report(tmp_path, SHIPPED, *npy(lambda x: x == 1))
    assert report(tmp_path, SHIPPED, *npy(lambda x: np.uint8(x == 1) * 255)) == one and one["protocol"]["objects"] == 1


@pytest.mark.parametrize(
    "change, cause",
    [
        (lambda x: x / 255, "whole numbers"),
        (lambda x: x.astype(int) - 1, "holds the value -1"),
        (lambda x: x * np.nan, "holds the value nan"),
        (lambda x: x * 0, "show no object"),
        (lambda x: x[:, :32], "does not fit"),
    ],
)
def test_npy_labels_without_a_plain_meaning_give_no_score(npy, tmp_path, change, cause):
    assert cause in fails(report, tmp_path, SHIPPED, *npy(change))


def test_samples_and_frames_without_objects_are_counted_and_left_out(npy, tmp_path):
    first = report(tmp_path, SHIPPED, *npy(frames=1))
    sparse = report(tmp_path, SHIPPED, *npy(lambda x: np.concatenate([x[:1], np.full_like(x[1:], 255)])))
    assert sparse["fg_ari_per_frame"] == first["fg_ari"] < 99 and sparse["protocol"]["frames_without_masks"] == 3
    clean, half_empty = report(tmp_path, SHIPPED, *npy()), report(tmp_path, SHIPPED, *npy(lambda x: x * 0, clips=2))
    assert half_empty["fg_ari"] == clean["fg_ari"] and half_empty["protocol"]["without_objects"] == "1, left out"


def test_motion_masks_of_0_and_255_teach_and_none_at_all_are_noted(npy, run, capsys):
    out = run(*npy(lambda x: np.uint8(x > 0) * 255, "moving"), "--motion", "gt")
    assert checkpoint.load(out)["log"][0]["loss_motion"] > 0.1 and "no motion mask" not in capsys.readouterr().out
    run(*npy(lambda x: x * 0, "moving"), "--motion", "gt", name="none")
    assert "no motion mask" in capsys.readouterr().out
    assert "depth.npy holds inf" in fails(run, *npy(lambda x: x * np.inf, "depth"), "--space", "depth", "--overwrite")


def test_two_kinds_of_motion_mask_do_not_share_a_cache(tmp_path):
    (folder,) = toy.write("toy", "train", tmp_path, 1)
    files = [datasets.npy.clip(folder, ["motion"], kind, tmp_path).files for kind in ("flow", "parallax")]
    assert files[0]["motion"] != files[1]["motion"]


def test_only_the_models_id_0_is_its_background(tmp_path):
    np.save(tmp_path / "ids.npy", TWO[None])
    clip, ids = data.Clip({"video": tmp_path / "ids.npy", "truth": tmp_path / "ids.npy"}), (TWO + 2) % 3
    found = discovery.score(lambda *_: [{"model": ids, "other": ids}], [clip], prepare.Source(), (40, 60), True, False)
    assert [found["f1"], found["other"]["f1"]] == [50, 80]  # the disc has id 0, and the ground has not


@pytest.mark.parametrize("protocol, kept", [("motok", 1), ("own", 2)])
def test_motoks_protocol_leaves_out_clips_with_one_object(tmp_path, protocol, kept):
    for name, ids in {"one": DISC, "two": TWO}.items():
        np.save(tmp_path / name, ids[None])
    clips = [data.Clip({"truth": tmp_path / f"{name}.npy"}) for name in ("one", "two")]
    assert scoring.samples.labelled(clips, prepare.Source("movi_e", protocol=protocol)) == clips[-kept:]


def test_the_teaching_is_scored_against_the_truth(npy, run):
    clip = toy.make_clip(0)
    moving, visible = (
        sum(len(np.unique(ids)) - 1 for ids in x[:4]) for x in (clip["moving"] * (clip["moving"] < 3), clip["segment"])
    )
    taught = scores(run(*npy(lambda x: x * (x < 3), "moving"), "--motion", "gt"))["motion_masks"]
    assert moving < visible and (taught["precision"], taught["recall"]) == (
        100,
        approx(100 * moving / visible, abs=0.01),
    )


def test_motion_masks_that_spill_onto_the_ground_lose_iou(npy, run):
    covered = np.mean(toy.make_clip(0)["segment"][:4] > 0)
    taught = scores(run(*npy(np.ones_like, "moving"), "--motion", "gt"))["motion_masks"]
    assert taught["foreground_iou"] == approx(100 * covered, abs=0.01)


def test_scoring_takes_the_same_memory_at_ten_times_the_length(npy, tmp_path):
    model, peaks = checkpoint.load_model(SHIPPED)[0], []
    for frames in (12, 120):
        source = prepare.Source("npy", str(npy(frames=frames)[3]))
        clips = scoring.samples.for_model(model, prepare.clips(source, "val", model), source)
        tracemalloc.start()  # it sees NumPy's arrays, of which the tables are made
        discovery.report(model, clips, source, compare=False)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


# ---- Folders and DAVIS


def write_clip(frames, masks, seed=0):
    clip = toy.make_clip(seed)
    for t in range(3):
        id_map(frames / f"{t:05d}.png", clip["rgb"][t])
        id_map(masks / f"{t:05d}.png", clip["segment"][t, ..., 0], palette=True)


def test_train_and_val_folders_with_masks_inside(tmp_path, run):
    for seed, name in enumerate(["train/{}/a", "Val/{}/b", "Val/{}/c"]):
        write_clip(tmp_path / "in" / name.format("images"), tmp_path / "in" / name.format("masks"), seed)
    flags = "--data", "folder", "--data_dir", tmp_path / "in"
    out = run(*flags, "--height", 32, "--width", 32)
    facts = scores(out)["protocol"]
    assert (checkpoint.load(out)["frames"], facts["samples"], facts["split"]) == (3, 2, "held out")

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
    assert np.array_equal(data.read(clip, "truth"), toy.make_clip(0)["segment"][:3, ..., 0])


@pytest.fixture
def davis(tmp_path):
    root = tmp_path / "davis/DAVIS"
    (root / "ImageSets/2017").mkdir(parents=True)
    for seed, (name, split) in enumerate({"bear": "train", "cow": "val"}.items()):
        write_clip(root / "JPEGImages/480p" / name, root / "Annotations_unsupervised/480p" / name, seed)
        (root / f"ImageSets/2017/{split}.txt").write_text(f"{name}\n")
    return root


def test_davis_is_downloaded_and_both_years_lists_are_read(davis, server, tmp_path):
    with zipfile.ZipFile(server.root / "DAVIS-2017-Unsupervised-trainval-480p.zip", "w") as archive:
        for path in davis.rglob("*.*"):
            archive.write(path, path.relative_to(davis.parent))
    assert datasets.davis.listed("val", tmp_path / "d", server.url) == [tmp_path / "d/DAVIS/JPEGImages/480p/cow"]
    shutil.rmtree(davis / "ImageSets/2017")
    (davis / "ImageSets/480p").mkdir()
    lines = [f"/JPEGImages/480p/bear/{t:05d}.jpg /Annotations/480p/bear/{t:05d}.png \r\n" for t in range(3)]
    (davis / "ImageSets/480p/val.txt").write_text("".join(lines))
    assert datasets.davis.listed("val", davis, server.url) == [davis / "JPEGImages/480p/bear"]
    (davis / "ImageSets/480p/val.txt").write_text("")
    with pytest.raises(ValueError, match="val.txt names no clip"):
        datasets.davis.listed("val", davis, server.url)


def test_an_image_model_is_scored_on_whole_clips(davis, run, encoder, tmp_path):
    out = run("--model", "dinosaur", "--encoder", encoder, "--data", "davis", "--data_dir", davis, "--height", 32)
    found = scores(out)
    assert (found["protocol"]["sample"], found["protocol"]["mask_size"]) == ("whole clip", "64x64") and found["j"] > 0
    assert report(tmp_path, out, "--data", "toy", "--val_samples", 1, "--protocol", "clips")["protocol"]["samples"] == 1


def test_another_programs_masks_are_scored(davis, coco, tmp_path):  # noqa: F811
    flags = "--data", "davis", "--data_dir", davis, "--predictions", tmp_path / "theirs"
    for t, ids in enumerate(toy.make_clip(1)["segment"][:3, ..., 0]):
        id_map(tmp_path / f"theirs/cow/{t}.png", (ids * 50 % 251).repeat(2, 0).repeat(2, 1))
    found = report(tmp_path, *flags)
    assert {found[name] for name in ("fg_ari", "mbo", "ari", "f1", "j", "f", "foreground_j")} == {100}
    (tmp_path / "theirs/cow/1.png").unlink()
    assert "2 masks for cow, which has 3 frames" in fails(report, tmp_path, *flags)

    for i, clip in enumerate(loaded("coco", "val", coco, tmp_path, None)):
        id_map(tmp_path / f"photos/{i}.png", data.read(clip, "truth")[0].byte().numpy())
    assert report(tmp_path, "--data", "coco", "--data_dir", coco, "--predictions", tmp_path / "photos")["mbo"] == 100


# ---- COCO as labelling tools write it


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
        return data.read(clip, "truth").tolist(), data.read(clip, "classes").unique(return_inverse=True)[1].tolist()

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
