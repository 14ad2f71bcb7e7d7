"""How weights are updated: the learning-rate schedule, and the optimisers."""

import math
from typing import Any

import torch
from torch import Tensor

from nanoslots import interface
from nanoslots.interface import Model, Recipe


def lr_share(step: int, config: Recipe) -> float:
    """The share of the peak learning rate at a step: a linear warm-up, times a decay."""
    done = step / config.steps
    decay = {
        "exponential": 0.5 ** (step / config.half_life),  # both papers
        "cosine": (1 + math.cos(math.pi * done)) / 2,  # their Slot Attention baseline
        "linear": min(1, (1 - done) / 0.4),  # level, then down to 0 over the last 40%: best for short runs
    }
    return float(min(1, (step + 1) / max(config.warmup, 1)) * decay[config.schedule])


def orthogonal(x: Tensor) -> Tensor:
    """The matrix with x's singular vectors and all singular values near 1, by a Newton-Schulz iteration."""
    if len(x) > x.shape[1]:
        return orthogonal(x.T).T * (len(x) / x.shape[1]) ** 0.5
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)  # (a + b G + c G G) x
    return x


class Muon(torch.optim.Optimizer):
    """Momentum, with each matrix's update made orthogonal (Jordan et al. 2024). In neither paper.

    A gradient is dominated by a few directions. Muon steps equally far in all of them, so the rare
    ones are learned sooner. PyTorch's own takes no convolutions, and its bfloat16 is slow on a CPU.
    """

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is None:  # a layer that the loss does not use
                continue
            state = self.state[weight]
            if not state:
                state["momentum"] = torch.zeros_like(weight)
            momentum = state["momentum"].lerp_(weight.grad, 0.1)
            update = orthogonal(weight.grad.lerp(momentum, 0.9).flatten(1))
            if group.get("decay"):
                weight.mul_(1 - group["lr"] * group["decay"])
            weight.sub_(update.reshape(weight.shape), alpha=group["lr"])


def optimizers(model: Model) -> list[torch.optim.Optimizer]:
    """Adam; or Muon for the layers' matrices and Adam for the rest. A group's "peak" is its top rate."""
    config, options = model.config, interface.options(model)
    named = getattr(model, "own_module", model).named_parameters()
    learned = {name: p for name, p in named if p.requires_grad}
    apart = []  # a model may give a part, such as an encoder that it tunes, a share of the rate and always Adam
    for prefix, share in (options.own_rates or {}).items():
        part = [learned.pop(name) for name in list(learned) if name.startswith(prefix)]
        apart.append({"params": part, "peak": share * config.lr})
    if config.optimizer == "adam":
        return [torch.optim.Adam([{"params": list(learned.values()), "peak": config.lr}, *apart], fused=True)]
    matrices, rest = [], []
    for name, p in learned.items():
        if "weight" in name and p.ndim > 1 and min(len(p), p[0].numel()) >= 8:
            matrices.append(p)
        else:
            rest.append(p)
    return [
        torch.optim.Adam([{"params": rest, "peak": config.lr}, *apart], betas=(0.9, 0.95), fused=True),
        Muon([{"params": matrices}], {"peak": 10 * config.lr, "lr": 0.0, "decay": options.weight_decay}),
    ]


def restore(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Fused Adam ignores strides, and devices lay weights out differently. So each moment takes its weight's layout."""
    optimizer.load_state_dict(saved)
    for weight, state in optimizer.state.items():
        for name, moment in state.items():
            if moment.shape == weight.shape and name != "step":
                state[name] = torch.empty_like(weight).copy_(moment)
