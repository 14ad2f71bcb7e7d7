"""The notebook's checks of its exercises."""

import pytest
import torch
from scipy.optimize import linear_sum_assignment

from nanoslots.lab import checks

MISTAKES = [
    (checks.compete, lambda x, v: (x.softmax(2), x.softmax(2) @ v), "over positions"),
    (checks.compete, lambda x, v: (x.softmax(0), x.softmax(0) @ v), "sum to 1"),
    (checks.compete, lambda x, v: (x.softmax(1), x.softmax(1) @ v), "Make it a mean"),
    (checks.compete, lambda x, v: (x.softmax(1), x.softmax(1) @ v / 5), "weighted by its mask"),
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
