"""Common fate: the two papers in one model, for real video. What moves together is one thing.

DINOSAUR's features know where surfaces end, but not which of them make a whole: a dog falls into
head and body, and no slot knows that it holds an object. MoTok's motion masks give wholes, but
they miss and smear, and a few videos cannot teach a ResNet to see. So here motion teaches a model
that already sees. After training it needs no motion: it has learned what moving things look like.

    frames -> frozen ViT -> features -> foreground <- motion masks
                               |            |
                               |      things cut out with it, and pasted over each other
                               |            |  whose is each patch?
                               +-> embedding, in which an object is one cluster -> slots -> masks

Most clips show one moving thing, so motion teaches what an object is, but never where one ends and
the next begins. The pasted pictures do (plumbing/paste.py). In them we know which patch is whose,
and the model learns an embedding in which each thing is one tight cluster. A slot is such a cluster:
it follows its object from frame to frame, and starts and ends with it.

Shapes: B clips, T frames, h x w = N patches, E numbers in a feature, K slots of D numbers, C segments.
Slot 0 is the background. The ViT, slot attention and the decoder come from the two papers' files.

The ideas have sources. Slots over frozen features through time are VideoSAUR's (Zadaianchuk et al.
2023). A background slot taught by motion masks is DIOD's (Kara et al. 2024). That appearance corrects
the motion that taught it is RCF's (Lian et al. 2023). Learning from one's own pasted masks is CutLER's
(Wang et al. 2023), and objects as clusters of an embedding are Neven et al.'s (2019).
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor, nn

from dinosaur import MLPDecoder, ViT
from motok import (
    FAR,
    Centroids,
    SlotAttention,
    coordinates,
    match,
    mlp,
    motion_loss,
    segments,
    self_attention,
    with_background,
)

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config:
    """Each comment is also its flag's help."""

    encoder: str = "dinov2_small"  # a name from ENCODERS in dinosaur.py, or the hub name or file of a ViT-S or B
    block: int = 9  # take the features after this block; the last ones say more of kinds and less of outlines
    slots: int = 6  # the most objects in a frame, plus one for the background
    dim: int = 64  # numbers in a slot; a multiple of 8
    hidden: int = 128  # width of the decoder
    sample: int = 32  # patches that the slots must redraw in each frame
    motion: Literal["flow", "parallax", "salient", "files", "gt", "all"] = "salient"  # its masks; see motion.py
    motion_weight: float = 4.0  # of the loss that the masks teach, against redrawing
    decay: float = 0.15  # keeps the foreground's weights small; less for many videos, or many kinds of object
    locality: float = 2.0  # how much nearness counts at first; more for small objects
    wholes: bool = True  # outside training, each connected piece of foreground goes to one slot; no preset has it
    background: bool = True  # slot 0 is the background; off, it is drawn and scored like any other
    zoom: float = 1.0  # outside training, enlarge frames by this much, for finer masks
    refine: int = 120  # outside training, fit masks to the frame's edges, at this short side; 0 is off
    vit_every: int = 3  # the ViT sees every nth frame; the masks between are blended
    height: int = 238  # frames are resized to this many rows
    width: int = 420  # and this many columns; both are multiples of the encoder's patch
    frames: int = 2  # frames in a training clip, of those that the ViT sees
    flip: bool = False  # mirror half of the training samples; doubles the feature cache
    steps: int = 500  # updates of the weights
    batch_size: int = 8  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "muon"  # muon gets further in a short run
    lr: float = 1e-3  # peak learning rate; lower it if the loss jumps
    warmup: int = 20  # steps over which the rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "linear"  # how the rate then falls
    half_life: int = 100_000  # steps in which the exponential schedule halves the rate
    clip: float = 1.0  # longest gradient allowed
    regroup: bool = False  # slots start and end with their objects, which get lasting ids; see `regroup`
    paste: int = 0  # train on this many pictures of things pasted over each other, not on the clips themselves
    early_block: int = 0  # also take the features after this block, which know more of colour and texture
    photo_bias: float = 0.0  # in a photo, add this to the foreground's logits, so that it takes what never moves too

    def __post_init__(self) -> None:
        if self.dim % 8 or self.slots < 2 or self.block < 1 or self.sample < 1:
            raise ValueError("--dim must be a multiple of 8, --slots 2 or more, and --block and --sample 1 or more")


INHERITED = "regroup", "early_block", "paste", "wholes"  # --init_from takes these from its checkpoint


def preset(name: str, data: str) -> Config:
    """`quick` is for a CPU. There is no paper to follow, so `paper` is `gpu`: finer and longer."""
    config = Config(
        wholes=False, regroup=True, paste=3000, early_block=6, photo_bias=2.5, slots=16, decay=0.003, frames=1,
        steps=1500,
    )  # fmt: skip
    if data in ("toy", "shapes", "scenes", "npy", "tri_pd", "kitti") or data.startswith("movi"):
        # In crowded scenes the motion masks themselves show several objects, so nothing need be pasted.
        slots = {"toy": 8, "shapes": 8, "npy": 8, "movi_a": 11, "movi_b": 11, "movi_c": 11}.get(data, 24)
        config = Config(slots=slots, wholes=False, decay=0.003, locality=4.0, steps=1000)
        if data in ("tri_pd", "kitti"):
            config = replace(config, motion="files" if data == "tri_pd" else "flow", height=196, width=490)
        else:
            config = replace(config, motion="parallax", height=224, width=224, refine=128)
    if name == "quick":
        return config
    height, width = (round(side * 1.5 / 14) * 14 for side in (config.height, config.width))
    config = replace(config, height=height, width=width, dim=128, hidden=512, batch_size=16, steps=20_000)
    return replace(config, paste=10_000) if config.paste else replace(config, frames=4)


# ---- What is an object? ------------------------------------------------------------------------


class Foreground(nn.Module):
    """One number for each patch: does it look like the things that were seen to move?

    It is a single linear layer, on purpose. The motion masks are wrong in ways that follow no
    look: they miss a resting leg, and take in some road. A layer this weak cannot learn those
    mistakes, so its masks come out better than the ones that taught it.
    """

    def __init__(self, features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(features, 1)
        nn.init.zeros_(self.linear.weight)

    def loss(self, features: Tensor, moving: Tensor, decay: float) -> Tensor:
        """Features (B, N, E), against the share of each patch that moves (B, N)."""
        logits = self.linear(features)[..., 0].float()
        # A patch that moves is surely an object. One that does not may be an object at rest, so it counts half.
        error = F.binary_cross_entropy_with_logits(logits, moving, pos_weight=logits.new_full([], 2.0))
        # Unchecked, the layer learns the few dogs and cars that it is shown. Small weights leave it
        # only what they all share, which is also what a new kind of object has.
        return error + decay * sum(p.square().sum() for p in self.parameters())

    def forward(self, features: Tensor, bias: float = 0.0) -> Tensor:
        """Features (B, N, E) give 0 to 1, (B, N)."""
        chance = (self.linear(features)[..., 0].float() + bias).sigmoid()
        # An unfamiliar object scores lower all over, but still above its ground. So each patch is
        # measured against the frame's best, unless even that is more likely ground.
        return chance / chance.amax(1, keepdim=True).clamp(min=0.5)


# ---- Where does one end and the next begin? ----------------------------------------------------

REACH = 3.0  # the squared distance, in the embedding, at which a patch is as likely a slot's as not
TWIN = 3.3  # and below which two slots hold one object
LEAST = 0.004  # the share of a frame that an object must cover


def distances(centres: Tensor, x: Tensor) -> Tensor:
    """|centre - x|^2 for centres (B, K, 16) and embeddings (B, N, 16): (B, K, N)."""
    with torch.autocast(x.device.type, enabled=False):
        return centres.square().sum(-1, keepdim=True) - 2 * centres @ x.mT + x.square().sum(-1)[:, None]


def cluster_loss(x: Tensor, moving: Tensor) -> Tensor:
    """Teach embeddings (B, N, 16) to make each segment (B, C, N) one cluster, which no other is near."""
    areas = moving.sum(-1)  # (B, C)
    present = areas > 0.5
    centres = F.normalize(moving.square(), p=1, dim=2) @ x
    gaps = distances(centres.float(), x)  # (B, C, N)

    # Alone, a centre should reach its own patches and no others: the Dice loss of the mask that it would make.
    reached = (REACH - gaps).sigmoid() * moving.sum(1, keepdim=True)
    overlaps = 2 * (reached * moving).sum(-1) / (reached.square().sum(-1) + moving.square().sum(-1) + 1e-3)
    # Together, each patch should be nearest to its own centre.
    nearest = (-gaps).masked_fill(~present[..., None], -1e4).log_softmax(dim=1)
    mistakes = -(nearest * moving).sum(-1) / (areas + 1e-3)
    return ((1 - overlaps + mistakes / 2) * present).sum() / present.sum().clamp(min=1)


def settle(x: Tensor, solid: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Two rounds of k-means over the `solid` patches (B, 1, N) within reach. Returns the centres, and their areas."""
    for _ in range(2):
        gaps = distances(centres, x)
        held = (-2 * gaps).softmax(dim=1) * (REACH - gaps).sigmoid() * solid  # (B, K, N)
        areas = held.sum(-1, keepdim=True)
        means = (held @ x).float() / (areas + 1e-8)
        centres = torch.where(areas > LEAST * x.shape[1] / 2, means, FAR)  # a slot with nothing left is idle
    return centres, areas


def regroup(x: Tensor, foreground: Tensor, centres: Tensor) -> Tensor:
    """Bring the last frame's centres (B, K, 16) up to date, so that each cluster in the foreground (B, 1, N) has one.

    Slot attention shares a frame out among all its slots, however few the objects. Here the number follows the scene.
    In this section K counts the objects' slots only, without slot 0.
    """
    solid = foreground.square() * (foreground > 0.5)
    centres, areas = settle(x, solid, centres)  # the slots follow their objects

    # An idle slot starts where the patches that no slot reaches lie thickest, if they are enough for an object.
    neighbours = (REACH / 2 - distances(x, x)).sigmoid()  # (B, N, N)
    for _ in range(centres.shape[1]):
        unclaimed = solid * (distances(centres, x).amin(1, keepdim=True) - REACH).sigmoid()  # (B, 1, N)
        crowds, where = ((unclaimed @ neighbours) * (unclaimed > 0.2)).max(2, keepdim=True)  # (B, 1, 1) each
        idle = centres[..., :1] == FAR
        starts = idle & (idle.cumsum(1) == 1) & (crowds > LEAST * x.shape[1])  # (B, K, 1): the first idle slot
        if not starts.any():
            break
        centres, areas = settle(x, solid, torch.where(starts, x.take_along_dim(where, 1), centres))

    # Of two slots on one object, the smaller gives it up.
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
        self.decoder = MLPDecoder(c.dim, width, c.hidden, 3, c.height // patch, c.width // patch)

    def frozen_encoder(self) -> ViT:
        return self.frozen

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        """The features, (B, T, h, w, E). Each is brought to one scale: a few of a ViT's patches are far louder."""
        B, T, _, H, _ = video.shape
        outputs = [self.frozen.embed(video.flatten(0, 1))]
        for block in self.frozen.blocks:
            outputs.append(block(outputs[-1]))
        early = min(self.config.early_block, len(self.frozen.blocks))
        kept = [outputs[early], outputs[-1]] if early else [outputs[-1]]
        features = torch.cat([F.layer_norm(x[:, 1:], x.shape[-1:]) for x in kept], dim=-1)  # without the class token
        return features.view(B, T, H // self.frozen.patch, -1, features.shape[-1])

    def embed(self, features: Tensor) -> Tensor:
        """Features (B, h, w, E) give the embedding (B, N, 16). Like the foreground it is linear: a deeper one
        does better on pasted pictures, and worse on real ones."""
        _, h, w, _ = features.shape
        grid = coordinates(h, w, features.device) * features.new_tensor([h, w]) / min(h, w)  # as far across as down
        return self.centroids.embedding(self.project(features.flatten(1, 2)), grid)

    def group(self, features: Tensor, state: Any, bias: float = 0.0) -> tuple[Tensor, Any]:
        """One frame's features (B, h, w, E) give masks (B, K, N), and the next state, whose first item is the slots."""
        B, h, w, _ = features.shape
        slots = self.first_slots.expand(B, -1, -1)
        centres = state[1] if state else features.new_full((B, slots.shape[1] - 1, 16), FAR)
        # Detached: the foreground and the embedding have losses of their own, which no other must bend.
        x, patches = self.embed(features).detach(), features.flatten(1, 2)
        odds = -math.log(2) if self.config.paste else 0.0  # pasted masks miss nothing, so undo the loss's doubling
        foreground = self.foreground(patches, odds).detach()[:, None]  # (B, 1, N)
        if bias:  # a photo's wider foreground, unless the photo is empty
            is_empty = foreground.amax(2, keepdim=True) < 0.5
            foreground = torch.where(is_empty, foreground, self.foreground(patches, odds + bias)[:, None])
        centres = regroup(x, foreground, centres)

        gaps = distances(centres, x)  # (B, K - 1, N)
        foreground = foreground * (4 * REACH - gaps.amin(1, keepdim=True)).sigmoid()  # far from all slots is ground
        masks = torch.cat([1 - foreground, foreground * (-2 * gaps).softmax(dim=1)], dim=1)

        # A centre says where its object is. For a vector that says what it is, each slot reads its patches.
        read = self.mlp(self.project(patches).detach() + self.position(coordinates(h, w, x.device)))
        slots, _ = self.slot_attention(slots, read, bias=masks.clamp(min=1e-20).log())
        return masks, (slots, centres, None)

    def step(self, features: Tensor, state: Any) -> tuple[Tensor, Any]:
        """As `group`, without --regroup: MoTok's slots, all of which are always in use. It suits crowded scenes."""
        B, h, w, _ = features.shape
        grid = coordinates(h, w, features.device)  # (N, 2)
        features = features.flatten(1, 2)  # (B, N, E)
        foreground = self.foreground(features).detach()[:, None]  # (B, 1, N)
        x = self.mlp(self.project(features) + self.position(grid))  # (B, N, D)
        slots, centres, past = state or (self.first_slots.expand(B, -1, -1), None, None)

        for _ in range(1 if state else 2):  # as in MoTok, the first frame gets a second look
            slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
            embedded, pull = self.centroids(x, grid, centres, slots.shape[1], among=foreground[:, 0] > 0.5)
            # Slot 0 is offered the background. The others compete for the foreground alone, so none
            # of them is wasted on the sky, and none can wander off onto it.
            offered = with_background(foreground, pull).clamp(min=1e-20)
            slots, attention = self.slot_attention(slots, x, bias=offered.log())  # (B, K, D), (B, K, N)
            shares = attention[:, 1:].clamp(min=1e-20).log().softmax(dim=1)  # among the objects' slots alone

            if self.config.wholes and not self.training:
                shares, past = wholes(shares, foreground.view(B, h, w), features, past)
            masks = torch.cat([1 - foreground, foreground * shares], dim=1)
            weights = F.normalize(masks.detach().square() + 1e-8, p=1, dim=2)
            centres = weights @ embedded  # (B, K, 16)
        return masks, (slots, centres, past)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots (B, T, K, D), masks (B, T, K, h, w), the features and the state; with "motion", also the losses."""
        c = self.config
        features = batch["features"] if "features" in batch else self.encode(batch["video"])
        features = features.float()
        B, T, h, w, _ = features.shape

        all_slots, all_masks, bias = [], [], c.photo_bias if "photo" in batch else 0.0
        for frame in features.unbind(1):
            masks, state = self.group(frame, state, bias) if c.regroup and not c.wholes else self.step(frame, state)
            all_slots.append(state[0])
            all_masks.append(masks)
        slots, masks = torch.stack(all_slots, 1), torch.stack(all_masks, 1)  # (B, T, K, D), (B, T, K, N)
        out = {"slots": slots, "masks": masks.unflatten(3, (h, w)), "state": state, "features": features}
        if "motion" not in batch:
            return out

        # From here on frames are independent: B and T become one axis.
        slots, masks, target = slots.flatten(0, 1), masks.flatten(0, 1), features.reshape(B * T, h * w, -1)
        moving = segments(batch["motion"].flatten(0, 1), count=2 * c.slots, cell=self.frozen.patch)  # (BT, C, N)
        losses = {"foreground": self.foreground.loss(target, moving.sum(1), c.decay)}

        if c.regroup:
            losses["motion"] = cluster_loss(self.embed(features.flatten(0, 1)), moving)
        else:  # MoTok's Eq. 1-2: each motion mask teaches the slot that suits it best
            losses["motion"] = motion_loss(masks[:, 1:], moving, dice=0.3)

        # DINOSAUR's Eq. 1: the slots redraw the features, of a random few patches. This asks a
        # slot to keep what its object looks like.
        some = torch.randperm(h * w, device=target.device)[: c.sample]
        redrawn, _ = self.decoder(slots, self.decoder.positions(h, w)[some])
        losses["features"] = F.mse_loss(redrawn.float(), target[:, some])

        loss = losses["foreground"] + c.motion_weight * losses["motion"] + losses["features"]
        return out | {"loss": loss, "losses": losses}


# ---- For checkpoints with --wholes, whose slots never learned to tell two objects apart ---------


def pieces(foreground: np.ndarray, count: int) -> np.ndarray:
    """The largest connected pieces of a map (h, w), as (count, N). Every other patch joins the nearest of them."""
    labels, _ = ndimage.label(foreground > 0.5, np.ones((3, 3)))
    areas = np.bincount(labels.ravel())[1:]
    largest = 1 + np.argsort(-areas, kind="stable")[:count]
    largest = largest[areas[largest - 1] >= min(3, areas.max(initial=0))]  # a speck is a stray part of something
    _, nearest = ndimage.distance_transform_edt(~np.isin(labels, largest), return_indices=True)
    labels = labels[tuple(nearest)].ravel()
    found = np.zeros((count, len(labels)), np.float32)
    found[: len(largest)] = labels == largest[:, None]
    return found


def wholes(shares: Tensor, foreground: Tensor, features: Tensor, past: Any) -> tuple[Tensor, Any]:
    """Turn the slots' `shares` (B, K, N) of the foreground (B, h, w) into whole objects.

    Slots that have nothing to hold would take a head or a wheel. So each connected piece goes to
    one slot. Only things that have been seen apart keep a slot each when they come to touch.
    `past` is where each slot has been of late (B, K, N), and how it looked there (B, K, E).
    Here K counts the objects' slots only, without slot 0.
    """
    B, K, _ = shares.shape
    recent, looks = past or (torch.zeros_like(shares), features.new_zeros(B, K, features.shape[-1]))
    found = [pieces(frame, count=K) for frame in foreground.cpu().numpy()]
    parts = torch.from_numpy(np.stack(found)).to(shares.device)  # (B, C, N)
    foreground = foreground.flatten(1)[:, None]  # (B, 1, N)
    solid = foreground.square() * (foreground > 0.5)
    bodies = parts * solid  # (B, C, N): each piece without the ground around it

    # A piece votes for the slot that was there before; a new one, for the slot that attends to it.
    overlaps = bodies @ recent.mT  # (B, C, K)
    votes = overlaps + 0.2 * bodies @ shares.mT
    owners = match(votes.max() - votes, present=parts.sum(-1) > 0)  # (B, C, K)

    # A slot that is left without a piece is a guest in the one that its object has walked into,
    # unless it is small against that piece: then it was a leg or a wheel, and is given up.
    homeless = owners.sum(1, keepdim=True) == 0  # (B, 1, K)
    slot_areas, piece_areas = recent.sum(-1)[:, None], bodies.sum(-1, keepdim=True)
    guests = homeless & (overlaps > 0.1 * slot_areas) & (slot_areas > 0.15 * piece_areas)

    # Each patch goes to its piece's owner, or to a guest if it looks more like that one.
    allowed = (owners + guests).mT @ parts > 0  # (B, K, N)
    alike = F.normalize(looks, dim=-1) @ F.normalize(features, dim=-1).mT
    best = alike.masked_fill(~allowed, -2).argmax(1)  # (B, N)
    given = F.one_hot(best, K).mT.float()

    held = given * solid
    recent = torch.maximum(0.7 * recent, held)  # a slow fade lets a slot wait for an object that is hidden
    seen = F.normalize(held, p=1, dim=2) @ features  # (B, K, E)
    return given, (recent, looks.lerp(seen, 0.3))


if __name__ == "__main__":
    model = Model(preset("quick", "toy"))  # downloads DINOv2-small once, 88 MB
    out = model({"video": torch.rand(2, 2, 3, 112, 112), "motion": torch.randint(3, (2, 2, 112, 112))})
    out["loss"].backward()
    print("slots", tuple(out["slots"].shape), "masks", tuple(out["masks"].shape), "loss", out["loss"].item())
