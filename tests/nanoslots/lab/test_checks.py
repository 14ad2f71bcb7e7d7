"""The notebook's checks of its exercises."""

import json
import subprocess
import sys

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from nanoslots.lab import checks
from tests.helpers.project import ROOT

MISTAKES = [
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
    assert motok.matched_loss is over_frames and motok.compete is compete and passes and decodes and measures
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
        code += solutions + [cell for cell in cells if " = checks." in cell]
        code += [cell.partition("train.fit(")[0] for cell in cells if "def over_frames" in cell]
    labs = "\n".join(code)
    assert "cost.detach().numpy()" in labs and labs.count(", DEVICE)") == 4
    subprocess.run([sys.executable, "-c", f"LABS = {labs!r}\n{ON_A_GPU}"], cwd=ROOT, check=True)
