"""SAVi's equations against plain loops."""

from itertools import product

import torch
import torch.nn.functional as F
from scipy import ndimage
from torch.testing import assert_close

import predict
from baselines import savi
from tests.helpers.commands import fails, scores
from tests.helpers.models import quick_rival, random_clip
from tests.helpers.pictures import picture


def outputs_of(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(output))
    return seen


def test_savis_loss_against_a_loop():
    model, batch = quick_rival(savi, space="flow_depth", slots=3, cell=2, guide=False), random_clip(1)
    batch["flow"] = batch["flow"] * 3 - 1.5  # a fiftieth of the diagonal is 0.9 pixels, so some is too fast
    painted = outputs_of(model.decoder.paint)
    out, total = model(batch), 0
    for y, x in product(range(16), repeat=2):
        target = 0
        for row, column in product((2 * y, 2 * y + 1), (2 * x, 2 * x + 1)):
            flow, depth = batch["flow"][0, 0, :, row, column], batch["depth"][0, 0, :, row, column]
            target += torch.cat([flow / max(flow.norm(), 32 * 2**0.5 / 50), (1 + depth).log()]) / 4
        colours, alphas = painted[0][:, :3, y, x], painted[0][:, 3, y, x].exp()
        assert_close(out["masks"][0, 0, :, y, x], alphas / alphas.sum())
        total += (alphas @ colours / alphas.sum() - target).square().mean() / 256
    assert_close(out["loss"], total)


def test_guided_slots_paint_where_they_attend_and_answer_for_their_own_errors():
    model, batch, read = quick_rival(savi, slots=3), random_clip(1), []
    attend, painted = model.corrector.forward, outputs_of(model.decoder.paint)
    model.corrector.forward = lambda *inputs: read.append(attend(*inputs)) or read[-1]
    out, target = model(batch), F.avg_pool2d(savi.as_target("flow", batch["flow"])[0], 4)
    wishes = painted[0][:, 2].exp() * read[-1][1].view(3, 8, 8)
    assert_close(out["masks"][0, 0], wishes / wishes.sum(0), atol=1e-4, rtol=0)
    errors = [(out["masks"][0, 0, k] * (painted[0][k, :2] - target).square()).mean() for k in range(3)]
    assert_close(out["loss"], sum(errors))


def test_each_slot_measures_the_speed_of_what_it_holds():
    y, x = torch.meshgrid(torch.arange(32.0), torch.arange(64.0), indexing="ij")

    def spots(*centres):
        return sum((-((y - cy) ** 2 + (x - cx) ** 2) / 50).exp() for cy, cx in centres).expand(1, 3, -1, -1)

    left = (torch.arange(16) < 8).repeat(8).float()
    before, after = spots((16, 16), (16, 48)), spots((17, 16), (16, 47.5))
    slots = savi.with_flow(torch.ones(1, 2, 3), torch.stack([left, 1 - left])[None], before, after)[0]
    pixels = 2 * (slots[:, :2] / 4).atanh() / 1.5
    assert_close(pixels, torch.tensor([[1, 0], [0, -0.5]]), atol=0.1, rtol=0)
    assert slots[:, 2].tolist() == [1, 1]


def test_true_boxes_against_scipy():
    ids = torch.zeros(1, 20, 40).long()
    ids[0, 2:9, 30:], ids[0, 0, 3], ids[0, 15, 7], ids[0, 19] = 1, 3, 3, 255
    expected = torch.zeros(5, 4)
    for i, box in enumerate(ndimage.find_objects(ids[0].numpy(), max_label=4), 1):
        if box:
            expected[i] = torch.tensor([box[0].start / 20, box[1].start / 40, box[0].stop / 20, box[1].stop / 40])
    assert_close(savi.true_boxes(ids, 5)[0], expected)


def test_boxes_take_the_first_frames_labels_and_say_so(run, capsys, tmp_path):
    model, batch = quick_rival(savi, boxes=True).eval(), random_clip(2)
    truth = torch.zeros(1, 2, 32, 32).long()
    masks = model(batch | {"truth": truth})["masks"]
    for t, same in (1, True), (0, False):
        truth[0, t, 3:9, 3:9] = 1
        assert model(batch | {"truth": truth})["masks"].equal(masks) == same
    assert "truth" not in quick_rival(savi).needs

    out = run("--model", "savi", "--boxes")
    assert "uses labels" in capsys.readouterr().out and "uses_labels" in scores(out)["protocol"]
    picture(tmp_path / "a.png")
    assert "--boxes" in fails(
        predict.main, [str(x) for x in (out, tmp_path / "a.png", "--out", tmp_path / "found", "--device", "cpu")]
    )
    picture(tmp_path / "photos/b.png")
    unlabelled = ["--data", "folder", "--data_dir", tmp_path / "photos", "--space", "rgb", "--out", tmp_path / "b"]
    assert "--boxes" in fails(run, "--model", "savi", "--boxes", *unlabelled)
