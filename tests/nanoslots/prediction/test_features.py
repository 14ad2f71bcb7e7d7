"""The cache of a frozen encoder's features."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.testing import assert_close

import data
from nanoslots import cache, checkpoint
from nanoslots.datasets import features
from tests.helpers.commands import scores
from tests.helpers.models import small_dinosaur, vit_weights
from tests.helpers.pictures import picture


@pytest.mark.parametrize("supervised", [False, True])
def test_only_a_supervised_vit_is_cut_short_and_its_cache_knows(tmp_path, supervised):
    head = {"head.weight": torch.zeros(10, 64)} if supervised else {}
    save_file(vit_weights(depth=3) | head, file := tmp_path / "vit.safetensors")
    picture(tmp_path / "a.png", 64, 64)
    found = []
    for block in (0, 2):
        model, clip = small_dinosaur(str(file), supervised_block=block), data.Clip({"video": tmp_path / "a.png"})
        features.attach(model, [clip], ["features"], (64, 64), tmp_path)
        found.append(data.read(clip, "features").float())
    second = F.layer_norm(model.frozen(data.read(clip, "video"), depth=2), [64])
    assert_close(found[1], second if supervised else found[0], atol=5e-3, rtol=0)


def test_cached_features_equal_live_ones_and_never_go_stale(encoder, tmp_path):
    save_file(vit_weights(depth=1), other := tmp_path / "other.safetensors")
    picture(tmp_path / "a.png")
    for changes in [{}, {"final_norm": False}, {"size": (32, 48)}, {"encoder": str(other)}, {"photo": 1}]:
        if changes.pop("photo", None):
            picture(tmp_path / "a.png", seed=1)
        size, clips = changes.pop("size", (64, 64)), [data.Clip({"video": tmp_path / "a.png"})]
        model = small_dinosaur(**{"encoder": encoder} | changes)
        assert features.attach(model, clips, ["features", "features_mirrored"], size, tmp_path)
        cached, live = (data.Batches(clips, [name], size, 6, flip=True)[0][name] for name in ("features", "video"))
        assert len(live.unique(dim=0)) == 2  # mirrored and not
        assert_close(cached.float(), model.encode(live), atol=1e-3, rtol=1e-3)


def test_features_are_live_when_the_disk_is_full(encoder, run, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(cache, "free_space", lambda _: 0)
    out = run("--model", "dinosaur", "--encoder", encoder, "--cache_dir", tmp_path)
    assert "computed live" in capsys.readouterr().out and not (tmp_path / "features").exists()
    assert "k_means" in scores(out) and not any("frozen" in name for name in checkpoint.load(out)["weights"])
