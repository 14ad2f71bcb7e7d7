"""A paper's name means the code that is read: its class, its presets, and every one of its methods."""

import copy
import inspect

import pytest
import torch
from torch.utils._pytree import tree_map

import dinosaur
import motok
import train
from nanoslots import checkpoint, prepare


@pytest.mark.parametrize("name, paper", [("motok", motok.MoTok), ("dinosaur", dinosaur.Dinosaur)])
def test_a_papers_name_builds_its_class_under_every_preset(name, paper):
    module = train.MODELS[name]
    assert module.Model is paper
    for kind in prepare.DATASETS:
        assert {type(module.preset(preset, kind)) for preset in ("quick", "gpu", "paper")} == {module.Config}


@pytest.mark.parametrize("module", [motok, dinosaur])
def test_the_paper_preset_has_none_of_our_aids(module):
    lines = inspect.getsource(module.Config).partition("# Ours")[2].partition("def ")[0].splitlines()[1:]
    aids = [line.split(":")[0].strip() for line in lines if line.strip()]
    for kind in prepare.DATASETS:
        for aid in aids:
            assert getattr(module.preset("paper", kind), aid) == getattr(module.Config(), aid)
            assert getattr(module.preset("quick", kind), aid) != getattr(module.Config(), aid)
    assert aids


@pytest.mark.parametrize("kind", ["toy", "shapes", "scenes", "movi_e"])
@pytest.mark.parametrize("preset", ["quick", "gpu"])
def test_on_video_motok_trains_its_memory_and_moves_its_tokens(kind, preset):
    model = motok.MoTok(motok.preset(preset, kind), height=16, width=16)
    shape = 2, model.config.frames
    out = model({"video": torch.rand(*shape, 3, 16, 16), "motion": torch.randint(3, (*shape, 16, 16))})
    (pull,) = torch.autograd.grad(out["losses"]["redraw"], model.vqvae.quantizer.codebook, retain_graph=True)
    (memory,) = torch.autograd.grad(out["losses"]["motion"], model.conv_gru.candidate.weight)
    assert pull.any() and memory[:, -model.config.memory :].any()


def methods(module):
    for kind in dict.fromkeys(filter(inspect.isclass, vars(module).values())):
        if issubclass(kind, torch.nn.Module) and kind.__module__ == module.__name__:
            for name in vars(kind):
                if inspect.isfunction(getattr(kind, name)) and not name.startswith("__annotate"):
                    yield pytest.param(module, kind, name, id=f"{module.__name__}.{kind.__name__}.{name}")


def edit_weights(module):
    for weight in module.parameters():
        weight.data = edited(weight.data)
    for layer in module.modules():  # pretrained weights replace the first ones, but not this
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = 10.0


def edited(x):
    """A little different, whatever it is. What lay in 0..1 still does."""
    if isinstance(x, torch.nn.Module):
        x = copy.deepcopy(x)
        edit_weights(x)
    elif isinstance(x, float):
        x = 0.8 * x
    elif torch.is_tensor(x) and x.is_floating_point():
        x = 0.8 * x + 0.2 * x.cos()
    return x


OTHER_FLAGS = {  # for the classes that `quick` does not use
    motok.ViT: dict(backbone="vit"),
    motok.LinearDecoder: dict(decoder="linear"),
    motok.TransformerDecoder: dict(decoder="transformer"),
    dinosaur.DecoderBlock: dict(preset="paper", layers=1),
    dinosaur.PatchTransformer: dict(preset="paper", layers=1),
}
UNEDITED = {}


@pytest.mark.parametrize("module, kind, name", [*methods(motok), *methods(dinosaur)])
def test_an_edit_to_any_method_of_a_paper_shows_in_the_next_run(module, kind, name, encoder, monkeypatch, tmp_path):
    """Both runs share a cache, so stale features would hide an edit to the ViT."""
    flags = dict(model=module.__name__, steps=1, warmup=0, batch_size=2, train_samples=2, val_samples=1, device="cpu")
    flags |= dict(height=32, width=32, dim=16, **OTHER_FLAGS.get(kind, {}))
    if module is dinosaur:
        flags |= dict(encoder=encoder, frames=1)

    def outcome(folder):
        found = train.fit(**flags, out=tmp_path / folder)
        saved = checkpoint.load(tmp_path / folder)
        return found.get("drawing"), saved["encoder"], [x.tolist() for x in saved["weights"].values()]

    if str(flags) not in UNEDITED:
        UNEDITED[str(flags)] = outcome("before")
        assert outcome("again") == UNEDITED[str(flags)]
    method = getattr(kind, name)

    def planted(*arguments, **keywords):
        result = method(*arguments, **keywords)
        if result is None:  # such a method sets weights
            edit_weights(arguments[0])
        return tree_map(edited, result)

    is_static = isinstance(vars(kind)[name], staticmethod)
    monkeypatch.setattr(kind, name, staticmethod(planted) if is_static else planted)
    assert outcome("after") != UNEDITED[str(flags)]


def facts(config, names):
    return [getattr(config, name) for name in names.split()]


def test_slot_attentions_paper_preset_is_its_table():
    c = train.MODELS["slot_attention"].preset("paper", "coco")  # DINOSAUR, Table 15
    row = facts(c, "lr warmup schedule steps batch_size clip dim iterations height optimizer")
    assert row == [2e-4, 2500, "cosine", 500_000, 64, 1, 256, 3, 128, "adam"]
