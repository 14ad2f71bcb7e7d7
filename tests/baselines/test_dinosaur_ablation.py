"""DINOSAUR's Table 5."""

from dataclasses import replace
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.testing import assert_close

import predict
import train
from baselines import dinosaur_ablation
from nanoslots import checkpoint
from tests.helpers.commands import fails, weights
from tests.helpers.models import as_eq_2


def small(encoder, **changes):
    config = replace(dinosaur_ablation.preset("quick", "coco"), encoder=encoder, height=32, width=32, dim=16)
    return dinosaur_ablation.Model(replace(config, **changes))


@pytest.mark.parametrize("changes", [{}, {"masks": "decoder", "final_norm": False}])
def test_with_frozen_features_it_trains_the_weights_of_the_papers_class(encoder, changes, tmp_path):
    flags = dict(encoder=encoder, height=32, width=32, dim=16, steps=2, train_samples=2, val_samples=1, **changes)
    for name in "dinosaur", "dinosaur_ablation":
        train.fit(model=name, **flags, device="cpu", out=tmp_path / name)
    assert_close(weights(tmp_path / "dinosaur"), weights(tmp_path / "dinosaur_ablation"), rtol=0, atol=0)


@pytest.mark.parametrize("vit, target", list(product(["frozen", "tuned", "new"], ["features", "pixels", "patches"])))
def test_what_each_reads_redraws_and_learns(encoder, vit, target):
    model, video = small(encoder, vit=vit, target=target).eval(), torch.rand(1, 1, 3, 32, 32)
    pretrained = model.encode(video)[0]
    if vit != "frozen":
        assert torch.allclose(model.learner.norm(model.learner(video[0])), pretrained) == (vit == "tuned")
        model.learner.norm.bias.data += 1  # as after some training
    read = []
    model.project.register_forward_hook(lambda _, inputs, output: read.append(inputs[0]))
    out = model({"video": video})
    assert torch.allclose(read[0], pretrained.flatten(1, 2)) == (vit == "frozen")
    if target == "pixels":
        colours, alpha = model.decoder(out["slots"][0], 8, 8)
        drawn, wanted = (colours * alpha.softmax(1)[:, :, None]).sum(1), video[0] * 2 - 1
    elif target == "patches":
        patches, _ = as_eq_2(model.decoder, out["slots"][0], model.decoder.positions(2, 2))
        drawn, wanted = F.fold(patches.mT, 32, kernel_size=16, stride=16), video[0] * 2 - 1
        assert_close(out["reconstruction"][0], drawn)
    else:
        drawn, _ = as_eq_2(model.decoder, out["slots"][0], model.decoder.positions(2, 2))
        wanted = pretrained.flatten(1, 2) + (vit == "tuned")
    assert_close(out["loss"], F.mse_loss(drawn, wanted))
    out["loss"].backward()
    assert all((p.grad is None) == name.startswith("frozen.") for name, p in model.named_parameters())


@pytest.mark.parametrize("optimizer, vit", list(product(["adam", "muon"], ["tuned", "new"])))
def test_the_encoder_has_adam_and_a_rate_of_its_own(encoder, optimizer, vit):
    model = small(encoder, vit=vit, optimizer=optimizer, lr=4e-4)
    found = train.make_optimizers(model)
    group = found[0].param_groups[1]
    assert group["lr"] == approx(4e-5 if vit == "tuned" else 4e-4)  # Appendix C.1
    assert set(group["params"]) == set(model.learner.parameters())
    everything = [p for one in found for each in one.param_groups for p in each["params"]]
    assert len(everything) == sum(p.requires_grad for p in model.parameters())


def test_a_tuned_encoder_collapses_and_a_frozen_one_cannot(encoder):
    def flat(vit):
        model = small(encoder, vit=vit, tuning=10.0, optimizer="adam", lr=1e-3)
        batches = iter([{"video": torch.rand(4, 1, 3, 2, 2).repeat_interleave(16, 3).repeat_interleave(16, 4)}] * 40)
        steps = train.descend(model, batches, train.make_optimizers(model), [1.0] * 40)
        first, *_, last = (out["losses"]["flat"].item() for (out,) in steps)
        return last / first

    assert flat("tuned") < 0.1 and flat("frozen") == 1


@pytest.mark.parametrize("flags", ["--model dinosaur_ablation --vit tuned --target pixels", "--backbone vit"])
def test_a_vit_that_learns_is_saved_and_resumes_exactly(run, encoder, flags):
    flags = [*flags.split(), *"--height 32 --width 32 --schedule exponential".split()]
    flags += ["--encoder", encoder] if "--vit" in flags else []
    whole, parts = run(*flags, name="whole"), run(*flags, "--steps", 1, name="parts")
    name = next(name for name in checkpoint.load(parts)["weights"] if name.endswith("patchify.weight"))
    assert not checkpoint.load(parts)["weights"][name].equal(checkpoint.load(whole)["weights"][name])
    run("--resume", parts, name="parts")
    assert_close(checkpoint.load(parts)["weights"], checkpoint.load(whole)["weights"], rtol=0, atol=0)
    assert predict.find(torch.randint(256, (40, 60, 3)).byte().numpy(), whole, device="cpu").explain().width > 60


def test_what_table_5_lacks_gets_one_line(run):
    assert "--model dinosaur" in fails(run, "--model", "dinosaur_ablation", "--decoder", "transformer")
