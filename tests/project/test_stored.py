"""What an earlier release wrote still opens. The files in format1 and format2 are such: never write them anew."""

import shutil

import pytest
import torch

import train
from nanoslots import cache, checkpoint, cli, models
from nanoslots.datasets import movi
from tests.helpers.project import ROOT


def test_a_run_of_format_1_goes_on_as_it_did_there(tmp_path):
    """The figures in these two tests are those of the release that wrote each run."""
    shutil.copy(ROOT / "tests/format1/run.pt", tmp_path / "checkpoint.pt")
    assert checkpoint.load(tmp_path)["format"] == 1
    train.fit(resume=tmp_path, steps=4)
    losses = [row["loss"] for row in checkpoint.load(tmp_path)["log"]]
    assert losses == pytest.approx([25.2524, 25.3452, 25.3646, 24.361], abs=0.02)


def test_a_run_with_a_setting_that_is_gone_says_so_and_goes_on(tmp_path, capsys):
    saved = checkpoint.load(ROOT / "tests/format2/run.pt")
    train.write_checkpoint(tmp_path / "checkpoint.pt", saved | {"settings": saved["settings"] | {"jitter": 0.25}})
    train.fit(resume=tmp_path, steps=3)
    assert "--jitter does not exist here" in capsys.readouterr().err and checkpoint.load(tmp_path)["step"] == 3


def test_a_run_of_format_2_goes_on_as_motok_plus_under_the_command_that_began_it(tmp_path):
    shutil.copy(ROOT / "tests/format2/run.pt", tmp_path / "checkpoint.pt")
    assert torch.load(tmp_path / "checkpoint.pt", weights_only=True)["settings"]["model"] == "motok"
    train.fit(model="motok", data="shapes", out=tmp_path, resume=True, steps=4)
    saved = checkpoint.load(tmp_path)
    # The hint of --link now shows in the logged motion loss. It has no gradient, so the weights are the same.
    terms = [row[f"loss_{name}"] for row in saved["log"][2:] for name in ("vqvae", "redraw")]
    assert terms == pytest.approx([0.34832, 0.20667, 0.35622, 0.2029], abs=2e-4)
    some = saved["weights"]["slot_attention.gru.weight_hh"][0, :4].tolist()
    assert some == pytest.approx([-0.121787, 0.343741, -0.075664, -0.295078], abs=2e-5)
    assert (saved["settings"]["model"], saved["format"]) == ("motok_plus", 3)
    for steps in 5, 6:
        train.fit(model="motok", data="shapes", out=tmp_path, resume=True, steps=steps)
    assert checkpoint.load(tmp_path)["step"] == 6


def test_a_pixel_run_from_before_the_choice_of_decoder_keeps_the_papers_layers(tmp_path):
    flags = dict(space="rgb", pixel_decoder="paper", batch_size=2, train_samples=2, val_samples=1, device="cpu")
    train.fit(**flags, steps=1, out=tmp_path)
    saved = checkpoint.load(tmp_path)
    del saved["settings"]["pixel_decoder"]
    train.write_checkpoint(tmp_path / "checkpoint.pt", saved)
    assert len(train.load(tmp_path).pixel_decoder) == 11
    train.fit(resume=tmp_path, steps=2)
    train.fit(init_from=tmp_path, steps=1, train_samples=2, val_samples=1, device="cpu", out=tmp_path / "next")


def test_a_new_run_of_motok_plus_does_not_go_on_under_the_papers_name(run):
    with pytest.raises(ValueError, match="started with --model motok_plus"):
        train.fit(model="motok", resume=run("--model", "motok_plus"))


def test_no_stored_file_holds_a_path_of_the_machine_that_made_it():
    for file in [*ROOT.glob("tests/format*/*.pt"), *ROOT.glob("checkpoints/*.pt")]:
        assert not [x for x in checkpoint.load(file)["settings"].values() if str(x).startswith("/")], file


@pytest.mark.parametrize(
    "name, model", [("motok_plus", "motok_plus"), ("dinosaur_plus", "dinosaur_plus"), ("video", "common_fate")]
)
def test_checkpoints_from_before_the_plus_names_open_under_them(name, model):
    assert checkpoint.load(ROOT / f"checkpoints/{name}.pt")["settings"]["model"] == model


def test_common_fate_from_before_pasting_keeps_its_network():
    settings = models.upgraded({"model": "common_fate", "wholes": True, "slots": 6}, version=1)
    config = cli.fill(models.module_of(settings).Config, settings)
    assert (config.regroup, config.paste, config.early_block, config.slots) == (False, 0, 0, 6)


def test_converted_movi_keeps_its_name_in_the_cache(tmp_path):
    """Its shards may have been deleted, so under a new name all would be downloaded again."""
    assert cache.key("/data/movi_e/128x128/1.0.0", [2, 1], 1234.5) == "df2ee830e06d24d8f2e622a4"
    tree = tmp_path / "movi_e/128x128/1.0.0"
    tree.mkdir(parents=True)
    (tree / "dataset_info.json").write_text('{"splits": [{"name": "train", "shardLengths": ["2"], "numBytes": "7"}]}')
    shard = tmp_path / "movi_e" / cache.key(str(tree.resolve()), [2], 3.5) / "movi_e-train.tfrecord-00000-of-00001"
    shard.mkdir(parents=True)
    assert movi.folders("movi_e", "train", tmp_path, "http://127.0.0.1:9", tmp_path, 1) == [shard / "0001"]
