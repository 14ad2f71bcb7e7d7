"""We replace or delete only under --overwrite, and only once the new result is whole."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import data
import predict
from nanoslots import toy, visualize
from nanoslots.media import frames, results
from tests.helpers.commands import contents, fails, segment
from tests.helpers.pictures import TWO, id_map, picture
from tests.helpers.project import ROOT, SHIPPED
from tests.helpers.videos import RGB, write_video


@pytest.mark.parametrize("own", ["c_overlay.mp4", "c_slots.npz"])
def test_a_file_of_the_users_beside_our_overlay_is_kept(tmp_path, own):
    write_video(tmp_path / "c.mp4", RGB[:2])
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--save_slots")
    (tmp_path / "out" / own).write_text("mine")
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    assert (tmp_path / "out" / own).read_text() == "mine" and (tmp_path / "out/c_2").exists()


@pytest.mark.parametrize("second", ["tue/clip.mp4", "clip.jpg", "mon/clip.mp4"])
def test_a_later_input_of_the_same_name_replaces_nothing(tmp_path, second):
    for t, day in enumerate(["mon", "tue"]):
        (tmp_path / day).mkdir()
        write_video(tmp_path / day / "clip.mp4", RGB[t : t + 2])
    picture(tmp_path / "clip.jpg")
    segment(tmp_path / "mon/clip.mp4", "--out", out := tmp_path / "out", "--save_slots", "--cutouts")
    before = contents(out)
    segment(tmp_path / second, "--out", out)
    assert before.items() < contents(out).items() and len(list(out.glob("*_overlay.[gj]*"))) == 2


def test_overwrite_replaces_all_of_a_result_but_no_input_and_not_its_own(tmp_path):
    for seed, name in enumerate(["a/x.jpg", "b/x.jpg", "out/y.png"]):
        picture(tmp_path / name, seed=seed)
    segment(tmp_path / "a/x.jpg", "--out", out := tmp_path / "out", "--save_slots")
    before = contents(out)
    segment(tmp_path / "b/x.jpg", tmp_path / "a/x.jpg", out / "y.png", "--out", out, "--overwrite")
    after = contents(out)
    assert after[out / "x_2_overlay.jpg"] == before[out / "x_overlay.jpg"] != after[out / "x_overlay.jpg"]
    assert after[out / "y.png"] == before[out / "y.png"] and out / "x_slots.npz" not in after


def test_of_two_runs_that_find_a_name_free_only_one_gets_it(tmp_path, monkeypatch):
    monkeypatch.setattr(results.Folder, "are_free", lambda *_: True)  # as if both had looked at the same instant
    (tmp_path / "x_overlay.jpg").write_text("theirs")
    out = results.Folder(tmp_path, [], overwrite=False)
    with data.drafts_for(tmp_path / "x") as hidden:
        drafts = {"masks": hidden / "x.png", "overlay": hidden / "x_overlay.jpg"}
        results.save_ids(TWO, drafts["masks"])
        drafts["overlay"].write_text("ours")
        assert out.publish(drafts, "x") == "x_2"
    found = {path.name: text for path, text in contents(tmp_path).items()}
    assert found.pop("x_2.png") and found == {"x_overlay.jpg": b"theirs", "x_2_overlay.jpg": b"ours"}


def test_the_drafts_of_a_killed_run_go_and_those_of_a_living_one_stay(tmp_path):
    with data.drafts_for(tmp_path / "x") as living:
        (dead := tmp_path / f".draft-{'0' * 32}/files").mkdir(parents=True)
        results.Folder(tmp_path, [], False)
        assert living.exists() and not dead.parent.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on a file's size to set")
@pytest.mark.parametrize("victim", ["c_overlay.mp4", "c_overlay.gif"])
def test_a_failed_write_is_named_and_the_old_result_stays(tmp_path, victim):
    write_video(tmp_path / "c.mp4", RGB)
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    before, limit = contents(tmp_path / "out"), (tmp_path / "out" / victim).stat().st_size - 200
    code = f"import predict, resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit},) * 2); predict.main()"
    flags = [SHIPPED, tmp_path / "c.mp4", "--out", tmp_path / "out", "--device", "cpu", "--overwrite"]
    done = subprocess.run([sys.executable, "-B", "-c", code, *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and f"cannot write {tmp_path / 'out/c'}" in done.stderr and done.stderr.count("\n") == 1
    assert contents(tmp_path / "out") == before


def test_sigterm_leaves_no_draft(tmp_path, monkeypatch):
    write_video(tmp_path / "c.mp4", RGB[:2])
    real = results.save_ids
    monkeypatch.setattr(
        results, "save_ids", lambda *x, **named: real(*x, **named) or signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit, match="143"):
        segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir()) and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.skipif(sys.platform == "win32", reason="Windows limits the whole path to 260 letters")
def test_a_long_name_and_a_wide_frame_lose_nothing(tmp_path):
    picture(long := tmp_path / f"{'x' * 245}.jpg")
    picture(tmp_path / "wide/0.png", 8, 9000)
    assert "y" * 300 in fails(segment, long, tmp_path / ("y" * 300), tmp_path / "wide", "--out", tmp_path / "out")
    assert (
        len(contents(tmp_path / "out")) == 5 and next(frames.read(tmp_path / "out/wide_overlay.mp4")).shape[1] == 4096
    )


def test_results_are_not_taken_for_inputs(tmp_path):
    for name in ("cat.jpg", "cat.png", "cat_overlay.jpg"):
        picture(tmp_path / "d" / name)
    before = (tmp_path / "d/cat.png").read_bytes()
    segment(tmp_path / "d/cat.jpg", "--out", tmp_path / "d")
    assert (tmp_path / "d/cat.png").read_bytes() == before and (tmp_path / "d/cat_2.png").exists()
    write_video(tmp_path / "d/v.mp4", RGB[:2])
    for _ in range(2):
        segment(tmp_path / "d", "--out", tmp_path / "d", "--cutouts", "--tokens", "--explain")
    inputs = [path.name for path in frames.find(tmp_path / "d", as_clips=False)]
    assert inputs == ["cat.jpg", "cat.png", "cat_overlay.jpg", "v.mp4"]


def test_an_old_result_stays_until_the_new_one_is_whole(tmp_path, monkeypatch):
    write_video(tmp_path / "c.mp4", RGB[:4])
    segment(tmp_path / "c.mp4", "--out", tmp_path / "out")
    before, real = {p: p.read_bytes() for p in (tmp_path / "out").rglob("*.*")}, results.save_ids

    def interrupted(ids, path, **_):
        real(ids * 0, path)
        if path.stem == "00002":
            raise KeyboardInterrupt

    monkeypatch.setattr(results, "save_ids", interrupted)
    with pytest.raises(SystemExit):
        segment(tmp_path / "c.mp4", "--out", tmp_path / "out", "--overwrite")
    assert {p: p.read_bytes() for p in (tmp_path / "out").rglob("*.*")} == before


@pytest.mark.parametrize("beside_results", [False, True])
@pytest.mark.parametrize("own", [".env", ".git/HEAD", "__MACOSX/x", "@eaDir/x", "notes.txt", "empty/"])
def test_a_folder_with_anything_of_the_users_in_it_is_kept(tmp_path, own, beside_results):
    visualize.write_gif(tmp_path / "a.gif", toy.make_clip(0)["rgb"][:2])
    if beside_results:
        segment(tmp_path / "a.gif", "--out", tmp_path / "out")
    (mine := tmp_path / "out/a" / own).parent.mkdir(parents=True, exist_ok=True)
    mine.mkdir() if own.endswith("/") else mine.write_text("mine")
    for _ in range(2):  # the second replaces the first's result
        segment(tmp_path / "a.gif", "--out", tmp_path / "out", "--overwrite")
    assert mine.exists() and (tmp_path / "out/a_2/00001.png").exists() and not (tmp_path / "out/a_3").exists()


def overwriting(source, out):
    predict.main(["checkpoints/shapes.pt", str(source), "--out", str(out), "--overwrite", "--device", "cpu"])


@pytest.mark.parametrize("theirs", ["shot/render.png", "shot/00000.png", "shot_cutouts/cat.png", "shot_overlay.gif"])
def test_overwrite_spares_a_users_pictures_under_a_results_name(tmp_path, theirs):
    frames = [picture(tmp_path / "frame.png", seed=seed) for seed in range(2)]
    frames[0].save(tmp_path / "shot.gif", save_all=True, append_images=frames[1:])
    picture(tmp_path / "out" / theirs)
    before = (tmp_path / "out" / theirs).read_bytes()
    overwriting(tmp_path / "shot.gif", tmp_path / "out")
    assert (tmp_path / "out" / theirs).read_bytes() == before
    assert len(list(tmp_path.glob("out/shot_2/*.png"))) == 2


def test_overwrite_replaces_our_id_map_and_not_a_photo_of_that_name(tmp_path):
    picture(tmp_path / "x.jpg")
    picture(tmp_path / "out" / "x.png")
    for _ in range(2):
        overwriting(tmp_path / "x.jpg", tmp_path / "out")
    assert {file.name: results.is_id_map(file) for file in tmp_path.glob("out/*.png")} == {
        "x.png": False,
        "x_2.png": True,
    }


def test_an_id_map_of_16_bits_is_known_as_ours(tmp_path):
    results.save_ids(np.array([[0, 300]]), tmp_path / "ids.png")
    assert results.is_id_map(tmp_path / "ids.png")


def test_an_empty_folder_is_no_result_so_the_files_beside_it_stay(tmp_path):
    visualize.write_gif(tmp_path / "shot.gif", RGB[:2])
    (tmp_path / "out/shot").mkdir(parents=True)
    (tmp_path / "out/shot_tracks.csv").write_text("mine")
    overwriting(tmp_path / "shot.gif", tmp_path / "out")
    assert (tmp_path / "out/shot_tracks.csv").read_text() == "mine" and (tmp_path / "out/shot_2").exists()


@pytest.mark.parametrize("theirs", ["shot/label.png", "shot_tokens/00000.png", "shot_cutouts/00000.png"])
def test_overwrite_spares_a_users_own_masks_among_our_results(tmp_path, theirs):
    visualize.write_gif(tmp_path / "shot.gif", RGB[:2])
    overwriting(tmp_path / "shot.gif", tmp_path / "out")
    id_map(tmp_path / "out" / theirs, TWO, palette=True)
    before = contents(tmp_path / "out")
    overwriting(tmp_path / "shot.gif", tmp_path / "out")
    assert before.items() < contents(tmp_path / "out").items()


def test_results_in_a_folder_among_the_inputs_are_not_segmented_again(tmp_path):
    picture(tmp_path / "x.jpg")
    visualize.write_gif(tmp_path / "c.gif", RGB[:2])
    names = []
    for _ in range(2):
        segment(tmp_path, "--out", tmp_path / "out", "--overwrite", "--cutouts", "--tokens", "--save_slots")
        names.append(set(contents(tmp_path)))
    assert names[0] == names[1]


def test_overwrite_spares_a_users_table_beside_our_id_map(tmp_path):
    picture(tmp_path / "x.jpg")
    overwriting(tmp_path / "x.jpg", tmp_path / "out")
    (tmp_path / "out" / "x_tracks.csv").write_text("my,own\n")
    overwriting(tmp_path / "x.jpg", tmp_path / "out")
    assert (tmp_path / "out" / "x_tracks.csv").read_text() == "my,own\n"


@pytest.mark.parametrize("ending", [*results.OF_PHOTO.values(), "_cutouts/id1_mine.png"])
def test_overwrite_replaces_only_what_we_wrote(tmp_path, ending):
    """The user saves a file under a name that a result could have, or corrects one of our results."""
    picture(tmp_path / "x.jpg")
    overwriting(tmp_path / "x.jpg", tmp_path / "out")
    (mine := tmp_path / f"out/x{ending}").parent.mkdir(exist_ok=True)
    if ending.endswith(".png"):
        results.save_ids(TWO, mine)
    else:
        mine.write_text("frame,time,id,my notes")
    before = contents(tmp_path / "out")
    overwriting(tmp_path / "x.jpg", tmp_path / "out")
    assert before.items() < contents(tmp_path / "out").items()
