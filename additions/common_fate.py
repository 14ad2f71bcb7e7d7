"""Common fate: the two papers in one model, for real video. What moves together is one object.

DINOSAUR's features show where a surface ends, but not which surfaces form one object. So a dog is split into head
and body, and no slot knows whether it holds an object. MoTok's motion masks show whole objects. But they miss
objects and have inexact outlines, and a few videos are not enough to train a ResNet. So here the motion masks teach
a model that already has good features. After training, the model needs no motion, because it has learned what
moving objects look like.

    frames -> frozen ViT -> features -> foreground <- motion masks
                               |            |
                               |      objects, cut out and pasted over each other
                               |            |  which object does each patch show?
                               +-> embedding, in which an object is one cluster -> slots -> masks

Most clips show only one moving object. So motion teaches what an object looks like, but not where one object ends
and the next begins. To teach that, we cut objects out with the foreground mask, and paste them over each other
(nanoslots/training/paste.py). In these pasted pictures we know which object each patch belongs to. From them, the
model learns an embedding in which each object is one tight cluster. Each slot stands for one such cluster.
From frame to frame, the objects are tracked patch by patch (nanoslots/prediction/tracks.py).

Shapes: B clips, T frames, h x w = N patches, features of dimension E, K slots of dimension D, C segments.
Slot 0 is the background. The ViT, slot attention and the decoder come from the two papers' files.

Where the ideas come from:
  - Slots on the frozen features of a video: VideoSAUR (Zadaianchuk et al. 2023).
  - A background slot that learns from motion masks: DIOD (Kara et al. 2024).
  - Appearance corrects the motion masks that it learned from: RCF (Lian et al. 2023).
  - A model learns from pasted copies of its own masks: CutLER (Wang et al. 2023).
  - Objects as clusters of an embedding: Neven et al. (2019).
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from additions.motok_plus import FAR, Centroids, with_background
from dinosaur import BroadcastMLP, ViT, some_patches
from motok import SlotAttention, coordinates, matched_loss, mlp, motion_cost, segments, self_attention

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config:
    """Each comment is also its flag's help."""

    encoder: str = "dinov2_small"  # a name from ENCODERS in dinosaur.py, or the hub name or file of a ViT-S or B
    block: int = 9  # take the features after this ViT block; the last blocks show classes better and outlines worse
    early_block: int = 6  # also take the features after this block, which show more colour and texture; 0 is off
    slots: int = 16  # the largest number of objects in a frame, plus one for the background
    dim: int = 64  # the slot dimension; a multiple of 8
    hidden: int = 128  # width of the decoder
    sample: int = 32  # the number of random patches that the slots must reconstruct in each frame
    motion: Literal["plane", "flow", "parallax", "salient", "files", "gt", "all"] = "salient"  # see docs/data.md
    motion_weight: float = 4.0  # weight of the motion loss, relative to the reconstruction loss
    decay: float = 0.003  # weight decay of the foreground layer; lower it for many videos or many kinds of object
    regroup: bool = True  # use one slot for each object in a frame, and track the objects' ids; see `regroup`
    paste: int = 3000  # train on this many pictures of objects pasted over each other; 0 trains on the clips
    photo_bias: float = 2.5  # in a photo, add this to the foreground logits, to also find objects that never move
    locality: float = 2.0  # initial weight of position in the embedding; raise it for small objects
    refine: int = 120  # outside training, fit masks to the frame's edges, at a short side of N pixels; 0 is off
    vit_every: int = 3  # the ViT sees every nth frame; the masks of the frames in between are interpolated
    height: int = 238  # frames are resized to this many rows
    width: int = 420  # frames are resized to this many columns; both sides must be multiples of the patch size
    frames: int = 1  # frames in a training clip, counting only the frames that the ViT sees
    flip: bool = False  # mirror half of the training samples; doubles the feature cache
    steps: int = 1500  # updates of the weights
    batch_size: int = 8  # samples in one step, summed over all processes
    optimizer: Literal["adam", "muon"] = "muon"  # muon learns more in a short run
    lr: float = 1e-3  # peak learning rate; lower it if the loss jumps
    warmup: int = 20  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "linear"  # how the learning rate falls
    half_life: int = 100_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed
    background: ClassVar[bool] = True  # slot 0 is the background

    def __post_init__(self) -> None:
        if self.dim % 8 or self.slots < 2 or self.block < 1 or self.sample < 1:
            raise ValueError("--dim must be a multiple of 8, --slots 2 or more, and --block and --sample 1 or more")


def preset(name: str, data: str) -> Config:
    """`quick` is for a CPU. `gpu` has larger frames and trains longer. There is no paper, so `paper` equals `gpu`."""
    config = Config()
    if data in ("toy", "shapes", "npy", "tri_pd", "kitti") or data.startswith(("movi", "scenes")):
        # In crowded scenes the motion masks themselves show several objects, so no pasting is needed.
        slots = {"toy": 8, "shapes": 8, "npy": 8, "movi_a": 11, "movi_b": 11, "movi_c": 11}.get(data, 24)
        config = Config(slots=slots, locality=4.0, frames=2, steps=1000)
        config = replace(config, regroup=False, paste=0, early_block=0, photo_bias=0.0)
        if data in ("tri_pd", "kitti"):
            config = replace(config, motion="files" if data == "tri_pd" else "flow", height=196, width=490)
        else:
            config = replace(config, motion="parallax", height=224, width=224, refine=128)
    if name == "quick":
        return config
    height, width = (round(side * 1.5 / 14) * 14 for side in (config.height, config.width))
    config = replace(config, height=height, width=width, dim=128, hidden=512, batch_size=16, steps=20_000)
    if not config.paste:
        config = replace(config, frames=4)
    return config


# ---- What is an object? ------------------------------------------------------------------------


class Foreground(nn.Module):
    """One number for each patch: does it look like the objects that moved in the training clips?

    It is a single linear layer, on purpose. The motion masks have mistakes that do not depend on appearance:
    they miss a resting leg, or include a piece of road. A layer this simple cannot learn those mistakes.
    So its masks are better than the motion masks that it learned from.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        nn.init.zeros_(self.linear.weight)

    def loss(self, features: Tensor, moving: Tensor, decay: float) -> Tensor:
        """Teach the layer to predict, from features (B, N, E), the share of each patch that moves (B, N)."""
        logits = self.linear(features)[..., 0].float()
        # A moving patch is surely an object. A still patch may be an object at rest, so it gets half the weight.
        error = F.binary_cross_entropy_with_logits(logits, moving, pos_weight=logits.new_full([], 2.0))
        # Without weight decay, the layer memorises the few dogs and cars that it is shown. With small weights,
        # it can learn only what all these objects have in common. That also holds for new kinds of object.
        return error + decay * sum(p.square().sum() for p in self.parameters())

    def forward(self, features: Tensor, bias: float = 0.0) -> Tensor:
        """From features (B, N, E), compute each patch's foreground score (B, N), from 0 to 1."""
        chance = (self.linear(features)[..., 0].float() + bias).sigmoid()
        # An unfamiliar object scores low, but still higher than the background around it. So we divide by the
        # frame's highest score. We divide by at least 0.5, so that a frame without objects stays background.
        return chance / chance.amax(1, keepdim=True).clamp(min=0.5)


# ---- Where does one object end and the next begin? ---------------------------------------------

# REACH and TWIN are squared distances in the embedding. A slot's centre is the mean embedding of its patches.
REACH = 3.0  # at this distance from a centre, a patch belongs to the slot with a probability of 0.5
TWIN = 3.3  # two centres that are closer than this belong to the same object
LEAST = 0.004  # the smallest share of a frame that an object must cover


def distances(centres: Tensor, x: Tensor) -> Tensor:
    """|centre - x|^2 for centres (B, K, 16) and embeddings (B, N, 16): (B, K, N)."""
    with torch.autocast(x.device.type, enabled=False):
        return centres.square().sum(-1, keepdim=True) - 2 * centres @ x.mT + x.square().sum(-1)[:, None]


def cluster_loss(x: Tensor, moving: Tensor) -> Tensor:
    """Teach the embeddings (B, N, 16) to form one cluster for each segment (B, C, N), far from the other clusters."""
    areas = moving.sum(-1)  # (B, C)
    present = areas > 0.5
    centres = F.normalize(moving.square(), p=1, dim=2) @ x
    gaps = distances(centres.float(), x)  # (B, C, N)

    # First term: a centre should reach its own patches and no others. This is the Dice loss of the centre's mask.
    reached = (REACH - gaps).sigmoid() * moving.sum(1, keepdim=True)
    overlaps = 2 * (reached * moving).sum(-1) / (reached.square().sum(-1) + moving.square().sum(-1) + 1e-3)
    # Second term: each patch should be nearer to its own centre than to the other centres.
    nearest = (-gaps).masked_fill(~present[..., None], -1e4).log_softmax(dim=1)
    mistakes = -(nearest * moving).sum(-1) / (areas + 1e-3)
    return ((1 - overlaps + mistakes / 2) * present).sum() / present.sum().clamp(min=1)


def settle(x: Tensor, solid: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Run two rounds of k-means. Returns the centres and their areas.

    `solid` (B, 1, N) weights each patch by how surely it is foreground. A centre uses only the patches within REACH.
    """
    for _ in range(2):
        gaps = distances(centres, x)
        held = (-2 * gaps).softmax(dim=1) * (REACH - gaps).sigmoid() * solid  # (B, K, N)
        areas = held.sum(-1, keepdim=True)
        means = (held @ x).float() / (areas + 1e-8)
        centres = torch.where(areas > LEAST * x.shape[1] / 2, means, FAR)  # a slot with too few patches is idle
    return centres, areas


def regroup(x: Tensor, foreground: Tensor, slots: int) -> Tensor:
    """Find a centre (B, slots, 16) for each cluster in the foreground (B, 1, N). The remaining slots are idle.

    Slot attention divides a frame among all its slots, even if there are few objects. Here the number of slots
    in use depends on the scene. In this section, K counts only the objects' slots, without slot 0.
    """
    solid = foreground.square() * (foreground > 0.5)
    centres, areas = x.new_full((len(x), slots, 16), FAR), x.new_zeros(len(x), slots, 1)

    # A patch is unclaimed if no centre reaches it. In each round, one idle slot starts where the unclaimed
    # patches are densest in the embedding, if there are enough of them for an object.
    neighbours = (REACH / 2 - distances(x, x)).sigmoid()  # (B, N, N)
    for _ in range(centres.shape[1]):
        unclaimed = solid * (distances(centres, x).amin(1, keepdim=True) - REACH).sigmoid()  # (B, 1, N)
        crowds, where = ((unclaimed @ neighbours) * (unclaimed > 0.2)).max(2, keepdim=True)  # (B, 1, 1) each
        idle = centres[..., :1] == FAR
        starts = idle & (idle.cumsum(1) == 1) & (crowds > LEAST * x.shape[1])  # (B, K, 1): the first idle slot
        goes_on = starts.any()
        if x.is_cpu and not goes_on:  # on a GPU, this test would make the CPU wait in every round
            break
        moved, new_areas = settle(x, solid, torch.where(starts, x.take_along_dim(where, 1), centres))
        centres, areas = torch.where(goes_on, moved, centres), torch.where(goes_on, new_areas, areas)

    # If two slots hold the same object, the smaller slot becomes idle.
    for _ in range(2):
        is_twin = (distances(centres, centres) < TWIN) & (areas < areas.mT)  # (B, K, K)
        centres, areas = settle(x, solid, centres.masked_fill(is_twin.any(2, keepdim=True), FAR))
    return centres


# ---- The model ---------------------------------------------------------------------------------


class Model(nn.Module):
    """A batch holds "video" (B, T, 3, H, W) in 0..1 or its "features", and for training "motion" ids."""

    temporal = True

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = ["video", "motion"]
        self.frozen = ViT(c.encoder)
        del self.frozen.blocks[c.block :]
        width, patch = self.frozen.dim * (2 if c.early_block else 1), self.frozen.patch
        if c.height % patch or c.width % patch:
            raise ValueError(f"--height and --width must be multiples of the encoder's patch, {patch}")
        self.foreground = Foreground(width)
        self.project = nn.Linear(width, c.dim)
        self.position = nn.Linear(2, c.dim)
        self.mlp = mlp(c.dim, c.dim)
        self.first_slots = nn.Parameter(torch.randn(c.slots, c.dim))
        self.predictor = nn.Identity() if c.regroup else self_attention(c.dim)
        self.centroids = Centroids(c.dim, c.locality)
        self.slot_attention = SlotAttention(c.dim)
        self.decoder = BroadcastMLP(c.dim, width, c.hidden, 3, c.height // patch, c.width // patch)

    def frozen_encoder(self) -> ViT:
        return self.frozen

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The features (B, T, h, w, E). Each patch is normalised, as a ViT gives a few patches far larger values."""
        B, T, _, H, _ = video.shape
        outputs = [self.frozen.embed(video.flatten(0, 1))]
        for block in self.frozen.blocks:
            outputs.append(block(outputs[-1]))
        early = min(self.config.early_block, len(self.frozen.blocks))
        kept = [outputs[early], outputs[-1]] if early else [outputs[-1]]
        features = torch.cat([F.layer_norm(x[:, 1:], x.shape[-1:]) for x in kept], dim=-1)  # without the class token
        return features.view(B, T, H // self.frozen.patch, -1, features.shape[-1])

    def embed(self, features: Tensor) -> Tensor:
        """From features (B, h, w, E), compute the embedding (B, N, 16).

        Like the foreground layer, it is linear. A deeper network does better on pasted pictures,
        but worse on real pictures.
        """
        _, h, w, _ = features.shape
        grid = coordinates(h, w, features.device) * features.new_tensor([h, w]) / min(h, w)  # same scale for y and x
        return self.centroids.embedding(self.project(features.flatten(1, 2)), grid)

    def find_clusters(self, features: Tensor, bias: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """One frame's features (B, h, w, E) give masks (B, K, N), slots (B, K, D) and the foreground (B, N)."""
        B, h, w, _ = features.shape
        slots = self.first_slots.expand(B, -1, -1)
        # Detach the foreground and the embedding. Each has its own loss, and no other loss should change them.
        x, patches = self.embed(features).detach(), features.flatten(1, 2)
        # The foreground loss gives objects double weight, because motion masks miss some objects.
        # The masks of pasted pictures miss nothing, so we undo that by halving the odds.
        odds = -math.log(2) if self.config.paste else 0.0
        foreground = self.foreground(patches, odds).detach()[:, None]  # (B, 1, N)
        if bias:  # widen the foreground of a photo, unless the photo shows no object
            is_empty = foreground.amax(2, keepdim=True) < 0.5
            foreground = torch.where(is_empty, foreground, self.foreground(patches, odds + bias)[:, None])
        centres = regroup(x, foreground, slots.shape[1] - 1)

        gaps = distances(centres, x)  # (B, K - 1, N)
        # A patch that is far from all centres counts as background.
        held = foreground * (4 * REACH - gaps.amin(1, keepdim=True)).sigmoid()
        masks = torch.cat([1 - held, held * (-2 * gaps).softmax(dim=1)], dim=1)

        # A centre only says which patches form an object. To describe the object, each slot reads those patches.
        read = self.mlp(self.project(patches).detach() + self.position(coordinates(h, w, x.device)))
        slots, _ = self.slot_attention(slots, read, masks.clamp(min=1e-20).log())
        return masks, slots, foreground[:, 0]

    def track_fixed_slots(self, features: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Track with a fixed number of slots, as MoTok does. Returns the masks and the next state.

        This is used under --no-regroup, for crowded scenes. All slots are always in use.
        """
        B, h, w, _ = features.shape
        grid = coordinates(h, w, features.device)  # (N, 2)
        features = features.flatten(1, 2)  # (B, N, E)
        foreground = self.foreground(features).detach()[:, None]  # (B, 1, N)
        x = self.mlp(self.project(features) + self.position(grid))  # (B, N, D)
        slots, centres = state or (self.first_slots.expand(B, -1, -1), None)

        for _ in range(1 if state else 2):  # as in MoTok, the slots read the first frame more than once
            slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
            embedded, pull = self.centroids(x, grid, centres, slots.shape[1], among=foreground[:, 0] > 0.5)
            # Slot 0 gets the background. The other slots compete only for the foreground, so no slot
            # is wasted on the sky, or drifts onto the sky later.
            offered = with_background(foreground, pull).clamp(min=1e-20)
            slots, attention = self.slot_attention(slots, x, offered.log())  # (B, K, D), (B, K, N)
            masks = with_background(foreground, attention.clamp(min=1e-20).log())
            centres = self.centroids.move(embedded, masks.square())  # (B, K, 16)
        return masks, (slots, centres)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots (B, T, K, D), masks (B, T, K, h, w), the features and the state; with "motion", also the losses."""
        c = self.config
        features = batch["features"] if "features" in batch else self.encode(batch["video"])
        features = features.float()
        B, T, h, w, _ = features.shape

        out: dict[str, Any] = {"features": features}
        if c.regroup:  # each frame is processed alone; nanoslots/prediction/tracks.py links the objects over time
            found = self.find_clusters(features.flatten(0, 1), c.photo_bias if "photo" in batch else 0.0)
            masks, slots, out["foreground"] = (x.unflatten(0, (B, T)) for x in found)
        else:
            history = []
            for frame in features.unbind(1):
                masks, state = self.track_fixed_slots(frame, state)
                history.append((masks, state[0]))
            masks, slots = (torch.stack(frames, 1) for frames in zip(*history, strict=True))
        out |= {"slots": slots, "masks": masks.unflatten(3, (h, w)), "state": state}
        if "motion" not in batch:
            return out

        # From here on frames are independent: B and T become one axis.
        slots, masks, target = slots.flatten(0, 1), masks.flatten(0, 1), features.reshape(B * T, h * w, -1)
        moving = segments(batch["motion"].flatten(0, 1), count=2 * c.slots, cell=self.frozen.patch)  # (BT, C, N)
        losses = {"foreground": self.foreground.loss(target, moving.sum(1), c.decay)}

        if c.regroup:
            losses["motion"] = cluster_loss(self.embed(features.flatten(0, 1)), moving)
        else:  # MoTok's Eq. 1-2: each motion mask teaches the slot that matches it best
            losses["motion"] = matched_loss(motion_cost(masks[:, 1:], moving, dice=0.3), moving)

        # DINOSAUR's Eq. 1: the slots reconstruct the features of a few random patches.
        # This forces each slot to store what its object looks like.
        patches = some_patches(features[0], c.sample if self.training else 0)
        y, _ = self.decoder(slots, features.flatten(0, 1), patches)
        losses["features"] = F.mse_loss(y.float(), target[:, patches])

        loss = losses["foreground"] + c.motion_weight * losses["motion"] + losses["features"]
        return out | {"loss": loss, "losses": losses}
