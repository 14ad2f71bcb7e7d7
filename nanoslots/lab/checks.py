"""The checks of the notebooks' exercises. Each tries a student's function, says what it finds, and returns
whether it is right. They work from the definitions, on small cases, and not from the models' code.

A function that will train on a GPU must be tried there too, so its check takes that `device`. Only the
matching always runs on the CPU, where SciPy can read its table.
"""

from collections.abc import Callable
from functools import wraps
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor


def verdict(check: Callable[..., str | None]) -> Callable[..., bool]:
    """A check gives a hint, or None if all is well."""

    @wraps(check)
    def run(*arguments: Any, **keywords: Any) -> bool:
        try:
            hint = check(*arguments, **keywords)
        except NotImplementedError:
            hint = "it is not written. Until it is, the lab goes on with the project's own"
        print(f"not yet: {hint}" if hint else "right!")
        return not hint

    return run


def random(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def close(a: Any, b: Tensor) -> bool:
    return isinstance(a, Tensor) and a.shape == b.shape and torch.allclose(a.cpu(), b.cpu(), atol=1e-4)


@verdict
def compete(function: Any, device: Any = "cpu") -> str | None:
    """function(logits (B, K, N), values (B, N, D)) gives masks (B, K, N), and what each slot reads (B, K, D)."""
    logits, values = 4 * random(2, 3, 5).to(device), random(2, 5, 4).to(device)
    result = function(logits, values)
    if not isinstance(result, tuple) or [tuple(x.shape) for x in result] != [(2, 3, 5), (2, 3, 4)]:
        return "return two tensors: the masks (B, K, N), and then what each slot reads (B, K, D)"
    masks, read = result
    if close(masks.sum(2), torch.ones(2, 3)):
        return "your softmax runs over positions, as a Transformer's does. Then no slot takes anything from another"
    if not close(masks, logits.exp() / logits.exp().sum(1, keepdim=True)):
        return "at each position, the slots' shares must go as exp(logit), and sum to 1"
    if close(read, masks @ values):
        return "the masks are right, but a slot reads a sum, so a large object would shout. Make it a mean"
    if not close(read, masks @ values / masks.sum(2, keepdim=True)):
        return "the masks are right. Each slot must now read the mean of the values, weighted by its mask"
    logits[:, 0] = -1000
    _, read = function(logits, values)
    if not read.isfinite().all():
        return "nearly. A slot that wins no position divides 0 by 0, which would end the training. Add 1e-8"
    return None


@verdict
def matched_loss(function: Any) -> str | None:
    """function(cost (C, K)) gives the least total cost of giving each segment a slot of its own."""
    crafted = torch.tensor([[1.0, 2.0, 9.0], [1.5, 8.0, 7.0]])  # here each shortcut gives a total of its own
    hints = {
        2.5: "both segments took the slot that they like best, but no two may have the same one",
        8.0: "the first segment chose first, and left the second a dear slot. Choose for all at once",
        9.0: "segment i got slot i, but slots have no order",
        1.75: "the pairs are right, but Eq. 2 is their sum, not their mean",
    }
    for cost in crafted, random(3, 5), random(4, 4), random(5, 3):
        wide = cost if len(cost) <= cost.shape[1] else cost.T  # with too few slots, some segments get none
        rows = range(len(wide))
        totals = (wide[rows, list(columns)].sum() for columns in permutations(range(wide.shape[1]), len(wide)))
        least, loss = min(totals), function(cost.requires_grad_())
        if not isinstance(loss, Tensor) or loss.ndim:
            return "return one number, as a tensor"
        if not close(loss, least):
            return hints.get(loss.item(), f"the cheapest matching costs {least:.2f}, and you gave {loss:.2f}")
        if not loss.requires_grad:
            return "the value is right, but has no gradient. Choose the pairs on a copy, and then index `cost` itself"
    return None


@verdict
def straight_through(function: Any, device: Any = "cpu") -> str | None:
    """function(z_e, z_q) gives the value of z_q, and passes any gradient to z_e alone."""
    z_e, z_q, gradient = random(3, 2, 4, 3, 5).to(device)  # (B, E, h, w) each, as in MoTok
    passed = function(z_e.requires_grad_(), z_q.requires_grad_())
    if not close(passed, z_q):
        return "its value must be z_q's, since the decoder is to see tokens"
    if passed.requires_grad:
        passed.backward(gradient)
    if not close(z_e.grad, gradient):
        return "the value is right, but the decoder's gradient must reach z_e unchanged, or the encoder learns nothing"
    if z_q.grad is not None and z_q.grad.any():
        return "z_q must get no gradient from here: the codebook has a term of its own in Eq. 7"
    return None


@verdict
def broadcast(function: Any, device: Any = "cpu") -> str | None:
    """function(slots (B, K, D), positions (N, D), mlp) gives features (B, N, E), and masks (B, K, N)."""
    slots, positions = random(2, 3, 4).to(device), random(5, 4).to(device)
    weights = 2 * random(4, 7).to(device) - 1

    def mlp(x: Tensor) -> Tensor:
        return 3 * (x @ weights).sin()  # six features, and alpha

    result = function(slots, positions, mlp)
    if not isinstance(result, tuple) or [tuple(x.shape) for x in result] != [(2, 5, 6), (2, 3, 5)]:
        return "return two tensors: the features (B, N, E), and then the masks (B, K, N). Alpha is no feature"
    y, masks = result
    if not close(masks.sum(1), torch.ones(2, 5)):
        return "at each patch, the slots' masks must sum to 1. Look at the axis of your softmax"
    for b, n in product(range(2), range(5)):
        said = mlp(slots[b] + positions[n])  # (K, E + 1)
        shares = said[:, -1].exp() / said[:, -1].exp().sum()
        if not close(masks[b, :, n], shares):
            return "a mask must go as exp(alpha), and alpha is the last number of mlp(slot + position)"
        if not close(y[b, n], shares @ said[:, :-1]):
            return "the masks are right. A patch's feature is now the sum of the slots' guesses, weighted by them"
    return None


@verdict
def feature_loss(function: Any, device: Any = "cpu") -> str | None:
    """function(y, target), both (B, N, E), gives their mean squared error, and moves y alone."""
    y, target = random(2, 3, 4).to(device), 1 - random(2, 4, 3).to(device).mT
    loss = function(y.requires_grad_(), target.requires_grad_())
    if not isinstance(loss, Tensor) or loss.ndim:
        return "return one number, as a tensor"
    if not close(loss, ((y - target) ** 2).sum() / 24):
        return "take the mean of the squared differences, over photos, patches and features alike"
    if loss.requires_grad:
        loss.backward()
    if y.grad is None:
        return "the value is right, but y gets no gradient"
    if target.grad is not None:
        return "the value is right, but the target gets a gradient too. An encoder could then make its task easy"
    return None
