"""Copied alone, the five files are a whole tool, and they do what they do in the whole project.

Most tests load a copy of train.py that has no package beside it. A few start it in a process of its own.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch.testing import assert_close

import data
import dinosaur
import evaluate
import metrics
import motok
import train
from nanoslots import toy
from tests.helpers.commands import contents, fails, log, scores, weights
from tests.helpers.models import vit_weights
from tests.helpers.pictures import corridor, picture
from tests.helpers.project import ROOT

SMALL = dict(steps=3, warmup=0, batch_size=2, height=32, width=32, device="cpu", eval_every=99)
FEW = SMALL | dict(train_samples=3, val_samples=2)
# Runs train.py as if none of these packages were installed.
WITHOUT_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["nanoslots", "tabulate", "google_crc32c", "cv2", "av", "huggingface_hub", "tqdm"]))
runpy.run_path("train.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("five")
    for name in "motok", "dinosaur", "data", "metrics", "train":
        shutil.copy(ROOT / f"{name}.py", folder)
    return folder


@pytest.fixture
def alone(folder, monkeypatch):
    spec = importlib.util.spec_from_file_location("train_alone", folder / "train.py")
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    assert list(module.MODELS) == ["motok", "dinosaur"]
    return module


@pytest.fixture(params=["alone", "whole"])
def either(request, alone):
    return alone if request.param == "alone" else train


def clips(root, splits=("train", "val"), **changes):
    """Two short toy clips for each split, with these changes to their arrays. Returns the keywords that read them."""
    for seed, (split, name) in enumerate((split, name) for split in splits for name in "ab"):
        arrays = {stem: x[:4] for stem, x in data.make_clip(seed).items()}
        data.save_clip(root / split / name, arrays | {stem: change(arrays[stem]) for stem, change in changes.items()})
    return SMALL | dict(data="npy", data_dir=root)


# ---- The same run, alone and in the whole project ----------------------------------------------


@pytest.mark.parametrize("model, kind", [("motok", "toy"), ("motok", "npy"), ("dinosaur", "toy")])
def test_they_end_with_the_weights_scores_and_pictures_of_the_whole_project(model, kind, alone, encoder, tmp_path):
    flags = FEW | dict(model=model, data=kind, train_samples=11)
    if kind == "npy":
        toy.main(["shapes", str(tmp_path / "clips"), "--train", "11", "--val", "2"])
        flags["data_dir"] = tmp_path / "clips"
    if model == "dinosaur":
        flags |= dict(encoder=encoder, flip=True)
    ours = alone.fit(**flags, out=tmp_path / "alone")
    whole = train.fit(**flags, out=tmp_path / "whole")

    names = {"checkpoint.pt", "log.csv", "metrics.json", "masks.png", f"copy_of_{model}_from_step_0.py"}
    assert {file.name for file in (tmp_path / "alone").iterdir()} - {"motion.png"} == names
    assert_close(weights(tmp_path / "alone"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [row["loss"] for row in log(tmp_path / "alone")] == [row["loss"] for row in log(tmp_path / "whole")]
    for name in ["masks.png", "motion.png"] if model == "motok" else []:  # DINOSAUR's cached features are rounded
        assert np.array_equal(Image.open(tmp_path / "alone" / name), Image.open(tmp_path / "whole" / name))

    evaluate.main([str(tmp_path / "alone"), "--device", "cpu", "--json", str(tmp_path / "again.json")])
    for other in whole, json.loads((tmp_path / "again.json").read_text())["discovery"]:
        for name in "fg_ari", "mbo":
            assert ours[name] == pytest.approx(other[name], abs=0.2)
            assert ours["block_pattern"][name] == other["block_pattern"][name]
    train.fit(resume=tmp_path / "alone", steps=4)
    alone.fit(resume=tmp_path / "whole", steps=4)
    assert_close(weights(tmp_path / "alone"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_photos_as_users_save_them_train_the_same_weights(alone, encoder, tmp_path, capsys):
    root = tmp_path / "photos"
    for seed, name in enumerate(["2.jpg", "10.JPG", "trip/a.jpeg", "masks/2.png", ".hidden.jpg"]):
        picture(root / name, seed=seed)
    sideways = Image.Exif()
    sideways[0x0112] = 6
    picture(root / "3.jpg").save(root / "3.jpg", exif=sideways)
    picture(root / "4.png").convert("CMYK").save((root / "4.png").rename(root / "4.jpg"))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 4), dtype=np.uint8)).save(root / "5.png")
    Image.fromarray(np.arange(2400, dtype=np.uint16).reshape(40, 60) * 27).save(root / "6.png")
    (root / "7.jpg").write_text("half a download")
    flags = SMALL | dict(model="dinosaur", encoder=encoder, data="folder", data_dir=root, batch_size=7)
    alone.fit(**flags, out=tmp_path / "alone")
    said = capsys.readouterr().out
    assert "7 samples to train on" in said and "7.jpg" in said and "no score" in said
    train.fit(**flags, mask_dir="none", out=tmp_path / "whole")
    assert_close(weights(tmp_path / "alone"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_score_added_to_metrics_py_and_an_edit_to_its_painter_show(either, monkeypatch, tmp_path):
    own = metrics.Tally.scores
    monkeypatch.setattr(metrics.Tally, "scores", lambda self: own(self) | {"mine": [0.12]})
    monkeypatch.setattr(metrics, "overlay", lambda rgb, *_, **__: 0 * rgb + np.uint8([1, 2, 3]))
    assert either.fit(**FEW, out=tmp_path)["mine"] == 12 and log(tmp_path)[-1]["mine"] == "12"
    assert (np.array(Image.open(tmp_path / "masks.png")) == [1, 2, 3]).all(2).mean() > 0.3


def test_a_validation_frame_goes_through_the_model_once(either, monkeypatch, tmp_path):
    seen, encode = [], motok.MoTok.encode

    def counted(model, video):
        seen.append(0 if model.training else video.shape[0] * video.shape[1])
        return encode(model, video)

    monkeypatch.setattr(motok.MoTok, "encode", counted)
    either.fit(**FEW, out=tmp_path)
    assert sum(seen) == 2 * 12 and max(seen) == 6  # and no more frames at once in a longer clip


# ---- DINOSAUR on little data -------------------------------------------------------------------


def test_on_few_photos_a_default_run_warns_first_and_is_short(either, encoder, tmp_path, monkeypatch):
    for n in range(3):
        picture(tmp_path / f"photos/{n}.jpg", seed=n)
    flags = SMALL | dict(model="dinosaur", encoder=encoder, data="folder", data_dir=tmp_path / "photos")
    flags |= dict(steps=None, batch_size=16, dim=16)
    events, store = [], data.store_features
    monkeypatch.setattr(data, "warn", events.append)
    monkeypatch.setattr(data, "store_features", lambda *arguments: events.append("features") or store(*arguments))
    either.fit(**flags, out=tmp_path / "short")
    assert "3 different photos" in events[0] and "--init_from" in events[0] and events[1:] == ["features"]
    saved = either.read_checkpoint(tmp_path / "short")
    assert saved["step"] == saved["settings"]["steps"] == 32 * 3 / 16
    assert saved["log"][-1]["lr"] == pytest.approx(1e-3 * (1 / 6) / 0.4)  # the schedule is that of the shorter run

    either.fit(resume=tmp_path / "short", steps=8)
    events.clear()
    either.fit(**flags | dict(steps=7), init_from=tmp_path / "short", out=tmp_path / "chosen")
    assert [either.read_checkpoint(tmp_path / name)["step"] for name in ("short", "chosen")] == [8, 7]
    assert events == ["features"]


@pytest.mark.parametrize(
    "clips, frames, worth", [(2, 3000, 16), (62, 60, 496), (63, 60, 0), (249, 6, 498), (250, 6, 0)]
)
def test_many_frames_of_few_scenes_do_not_silence_that_warning(clips, frames, worth, monkeypatch):
    videos = [data.Clip({"video": np.zeros((frames, 1, 1, 3), np.uint8)}, range(frames)) for _ in range(clips)]
    model = SimpleNamespace(config=dinosaur.preset("quick", "folder"), needs=["video"], temporal=False)
    warnings = []
    monkeypatch.setattr(data, "warn", warnings.append)
    data.make_batches(model, videos, 16, {"init_from": None, "seed": 0}, None)
    assert [int(re.search(r"\d+", text)[0]) for text in warnings] == ([worth] if worth else [])


# ---- The run's folder --------------------------------------------------------------------------


def test_into_a_pipe_they_print_the_time_left_and_a_killed_run_resumes(folder, alone, tmp_path):
    flags = FEW | dict(steps=60, save_every=4, height=16, width=16)
    command = [sys.executable, "-c", WITHOUT_PACKAGES, *train.as_flags(flags | dict(out=tmp_path / "cut"))]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        line = next(line for line in process.stdout if "left" in line and "loss" in line)
        with pytest.raises(FileExistsError, match="another run"):
            alone.fit(**flags, out=tmp_path / "cut", overwrite=True)
        while not (tmp_path / "cut/log.csv").exists() or len(log(tmp_path / "cut")) < 6:
            time.sleep(0.01)
        process.kill()
    assert re.fullmatch(r"steps: 1 of 60, \d:\d\d:\d\d left, loss \S+\n", line)
    assert alone.read_checkpoint(tmp_path / "cut")["step"] < 60
    alone.main(["--resume", str(tmp_path / "cut")])
    alone.fit(**flags, out=tmp_path / "whole")
    assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0)
    assert [row["loss"] for row in log(tmp_path / "cut")] == [row["loss"] for row in log(tmp_path / "whole")]
    assert not list((tmp_path / "cut").glob(".*"))


def test_a_run_that_was_killed_after_its_first_step_can_be_scored_there(either, monkeypatch, tmp_path):
    with monkeypatch.context() as killed, pytest.raises(SystemExit):
        killed.setattr(either.Run, "write_code_and_motion", lambda *_: sys.exit())
        either.fit(**FEW | dict(steps=900), out=tmp_path)
    assert either.fit(resume=tmp_path, steps=1)["mbo"] == float(log(tmp_path)[0]["mbo"])


def test_a_failed_write_leaves_the_older_run_whole(either, monkeypatch, tmp_path):
    either.fit(**FEW, out=tmp_path)
    before = contents(tmp_path)

    def full(_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", full)
    for flags in dict(**FEW, overwrite=True, seed=1), dict(resume=True):
        with pytest.raises(OSError, match="the disk is full: cannot write .*checkpoint.pt"):
            either.fit(**flags, out=tmp_path)
        assert (tmp_path / "checkpoint.pt").read_bytes() == before[tmp_path / "checkpoint.pt"]
        assert contents(tmp_path).keys() == before.keys()


@pytest.mark.parametrize("name", ["project.weight", "resnet.0.1.running_var"])
def test_weights_that_are_not_finite_never_replace_good_ones(either, name, monkeypatch, tmp_path):
    """The loss of the step that breaks them is still finite."""
    count_step = either.Run.count_step

    def spoil(run, outs):
        count_step(run, outs)
        if run.step == 3:
            run.model.state_dict()[name].fill_(torch.inf)

    monkeypatch.setattr(either.Run, "count_step", spoil)
    with pytest.raises(FloatingPointError, match="weights are not finite at step 3"):
        either.fit(**FEW, out=tmp_path)
    assert either.read_checkpoint(tmp_path)["step"] == 2


@pytest.mark.parametrize("is_damaged", [False, True])
def test_overwrite_leaves_nothing_of_the_older_run(either, is_damaged, monkeypatch, tmp_path):
    either.fit(**FEW, out=tmp_path)
    (tmp_path / "copy_of_mine_from_step_2.py").touch()
    if is_damaged:
        (tmp_path / "checkpoint.pt").write_text("cut off")
    monkeypatch.setattr(either, "report", lambda *_: sys.exit("killed before its scores"))
    with pytest.raises(SystemExit):
        either.fit(**FEW, motion="none", out=tmp_path, overwrite=True)
    left = {file.name for file in tmp_path.iterdir()} - {"config.json", "labels.png"}
    assert left == {"checkpoint.pt", "log.csv", "copy_of_motok_from_step_0.py"}


@pytest.mark.curves
def test_a_file_that_another_program_has_open_does_not_stop_the_run(either, monkeypatch, tmp_path, capsys):
    replace = os.replace

    def as_on_windows(draft, place):
        if str(place).endswith((".csv", ".png", ".gif")) and os.path.exists(place):
            raise PermissionError(13, "Permission denied", str(draft), None, str(place))
        replace(draft, place)

    monkeypatch.setattr(os, "replace", as_on_windows)
    assert either.fit(**FEW | dict(eval_every=2), out=tmp_path) == scores(tmp_path)
    assert "log.csv is open in another program" in capsys.readouterr().err


def test_a_run_opens_from_another_folder_and_refuses_other_data(either, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    either.fit(**clips(tmp_path / "in") | dict(data_dir="in"), out="run")
    monkeypatch.chdir(tmp_path / "in")
    either.fit(resume="../run", steps=4)
    np.save("train/a/rgb.npy", 255 - np.load("train/a/rgb.npy"))
    with pytest.raises(ValueError, match="a change in the frames to train on"):
        either.fit(resume="../run", steps=5)


def test_a_run_of_motok_that_had_a_ramp_opens_and_goes_on(either, tmp_path, capsys):
    either.fit(**FEW, out=tmp_path)
    saved = train.read_checkpoint(tmp_path)
    saved["settings"]["ramp"], saved["weights"]["clips_seen"] = 0.15, torch.tensor(4)
    train.write_checkpoint(tmp_path / "checkpoint.pt", saved)
    assert_close(either.load(tmp_path).first_slots, saved["weights"]["first_slots"])
    either.fit(resume=tmp_path, steps=saved["step"] + 1)
    assert "--ramp does not exist here" in capsys.readouterr().err


def test_init_from_brings_the_network_along_alone_too(alone, tmp_path):
    flags = FEW | dict(init_from=ROOT / "checkpoints/motok.pt", slots=5)
    alone.fit(**flags, out=tmp_path / "alone")
    train.fit(**flags, out=tmp_path / "whole")
    assert_close(weights(tmp_path / "alone"), weights(tmp_path / "whole"), rtol=0, atol=0)
    shipped = weights(ROOT / "checkpoints/motok.pt")["first_slots"][:5].float()
    assert_close(weights(tmp_path / "alone")["first_slots"], shipped, atol=0.02, rtol=0)


@pytest.mark.parametrize("file", [motok, dinosaur])
def test_load_gives_the_papers_model_also_after_a_new_field(file, alone, encoder, student, tmp_path):
    name = file.__name__
    alone.fit(**FEW, model=name, out=tmp_path / "run", encoder=encoder if file is dinosaur else None)
    model = alone.load(tmp_path / "run")
    assert type(model) is file.Model and not model.training
    assert_close(weights(tmp_path / "run"), {key: model.state_dict()[key] for key in weights(tmp_path / "run")})

    student(("    clip: float", "    aux_weight: float = 0.5\n    clip: float"), file=f"{name}.py")
    edited = train.MODELS["mine"]
    edited.__name__ = name
    again = alone.load(tmp_path / "run", models={name: edited})
    video = {"video": torch.rand(1, 1, 3, 32, 32)}
    assert again.config.aux_weight == 0.5 and torch.equal(again(video)["masks"], model(video)["masks"])


@pytest.mark.parametrize("file", ["tests/format1/run.pt", "tests/format2/run.pt", "checkpoints/motok_plus.pt"])
def test_a_checkpoint_of_another_model_is_never_loaded_as_the_papers(alone, file):
    with pytest.raises(ValueError, match="open it in the whole project"):
        alone.load(ROOT / file)


def test_another_encoder_is_never_taken_for_the_runs_own(alone, encoder, tmp_path):
    alone.fit(**FEW, model="dinosaur", encoder=encoder, out=tmp_path)
    save_file(vit_weights(depth=1), other := tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="other weights"):
        alone.fit(resume=tmp_path, encoder=other)
    with pytest.raises(ValueError, match="other weights"):
        alone.load(tmp_path, encoder=str(other))


def test_labels_beside_photos_are_not_trained_on(tmp_path):
    for name in "rgb/1.jpg seg/1.png rgba_2.png segmentation_2.png 3.jpg 3_Depth.png mask_party.jpg".split():
        picture(tmp_path / name)
    assert [file.name for file in data.photos_under(tmp_path)] == ["3.jpg", "mask_party.jpg", "rgba_2.png", "1.jpg"]


def test_a_3d_convolution_trains(either, monkeypatch, tmp_path):
    backbone, encode = motok.MoTok.make_backbone, motok.MoTok.encode

    def make_backbone(model):
        model.over_time = torch.nn.Conv3d(3, 3, 1)
        return backbone(model)

    monkeypatch.setattr(motok.MoTok, "make_backbone", make_backbone)
    monkeypatch.setattr(motok.MoTok, "encode", lambda m, x: encode(m, m.over_time(x.swapaxes(1, 2)).swapaxes(1, 2)))
    either.fit(**FEW, out=tmp_path)
    assert weights(tmp_path)["over_time.weight"].ndim == 5


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("CUDA out of memory. Tried to"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), MemoryError()],
)
def test_running_out_of_memory_names_grad_accum(either, error, monkeypatch, tmp_path):
    def forward(*_):
        raise error

    monkeypatch.setattr(motok.MoTok, "forward", forward)
    assert "--grad_accum" in fails(either.main, train.as_flags(FEW | dict(out=tmp_path / "run")))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--data movi_e", "invalid choice"),
        ("--data npy", "goes together"),
        ("--data npy --data_dir nowhere", "nothing to train on"),
        ("--data folder --data_dir .", "needs the whole project"),
        ("--motion parallax --train_samples 1 --val_samples 1", "needs the whole project"),
        ("--height 30", "multiples of 4"),
        ("--resume nowhere", "no checkpoint"),
    ],
)
def test_alone_bad_input_gets_one_line(flags, cause, alone, tmp_path):
    assert cause in fails(alone.main, [*flags.split(), *["--out", str(tmp_path)] * ("resume" not in flags)])


# ---- Arrays ------------------------------------------------------------------------------------

REFUSED = {
    "masks that are turned": (dict(segment=lambda x: x[:, :, :32]), "does not fit"),
    "flow that is turned": (dict(forward_flow=lambda x: x[:, :32]), "does not fit"),
    "frames as floats": (dict(rgb=lambda x: x / 255), "save it as uint8"),
    "NaN in masks": (dict(segment=lambda x: x * np.nan), "holds the value nan"),
    "negative ids": (dict(segment=lambda x: x.astype(int) - 1), "holds the value -1"),
    "another background": (dict(segment=lambda x: x + 1), "background is unclear"),
    "blurred masks": (dict(segment=lambda x: x * 20 + np.roll(x, 1, 1) * 15), "blended edges"),
    "inf in depth": (dict(depth=lambda x: x + np.inf), "holds inf"),
    "NaN in a flow to reconstruct": (dict(forward_flow=lambda x: x * np.nan), "holds inf or NaN"),
    "flow as 16-bit codes": (dict(forward_flow=lambda x: np.uint16((x + 4.0).astype(float) * 8000)), "codes"),
    "those codes with a sign": (dict(forward_flow=lambda x: np.int16(x.astype(float) * 8000)), "codes"),
    "those codes as floats": (dict(forward_flow=lambda x: (x + 4.0).astype(float) * 8000), "codes"),
}


@pytest.mark.parametrize("changes, cause", REFUSED.values(), ids=REFUSED)
def test_an_array_without_a_plain_meaning_is_refused(either, changes, cause, tmp_path):
    space = "flow_depth" if "inf" in cause else "vq"
    with pytest.raises(ValueError, match=cause):
        either.fit(**clips(tmp_path / "in", **changes), space=space, out=tmp_path / "run")


def test_any_numbering_of_the_objects_and_any_name_of_the_split_score_alike(either, tmp_path):
    def outcome(name, change, splits=("train", "val")):
        found = either.fit(**clips(tmp_path / name, splits, segment=change) | dict(steps=1), out=tmp_path / name / "r")
        return found["fg_ari"], found["mbo"], found["block_pattern"]["mbo"]

    assert outcome("plain", lambda x: x) == outcome("huge", lambda x: x.astype(int) << 32, ("train", "validation"))
    assert outcome("bool", lambda x: x > 0) == outcome("white", lambda x: np.uint8(x > 0) * 255, ("train", "test"))


@pytest.mark.parametrize(
    "motion, changes, is_still",
    [
        ("auto", {}, False),
        ("auto", dict(forward_flow=lambda x: np.uint8(abs(x) * 2)), False),
        ("auto", dict(forward_flow=lambda x: 0 * x), True),
        ("gt", dict(moving=lambda x: 0 * x + 255), True),
        ("gt", dict(moving=lambda x: np.uint8(x > 0) * 255), False),
    ],
)
def test_a_run_says_so_when_nothing_moves(either, motion, changes, is_still, tmp_path, capsys):
    either.fit(**clips(tmp_path / "in", **changes) | dict(steps=1), motion=motion, out=tmp_path / "run")
    assert ("nothing moves" in capsys.readouterr().out) == is_still == (log(tmp_path / "run")[0]["loss_motion"] == "0")


@pytest.mark.parametrize("scene", ["corridor", "room", "street"])
def test_the_default_teaches_no_walls(either, scene, monkeypatch, tmp_path):
    flow, box = corridor(scene), np.s_[36:48, 26:38]
    assert (data.off_plane_objects(flow) > 0).mean() > 0.25
    flow[box] += [-1, 4]  # an object that crosses the camera's path
    taught, forward = [], motok.MoTok.forward

    def spied(model, batch, *state):
        taught.extend(batch.get("motion", []))
        return forward(model, batch, *state)

    monkeypatch.setattr(motok.MoTok, "forward", spied)
    flags = clips(tmp_path / "in", forward_flow=lambda _: np.stack([flow] * 4)) | dict(steps=1, height=64, width=64)
    either.fit(**flags, flip=False, out=tmp_path / "run")
    moving = (torch.cat(taught) > 0).float().mean(0)
    assert moving.sum() - moving[box].sum() < 0.02 * 64 * 64
    assert moving[box].mean() > 0.8 or either is not train  # only the whole project still finds the object
