"""Project 2. With MoTok frozen, a small network learns how slots change, and the slots draw the future.

python future_slots.py        prints a table, and draws future.png into a new folder under runs
"""

import argparse
import tempfile
from pathlib import Path

from nanoslots import checkpoint, evaluate, toy, visualize  # before torch, for the sake of its threads

# isort: split
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

SEEN = 3  # of a clip's 8 frames, so many are given


class Dynamics(nn.Module):
    """The slots attend to each other, since things collide. No slot has a place in the row, so their order is free."""

    def __init__(self, dim: int, width: int = 128) -> None:
        super().__init__()
        self.embed = nn.Linear(2 * dim, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.1, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.change = nn.Linear(width, dim)
        nn.init.zeros_(self.change.weight)  # it starts by repeating the last slots

    def forward(self, past: Tensor, frames: int) -> Tensor:
        """Slots (B, T, K, D) give those of the next frames, (B, frames, K, D). Each guess is fed back in."""
        before, now, future = past[:, -2], past[:, -1], []
        for _ in range(frames):
            x = self.embed(torch.cat([now, 4 * (now - before)], dim=2))  # a slot, and how it has just changed
            before, now = now, now + self.change(self.blocks(x)) / 4
            future.append(now)
        return torch.stack(future, 1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1500)
steps = parser.parse_args().steps
torch.manual_seed(0)

# Slots as data. Nothing here sees a label, nor, from now on, a training frame.
motok, _ = checkpoint.load_model("checkpoints/shapes.pt")
found = evaluate.slots(motok, "shapes", "train", train_samples=min(steps, 600))
slots, in_use = torch.from_numpy(found.slots), torch.from_numpy(found.in_use)  # (N, T, K, D), (N, T, K)
mean, spread = slots[in_use].mean(0), slots[in_use].std(0)
slots = (slots - mean) / spread

model = Dynamics(slots.shape[3])
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1)
for step in range(steps):
    clips, t = torch.randint(len(slots), (32,)), int(torch.randint(2, 6, ()))
    errors = (model(slots[clips, :t], frames=3) - slots[clips, t : t + 3]).square().mean(3)
    errors[in_use[clips, t : t + 3]].mean().backward()  # an idle slot holds nothing to predict
    optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / steps)
    optimizer.step()
    optimizer.zero_grad()

# Clips that neither network has seen.
video = np.stack([toy.make_shapes(10**6 + n)["rgb"] for n in range(min(steps, 64))])  # (N, T, H, W, 3)
found = evaluate.slots(motok, video)
true, masks = torch.from_numpy(found.slots), torch.from_numpy(found.masks[:, 0])  # the masks give `draw` only a size
with torch.no_grad():
    guess = model.eval()((true[:, :SEEN] - mean) / spread, 8 - SEEN) * spread + mean
    futures = {"predicted slots": guess, "last slots, repeated": true[:, [SEEN - 1] * (8 - SEEN)]}
    futures["the true frames' slots"] = true[:, SEEN:]
    drawn = {name: torch.stack([motok.draw(z, masks) for z in x.unbind(1)], 1) for name, x in futures.items()}

frames = torch.from_numpy(video[:, SEEN:]).movedim(4, 2) / 255
print("| Squared error x 1000, by frames ahead | 1 | 2 | 3 | 4 | 5 |\n" + "|---" * 6 + "|")
for name, pictures in drawn.items():
    errors = 1000 * (pictures - frames).square().mean((0, 2, 3, 4))
    print(f"| {name} | " + " | ".join(f"{error:.1f}" for error in errors) + " |")

rows = []
for name, pictures in ({"true frames": frames} | drawn).items():
    panels = [visualize.pixels(x).repeat(2, 0).repeat(2, 1) for x in pictures[0]]
    rows.append(visualize.titled({f"{name} +{t}": panel for t, panel in enumerate(panels, 1)}))
Path("runs").mkdir(exist_ok=True)
figure = Path(tempfile.mkdtemp(prefix="future_", dir="runs"), "future.png")
Image.fromarray(np.vstack(rows)).save(figure)
print(f"look at {figure}")
