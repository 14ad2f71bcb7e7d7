"""--film."""

import torch
from PIL import Image

import train
from nanoslots import checkpoint
from tests.helpers.commands import fails


def test_a_film_changes_no_weight_goes_on_and_spares_a_users_file(run, tmp_path):
    plain, filmed = run(name="plain"), run("--film", name="filmed")
    torch.testing.assert_close(checkpoint.load(plain)["weights"], checkpoint.load(filmed)["weights"], rtol=0, atol=0)
    train.main(["--resume", str(filmed), "--steps", "3"])
    assert Image.open(filmed / "forming.gif").n_frames == 3
    (plain / "forming.gif").write_text("mine")
    assert "of its own" in fails(train.main, ["--resume", str(plain), "--steps", "3", "--film"])


def test_a_killed_run_repeats_no_picture_and_leaves_no_draft(run):
    folder = run("--film")
    saved = (folder / "checkpoint.pt").read_bytes()
    train.main(["--resume", str(folder), "--steps", "4"])
    (folder / "checkpoint.pt").write_bytes(saved)  # as if it was killed before it saved again
    (folder / ".draft-1-abc.pt").touch()
    train.main(["--resume", str(folder), "--steps", "4"])
    assert Image.open(folder / "forming.gif").n_frames == 4 and not list(folder.glob(".*"))
