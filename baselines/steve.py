"""STEVE: Simple Unsupervised Object-Centric Learning for Complex and Naturalistic Videos (Singh et al.,
NeurIPS 2022, arXiv 2205.14065).

The idea: SAVi's tracking with SLATE's decoder. The slots of each frame are the prompt of a language
model, which must predict the frame's tokens one after another. So strong a decoder can learn from
plain video, with no flow or depth. It pays in time and memory, as every token attends to all before it.

    frame t -> ResNet -> ConvGRU -> slot attention -> slots -> predictor -> on to frame t + 1
       |                                                |
       +-> dVAE encoder -> tokens -- shifted by one --> Transformer -> next token     L_CE
                             +-> dVAE decoder -> frame                                L_dVAE

    --motion flow          STEVE-m: MoTok's motion loss on the slots' attention (its Table 3, on TRI-PD)
    --decoder perceiver    STEVE-p: tokens read the slots, but not each other (MoTok's Table E)

Shapes: B clips, T frames, H x W pixels, N positions (a quarter of each side), L tokens from a
vocabulary of M, K slots of dimension D, C motion segments.

This is the model as the MoTok paper runs it (its Appendix D.2): MoTok's encoder, slots and schedule,
with SLATE's dVAE and Transformer. It departs from those as motok.py and slate.py do, chiefly in these:
  - The losses are means, not sums, which gives the motion loss more weight. One rate serves all weights.
  - One draw of the noise gives both the blend that the dVAE decodes and the token to predict.
  - The Transformer is PyTorch's own, and the position code starts as random waves.
  - `quick` and `gpu` use Muon, mirror clips, weigh motion more, and have the additions below.
    Without those, a short run cuts each frame into tiles.

`paper` needs --grad_accum on one GPU: on MOVi-E, a batch's logits alone take 6 GB, several times over.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.distributed as dist
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config:
    """The defaults are MoTok's Appendix D for MOVi-E. Each comment is also its flag's help."""

    slots: int = 24  # the most objects in a scene, plus one for the background
    decoder: Literal["transformer", "perceiver"] = "transformer"  # perceiver makes STEVE-p
    motion: Literal["none", "plane", "flow", "parallax", "salient", "files", "gt", "all"] = "none"  # for STEVE-m
    motion_weight: float = 1.0  # of STEVE-m's motion loss; lower it if the motion masks are poor
    channels: int = 64  # width of the ResNet's first two stages; the last two have twice that
    blocks: int = 2  # residual blocks in each of the four stages; 2 makes a ResNet-18
    memory: int = 128  # channels of the ConvGRU
    dim: int = 64  # the slot dimension; a multiple of 8
    iterations: int = 1  # rounds of competition among the slots in each frame
    hidden: int = 192  # width of the decoder
    layers: int = 8  # blocks of the Transformer
    heads: int = 4  # attention heads of the decoder
    dropout: float = 0.1  # share of its activations that training zeroes
    tokens: int = 4096  # size of the dVAE's vocabulary
    patch: Literal[2, 4, 8] = 4  # pixels on a side of one token; 8 makes the decoder over four times cheaper
    vae_width: int = 64  # channels of the dVAE
    vae_depth: int = 2  # more 1x1 layers in the dVAE: twice so many to encode, so many at each size to decode
    cooling: int = 30_000  # steps over which the Gumbel-softmax cools from 1 to 0.1
    height: int = 128  # frames are resized to this many rows
    width: int = 128  # and this many columns; both are multiples of 8
    frames: int = 6  # frames in a training clip; more teaches tracking, and costs in proportion
    flip: bool = False  # mirror half of the training samples; helps on small data sets
    steps: int = 76_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 5e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 3000  # steps over which the rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the rate then falls
    half_life: int = 50_000  # steps in which the exponential schedule halves the rate
    clip: float = 1.0  # largest gradient norm allowed
    # Options that the papers lack:
    head_start: bool = False  # slot attention starts out as k-means, and the predictor at rest
    centre: bool = False  # slots read each image's features less their mean; see `centred`
    colour: bool = False  # the decoder is told each slot's mean colour and place; see `with_colour`
    palette: bool = False  # tokens start out as colours, and are predicted without their noise; see `palette_encoder`
    hide: float = 0.0  # share of the earlier tokens that training hides from the decoder, so that it must ask the slots

    def __post_init__(self) -> None:
        if self.height % 8 or self.width % 8 or self.dim % 8 or self.channels % 8 or self.hidden % self.heads:
            raise ValueError("--height, --width, --dim and --channels must be multiples of 8, and --hidden of --heads")
        if self.dropout >= 1 or self.hide > 1 or self.vae_width < 1:
            raise ValueError("--dropout must be below 1, --hide at most 1, and --vae_width above 0")


INHERITED = "patch", "centre", "colour", "palette"  # --init_from takes these from its checkpoint


def preset(name: str, data: str) -> Config:
    """`paper` is MoTok's Appendix D. `quick` takes minutes on a CPU, and `gpu` is `quick` made wider and longer."""
    c = Config(slots=11 if data in ("movi_a", "movi_b", "movi_c") else 24)
    if name != "paper":
        c = replace(
            c, slots=c.slots if data.startswith(("movi", "scenes")) else 8,
            motion_weight=8.0, channels=16, blocks=1, memory=32,
            dim=48, hidden=48, layers=1, heads=2, dropout=0.0, tokens=64, vae_width=16, vae_depth=0,
            patch=4, cooling=300, height=64, width=64, frames=2, flip=True,
            head_start=True, centre=True, colour=True, palette=True, hide=0.9,
            steps=1500, batch_size=4, optimizer="muon", warmup=50, schedule="linear",
        )  # fmt: skip
    if name == "gpu":
        c = replace(
            c, channels=32, blocks=2, memory=64, dim=64, hidden=128, layers=4, heads=4, dropout=0.1, tokens=512,
            vae_width=32, vae_depth=1, patch=8, cooling=3000, height=128, width=128, frames=3,
            steps=20_000, batch_size=16, warmup=500,
        )  # fmt: skip
    if name == "paper" and data in ("tri_pd", "kitti"):
        height, width, steps = (480, 968, 58_000) if data == "tri_pd" else (368, 1248, 19_000)
        return replace(c, slots=45, height=height, width=width, frames=5, steps=steps, batch_size=8, clip=0.05)
    return replace(c, frames=1) if data in ("coco", "voc") else c


# ---- From frames to slots: MoTok's encoder and attention ---------------------------------------


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    """A convolution and its BatchNorm, which would cancel a bias."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


def mlp(dim: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, dim))


class Residual(nn.Module):
    """ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(), conv(outputs, outputs, 3))
        self.skip = nn.Identity() if (inputs, stride) == (outputs, 1) else conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.skip(x) + self.body(x))


class Encoder(nn.Module):
    """A ResNet for each frame, then a GRU at every position: a memory that can see motion."""

    def __init__(self, channels: int, blocks: int, memory: int, dim: int) -> None:
        super().__init__()
        self.resnet = nn.Sequential(conv(3, channels, 7, stride=2), nn.ReLU(), Residual(channels, channels, stride=2))
        widths = [channels] * (2 * blocks) + [2 * channels] * (2 * blocks)  # two narrow stages, then two wide ones
        for inputs, outputs in pairwise(widths):
            self.resnet.append(Residual(inputs, outputs))
        self.gates = nn.Conv2d(2 * channels + memory, 2 * memory, 3, padding=1)
        self.candidate = nn.Conv2d(2 * channels + memory, memory, 3, padding=1)
        # Start with a short memory, or the late frames of a long clip would look unlike any in training.
        nn.init.constant_(self.gates.get_parameter("bias")[memory:], 2.0)
        self.project = nn.Sequential(nn.Linear(memory, dim), nn.ReLU())
        self.position = nn.Linear(2, dim)
        self.mlp = mlp(dim, dim)

    def forward(self, video: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Frames (B, T, 3, H, W) and the memory of earlier ones give features (B, T, N, D), and the new memory."""
        B, T = video.shape[:2]
        encoded = self.resnet(video.flatten(0, 1) * 2 - 1).unflatten(0, (B, T))  # (B, T, 2 * channels, h, w)
        if memory is None:
            memory = encoded.new_zeros(B, self.candidate.out_channels, *encoded.shape[3:])
        features = []
        for x in encoded.unbind(1):
            gates = self.gates(torch.cat([x, memory], 1)).sigmoid()
            reset, update = gates.chunk(2, 1)  # how much of the memory to consult, and how much to replace
            candidate = self.candidate(torch.cat([x, reset * memory], 1)).tanh()
            memory = memory + update * (candidate - memory)
            features.append(self.project(memory.flatten(2).mT))  # (B, N, D)
        rows, columns = (torch.linspace(-1, 1, n, device=video.device) for n in encoded.shape[3:])
        places = self.position(torch.cartesian_prod(rows, columns))  # convolutions cannot tell where they are
        return self.mlp(torch.stack(features, 1) + places), memory


class SlotAttention(nn.Module):
    """K slots share out N features, in a few rounds (Locatello et al. 2020)."""

    def __init__(self, dim: int, iterations: int) -> None:
        super().__init__()
        self.iterations = iterations
        self.query = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim, bias=False))
        self.key_value = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim, bias=False))
        self.gru = nn.GRUCell(dim, dim)
        self.mlp = mlp(dim, 2 * dim)

    @torch.no_grad()
    def start_as_k_means(self) -> None:
        """Not in the papers. Random weights need thousands of steps to learn that a slot should keep
        what it reads, and look for the same again. With identity matrices it does so from the first."""
        dim = self.gru.hidden_size
        self.get_parameter("query.1.weight").copy_(2 * torch.eye(dim))
        self.get_parameter("key_value.1.weight").copy_(torch.eye(dim).repeat(2, 1))
        self.gru.weight_ih[2 * dim :] = torch.eye(dim)  # the GRU proposes what was read,
        self.gru.bias_ih[dim : 2 * dim] = -2  # and its gate mostly accepts

    def forward(self, slots: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D) and features (B, N, D) give new slots, and masks (B, K, N)."""
        keys, values = self.key_value(features).chunk(2, -1)  # (B, N, D) each
        for _ in range(self.iterations):
            # A = softmax_K(q k^T / sqrt(D)). It is over slots, so what one slot wins the others lose.
            logits = self.query(slots) @ keys.mT / keys.shape[-1] ** 0.5  # (B, K, N)
            masks = logits.float().softmax(dim=1)

            # slots = GRU(A v / sum_N(A), slots). A mean, so that a large object is no louder than a small one.
            read = F.normalize(masks + 1e-8, p=1, dim=2) @ values  # (B, K, D)
            rows = self.gru(read.flatten(0, 1).to(slots.dtype), slots.flatten(0, 1))  # a row for each slot
            slots = rows.view_as(slots)
            slots = slots.float() + self.mlp(slots)
        return slots, masks


@torch.compiler.disable  # SciPy does the matching, on the CPU
def motion_loss(masks: Tensor, ids: Tensor) -> Tensor:
    """MoTok's Eq. 1-2, for masks (B, K, N) and the ids (B, H, W) of the things that move."""
    labels = torch.arange(1, int(ids.max()) + 2, device=ids.device)  # one spare, so that there is at least one
    one_hot = ids[:, None] == labels[:, None, None]  # (B, C, H, W)
    moving = F.avg_pool2d(one_hot.float(), 4).flatten(2)  # (B, C, N)
    # L_seg(m, A) = -mean(m log A + (1 - m) log(1 - A)), for every segment with every slot
    with torch.autocast(masks.device.type, enabled=False):
        masks = masks * (1 - 2e-6) + 1e-6
        inside, outside = moving @ masks.log().mT, (1 - moving) @ (1 - masks).log().mT  # (B, C, K) each
        cost = -(inside + outside) / masks.shape[-1]
    # Slots have no order, so each segment takes the slot that suits it best, and no two take the same.
    matched, tables = torch.zeros(cost.shape), cost.detach().nan_to_num().cpu()
    for frame, present in enumerate(moving.any(-1).cpu()):
        segments, slots = linear_sum_assignment(tables[frame, present])
        matched[frame, present.nonzero()[segments, 0], slots] = 1
    return (cost * matched.to(cost.device)).sum() / len(cost)


# ---- From frames to tokens, and from slots to tokens -------------------------------------------


def layer(inputs: int, outputs: int, kernel: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(1, outputs), nn.ReLU())


def gumbel_softmax(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """A draw from softmax(logits) over axis 1 that has a gradient (Jang et al. 2017).

    With Gumbel noise added, the largest logit is a fair draw. But an argmax has no gradient, so a
    softmax stands in for it. Warm, that is a blend which learns well; cold, it is nearly one token.
    """
    # z = softmax((logits + g) / tau), with g = -log(-log(u)) and u uniform in 0..1
    uniform = torch.rand(logits.shape, device=logits.device).clamp(1e-20, 1 - 1e-7)
    noise = -torch.log(-torch.log(uniform))
    return ((logits.float() + noise) / temperature).softmax(dim=1)


class DVAE(nn.Module):
    """A discrete VAE: each square of pixels becomes one of M tokens, and the tokens must give the image back."""

    def __init__(self, tokens: int, width: int, depth: int, patch: int, cooling: int, palette: bool = False) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.PixelUnshuffle(patch), layer(3 * patch**2, width))
        self.encoder.extend(layer(width, width) for _ in range(2 * depth + 2))
        self.encoder.append(nn.Conv2d(width, tokens, 1))
        self.palette = palette
        if palette:
            self.encoder = palette_encoder(tokens, patch)
        self.decoder = layer(tokens, width)
        for _ in range(int(math.log2(patch))):  # each round doubles the rows and columns
            self.decoder.append(layer(width, width, 3))
            self.decoder.extend(layer(width, width) for _ in range(depth))
            self.decoder.extend([layer(width, 4 * width), nn.PixelShuffle(2)])
        self.decoder.append(nn.Conv2d(width, 3, 1))
        # It counts the images that it has learned from, so it cools in any loop, and a checkpoint keeps the count.
        self.cooling, self.seen = cooling, nn.Buffer(torch.tensor(0))

    def temperature(self) -> Tensor:
        """tau falls from 1 to 0.1 along half a cosine, over the first `cooling` images."""
        done = (self.seen / max(self.cooling, 1)).clamp(max=1)
        return 0.1 + 0.9 * (1 + torch.cos(math.pi * done)) / 2

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images (B, 3, H, W) give the tokens' ids (B, H / patch, W / patch), and the reconstruction."""
        logits = self.encoder(images)  # (B, M, H / patch, W / patch)
        if self.training:
            z = gumbel_softmax(logits, self.temperature())
            processes = dist.get_world_size() if dist.is_initialized() else 1
            self.seen.add_(len(images) * processes)
        else:  # no noise, so that scores repeat
            z = (logits.float() / self.temperature()).softmax(dim=1)
        ids = (logits if self.palette else z).argmax(dim=1)
        return ids, self.decoder(z)


class Decoder(nn.Module):
    """o_l = Transformer(z_<l; slots): a language model over the tokens, which reads the slots by cross-attention."""

    def __init__(self, tokens: int, dim: int, hidden: int, heads: int, dropout: float, layers: int, h: int, w: int):
        """With no `layers` it is the perceiver."""
        super().__init__()
        self.dictionary = nn.Embedding(tokens + 1, hidden)  # the last is for the start of a frame
        # Random waves: neighbours start out alike, which white noise would take long to learn.
        grid = torch.cartesian_prod(torch.linspace(-1, 1, h), torch.linspace(-1, 1, w))  # (L, 2)
        waves = torch.sin(grid @ torch.randn(2, hidden) * 2 + torch.rand(hidden) * 6.28)
        self.table = nn.Parameter(waves.T.reshape(1, hidden, h, w))
        self.dropout, self.prompt = nn.Dropout(dropout), nn.Linear(dim, hidden, bias=False)
        sizes: Any = dict(d_model=hidden, nhead=heads, dim_feedforward=4 * hidden, dropout=dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerDecoderLayer(**sizes, batch_first=True, norm_first=True) for _ in range(layers)
        )
        if not layers:
            self.mix = nn.TransformerEncoderLayer(**sizes, batch_first=True, norm_first=True)
            self.read = nn.MultiheadAttention(hidden, heads, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, tokens, bias=False))

    def forward(self, ids: Tensor, slots: Tensor, hide: float = 0.0) -> Tensor:
        """The true tokens (B, h, w) and slots (B, K, D) give each token's logits (B, L, M)."""
        # Two things keep a token from seeing its own answer: the row is shifted by one, and
        # attention cannot look ahead. So all L predictions can be made, and learned from, at once.
        start = self.dictionary.num_embeddings - 1
        shifted = F.pad(ids.flatten(1)[:, :-1], (1, 0), value=start)
        if hide:
            shifted = shifted.masked_fill(torch.rand(shifted.shape, device=ids.device) < hide, start)
        places = F.interpolate(self.table, ids.shape[1:], mode="bilinear").flatten(2).mT
        x = self.dropout(self.dictionary(shifted) + places)  # (B, L, hidden)
        prompt = self.prompt(slots)
        if not self.blocks:  # MoTok's Algorithm 1: the slots attend to each other, and tokens only read them
            queries, keys = (F.layer_norm(y, y.shape[-1:]) for y in (x, self.mix(prompt)))
            x, _ = self.read(queries, keys, keys, need_weights=False)
            return self.head(x)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
        for block in self.blocks:  # read earlier tokens, read the slots, think
            x = block(x, prompt, tgt_mask=future, tgt_is_causal=True)
        return self.head(x)


# ---- Additions, which make minutes of training enough. `paper` has none ------------------------


def centred(x: Tensor) -> Tensor:
    """A new encoder gives all positions (..., N, D) nearly one vector, so all slots read the same, and
    grow alike. Less their mean, and rescaled, only what sets the positions apart is left."""
    x = x - x.mean(-2, keepdim=True)
    return x / (x.square().mean((-2, -1), keepdim=True) + 1e-6).sqrt()


def start_at_rest(predictor: nn.TransformerEncoderLayer) -> None:
    """Its first guess is that nothing has changed. A random guess would hand objects from slot to slot."""
    for last in (predictor.self_attn.out_proj, predictor.linear2):
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)


def with_colour(slots: Tensor, masks: Tensor, images: Tensor) -> Tensor:
    """Write into five of each slot's dimensions the mean colour and place under its mask (B, K, h, w).

    Else the slots learn at once to tell things from the ground, and only far later to tell one thing from another.
    """
    h, w = masks.shape[2:]
    colours = F.avg_pool2d(images, images.shape[2] // h).flatten(2).mT  # (B, N, 3)
    rows, columns = (torch.linspace(-1, 1, n, device=masks.device) for n in (h, w))
    places = torch.cartesian_prod(rows, columns).expand(len(masks), -1, -1)
    means = F.normalize(masks.flatten(2) + 1e-8, p=1, dim=2) @ torch.cat([colours, places], dim=2)  # (B, K, 5)
    return torch.cat([8 * means.float(), slots[..., 5:]], dim=2)[..., : slots.shape[2]]


def palette_encoder(tokens: int, patch: int) -> nn.Sequential:
    """A dVAE encoder that starts out naming the nearest of M random colours. The paper's ends a short run with
    five or six tokens in use, too few to tell a red thing from a pink one."""
    colours, layer = torch.rand(tokens, 3) * 2 - 1, nn.Conv2d(3, tokens, 1)
    # logit = -10 |x - colour|^2, less the term |x|^2, which is the same for all tokens
    layer.load_state_dict({"weight": 20 * colours[..., None, None], "bias": -10 * colours.square().sum(1)})
    return nn.Sequential(nn.AvgPool2d(patch), layer)


# ---- The model ---------------------------------------------------------------------------------


class Model(nn.Module):
    """STEVE. A batch holds "video" (B, T, 3, H, W) in 0..1, and to train STEVE-m, "motion" (B, T, H, W)."""

    temporal = True  # it trains on clips, and is scored on whole clips

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = c = config
        self.needs = ["video"] if c.motion == "none" else ["video", "motion"]
        self.encoder = Encoder(c.channels, c.blocks, c.memory, c.dim)
        self.first_slots = nn.Parameter(torch.randn(c.slots, c.dim))
        self.predictor = nn.TransformerEncoderLayer(c.dim, 8, 4 * c.dim, 0.0, batch_first=True, norm_first=True)
        self.slot_attention = SlotAttention(c.dim, c.iterations)
        if c.head_start:
            self.slot_attention.start_as_k_means()
            start_at_rest(self.predictor)
        self.dvae = DVAE(c.tokens, c.vae_width, c.vae_depth, c.patch, c.cooling * c.batch_size * c.frames, c.palette)
        layers = c.layers if c.decoder == "transformer" else 0
        rows, columns = c.height // c.patch, c.width // c.patch
        self.decoder = Decoder(c.tokens, c.dim, c.hidden, c.heads, c.dropout, layers, rows, columns)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots (B, T, K, D), masks (B, T, K, H / 4, W / 4), tokens and the state; in training, also the losses."""
        B, T, _, H, W = batch["video"].shape
        memory, slots = state or (None, self.first_slots.expand(B, -1, -1))
        features, memory = self.encoder(batch["video"], memory)
        features = centred(features) if self.config.centre else features

        all_slots, all_masks = [], []
        for t, frame in enumerate(features.unbind(1)):  # a slot starts from where it ended, and so keeps its object
            for _ in range(2 if t == 0 and state is None else 1):  # the first slots know nothing of this clip
                slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])  # or they would grow over a long clip
                slots, attention = self.slot_attention(slots, frame)
            all_slots.append(slots)
            all_masks.append(attention)
        tracked, masks = torch.stack(all_slots, 1), torch.stack(all_masks, 1)  # (B, T, K, D), (B, T, K, N)
        out = {"slots": tracked, "masks": masks.unflatten(3, (H // 4, W // 4)), "state": (memory, slots)}

        frames = batch["video"].flatten(0, 1) * 2 - 1  # (BT, 3, H, W), -1 to 1
        ids, reconstruction = self.dvae(frames)
        out |= {"tokens": ids.unflatten(0, (B, T)), "reconstruction": reconstruction.unflatten(0, (B, T))}
        if not self.training:
            return out

        prompt = tracked.flatten(0, 1)
        if self.config.colour:
            prompt = with_colour(prompt, out["masks"].flatten(0, 1), frames)

        # L = L_dVAE + L_CE = |frame - reconstruction|^2 + mean_l CrossEntropy(z_l, o_l). Ids have no gradient,
        # so the slots cannot ask for tokens that suit them better. MoTok's can: that is its Eq. 8.
        logits = self.decoder(ids, prompt, self.config.hide)  # (BT, L, M)
        losses = {"dvae": F.mse_loss(reconstruction.float(), frames)}
        losses["tokens"] = F.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())
        loss = losses["dvae"] + losses["tokens"]
        if "motion" in self.needs:
            losses["motion"] = motion_loss(masks.flatten(0, 1), batch["motion"].flatten(0, 1))
            loss = loss + self.config.motion_weight * losses["motion"]
        return out | {"loss": loss, "losses": losses}


if __name__ == "__main__":
    out = Model(preset("quick", "toy"))({"video": torch.rand(2, 3, 3, 64, 64)})
    out["loss"].backward()
    print("slots", tuple(out["slots"].shape), "masks", tuple(out["masks"].shape), "loss", out["loss"].item())
