"""Project 1. Does a loss that ties each slot to itself in the next frame help MoTok to keep its objects?

python tie_slots.py        trains six models into runs/tie, prints a table, and draws runs/tie/compare.png
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from nanoslots import records, train  # before torch, for the sake of its threads
from nanoslots.additions import motok_plus

# isort: split
import torch
import torch.nn.functional as F
from torch import Tensor


def tie_loss(slots: Tensor, temperature: float = 0.1) -> Tensor:
    """Among all slots of the next frame, in all clips, a slot must be most like itself (Manasyan et al. 2025)."""
    B, T, K, D = slots.shape
    vectors = F.normalize(slots, dim=3).transpose(0, 1).reshape(T, B * K, D)
    logits = vectors[:-1] @ vectors[1:].mT / temperature  # (T - 1, BK, BK)
    itself = torch.arange(B * K, device=slots.device).repeat(T - 1)
    return F.cross_entropy(logits.flatten(0, 1), itself)


class Plain(motok_plus.Model):
    """The recipe for `shapes`, without --link, which has the same aim, and scored on the network's own masks."""

    def __init__(self) -> None:
        super().__init__(replace(motok_plus.preset("quick", "shapes"), link=False, refine=0))


class Tied(Plain):
    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        out = super().forward(batch, state)
        if self.training:  # in scoring, a clip may come one frame at a time
            out["losses"]["tie"] = tie_loss(out["slots"])  # under this name it is logged and plotted
            out["loss"] = out["loss"] + 0.1 * out["losses"]["tie"]
        return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    shared = dict(data="shapes", train_samples=min(steps, 600), val_samples=min(steps, 32), steps=steps)

    # A class is a function that makes a model, so each seed gets new weights.
    folders = {Plain: Path("runs/tie/plain"), Tied: Path("runs/tie/tied")}
    for model, folder in folders.items():
        train.fit(model=model, seeds=[0, 1, 2], out=folder, resume=True, **shared)
    print(records.compare(list(folders.values()), Path("runs/tie/compare.png"), "markdown"))
