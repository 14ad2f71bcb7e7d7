"""The notebook's checks of its exercises."""

import json
import subprocess
import sys

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn.functional import mse_loss

from nanoslots.lab import checks
from tests.helpers.project import ROOT


def edited_solution(name, old, new):
    """A lab's own solution, with one mistake planted in its text."""

    def answer(*arguments):
        text = "\n".join(code_of("dinosaur" if name in ("slot_round", "Decoder") else "tutorial")[0])
        assert old in text
        names = {"torch": torch, "nn": nn}
        exec(text.replace(old, new), names)
        return names[name](*arguments)

    return answer


PLANTED = [
    ("slot_round", "logits.softmax(dim=1)", "logits.softmax(dim=2)", "runs over positions"),
    ("slot_round", " / D**0.5", "", "square root"),
    ("slot_round", "layer.query(slots)", "slots", "layer.query"),
    ("slot_round", "weights @ values", "masks @ values", "Make it a mean"),
    ("slot_round", "gru(read_rows, slot_rows)", "gru(slot_rows, read_rows)", "swapped"),
    ("slot_round", "layer.gru(read_rows, slot_rows)", "read_rows", "GRU is missing"),
    ("slot_round", "slots + layer.mlp(slots)", "slots", "MLP is missing"),
    ("slot_round", "slots + layer.mlp(slots)", "layer.mlp(slots)", "not replace"),
    ("slot_round", " + 1e-8", "", "0 by 0"),
    ("seg_loss", "-(inside + outside)", "(inside + outside)", "sign"),
    ("seg_loss", "-(inside + outside)", "-inside", "second term"),
    ("seg_loss", "outside) / N", "outside)", "not the sum"),
    ("quantize", "argmin", "argmax", "farthest"),
    ("quantize", "torch.cdist(z_e, codebook)", "-z_e @ codebook.T", "long tokens"),
    ("quantize", "codebook[ids]", "codebook[ids].detach()", "tokens cannot learn"),
    ("Decoder", "nn.Parameter(torch.randn(N, D))", "torch.randn(N, D)", "nn.Parameter"),
    ("Decoder", "torch.randn(N, D)", "torch.zeros(N, D)", "same position code"),
    ("Decoder", "nn.ReLU()", "nn.Identity()", "is linear"),
    ("Decoder", "64, E + 1", "64, E", "E + 1"),
]
MISTAKES = [
    *((getattr(checks, name.lower()), edited_solution(name, old, new), hint) for name, old, new, hint in PLANTED),
    (checks.eq_8, lambda f, z, w: mse_loss(f, z.detach()), "middle term"),
    (checks.eq_8, lambda f, z, w: mse_loss(f.detach(), z), "slots learn nothing"),
    (checks.eq_8, lambda f, z, w: (1 + w) * mse_loss(f, z), "both terms"),
    (checks.eq_8, lambda f, z, w: mse_loss(f, z), "must multiply"),
    (checks.eq_8, lambda f, z, w: w * mse_loss(f, z.detach()) + mse_loss(f.detach(), z), "wrong term"),
    (checks.compete, lambda x, v: (x.softmax(2), x.softmax(2) @ v), "over positions"),
    (checks.compete, lambda x, v: (x.softmax(0), x.softmax(0) @ v), "sum to 1"),
    (checks.compete, lambda x, v: (x.softmax(1), x.softmax(1) @ v), "Make it a mean"),
    (checks.compete, lambda x, v: (x.softmax(1), x.softmax(1) @ v / 5), "weighted by its mask"),
    (checks.compete, lambda x, v: (m := x.softmax(1), m @ v / m.sum(2, keepdim=True)), "0 by 0"),
    (checks.compete, lambda x, v: x.softmax(1), "two tensors"),
    (checks.matched_loss, lambda cost: cost.amin(1).sum(), "no two"),
    (checks.matched_loss, lambda cost: cost.trace(), "no order"),
    (checks.matched_loss, lambda cost: cost[linear_sum_assignment(cost.detach())].mean(), "their sum"),
    (checks.matched_loss, lambda cost: cost.detach()[linear_sum_assignment(cost.detach())].sum(), "no gradient"),
    (checks.straight_through, lambda z_e, z_q: z_e, "must be z_q's"),
    (checks.straight_through, lambda z_e, z_q: z_q, "must reach z_e"),
    (checks.straight_through, lambda z_e, z_q: z_q + z_e - z_e.detach(), "no gradient from here"),
    (checks.broadcast, lambda z, p, f: (f(z[:, :, None] + p).sum(1), torch.ones(2, 3, 5)), "Alpha is no feature"),
    (checks.broadcast, lambda z, p, f: (torch.ones(2, 5, 6), f(z[:, :, None] + p)[..., -1].softmax(2)), "the axis"),
    (checks.broadcast, lambda z, p, f: (torch.ones(2, 5, 6), f(z[:, :, None] + p)[..., 0].softmax(1)), "last number"),
    (checks.broadcast, lambda z, p, f: (torch.ones(2, 5, 6), f(z[:, :, None] + p)[..., -1].softmax(1)), "now the sum"),
    (checks.feature_loss, lambda y, h: (y - h).square().sum(), "take the mean"),
    (checks.feature_loss, lambda y, h: (y - h).square().mean(), "the target gets a gradient"),
]


@pytest.mark.parametrize("check, mistake, hint", MISTAKES, ids=[hint for *_, hint in MISTAKES])
def test_each_usual_mistake_gets_its_hint(check, mistake, hint, capsys):
    assert not check(mistake) and hint in capsys.readouterr().out


def test_an_answer_that_training_would_break_with_more_segments_than_slots_is_not_right():
    with pytest.raises(IndexError):
        checks.matched_loss(lambda cost: cost[range(len(cost)), linear_sum_assignment(cost.detach())[1]].sum())


def code_of(lab):
    """The lab's solutions, and its code cells."""
    cells = json.loads((ROOT / f"docs/{lab}.ipynb").read_text("utf-8"))["cells"]
    texts = [("".join(cell["source"]), cell["cell_type"]) for cell in cells]
    solutions = [text.split("```")[1].removeprefix("python") for text, _ in texts if "<summary>Solution" in text]
    return solutions, [text for text, kind in texts if kind == "code"]


ON_A_GPU = """
import contextlib, torch
from torch import nn
from scipy.optimize import linear_sum_assignment
from tests.helpers import pretend_device
from tests.helpers.models import motok_batch, plain_motok
import motok
from nanoslots.lab import checks

DEVICE = "dev"
with pretend_device.Mode(), pretend_device.Fn():
    model = plain_motok(every_read=True).to(DEVICE)
    batch = motok_batch()
    batch["motion"][0] = 0
    batch = {name: x.to(DEVICE) for name, x in batch.items()}
    ours = model(batch)["loss"].item()

    exec(LABS)
    assert motok.matched_loss is over_frames and all(RIGHT.values()) and groups and decodes and builds and measures
    out = model(batch)
    out["loss"].backward()
    assert abs(out["loss"].item() - ours) < 1e-4 and out["losses"]["motion"].device.type == DEVICE

    with contextlib.suppress(RuntimeError, TypeError):  # this answer works only on the CPU
        assert not checks.straight_through(lambda a, b: a + torch.from_numpy((b - a).detach().numpy()), DEVICE)
assert not pretend_device.FAULTS, pretend_device.FAULTS
"""


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="it rests on private parts of torch 2.13")
def test_the_checks_and_the_training_agree_on_a_pretend_accelerator():
    """The solution of the matching reads its table with `cost.detach().numpy()`."""
    code = []
    for lab in "tutorial", "dinosaur":
        solutions, cells = code_of(lab)
        code += ["RIGHT = {}"] if lab == "tutorial" else []
        code += solutions + [cell for cell in cells if " = checks." in cell]
        code += [cell for cell in cells if "def over_frames" in cell]
    labs = "\n".join(code)
    assert "cost.detach().numpy()" in labs and labs.count(", DEVICE)") == 10
    subprocess.run([sys.executable, "-c", f"LABS = {labs!r}\n{ON_A_GPU}"], cwd=ROOT, check=True)
