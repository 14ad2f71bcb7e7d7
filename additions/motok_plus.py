"""--model motok_plus: our variant of MoTok.

On textured clips, k-means separates the objects, and our code writes each object's colour into its slot. After
minutes of training, the outlines are sharper than MoTok's. But this is not the paper's network.

Each addition has a flag, and overrides one small step of motok.MoTok. Shapes and letters are as in motok.py.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import motok
from motok import MoTok, PerceiverDecoder, Residual, State, conv, coordinates

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config(motok.Config):
    """The settings of motok.py, plus our additions. By default, all additions are off."""

    ramp: float = 0.0  # the motion loss rises from 0 over this share of the run
    fine_waves: bool = False  # initialise the perceiver's position embedding with some high-frequency waves
    colour: bool = False  # write the mean colour and position of each slot's mask into the slot; see with_colour
    guide: bool = False  # the masks tell the perceiver where to draw each slot; see GuidedDecoder
    swap_idle: bool = False  # the decoder learns to ignore idle slots, which hold no object; see swap_idle
    centroids: bool = False  # k-means guides the attention; see Centroids
    locality: float = 1.0  # with --centroids: initial weight of position in k-means; raise it for small objects
    cluster_weight: float = 0.0  # with --centroids: weight of a loss that makes each motion mask one cluster
    background: bool = False  # slot 0 takes the background, and the other slots take only objects; see Background
    tidy: bool = False  # with --centroids and --background: outside training, free a slot that duplicates another
    context: int = 0  # the ResNet also looks at this many coarser grids; see Context
    forget: bool = False  # clear the ConvGRU's memory after each frame; use it with --frames 1
    refine: int = 0  # outside training, fit masks to the frame's edges, at a short side of N pixels; 0 is off

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.motion == "none" or self.slots == 1:  # then the model cannot learn what is an object
            self.background = False
        if self.decoder != "perceiver":
            self.guide = False


def preset(name: str, data: str) -> Config:
    """The sizes of motok.py, with the additions that suit the data."""
    c = Config(**asdict(motok.sizes(name, data)))
    if c.motion in ("auto", "plane"):
        c = replace(c, motion="flow")
    if name == "paper":
        return c

    if data == "shapes" and name == "quick":
        c = replace(c, steps=2400)
    if data.startswith(("movi", "scenes")):  # single frames leave time for more steps or larger batches
        c = replace(c, frames=1, steps=2000) if name == "quick" else replace(c, frames=1, batch_size=48)
    if name == "quick" and not data.startswith(("movi", "scenes", "shapes")):
        c = replace(c, lr=1e-3)
    c = replace(c, optimizer="muon", dice=0.15, head_start=True, token_weight=0.0, commitment=0.1)
    c = replace(c, pixel_decoder="vqvae")
    if data == "shapes":  # this data is simple enough for the paper's own network
        c = replace(c, ramp=0.15, motion_weight=1.5, redraw_weight=12.0, fine_waves=True)
        c = replace(c, link=True, swap_idle=True, refine=64)
    else:
        c = replace(c, motion_weight=8.0, centroids=True, guide=True, colour=True)
    if data.startswith(("movi", "scenes")):
        c = replace(c, background=True, tidy=True, locality=4.0, dice=0.3, refine=128)
        c = replace(c, context=2, forget=True, cluster_weight=1.2, weight_decay=0.05)
    if name == "gpu":
        c = replace(c, context=2)
    return c


# ---- Additions to the losses -------------------------------------------------------------------


def swap_idle(slots: Tensor, masks: Tensor) -> Tensor:
    """Replace each idle slot by a random idle slot from the batch. A slot is idle if it holds no object.

    An idle slot still reads a little of the frame, and the decoder would use it to help draw some object.
    If you then removed that object's own slot, a faint copy of the object would remain.
    After the swap, an idle slot says nothing useful about the frame, so the decoder learns to ignore it.
    """
    idle = masks.flatten(3).amax(3).flatten() < 0.25  # (BTK,)
    rows = slots.flatten(0, 2)  # (BTK, D)
    others = torch.multinomial(idle + 1e-6, len(rows), replacement=True)
    return torch.where(idle[:, None], rows[others], rows).view_as(slots)


# ---- Additions to the decoder ------------------------------------------------------------------


def colours_and_places(frame: Tensor, cell: int) -> Tensor:
    """Cut a frame (B, 3, H, W) into squares of side `cell`. Return each square's mean colour and (y, x): (B, N, 5)."""
    colours = F.avg_pool2d(frame, cell, ceil_mode=True)  # (B, 3, h, w)
    places = coordinates(colours.shape[2], colours.shape[3], frame.device).expand(len(frame), -1, -1)
    return torch.cat([colours.flatten(2).mT, places], dim=2)


def with_colour(slots: Tensor, masks: Tensor, frame: Tensor, cell: int = 4) -> Tensor:
    """Overwrite each slot's first five dimensions with the mean colour and position of its mask.

    The frame is (B, 3, H, W). On textured clips, the slots cannot learn colour and position in minutes.
    So keep in mind that our code inserts these five values. The slots have not learned them.
    """
    means = F.normalize(masks + 1e-8, p=1, dim=2) @ colours_and_places(frame * 2 - 1, cell)  # (B, K, 5)
    told = torch.cat([8 * means.float(), slots[..., 5:]], dim=2)  # times 8, to stand out among the other dimensions
    return told[..., : slots.shape[2]]  # a slot with fewer than 5 dimensions keeps only the first values


def with_shading(slots: Tensor, masks: Tensor, frame: Tensor) -> Tensor:
    """Like `with_colour`, plus 15 dimensions for how the colour changes across the mask, as from sky to grass."""
    colours, places = colours_and_places(frame * 2 - 1, 4).split([3, 2], dim=2)  # (B, N, 3), (B, N, 2)
    y, x = places[0].T
    trends = torch.stack([y, x, y * x, y * y - 1 / 3, x * x - 1 / 3], dim=1)  # (N, 5)

    # A trend is a simple function of the position. Inside each mask, compute the covariance
    # of each of the 3 colour channels with each of the 5 trends.
    weights = F.normalize(masks + 1e-8, p=1, dim=2)
    products = (colours[..., None] * trends[:, None]).flatten(2)  # (B, N, 15)
    expected = ((weights @ colours)[..., None] * (weights @ trends)[:, :, None]).flatten(2)  # (B, K, 15)
    shading = (weights @ products - expected).float()
    slots = with_colour(slots, masks, frame)
    shaded = torch.cat([slots[..., :5], 40 * shading, slots[..., 20:]], dim=2)
    return shaded[..., : slots.shape[2]]  # a slot with fewer than 20 dimensions keeps only the first values


class GuidedDecoder(PerceiverDecoder):
    """A perceiver decoder that uses the attention masks to decide where each slot is drawn.

    In a scene with twenty objects, a slot cannot learn to store its object's outline in minutes of training.
    So here each position reads mostly from the slot that attended to it. The outlines then come from the masks,
    and the colours come from the slots.
    """

    def __init__(self, dim: int, outputs: int, h: int, w: int) -> None:
        super().__init__(dim, outputs, h, w)
        self.shade = nn.Linear(dim, dim)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, masks: Tensor) -> Tensor:
        # Detach the masks. Otherwise they would learn to carry the image to the decoder, bypassing the slots.
        hint = (masks.detach().flatten(2).mT + 1e-6).log()  # (B, N, K)
        x = F.scaled_dot_product_attention(queries, keys, values, attn_mask=hint[:, None].to(keys.dtype))
        # Each position scales the slot's dimensions differently. Otherwise an object would have one flat colour.
        return x * (1 + self.shade(self.queries(masks)))


# ---- Additions to the encoder and the slots ----------------------------------------------------

FAR = 100.0  # a k-means centre with this value in every dimension is so far away that it attracts no position


class Centroids(nn.Module):
    """k-means guides the attention, which gives short runs a head start.

    Slot attention must first learn how to cluster and how to track. Here each position also gets a small
    embedding. Each slot has a centre: the mean embedding of the positions that it held last. The slot's attention
    is pulled towards positions whose embeddings are near that centre. This clusters and tracks from the first
    step on, so only the embedding must be learned.
    """

    def __init__(self, dim: int, locality: float = 1.0) -> None:
        super().__init__()
        self.embed = nn.Linear(dim, 16)
        self.place = nn.Parameter(torch.eye(2, 16) * locality)  # nearby positions start with similar embeddings

    def embedding(self, features: Tensor, grid: Tensor) -> Tensor:
        return (self.embed(features) + grid @ self.place).float()

    def loss(self, x: Tensor, moving: Tensor, foreground: Tensor) -> Tensor:
        """Make the embeddings of each motion segment (B, C, N) one tight cluster.

        Then k-means does not split the object, even if two centres start inside it.
        """
        with torch.autocast(x.device.type, enabled=False):
            centres = F.normalize(moving.square(), p=1, dim=2) @ x  # (B, C, 16)
            distances = centres.square().sum(-1, keepdim=True) - 2 * centres @ x.mT + x.square().sum(-1)[:, None]
            near = foreground * (-distances.clamp(min=0) / 2).exp()  # (B, C, N): the mask that each centre gives
            overlaps = 2 * (near * moving).sum(-1) / (near.square().sum(-1) + moving.square().sum(-1) + 1e-3)
        present = moving.sum(-1) > 0
        return ((1 - overlaps) * present).sum() / len(x)

    def forward(self, features: Tensor, grid: Tensor, centres: Any, slots: int, among: Any = 1.0) -> tuple[Tensor, ...]:
        """Return the positions' embeddings (B, N, 16), and each slot's pull on each position (B, K, N).

        At the start of a clip, `centres` is None.
        """
        x = self.embedding(features, grid)
        if centres is None:
            centres = self.seeds(x, slots, among)
        return x, self.pull(x, centres)

    def pull(self, x: Tensor, centres: Tensor) -> Tensor:
        # The pull is -|x - centre|^2. We leave out its term |x|^2, which is the same for all slots.
        # The two remaining terms are large and nearly cancel, so we compute them in float32.
        with torch.autocast(x.device.type, enabled=False):
            centres = centres.float()
            return 2 * centres @ x.mT - centres.square().sum(-1, keepdim=True)

    def move(self, x: Tensor, masks: Tensor, tidying: bool = False) -> Tensor:
        """Move each centre to the mean embedding of the positions that its slot now holds: (B, K, 16)."""
        # The masks are detached, since gradients through a chain of these means make training unstable.
        weights = masks.detach().square() if tidying else masks.detach()
        centres = F.normalize(weights + 1e-8, p=1, dim=2) @ x
        if tidying:  # the centre of an idle slot stays far away
            centres = centres.masked_fill(masks.sum(-1, keepdim=True) < 1e-4, FAR)
        return centres

    def tidy(self, x: Tensor, centres: Tensor, foreground: Tensor) -> Tensor:
        """Free the slots that have no object of their own, and give a free slot to a new object.

        Over a long clip, spare slots drift into objects and split them. A new object then finds no free slot.
        So this runs before the slots read a frame.
        """
        # A round of k-means lets the centres catch up with objects that move fast.
        weights = with_background(foreground, -torch.cdist(centres, x).square()).square()  # (B, K, N)
        areas = weights.sum(-1, keepdim=True)
        centres = weights @ x / (areas + 1e-8)

        # If two slots share a cluster, the smaller slot becomes idle. Its centre moves far from every position.
        is_twin = (torch.cdist(centres, centres[:, 1:]) < 1.2) & (areas < areas[:, 1:].mT)
        idle = is_twin.any(-1) | (areas[..., 0] < 0.05)  # (B, K)
        idle[:, 0] = False  # the background slot is never idle
        centres = centres.masked_fill(idle[..., None], FAR)

        # Look for a new object: the position that is surely foreground and is farthest from all object centres.
        # If it is far enough from them, the first idle slot starts there.
        gaps = torch.cdist(centres[:, 1:], x).amin(1).square().clamp(max=10)  # (B, N)
        gap, pick = (gaps * foreground[:, 0] ** 8).max(1)
        starts = idle & (idle.cumsum(1) == 1) & (gap[:, None] > 3.5)
        return torch.where(starts[..., None], x[torch.arange(len(x)), pick][:, None], centres)

    def seeds(self, x: Tensor, slots: int, among: Tensor | float) -> Tensor:
        """Choose the initial centres (B, K, 16), which are called seeds.

        The first seed is the embedding nearest to the mean. Each further seed is the embedding
        farthest from the seeds so far.
        """
        clips, points, picks = torch.arange(len(x), device=x.device), x.detach(), []
        pick = (points - points.mean(1, keepdim=True)).square().sum(-1).argmin(1)  # (B,)
        gap = torch.full_like(points[..., 0], torch.inf)  # (B, N): how far the nearest seed is
        for _ in range(slots):
            picks.append(pick)
            distances = (points - points[clips, pick][:, None]).square().sum(-1)
            gap = gap.minimum(distances)
            pick = (gap * among).argmax(1)  # `among` (B, N) can rule positions out
        return x[clips[:, None], torch.stack(picks, 1)]


class Context(nn.Module):
    """Process the features again on coarser grids, and add the result to them.

    A small ResNet sees too little of the frame to tell where a large object ends. On a grid of half the size,
    a block of the same width costs a quarter as much and sees twice as far.
    """

    def __init__(self, channels: int, width: int, depth: int) -> None:
        super().__init__()
        self.down = Residual(channels, width, stride=2)
        self.coarser = Context(width, width, depth - 1) if depth > 1 else nn.Identity()
        self.up = conv(width, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.coarser(self.down(x))
        return F.relu(x + F.interpolate(self.up(coarse), x.shape[2:], mode="bilinear"))


class Background(nn.Module):
    """Reserves slot 0 for the background. Without this, the spare slots would split the background among them.

    Each position learns a score that predicts whether a motion mask covers it. The motion masks miss many objects,
    so even a true object may score low. But the background scores far lower, and that is enough to tell them apart.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.score = nn.Linear(dim, 1)
        self.typical = nn.Buffer(torch.ones(()))  # the running mean of the scores under the motion masks

    def loss(self, features: Tensor, moving: Tensor) -> Tensor:
        """Teach the score to predict, from features (B, N, D), which positions the motion segments (B, C, N) cover."""
        logits, covered = self.score(features)[..., 0].float(), moving.sum(1)  # (B, N) each
        if self.training:
            known = (logits.detach().sigmoid() * covered).sum() / (covered.sum() + 1e-3)
            self.typical.lerp_(known, 0.02 * (covered.sum() > 0))
        # A covered position is surely an object. An uncovered one may be a missed object, so it gets half the weight.
        return F.binary_cross_entropy_with_logits(logits, covered, pos_weight=logits.new_full([], 2.0))

    def forward(self, features: Tensor) -> Tensor:
        """How much of each position is foreground: (B, 1, N), 0 to 1."""
        logits = self.score(features).mT.float()
        if not self.training:  # move the threshold to a third of a moving object's typical score, however low that is
            logits = logits - (self.typical / 3).logit(eps=1e-4)
        return logits.sigmoid()


def with_background(foreground: Tensor, logits: Tensor) -> Tensor:
    """Masks (B, K, N) in which slot 0 has the background, and the others compete for the foreground (B, 1, N)."""
    shares = logits[:, 1:].softmax(dim=1)
    return torch.cat([1 - foreground, foreground * shares], dim=1)


# ---- The model ---------------------------------------------------------------------------------


class Model(MoTok):
    """MoTok with the additions that its Config turns on. With all off, the two give exactly the same results."""

    config: Config

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.background = Background(config.dim) if config.background else None
        if config.ramp:
            self.clips_seen = nn.Buffer(torch.zeros((), dtype=torch.int64))
            self.clips_in_run = config.steps * config.batch_size  # set this if your own loop has another length
        if config.fine_waves and isinstance(self.decoder, PerceiverDecoder):
            self.decoder.queries = motok.Queries(config.dim, config.height // 4, config.width // 4, fine=True)

    def make_backbone(self) -> nn.Module:
        c, layers = self.config, super().make_backbone()
        if c.context and isinstance(layers, nn.Sequential):  # a ViT sees the whole frame anyway
            layers.insert(len(layers) - 1, Context(2 * c.channels, 4 * c.channels, c.context))
        return layers

    def make_decoder(self, h: int, w: int) -> nn.Module:
        # The centroids must be created here, because a saved optimiser identifies the weights by their order.
        c = self.config
        self.centroids = Centroids(c.dim, c.locality) if c.centroids else None
        if c.decoder == "perceiver":  # unlike in motok.py, --head_start does not turn on the fine waves
            perceiver = GuidedDecoder if c.guide else PerceiverDecoder
            return perceiver(c.dim, c.token_dim, h, w)
        return super().make_decoder(h, w)

    def frame_features(self, encoded: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        return super().frame_features(encoded, None if self.config.forget else memory)

    def read(self, slots: Tensor, state: State) -> State:
        c = self.config
        if c.centroids or c.background:
            new = self.biased_attention(slots, state)
        else:
            new = super().read(slots, state)
        if c.colour and not c.guide:
            new["slots"] = with_colour(new["slots"], new["masks"], state["frame"])
        return new

    def biased_attention(self, slots: Tensor, state: State) -> State:
        """Slot attention, with its logits biased by k-means (--centroids) and by the foreground (--background)."""
        features, centres = state["features"], state.get("centres")
        (B, K, _), (H, W) = slots.shape, state["frame"].shape[2:]
        grid = coordinates(H // 4, W // 4, features.device)
        tidying = self.config.tidy and self.config.background and not self.training
        foreground = features.new_ones(B, 1, len(grid)) if self.background is None else self.background(features)
        bias = features.new_zeros(B, K, len(grid))
        if self.centroids is not None:
            embedded = self.centroids.embedding(features, grid)
            if centres is None:  # the seeds after the first prefer positions that are surely foreground
                centres = self.centroids.seeds(embedded, K, among=foreground[:, 0].detach() ** 8)
            elif tidying:
                centres = self.centroids.tidy(embedded, centres, foreground)
            bias = self.centroids.pull(embedded, centres)
        if self.background is not None:
            bias = with_background(foreground.detach(), bias).clamp(min=1e-20).log()

        slots, masks = self.slot_attention(slots, features, bias)

        # Slot attention decides which object a position belongs to. Only `self.background` decides
        # whether the position is background.
        if self.background is not None:
            masks = with_background(foreground, masks.clamp(min=1e-20).log())
        if self.centroids is not None:
            centres = self.centroids.move(embedded, masks, tidying)
        return {"slots": slots, "masks": masks, "centres": centres}

    def track(self, video: Tensor, state: State | None = None) -> dict[str, Any]:
        out = super().track(video, state)
        if self.config.colour and self.config.guide:  # the next frame gets the slots without these colours
            slots, masks = out["slots"].flatten(0, 1), out["masks"].flatten(0, 1).flatten(2)
            out["slots"] = with_shading(slots, masks.detach(), video.flatten(0, 1)).view_as(out["slots"])
        return out

    def reconstruct(self, slots: Tensor, masks: Tensor, batch: dict[str, Tensor]) -> dict[str, Any]:
        if self.config.swap_idle and self.training:
            slots = swap_idle(slots, masks)
        return super().reconstruct(slots, masks, batch)

    def motion_losses(self, out: dict[str, Any], moving: Tensor) -> dict[str, Tensor]:
        if self.config.ramp and self.training:  # on several GPUs, each sees a part of the batch
            processes = dist.get_world_size() if dist.is_initialized() else 1
            self.clips_seen.add_(len(out["masks"]) * processes)

        first = int(self.config.background)  # slot 0 is the background, so it is not matched to a motion mask
        early = [masks[:, first:] for masks in out["early_masks"]]
        losses = super().motion_losses({"masks": out["masks"][:, :, first:], "early_masks": early}, moving)

        features, foreground = out["features"].flatten(0, 1), moving.new_ones([])
        if self.background is not None:
            losses["background"] = self.background.loss(features, moving)
            foreground = 1 - out["masks"].flatten(0, 1)[:, :1].flatten(2)
        if self.centroids is not None and self.config.cluster_weight:
            grid = coordinates(out["masks"].shape[3], out["masks"].shape[4], moving.device)
            losses["clusters"] = self.centroids.loss(self.centroids.embedding(features, grid), moving, foreground)
        return losses

    def loss_weights(self) -> dict[str, Any]:
        c = self.config
        weights = super().loss_weights() | {"background": c.motion_weight, "clusters": c.cluster_weight}
        if c.ramp:  # the first steps teach only reconstruction
            done = self.clips_seen / (c.ramp * self.clips_in_run)
            weights["motion"] = c.motion_weight * done.clamp(max=1) ** 3  # the cube keeps it near 0 for longer
        return weights
