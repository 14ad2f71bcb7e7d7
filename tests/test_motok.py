import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch.testing import assert_close

import motok
from additions import motok_plus

SMALL = replace(motok_plus.preset("quick", "toy"), height=16, width=24, slots=4, head_start=False)


def batch(B=2, T=3, H=16, W=24):
    floats = {name: torch.rand(B, T, n, H, W) for name, n in motok.CHANNELS.items()}
    return floats | {"motion": torch.randint(3, (B, T, H, W))}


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
    assert motok_plus.motion_loss(masks, padded).item() == approx(best.item(), rel=1e-4)


def test_dice_by_hand():
    masks, segments = torch.full((1, 2, 4), 0.5), torch.tensor([[[1.0, 1, 0, 0]]])
    assert motok_plus.motion_loss(masks, segments, dice=2).item() == approx(math.log(2) + 2 * (1 - 2 / 5))


def test_motion_loss_is_independent_of_batch_size():
    masks, segments = torch.randn(5, 4, 30).softmax(1), (torch.rand(5, 3, 30) < 0.05).float()
    each = [motok_plus.motion_loss(m[None], s[None]) for m, s in zip(masks, segments, strict=True)]
    assert_close(motok_plus.motion_loss(masks, segments), torch.stack(each).mean())


def test_no_motion_gives_zero_loss_and_finite_gradients():
    model = motok_plus.Model(SMALL)
    out = model(batch() | {"motion": torch.zeros(2, 3, 16, 24, dtype=torch.int32)})
    out["loss"].backward()
    assert out["losses"]["motion"] == 0 and all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_extreme_attention_stays_finite_under_autocast(dtype):
    bias = torch.tensor([1e4, -1e4]).view(1, 2, 1).requires_grad_()
    with torch.autocast("cpu", dtype):
        slots, masks = motok_plus.biased_read(motok.SlotAttention(8), torch.randn(1, 2, 8), torch.randn(1, 4, 8), bias)
        loss = motok_plus.motion_loss(masks, torch.tensor([[[1.0, 1, 0, 0], [0, 0, 1, 1]]])) + slots.sum()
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


def test_centroids_seed_one_slot_in_each_cluster():
    labels = torch.tensor([0] * 20 + [1, 1, 2, 2, 3])
    features = (torch.randn(4, 8) * 5)[labels] + torch.randn(25, 8) * 0.01
    x, pull = motok_plus.Centroids(8)(features[None], torch.zeros(25, 2), None, 4)
    owners = pull[0].argmax(0)
    assert torch.equal(owners[:, None] == owners, labels[:, None] == labels)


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


def test_the_cluster_loss_against_a_loop():
    x, moving = torch.randn(1, 6, 16) / 4, torch.tensor([[[1.0, 1, 0, 0, 0, 0], [0] * 6, [0, 0, 0, 1, 1, 1]]])
    foreground, expected = torch.rand(1, 1, 6), 0
    for mask in moving[0, ::2]:
        near = foreground[0, 0] * (-(x[0] - x[0, mask > 0].mean(0)).square().sum(1) / 2).exp()
        expected += 1 - 2 * near @ mask / (near @ near + mask @ mask)
    assert_close(motok_plus.Centroids(8).loss(x, moving, foreground), expected, atol=1e-3, rtol=0)


def test_the_background_is_found_though_nine_in_ten_objects_never_move():
    background, is_object = motok_plus.Background(2), torch.arange(400) < 100
    features, moving = F.one_hot(is_object.long())[None].float(), (torch.arange(400) < 10).float()[None, None]
    optimizer = torch.optim.Adam(background.parameters(), 0.1)
    for _ in range(250):
        optimizer.zero_grad()
        background.loss(features, moving).backward()
        optimizer.step()
    assert torch.equal(background.eval()(features)[0, 0] > 0.5, is_object)


def test_tidy_frees_a_twin_and_starts_a_slot_on_a_new_object():
    x = torch.tensor([0.0] * 5 + [5, 5, 5, 5.5] + [12, 12])[None, :, None].expand(-1, -1, 16) / 4
    centres, foreground = x[:, [0, 5, 8]], (x[:, None, :, 0] > 0).float()
    without_new = motok_plus.Centroids(8).tidy(x[:, :9], centres, foreground[..., :9])
    assert without_new[0, 2, 0] == motok_plus.FAR and without_new[0, 1, 0] == approx(1.27, abs=0.03)
    assert motok_plus.Centroids(8).tidy(x, without_new, foreground)[0, 2, 0] == 3


def test_compile_breaks_the_graph_only_at_the_matching():
    model = motok_plus.Model(replace(motok_plus.preset("quick", "movi_e"), height=16, width=24, slots=3, context=1))
    breaks = torch._dynamo.explain(model)(batch(B=2, T=1)).break_reasons
    assert breaks and all("disable" in why.reason and "match" in why.reason for why in breaks)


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
        motok_plus.Model(
            replace(SMALL, motion_weight=3.0, contrast_weight=0.5, commitment=0.25, redraw_weight=2.0, token_weight=0.5)
        ),
        batch(),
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
    model = motok_plus.Model(replace(SMALL, decoder=decoder, space=space, centroids=space == "vq"))
    out = model(batch())
    out["loss"].backward()
    assert out["masks"].shape == (2, 3, 4, 4, 6) and out["reconstruction"].shape[3:] == (16, 24)
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()] == []


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("centroids", [False, True])
@torch.no_grad()
def test_frame_by_frame_equals_the_whole_clip(centroids, background):
    model = motok_plus.Model(replace(SMALL, space="flow", centroids=centroids, background=background)).eval()
    video = batch(T=5)["video"]
    whole, state = model({"video": video})["masks"], None
    for t in range(5):
        out = model({"video": video[:, t : t + 1]}, state)
        state = out["state"]
        assert_close(out["masks"][:, 0], whole[:, t])
    assert_close(whole.sum(2), torch.ones(2, 5, 4, 6))


def test_paper_presets_are_appendix_d():
    movi, pd, kitti = (motok_plus.preset("paper", data) for data in ("movi_e", "tri_pd", "kitti"))
    facts = [(c.slots, c.tokens, c.frames, c.batch_size, c.clip, c.height, c.width) for c in (movi, pd, kitti)]
    assert facts == [(24, 64, 6, 64, 1, 128, 128), (45, 128, 5, 8, 0.05, 480, 968), (45, 128, 5, 8, 0.05, 368, 1248)]
    assert not any(c.centroids or c.dice or c.flip or c.optimizer != "adam" for c in (movi, pd, kitti))
    convolutions = [m for m in motok_plus.Model(movi).resnet.modules() if isinstance(m, torch.nn.Conv2d)]
    assert [m.out_channels for m in convolutions if m.kernel_size != (1, 1)] == [64] * 9 + [128] * 8


def test_the_strided_shortcut_survives_a_backward_pass_with_few_channels():
    block = motok.Residual(4, 4, stride=2).to(memory_format=torch.channels_last)
    x = motok.for_convolutions(torch.randn(16, 4, 32, 32)).requires_grad_()
    for _ in range(20):  # damage to the heap takes a few rounds to show
        block(x).sum().backward()
    shortcut = block.skip[1](torch.nn.functional.conv2d(x, block.skip[0].weight, stride=2))
    torch.testing.assert_close(block(x), (shortcut + block.body(x)).relu())


def test_no_gradient_flows_from_the_centres_back_through_the_masks():
    model = motok_plus.Model(SMALL)
    state = {"features": torch.randn(1, 24, SMALL.dim), "frame": torch.rand(1, 3, 16, 24)}
    _, masks, centres = model.read(torch.randn(1, 4, SMALL.dim), state).values()
    centres.sum().backward()
    assert masks.requires_grad and all(p.grad is None for p in model.slot_attention.parameters())
    assert any(p.grad is not None for p in model.centroids.parameters())


@pytest.mark.parametrize("decoder, space", [("perceiver", "vq"), ("cnn", "flow_depth"), ("transformer", "vq_flow")])
def test_with_no_addition_the_model_is_the_papers_to_the_last_bit(decoder, space):
    sizes = dict(slots=4, channels=8, memory=8, dim=16, token_dim=8, height=16, width=24, decoder=decoder, space=space)
    x, found = batch(), []
    for make in (
        lambda: motok.MoTok(**sizes),
        lambda: motok_plus.Model(motok_plus.Config(**sizes)),
    ):
        torch.manual_seed(0)
        out = (model := make())(x)
        out["loss"].backward()
        del out["state"]
        found.append((out, {name: p.grad for name, p in model.named_parameters()}))
    outputs, (papers, ours) = zip(*found, strict=True)
    assert_close(*outputs, rtol=0, atol=0)
    assert papers.keys() == ours.keys()
    for name, gradient in papers.items():  # Model slices its masks, so on some CPUs the backward pass rounds otherwise
        assert (ours[name] - gradient).norm() <= 1e-5 * gradient.norm() + 1e-8, name


def test_old_optimisers_find_the_weights_in_their_order():
    names = [
        name.split(".")[0] for name, _ in motok_plus.Model(motok_plus.preset("quick", "movi_e")).named_parameters()
    ]
    order = (
        "first_slots resnet conv_gru project position mlp slot_attention predictor centroids decoder vqvae background"
    )
    assert list(dict.fromkeys(names)) == order.split()


def test_a_slot_is_told_the_colour_and_place_of_what_it_holds():
    frame, masks, slots = torch.zeros(1, 3, 8, 12), torch.zeros(1, 2, 6), torch.randn(1, 2, 8)
    frame[0, 0, :4, 8:], masks[0, 0, 2], masks[0, 1, 3:] = 1, 0.5, 1  # red at the top right; the black bottom row
    told = motok_plus.with_colour(slots, masks, frame)
    assert_close(told[0, :, :5], 8 * torch.tensor([[1.0, -1, -1, -1, 1], [-1, -1, -1, 1, 0]]))
    assert torch.equal(told[..., 5:], slots[..., 5:])


def test_commitment_weighs_the_encoders_side_only():
    a, b = torch.tensor([1.0], requires_grad=True), torch.tensor([4.0], requires_grad=True)
    motok.pull_together(a, b, 0.5).backward()
    assert (a.grad.item(), b.grad.item()) == (-3, 6)
    vqvae, image = motok.VQVAE(3, 8, 8, commitment=0), torch.rand(2, 3, 8, 8)
    *_, redrawn, loss = vqvae(image)
    (loss - F.mse_loss(redrawn, image)).backward()
    assert vqvae.encoder[-1].weight.grad.abs().max() < 1e-6 < vqvae.quantizer.codebook.grad.abs().max()


def test_a_linked_segment_stays_with_the_slot_that_was_there():
    masks, segment = torch.tensor([[[0.6, 0.0], [0.4, 0.0], [0.0, 1.0]]]), torch.tensor([[[1.0, 0]]])
    before = torch.tensor([[[0.0, 0], [1, 0], [0, 1]]]).repeat_interleave(50, 2)
    masks, segment = masks.repeat_interleave(50, 2), segment.repeat_interleave(50, 2)
    losses = [motok_plus.motion_loss(masks, segment, 0, past).item() for past in (None, before)]
    assert losses == approx([-math.log(0.6) / 2, -math.log(0.4) / 2], abs=1e-4)


def test_link_looks_one_frame_back(monkeypatch):
    calls, real = [], motok_plus.motion_loss
    monkeypatch.setattr(motok_plus, "motion_loss", lambda *x: calls.append(x) or real(*x))
    masks = motok_plus.Model(replace(SMALL, link=True))(batch())["masks"].flatten(3)
    assert torch.equal(calls[0][3].view_as(masks), masks[:, [0, 0, 1]])


def test_the_guided_decoder_asks_the_slot_that_attended_and_teaches_no_mask():
    decoder, slots = motok_plus.GuidedDecoder(16, 5, 2, 3), torch.randn(1, 3, 16)
    owners = torch.tensor([[0, 1, 2], [2, 2, 0]])
    masks = F.one_hot(owners).movedim(2, 0)[None].float().requires_grad_()
    drawn = decoder(slots, masks)
    values = decoder.key_value(decoder.mix(slots))[0, :, 16:]
    shades = 1 + decoder.shade(decoder.queries.table[0].movedim(0, 2))
    assert_close(drawn[0].movedim(0, 2), decoder.head(values[owners] * shades), atol=1e-4, rtol=0)
    drawn.sum().backward()
    assert masks.grad is None


@pytest.mark.parametrize("space", ["vq", "rgb", "flow", "depth"])
@torch.no_grad()
def test_draw_goes_through_the_slots_alone_and_takes_any_number(space):
    model = motok_plus.Model(replace(SMALL, space=space, guide=False)).eval()
    slots, masks = torch.randn(2, 3, SMALL.dim), torch.rand(2, 3, 4, 6)
    drawn = model.draw(slots, masks)
    assert drawn.shape == (2, 3, 16, 24) and 0 <= drawn.min() <= drawn.max() <= 1
    assert torch.equal(drawn, model.draw(slots, masks.flip(3)))
    assert not torch.equal(drawn, model.draw(slots[:, 1:], masks[:, 1:]))


@pytest.mark.parametrize("forget", [False, True])
@torch.no_grad()
def test_the_memory_carries_the_past_unless_it_is_cleared(forget):
    model, video, features = motok_plus.Model(replace(SMALL, forget=forget)).eval(), batch(B=1, T=3)["video"], []
    for frames in ([0, 2], [1, 2]):  # one frame, after two pasts
        features.append(model.track(video[:, frames])["features"][:, 1])
    assert torch.equal(*features) == forget


def test_shading_is_the_covariance_of_colour_and_place():
    frame, masks, slots = torch.rand(1, 3, 8, 12), torch.rand(1, 1, 6), torch.randn(1, 1, 24)
    told = motok_plus.with_shading(slots, masks, frame)[0, 0]
    colours, grid = F.avg_pool2d(frame * 2 - 1, 4)[0].flatten(1), motok.coordinates(2, 3).T
    covariance = torch.cov(torch.cat([colours, grid]), correction=0, aweights=masks[0, 0])
    assert_close(told[5:20].view(3, 5)[:, :2], 40 * covariance[:3, 3:])
    assert torch.equal(told[:5], motok_plus.with_colour(slots, masks, frame)[0, 0, :5])


def test_the_head_start_reaches_the_vqvae_and_the_perceiver_only():
    models = []
    for on in (False, True):
        torch.manual_seed(0)
        models.append(motok_plus.Model(replace(SMALL, guide=False, head_start=on)).state_dict())
    changed = [name.split(".")[0] for name, x in models[0].items() if not torch.equal(x, models[1][name])]
    assert changed == ["decoder", *["vqvae"] * 4]


@pytest.mark.parametrize("guide", [False, True])
def test_slots_and_added_losses_get_their_own_frame(guide):
    model = motok_plus.Model(
        replace(
            SMALL,
            guide=guide,
            background=True,
            cluster_weight=1.0,
        )
    ).eval()
    out = model(x := batch())
    slots, masks = out["slots"], out["masks"]
    assert_close(slots[:, 2], motok_plus.with_colour(slots[:, 2], masks[:, 2].flatten(2), x["video"][:, 2]))
    each = [model.background.loss(out["features"][:, t], motok.segments(x["motion"][:, t], 9)) for t in range(3)]
    assert_close(out["losses"]["background"], sum(each) / 3)
    if model.centroids is not None:
        grid, moving = motok.coordinates(*masks.shape[3:]), motok.segments(x["motion"].flatten(0, 1), 9)
        embedded = model.centroids.embedding(out["features"].flatten(0, 1), grid)
        assert_close(
            out["losses"]["clusters"], model.centroids.loss(embedded, moving, 1 - masks.flatten(0, 1)[:, :1].flatten(2))
        )


def plain(**settings):
    torch.manual_seed(0)
    return motok.MoTok(slots=4, channels=8, blocks=1, memory=8, dim=16, token_dim=8, height=16, width=24, **settings)


def test_the_early_loss_is_the_mean_loss_of_models_that_read_less_often():
    clips = batch()
    first = {name: x[:, :1] for name, x in clips.items()}
    early = plain(first_reads=3, every_read=True, dice=0.3).eval()(clips)["losses"]["early"]
    fewer = [plain(first_reads=n, dice=0.3).eval()(first)["losses"]["motion"] for n in (1, 2)]
    assert_close(early, sum(fewer) / 2)
    assert "early" not in plain(first_reads=3)(clips)["losses"]


def test_a_warm_memory_is_that_of_a_clip_whose_first_frame_stood_still():
    video = batch()["video"]
    warm = plain(warm_memory=2).eval().track(video)["features"]
    assert_close(warm, plain().eval().track(video[:, [0, 0, 0, 1, 2]])["features"][:, 2:])


def test_a_warm_memory_still_learns_in_half_precision():
    """Autocast keeps its copies of the weights, and one that was made under no_grad has no gradient."""
    model = plain(warm_memory=1)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(batch())["loss"]
    loss.backward()
    assert model.conv_gru.gates.weight.grad.any()
