"""On a real CUDA card: every model trains, a run moves between devices, and both devices give the same answers."""

import copy
import json

import pytest
import torch

import evaluate
import motok
import train
from tests.helpers.project import ROOT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
SMALL = dict(workers=0, steps=2, batch_size=2, train_samples=2, val_samples=1, height=32, width=32, eval_every=99)
RUNS = [{"model": name} for name in train.MODELS]
RUNS += [dict(model=name, precision=kind) for name in ("motok", "dinosaur") for kind in ("float16", "float32")]
RUNS += [dict(model=name, decoder="transformer") for name in ("motok", "dinosaur")]
RUNS += [dict(model="motok", preset="paper", workers=2, grad_accum=2), dict(model="motok", space="flow_depth")]


@pytest.fixture
def no_accelerator():
    """In place of the fixture that hides the card from the other tests."""


@pytest.mark.parametrize("flags", RUNS, ids=lambda flags: "-".join(map(str, flags.values())))
def test_a_run_moves_from_the_card_to_the_cpu_and_back(flags, tmp_path, encoder, resnet50, capsys):
    if flags["model"].startswith(("dinosaur", "common")):
        flags = flags | {"encoder": resnet50 if flags["model"] == "dinosaur_resnet" else encoder}
    train.fit(**SMALL | flags, out=tmp_path)
    assert "device cuda" in capsys.readouterr().out
    train.fit(resume=tmp_path, steps=3, device="cpu", precision="float32")
    assert train.fit(resume=tmp_path, steps=4, device="cuda")["mbo"] > 0


@pytest.mark.parametrize("preset", ["quick", "paper"])
def test_motok_has_the_same_gradient_on_both_devices(preset):
    model = motok.MoTok(motok.preset(preset, "toy"))
    batch = {"video": torch.rand(2, 2, 3, 64, 64), "motion": torch.zeros(2, 2, 64, 64, dtype=torch.long)}
    batch["motion"][..., 8:24, 8:40] = 1

    def gradient(name):
        twin, device = copy.deepcopy(model), torch.device(name)
        with train.at_full_speed(twin, device, torch.float32):
            twin({key: x.to(device) for key, x in batch.items()})["loss"].backward()
        return torch.cat([weight.grad.flatten().cpu() for weight in twin.parameters()])

    on_cpu = gradient("cpu")
    assert (gradient("cuda") - on_cpu).norm() < 0.02 * on_cpu.norm()


def test_a_shipped_model_has_the_same_scores_on_both_devices(tmp_path):
    def mbo(device):
        flags = ROOT / "checkpoints/shapes.pt", "--val_samples", 4, "--device", device, "--json", tmp_path / device
        evaluate.main([str(x) for x in flags])
        return json.loads((tmp_path / device).read_text())["discovery"]["mbo"]

    assert 70 < mbo("cpu") == pytest.approx(mbo("cuda"), abs=0.5)
