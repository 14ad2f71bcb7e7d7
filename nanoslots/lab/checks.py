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
from torch import Tensor, nn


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
def slot_round(function: Any, device: Any = "cpu") -> str | None:
    """function(slots (B, K, D), keys, values (B, N, D), layer) gives the new slots, and masks (B, K, N)."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layer = nn.ModuleDict({"query": nn.Linear(4, 4), "gru": nn.GRUCell(4, 4), "mlp": nn.Linear(4, 4)}).to(device)
    slots, keys, values = (4 * random(2, 3, 4).to(device), *(4 * random(2, 2, 5, 4).to(device) - 2))
    result = function(slots, keys, values, layer)
    if not isinstance(result, tuple) or [tuple(x.shape) for x in result] != [(2, 3, 4), (2, 3, 5)]:
        return "return two tensors: the new slots (B, K, D), and then the masks (B, K, N)"
    new, masks = result

    products = layer["query"](slots) @ keys.mT
    if close(masks.sum(2), torch.ones(2, 3)):
        return "your softmax runs over positions. It must run over the slots, so that they compete"
    if close(masks, products.softmax(1)):
        return "divide the dot products by the square root of D, or the masks get sharper as D grows"
    if not close(masks, (products / 2).softmax(1)):
        return "the masks must be the softmax, over the slots, of layer.query(slots) times the keys, over sqrt(D)"

    def gru(read: Tensor, old: Tensor) -> Tensor:
        return torch.stack([layer["gru"](read[b], old[b]) for b in range(2)])

    def with_mlp(x: Tensor) -> Tensor:
        return x + layer["mlp"](x)

    total = masks @ values
    mean = total / masks.sum(2, keepdim=True)
    mistakes = {
        "a slot reads a sum of the values. Make it a mean": with_mlp(gru(total, slots)),
        "the GRU's arguments are swapped. It takes what was read first, and the old slot second": with_mlp(
            gru(slots, mean)
        ),
        "the GRU is missing, so a slot forgets what it was": with_mlp(mean),
        "the MLP is missing": gru(mean, slots),
        "add the MLP's output to the slot. It must not replace the slot": layer["mlp"](gru(mean, slots)),
    }
    for hint, wrong in mistakes.items():
        if close(new, wrong):
            return f"the masks are right, but {hint}"
    if not close(new, with_mlp(gru(mean, slots))):
        return "the masks are right. Now read the weighted mean, give it to layer.gru, and add layer.mlp of the result"
    if not new.requires_grad or not masks.requires_grad:
        return "the values are right, but they have no gradient. Do not detach anything here"
    idle, _ = function(slots, 1e4 * keys[:, :1], values[:, :1], layer)  # one position, so two slots win nothing
    return None if idle.isfinite().all() else "nearly. A slot that wins no position divides 0 by 0. Add 1e-8"


@verdict
def seg_loss(function: Any, device: Any = "cpu") -> str | None:
    """function(masks (B, K, N), segments (B, C, N)) gives the binary cross-entropy of every pair, (B, C, K)."""
    masks, segments = (0.1 + 0.8 * random(2, 3, 5)).to(device), random(2, 4, 5).to(device)
    cost = function(masks.requires_grad_(), segments)
    if not isinstance(cost, Tensor) or cost.shape != (2, 4, 3):
        return "return (B, C, K): a row for each segment, and a column for each slot"
    m, a = segments[:, :, None], masks[:, None]
    inside, outside = -(m * a.log()).mean(3), -((1 - m) * (1 - a).log()).mean(3)
    mistakes = {
        "the sign is wrong. A cost must be low for a good mask": -(inside + outside),
        "the second term is missing, so a mask could cover the whole frame at no cost": inside,
        "take the mean over the positions, not the sum": 5 * (inside + outside),
    }
    for hint, wrong in mistakes.items():
        if close(cost, wrong):
            return hint
    if not close(cost, inside + outside):
        return "take the logarithm of the masks. The segments are the weights, and may lie between 0 and 1"
    return None if cost.requires_grad else "the value is right, but the masks get no gradient"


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
def quantize(function: Any, device: Any = "cpu") -> str | None:
    """function(z_e (N, E), codebook (M, E)) gives the nearest tokens z_q (N, E), and their ids (N,)."""
    z_e, codebook = (2 * random(40, 3) - 1).to(device), (3 * random(7, 3) - 1).to(device)
    result = function(z_e, codebook.requires_grad_())
    if not isinstance(result, tuple) or [tuple(x.shape) for x in result] != [(40, 3), (40,)]:
        return "return two tensors: z_q (N, E), and then the ids (N,)"
    z_q, ids = result
    distances = (z_e[:, None] - codebook).square().sum(2)
    if ids.equal(distances.argmax(1)):
        return "you chose the farthest token"
    if ids.equal((z_e @ codebook.T).argmax(1)):
        return "the largest dot product prefers long tokens. Eq. 6 takes the smallest distance"
    if not ids.equal(distances.argmin(1)):
        return "each id must be the row of the codebook with the smallest Euclidean distance"
    if not close(z_q, codebook[ids]):
        return "the ids are right. z_q must be those rows of the codebook"
    return None if z_q.requires_grad else "z_q is right, but the codebook gets no gradient, so the tokens cannot learn"


@verdict
def eq_8(function: Any, device: Any = "cpu") -> str | None:
    """function(decoded, z_q, token_weight) gives the last two terms of Eq. 8."""
    decoded, z_q = (x.clone().requires_grad_() for x in random(2, 2, 4, 3, 5).to(device))
    loss = function(decoded, z_q, 0.25)
    if not isinstance(loss, Tensor) or loss.ndim or not loss.requires_grad:
        return "return one number, as a tensor with a gradient"
    loss.backward()
    if decoded.grad is None:
        return "`decoded` gets no gradient, so the slots learn nothing. Look at where you detach"
    if z_q.grad is None:
        return "z_q gets no gradient, so the slots cannot move the tokens. The middle term is missing"

    # How strongly each side is pulled, where 1 is the pull of one mean squared error.
    unit = (2 * (decoded - z_q) / decoded.numel()).norm().item()
    pulls = round(decoded.grad.norm().item() / unit, 2), round(z_q.grad.norm().item() / unit, 2)
    hints = {
        (0.25, 1.0): "token_weight is on the wrong term. It belongs to the one that moves z_q",
        (1.25, 1.25): "both terms move both sides. In each term, detach the side that must stand still",
        (1.0, 1.0): "token_weight must multiply the term that moves z_q",
    }
    if pulls in hints:
        return hints[pulls]
    if pulls != (1.0, 0.25) or not close(loss, 1.25 * (decoded - z_q).square().mean()):
        return "each term is a mean of squared differences, and the loss is their sum"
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
def decoder(kind: Any, device: Any = "cpu") -> str | None:
    """kind(D, E, N) is a module with `positions` (N, D) and `mlp`. It turns slots into features and masks."""
    module, slots = kind(4, 6, 5).to(device), random(2, 3, 4).to(device)
    positions, mlp = getattr(module, "positions", None), getattr(module, "mlp", None)
    if not isinstance(positions, nn.Parameter) or positions.shape != (5, 4):
        return "self.positions must be an nn.Parameter of shape (N, D). The optimiser does not see a plain tensor"
    if close(positions[0], positions[1]):
        return "all patches have the same position code, so a slot cannot draw a shape. Start them at random"
    if not isinstance(mlp, nn.Module) or mlp(slots).shape != (2, 3, 7):
        return "self.mlp must map D numbers to E + 1: a feature, and alpha"
    if close(mlp(5 * slots) + mlp(-5 * slots), 2 * mlp(0 * slots)):
        return "your MLP is linear. The masks would then be the same at all patches. Put ReLUs between its layers"
    result, said = module(slots), mlp(slots[:, :, None] + positions)
    masks = said[..., -1].softmax(1)
    features = torch.einsum("bkn,bkne->bne", masks, said[..., :-1])
    if not isinstance(result, tuple) or not (close(result[0], features) and close(result[-1], masks)):
        return "the layers are right. `forward` must return what `broadcast` makes of them"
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
