"""MoTok's equations against plain loops."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.testing import assert_close

import motok
from tests.helpers.models import SMALL_MOTOK, assert_frame_by_frame_equals_the_whole_clip, motok_batch, plain_motok


def motion_loss(masks, segments):
    return motok.matched_loss(motok.motion_cost(masks, segments), segments)


@pytest.mark.parametrize("count", [1, 3, 6])  # the last has more segments than slots
def test_eq_1_2_against_trying_every_matching(count):
    masks, segments = torch.randn(1, 4, 30).softmax(1), (torch.rand(1, count, 30) < 0.4).float()
    pairs = min(count, 4)
    best = min(
        sum(F.binary_cross_entropy(masks[0, k], segments[0, i]) for i, k in zip(chosen, slots, strict=True))
        for chosen in itertools.combinations(range(count), pairs)
        for slots in itertools.permutations(range(4), pairs)
    )
    padded = torch.cat([torch.zeros(1, 2, 30), segments], 1)  # absent segments take no slot
    assert motion_loss(masks, padded).item() == approx(best.item(), rel=1e-4)


def test_motion_loss_is_independent_of_batch_size():
    masks, segments = torch.randn(5, 4, 30).softmax(1), (torch.rand(5, 3, 30) < 0.05).float()
    each = [motion_loss(m[None], s[None]) for m, s in zip(masks, segments, strict=True)]
    assert_close(motion_loss(masks, segments), torch.stack(each).mean())


def test_a_step_solves_the_matching_once(monkeypatch):
    """Each call makes a GPU wait. --link and --every_read must not add any."""
    calls, match = [], motok.match
    monkeypatch.setattr(motok, "match", lambda *x, **named: calls.append(1) or match(*x, **named))
    config = replace(motok.preset("quick", "shapes"), height=16, width=24, link=True, every_read=True)
    motok.MoTok(config)(motok_batch())["loss"].backward()
    assert len(calls) == 1


def test_no_motion_gives_zero_loss_and_finite_gradients():
    model = motok.MoTok(SMALL_MOTOK)
    out = model(motok_batch() | {"motion": torch.zeros(2, 3, 16, 24, dtype=torch.int32)})
    out["loss"].backward()
    assert out["losses"]["motion"] == 0 and all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_attention_stays_finite_under_autocast(dtype):
    bias = torch.tensor([1e4, -1e4]).view(1, 2, 1).requires_grad_()
    with torch.autocast("cpu", dtype):
        slots, masks = motok.SlotAttention(8)(torch.randn(1, 2, 8), torch.randn(1, 4, 8), bias)
        loss = motion_loss(masks, torch.tensor([[[1.0, 1, 0, 0], [0, 0, 1, 1]]])) + slots.sum()
    loss.backward()
    assert set(masks.unique().tolist()) == {0, 1} and loss.isfinite() and bias.grad.isfinite().all()


def test_segments_are_averaged_masks():
    ids = torch.randint(4, (2, 8, 12))
    assert_close(
        motok.segments(ids, int(ids.max())), F.avg_pool2d(F.one_hot(ids).movedim(3, 1)[:, 1:].float(), 4).flatten(2)
    )


def test_conv_gru_by_its_formula():
    gru, x, memory = motok.ConvGRU(3, 2), torch.randn(1, 3, 4, 4), torch.randn(1, 2, 4, 4)
    gates = torch.sigmoid(gru.gates(torch.cat([x, memory], 1)))
    r, z = gates[:, :2], gates[:, 2:]
    assert_close(gru(x, memory), (1 - z) * memory + z * torch.tanh(gru.candidate(torch.cat([x, r * memory], 1))))


def test_slot_attention_against_a_loop():
    module, slots, x = motok.SlotAttention(8), torch.randn(3, 8), torch.randn(5, 8)
    new, masks = module(slots[None], x[None])
    keys, values = module.key_value(x).split(8, 1)
    scores = torch.stack([torch.stack([(q @ key / math.sqrt(8)).exp() for key in keys]) for q in module.query(slots)])
    shares = scores / scores.sum(0)
    assert_close(masks[0], shares)
    for k in range(3):
        slot = module.gru(sum(w * v for w, v in zip(shares[k], values, strict=True)) / shares[k].sum(), slots[k])
        assert_close(new[0, k], slot + module.mlp(slot))


@pytest.mark.parametrize("cnn", [False, True])
def test_eq_3_4(cnn):
    decoder, slots, masks = motok.LinearDecoder(8, 5, cnn), torch.randn(1, 3, 8), torch.randn(1, 3, 2, 4).softmax(1)
    painted = sum(slots[0, k, :, None, None] * masks[0, k] for k in range(3)) / masks[0].sum(0)
    assert_close(decoder(slots, masks), decoder.head(painted[None]))


def attend(module, queries, context):
    (wq, wk, wv), (bq, bk, bv) = module.in_proj_weight.chunk(3), module.in_proj_bias.chunk(3)
    parts = [
        (x @ w.T + b).split(module.head_dim, 1) for x, w, b in [(queries, wq, bq), (context, wk, bk), (context, wv, bv)]
    ]
    heads = [(q @ k.T / module.head_dim**0.5).softmax(1) @ v for q, k, v in zip(*parts, strict=True)]
    return module.out_proj(torch.cat(heads, 1))


def test_eq_5():
    decoder, slots = motok.TransformerDecoder(16, 5, 2, 3), torch.randn(4, 16)
    layer, x = decoder.layer, decoder.queries.table[0].flatten(1).T
    x = x + attend(layer.self_attn, layer.norm1(x), layer.norm1(x))
    x = x + attend(layer.multihead_attn, layer.norm2(x), slots)
    x = x + layer.linear2(layer.linear1(layer.norm3(x)).relu())
    assert_close(decoder(slots[None], torch.rand(1, 4, 2, 3))[0].flatten(1).T, decoder.head(x))


def test_algorithm_1():
    decoder, slots = motok.PerceiverDecoder(16, 5, 2, 3), torch.randn(4, 16)
    mix = decoder.mix
    s = slots + attend(mix.self_attn, mix.norm1(slots), mix.norm1(slots))
    s = s + mix.linear2(mix.linear1(mix.norm2(s)).relu())
    keys, values = decoder.key_value(s).split(16, 1)
    drawn = decoder(slots[None], torch.rand(1, 4, 2, 3))
    for y, x in itertools.product(range(2), range(3)):
        query = decoder.query(decoder.queries.table[0, :, y, x])
        assert_close(drawn[0, :, y, x], decoder.head((keys @ query / 4).softmax(0) @ values))


def test_eq_6_finds_the_nearest_token():
    quantizer, z = motok.Quantizer(9, 4), torch.randn(1, 4, 5, 6)
    z_q, ids = quantizer(z)
    nearest = torch.cdist(z[0].flatten(1).T, quantizer.codebook).argmin(1)
    assert torch.equal(ids.flatten(), nearest) and torch.equal(z_q[0].flatten(1).T, quantizer.codebook[nearest])


def test_the_straight_through_step_has_the_tokens_value_and_the_inputs_gradient():
    quantizer, z_e, pull = motok.Quantizer(9, 4), torch.randn(1, 4, 2, 2, requires_grad=True), torch.randn(1, 4, 2, 2)
    z_q, _ = quantizer(z_e)
    passed = quantizer.straight_through(z_e, z_q)
    passed.backward(pull)
    assert_close((passed, z_e.grad), (z_q, pull))


def test_eq_7_8_move_both_sides():
    a, b = torch.tensor([1.0], requires_grad=True), torch.tensor([4.0], requires_grad=True)
    loss = motok.pull_together(a, b)
    loss.backward()
    assert (loss.item(), a.grad.item(), b.grad.item()) == (18, -6, 6)


def test_eq_9_by_hand():
    quantizer = motok.Quantizer(2, 2)
    quantizer.codebook.data = torch.eye(2)
    assert quantizer.contrast().item() == approx((1 / (1 + math.e)) ** 2)


def test_eq_7_8_10_from_their_parts():
    model, x = (
        motok.MoTok(
            replace(
                SMALL_MOTOK,
                motion_weight=3.0,
                contrast_weight=0.5,
                commitment=0.25,
                redraw_weight=2.0,
                token_weight=0.5,
            )
        ),
        motok_batch(),
    )
    out, image = model(x), x["video"].flatten(0, 1) * 2 - 1
    z_e = model.vqvae.encoder(image)
    z_q = model.vqvae.quantizer.codebook[out["tokens"].flatten(0, 1)].movedim(3, 1)
    drawn = model.decoder(out["slots"].flatten(0, 1), out["masks"].flatten(0, 1))
    vqvae = (model.vqvae.decoder(z_q) - image).square().mean() + 1.25 * (z_e - z_q).square().mean()
    vq = vqvae + 2 * 1.5 * (drawn - z_q).square().mean()
    assert_close(out["loss"], 3 * out["losses"]["motion"] + vq + 0.5 * model.vqvae.quantizer.contrast())
    # Eq. 8 pulls the tokens towards what the slots draw.
    codebook = model.vqvae.quantizer.codebook
    pulls = [
        torch.autograd.grad(term, codebook) for term in (out["losses"]["redraw"], 0.5 * (drawn - z_q).square().mean())
    ]
    assert_close(*pulls)


def test_four_clusters_take_four_tokens_and_the_gradient_passes_the_rounding():
    vqvae = motok.VQVAE(3, 64, 16)
    images = torch.tensor([[1.0, -1, -1], [-1, 1, -1], [-1, -1, 1], [1, 1, 1]]).view(4, 3, 1, 1).expand(4, 3, 16, 16)
    F.mse_loss(vqvae(images)[2], images).backward()
    assert vqvae.encoder[0][0].weight.grad.any()
    optimizer = torch.optim.Adam(vqvae.parameters(), 2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        vqvae(images)[3].backward()
        optimizer.step()
    assert len(vqvae(images)[1][:, 2, 2].unique()) == 4


@pytest.mark.parametrize("space", motok.SPACES)
@pytest.mark.parametrize("decoder", ["linear", "cnn", "transformer", "perceiver"])
def test_every_parameter_gets_a_gradient(decoder, space):
    model = motok.MoTok(replace(SMALL_MOTOK, decoder=decoder, space=space))
    out = model(motok_batch())
    out["loss"].backward()
    assert out["masks"].shape == (2, 3, 4, 4, 6) and out["reconstruction"].shape[3:] == (16, 24)
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


def test_quick_draws_pixels_with_the_vqvaes_layers_and_paper_with_its_own():
    def shapes(module):
        return [weight.shape for weight in module.parameters()]

    quick = motok.preset("quick", "toy")
    pixels = motok.MoTok(quick, space="rgb")
    assert shapes(pixels.pixel_decoder) == shapes(motok.MoTok(quick).vqvae.decoder)
    assert "pixel_decoder." in pixels.slow_parts
    layers = motok.MoTok(motok.preset("paper", "movi_e"), space="rgb").pixel_decoder[::2]  # Appendix D.1
    assert [(x.kernel_size[0], x.stride[0]) for x in layers] == [(5, 2), (5, 1), (5, 1), (5, 2), (5, 1), (3, 1)]


def test_quick_standardises_the_depth_of_each_frame_and_paper_does_not():
    logs = torch.tensor([[1.0, 3.0], [7.0, 6.0]]).view(1, 2, 1, 1, 2)  # two frames of two pixels
    for preset, expected in {"quick": [-1, 1, 1, -1], "paper": [1, 3, 7, 6]}.items():
        model = motok.MoTok(motok.preset(preset, "toy"), space="depth")
        assert model.target({"depth": logs.expm1()}).flatten().tolist() == approx(expected, abs=1e-3)


def test_a_map_that_is_all_negative_still_learns_from_pixels():
    decoded = (0.1 * torch.randn(2, 8, 4, 4) - 1).requires_grad_()
    motok.MoTok(motok.preset("quick", "toy"), space="rgb").pixel_decoder(decoded).square().mean().backward()
    assert decoded.grad.abs().min() > 0


def test_quick_has_the_papers_weights_in_eq_8_and_one_recipe_for_movi_and_scenes():
    quick = motok.preset("quick", "movi_e")
    assert (quick.redraw_weight, quick.token_weight) == (1, 1) and quick == motok.preset("quick", "scenes")


def test_frame_by_frame_equals_the_whole_clip():
    model = motok.MoTok(replace(SMALL_MOTOK, space="flow")).eval()
    assert_frame_by_frame_equals_the_whole_clip(model)


def test_paper_presets_are_appendix_d():
    """Every setting. Those that the paper leaves open are as in the authors' code, and our aids are off."""
    movi = dict(slots=24, dim=64, backbone="resnet", channels=64, blocks=2, memory=128, decoder="perceiver", space="vq")
    movi |= dict(tokens=64, token_dim=64, motion="flow", motion_weight=1, contrast_weight=0.05, redraw_weight=1)
    movi |= dict(token_weight=1, commitment=1, height=128, width=128, frames=6, flip=False, steps=76_000, batch_size=64)
    movi |= dict(optimizer="adam", lr=5e-4, warmup=3000, schedule="exponential", half_life=50_000, clip=1)
    movi |= dict(first_reads=2, every_read=False, warm_memory=0, frame_gap=1, link=False, dice=0)
    movi |= dict(head_start=False, pixel_decoder="paper", slow_lr=1, weight_decay=0)
    driving = movi | dict(slots=45, tokens=128, frames=5, batch_size=8, clip=0.05, motion="files")
    assert vars(motok.preset("paper", "movi_e")) == movi
    assert vars(motok.preset("paper", "movi_c")) == movi | dict(slots=11)
    assert vars(motok.preset("paper", "tri_pd")) == driving | dict(height=480, width=968, steps=58_000)
    assert vars(motok.preset("paper", "kitti")) == driving | dict(height=368, width=1248, steps=19_000)
    convolutions = [m for m in motok.MoTok(**movi).resnet.modules() if isinstance(m, torch.nn.Conv2d)]
    assert [m.out_channels for m in convolutions if m.kernel_size != (1, 1)] == [64] * 9 + [128] * 8


def test_the_strided_shortcut_survives_a_backward_pass_with_few_channels():
    block = motok.Residual(4, 4, stride=2).to(memory_format=torch.channels_last)
    x = motok.for_convolutions(torch.randn(16, 4, 32, 32)).requires_grad_()
    for _ in range(20):  # damage to the heap takes a few rounds to show
        block(x).sum().backward()
    shortcut = block.skip[1](torch.nn.functional.conv2d(x, block.skip[0].weight, stride=2))
    torch.testing.assert_close(block(x), (shortcut + block.body(x)).relu())


def test_commitment_weighs_the_encoders_side_only():
    a, b = torch.tensor([1.0], requires_grad=True), torch.tensor([4.0], requires_grad=True)
    motok.pull_together(a, b, 0.5).backward()
    assert (a.grad.item(), b.grad.item()) == (-3, 6)
    vqvae, image = motok.VQVAE(3, 8, 8, commitment=0), torch.rand(2, 3, 8, 8)
    *_, redrawn, loss = vqvae(image)
    (loss - F.mse_loss(redrawn, image)).backward()
    assert vqvae.encoder[-1].weight.grad.abs().max() < 1e-6 < vqvae.quantizer.codebook.grad.abs().max()


def test_a_warm_memory_is_that_of_a_clip_whose_first_frame_stood_still():
    video = motok_batch()["video"]
    warm = plain_motok(warm_memory=2).eval().track(video)["features"]
    assert_close(warm, plain_motok().eval().track(video[:, [0, 0, 0, 1, 2]])["features"][:, 2:])


def test_a_warm_memory_still_learns_in_half_precision():
    """Autocast keeps its copies of the weights, and one that was made under no_grad has no gradient."""
    model = plain_motok(warm_memory=1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(motok_batch())["loss"]
    loss.backward()
    assert model.conv_gru.gates.weight.grad.any()


def test_motoks_vit_sees_the_whole_frame_and_knows_its_places():
    vit, frame = (
        motok.MoTok(replace(motok.preset("quick", "shapes"), backbone="vit")).resnet,
        torch.zeros(1, 3, 128, 64),
    )
    before = vit(frame)
    frame[..., :4, :4] = 1
    assert before.shape == (1, 32, 32, 16) and not torch.allclose(before[..., 0, 0], before[..., -1, -1])
    assert not vit(frame)[..., -1, -1].equal(before[..., -1, -1])  # further than any of the ResNet's kernels reach
