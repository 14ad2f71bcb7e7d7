"""SAVi (Kipf et al., ICLR 2022, arXiv 2111.12594) and SAVi++ (Elsayed et al., NeurIPS 2022, arXiv 2206.07764).

The idea: let the slots reconstruct optical flow (the motion of each pixel), not colour. The colours of a patterned
ball are hard to reconstruct. Its flow is easy, because all its pixels move in the same way. So the easiest way to
reconstruct a frame's flow is to use one slot for each moving object. But an object at rest has the same flow as
the background around it, so flow cannot separate the two. For this reason, SAVi++ adds depth to the target.

    frame t -> ResNet -> ConvGRU -> corrector -> slots -> each decodes flow and alpha -> blend -> flow
                                      ^            |
                                      +- predictor-+        on to frame t + 1

The corrector is slot attention: it updates the slots from the current frame. The predictor guesses the slots of
the next frame. Alpha is a slot's mask logit: at each pixel, it sets the slot's weight in the blend.

    python train.py --model savi                        SAVi
    python train.py --model savi --space flow_depth     SAVi++

Shapes: B clips, T frames, H x W pixels, h x w = N positions (a quarter of each side), K slots of
dimension D, C channels in the target.

This is the version that the MoTok paper compares with (its Appendix D.2). It has MoTok's encoder and schedule.
That version differs from the two original papers in these ways:
  - The first slots are learned. The originals compute them from each object's true box in the first frame, as
    --boxes does here. With boxes and their own training settings, SAVi and SAVi++ have an FG-ARI of 53.4 and 84.1
    on MOVi-E. In MoTok's version they score 28.1 and 31.7.
  - SAVi++ changes only the target. Its ResNet-34, Transformer encoder and random crops are left out.
This file also differs in these ways:
  - The encoder and the slots differ from the MoTok paper in the same ways as in motok.py. For KITTI, MoTok's
    authors start from a model trained on TRI-PD. To do that here, use --init_from.
  - The originals encode flow as a colour on a colour wheel. Here flow is two numbers, and its length is limited
    to the wheel's radius.
  - The position encoding has two coordinates, not four. The other two are the negatives of these.
  - With --boxes, the first frame is scored like any other. The originals do not score it.
  - The `quick` and `gpu` presets use the Muon optimiser, mirrored clips, a smaller decoder, and the additions below.

Plain SAVi finds no objects in a few minutes of training. First its encoder must learn to measure flow, and its
decoder must learn to draw a shape at the position that a slot gives. Until then, the slots have nothing to compete
for, and they become alike. So --measure computes each slot's flow, and --guide tells the decoder where to draw.
The model then has to learn only how to group pixels into objects.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from motok import CHANNELS, SPACES, ConvGRU, SlotAttention, for_convolutions, mlp, resnet, self_attention
from slot_attention import Position

# ---- Settings ----------------------------------------------------------------------------------


@dataclass
class Config:
    """The defaults are MoTok's Appendix D for MOVi-E. Each comment is also its flag's help."""

    slots: int = 24  # the most objects in a scene, plus one for the background
    space: Literal["flow", "flow_depth", "rgb"] = "flow"  # the target: flow is SAVi, flow_depth is SAVi++
    channels: int = 64  # width of the ResNet's first two stages; the last two have twice that
    blocks: int = 2  # residual blocks in each of the four stages; 2 makes a ResNet-18
    memory: int = 128  # channels of the ConvGRU
    dim: int = 64  # the slot dimension; a multiple of 8
    iterations: int = 1  # rounds of competition among the slots in each frame
    hidden: int = 64  # width of the decoder
    layers: int = 6  # transposed convolutions of the decoder
    kernel: Literal[1, 3, 5] = 5  # kernel size of the decoder's layers; the last layer always has 3
    cell: Literal[2, 4, 8, 16] = 16  # side, in pixels, of one cell of the grid that the decoder starts from
    strided: int = 4  # decoder layers that double its grid; a grid smaller than the frame gives coarser masks
    height: int = 128  # frames are resized to this many rows
    width: int = 128  # and this many columns; both are multiples of 16
    frames: int = 6  # frames in a training clip; more frames teach tracking, but each adds to the cost
    flip: bool = False  # mirror half of the training samples; helps on small data sets
    steps: int = 76_000  # updates of the weights; more is better
    batch_size: int = 64  # samples in a step, over all processes
    optimizer: Literal["adam", "muon"] = "adam"  # muon gets further in a short run
    lr: float = 5e-4  # peak learning rate; lower it if the loss jumps
    warmup: int = 3000  # steps over which the learning rate rises to its peak
    schedule: Literal["exponential", "linear", "cosine"] = "exponential"  # how the learning rate falls
    half_life: int = 50_000  # steps in which the exponential schedule halves the learning rate
    clip: float = 1.0  # largest gradient norm allowed
    # Options that the papers lack:
    head_start: bool = False  # slot attention starts out as k-means, and the predictor as "nothing changes"
    centre: bool = False  # subtract each frame's mean feature before the slots read the features; see `centred`
    measure: bool = False  # give each slot the measured motion of the region that it attends to; see `with_flow`
    guide: bool = False  # each slot reconstructs the region that it attends to, and gets its own loss there
    forget: bool = False  # clear the ConvGRU's memory after each frame, so slots group by appearance alone
    # SAVi's own paper, but not MoTok's comparison:
    boxes: bool = False  # USES LABELS, to train and to score: slots start from the first frame's true boxes
    masks: ClassVar[str] = "decoder"  # whose masks are scored

    def __post_init__(self) -> None:
        if self.height % 16 or self.width % 16 or self.dim % 8 or self.channels % 8:
            raise ValueError(
                "--height and --width must be multiples of 16; --dim and --channels must be multiples of 8"
            )
        if 2**self.strided > self.cell or self.strided >= self.layers:
            raise ValueError("--strided must be less than --layers, and 2 to the power of --strided at most --cell")
        if self.strided and self.kernel == 1:
            raise ValueError("--strided needs --kernel 3 or 5, or it would leave gaps")


def preset(name: str, data: str) -> Config:
    """`paper` is MoTok's Appendix D. `quick` takes minutes on a CPU, and `gpu` is `quick` made wider and longer."""
    c = Config(slots=11 if data in ("movi_a", "movi_b", "movi_c") else 24)
    if name != "paper":
        c = replace(
            c, slots=c.slots if data.startswith(("movi", "scenes")) else 8, channels=16, blocks=1, memory=16, dim=32,
            hidden=32, layers=3, kernel=1, cell=4, strided=0, height=64, width=64, frames=3, flip=True, head_start=True,
            centre=True, measure=True, guide=True, forget=True,
            steps=2400, batch_size=3, optimizer="muon", lr=5e-4, warmup=50, schedule="linear",
        )  # fmt: skip
    if name == "gpu":
        c = replace(
            c, channels=32, blocks=2, memory=64, dim=64, layers=4, kernel=3, cell=8, strided=2, height=128, width=128,
            steps=20_000, batch_size=16, lr=2e-4, warmup=500,
        )  # fmt: skip
    if name == "paper" and data in ("tri_pd", "kitti"):  # about a quarter of each side, or the decoders would not fit
        height, width, steps = (128, 240, 58_000) if data == "tri_pd" else (96, 304, 19_000)
        return replace(c, slots=45, height=height, width=width, frames=5, steps=steps, batch_size=8, clip=0.05)
    if data in ("coco", "voc"):  # a photo has no flow
        return replace(c, space="rgb", frames=1, measure=False)
    return c


# ---- From frames to slots: MoTok's encoder and attention ---------------------------------------


class Encoder(nn.Module):
    """A ResNet for each frame, then a GRU at every position: a memory that can see motion."""

    def __init__(self, channels: int, blocks: int, memory: int, dim: int, forget: bool = False) -> None:
        super().__init__()
        self.forget = forget
        self.resnet = resnet(channels, blocks)
        self.conv_gru = ConvGRU(2 * channels, memory)
        self.project = nn.Sequential(nn.Conv2d(memory, dim, 1), nn.ReLU(), Position(dim))
        self.mlp = mlp(dim, dim)

    def forward(self, video: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Frames (B, T, 3, H, W) and the memory of earlier ones give features (B, T, N, D), and the new memory."""
        B, T = video.shape[:2]
        frames = for_convolutions(video.flatten(0, 1) * 2 - 1)  # (B * T, 3, H, W)
        encoded = self.resnet(frames).unflatten(0, (B, T))  # (B, T, 2 * channels, h, w)
        empty = encoded.new_zeros(B, self.conv_gru.candidate.out_channels, *encoded.shape[3:])
        features = []
        for x in encoded.unbind(1):
            memory = self.conv_gru(x, empty if memory is None or self.forget else memory)
            features.append(self.project(memory).flatten(2).mT)  # (B, N, D)
        return self.mlp(torch.stack(features, 1)), memory


class Tracker(nn.Module):
    """All of SAVi but its decoder. STEVE shares it."""

    temporal = True  # it trains on clips, and is scored on whole clips

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = c = config
        self.encoder = Encoder(c.channels, c.blocks, c.memory, c.dim, c.forget)
        if c.boxes:
            self.from_box = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, c.dim))
        else:
            self.first_slots = nn.Parameter(torch.randn(c.slots, c.dim))
        self.predictor = self_attention(c.dim)
        self.corrector = SlotAttention(c.dim)
        if c.head_start:
            start_as_k_means(self.corrector)
            start_at_rest(self.predictor)

    def start(self, batch: dict[str, Tensor]) -> Tensor:
        """The first slots, (B, K, D)."""
        if not self.config.boxes:
            return self.first_slots.expand(len(batch["video"]), -1, -1)
        if "truth" not in batch:
            raise ValueError("--boxes was used to train this model, so each clip needs true masks for its first frame")
        return self.from_box(true_boxes(batch["truth"][:, 0], self.config.slots)).float()

    def track(self, batch: dict[str, Tensor], state: Any) -> tuple[Tensor, Tensor, Any]:
        """Carry the slots through the frames. Gives slots (B, T, K, D), attention (B, T, K, N), and the next state."""
        memory, slots = state or (None, self.start(batch))
        features, memory = self.encoder(batch["video"], memory)
        if self.config.centre:
            features = centred(features)

        all_slots, all_attention = [], []
        for t, frame in enumerate(features.unbind(1)):
            for _ in range(2 if t == 0 and state is None else 1):  # the first slots know nothing of this clip
                # The predictor: slots attend to each other, and guess where their objects go next. Its
                # norm keeps them from growing over a clip that is longer than those of training.
                slots = F.layer_norm(self.predictor(slots), slots.shape[-1:])
                # The corrector is slot attention. As in a Kalman filter, it corrects that guess by what is seen.
                for _ in range(self.config.iterations):
                    slots, attention = self.corrector(slots, frame)
            all_slots.append(slots)
            all_attention.append(attention)
        return torch.stack(all_slots, 1), torch.stack(all_attention, 1), (memory, slots)


# ---- The decoder and its target ----------------------------------------------------------------


class BroadcastDecoder(nn.Module):
    """Each slot alone paints the whole frame. That keeps slots apart, and costs K times MoTok's one shared map."""

    def __init__(self, dim: int, outputs: int, hidden: int, layers: int, kernel: int, strided: int) -> None:
        super().__init__()
        self.paint = nn.Sequential(Position(dim))
        inputs = dim
        for layer in range(layers - 1):
            stride = 2 if layer < strided else 1
            self.paint.append(nn.ConvTranspose2d(inputs, hidden, kernel, stride, kernel // 2, stride - 1))
            self.paint.append(nn.ReLU())
            inputs = hidden
        self.paint.append(nn.ConvTranspose2d(hidden, outputs + 1, 3, padding=1))  # the target's channels, and alpha

    def forward(self, slots: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
        """Slots (B, K, D), copied to a grid of this size, each paint (B, K, C, H, W) and an alpha (B, K, H, W)."""
        grid = slots.flatten(0, 1)[:, :, None, None].expand(-1, -1, rows, columns)  # (BK, D, rows, columns)
        painted = self.paint(grid).unflatten(0, slots.shape[:2])  # (B, K, C + 1, H, W)
        return painted[:, :, :-1], painted[:, :, -1].float()


def blended(painted: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    # y = sum_k m_k y_k, with m_k = softmax_K(alpha_k): the slots compete for the right to paint.
    masks = alpha.softmax(dim=1)
    return (painted * masks[:, :, None]).sum(dim=1), masks


def true_boxes(ids: Tensor, count: int) -> Tensor:
    """Id maps (B, H, W) give (top, left, bottom, right), in 0..1, for each id below `count`: (B, count, 4).

    The background's box is all 0, as is that of an id that is absent.
    """
    wanted = torch.arange(count, device=ids.device)[:, None, None]
    inside = (ids[:, None] == wanted) & (wanted > 0)  # (B, count, H, W)
    starts, ends = [], []
    for covered in (inside.any(3).float(), inside.any(2).float()):  # the rows, then the columns
        starts.append(covered.argmax(2) / covered.shape[2])
        ends.append(1 - covered.flip(2).argmax(2) / covered.shape[2])
    return torch.stack(starts + ends, dim=2) * inside.flatten(2).any(2, keepdim=True)


def as_target(name: str, x: Tensor) -> Tensor:
    """Frames, flow or depth (B, T, channels, H, W), brought to about -1..1 so that none drowns the others."""
    if name == "video":
        return x * 2 - 1
    if name == "depth":
        return x.log1p()  # or the horizon would be all that counts
    flow = x * 50 / math.hypot(*x.shape[-2:])  # a fiftieth of the diagonal in a frame is full speed
    return flow / flow.norm(dim=2, keepdim=True).clamp(min=1)


# ---- Additions, which make minutes of training enough. `paper` has none ------------------------


def centred(x: Tensor) -> Tensor:
    """A new encoder gives all positions (..., N, D) nearly one vector, so all slots read the same, and
    grow alike. Less their mean, and rescaled, only what sets the positions apart is left."""
    x = x - x.mean(-2, keepdim=True)
    return x / (x.square().mean((-2, -1), keepdim=True) + 1e-6).sqrt()


@torch.no_grad()
def start_as_k_means(layer: Any) -> None:
    """With random weights, slot attention needs thousands of steps to learn that a slot should keep
    what it reads, and look for the same again. With identity matrices it does so from the first."""
    dim = layer.gru.hidden_size
    layer.get_parameter("query.1.weight").copy_(2 * torch.eye(dim))
    for name, weight in layer.named_parameters():
        if name.startswith(("key", "value")) and weight.ndim == 2:  # the two may be stacked in one matrix
            weight.copy_(torch.eye(dim).repeat(len(weight) // dim, 1))
    layer.gru.weight_ih[2 * dim :] = torch.eye(dim)  # the GRU proposes what was read,
    layer.gru.bias_ih[dim : 2 * dim] = -2  # and its gate mostly accepts


def start_at_rest(predictor: Any) -> None:
    """Its first guess is that nothing has changed. A random guess would hand objects from slot to slot."""
    for last in (predictor.self_attn.out_proj, predictor.linear2):
        nn.init.zeros_(last.weight)
        nn.init.zeros_(last.bias)


def with_flow(slots: Tensor, attention: Tensor, before: Tensor, frame: Tensor) -> Tensor:
    """Write into two of each slot's dimensions how the part under its attention (B, K, N) has moved between two frames.

    This is Lucas and Kanade's method, with the slot as its window. It reads only the frames. A slot that
    holds half of one object and half of another gets a speed that suits neither, and so paints both wrongly.
    """
    before, frame = (F.avg_pool2d(x, 4, 2, 1, count_include_pad=False) for x in (before, frame))  # wider, softer edges
    slopes = torch.stack(torch.gradient((before + frame) / 2, dim=(2, 3)), dim=1)  # (B, 2, 3, H / 2, W / 2)
    change = (before - frame)[:, None]

    # To move by v changes a pixel by slope * v. By least squares, v = sum(slope * change) / sum(slope^2), on each axis.
    products = torch.cat([slopes * change, slopes.square()], dim=1).sum(2)  # (B, 4, H / 2, W / 2)
    cells = F.avg_pool2d(products, 2).flatten(2).mT  # (B, N, 4)
    sums = (F.normalize(attention + 1e-8, p=1, dim=2) @ cells).float()  # (B, K, 4)
    speed = sums[..., :2] / (sums[..., 2:] + 1e-3)
    return torch.cat([4 * (1.5 * speed).tanh(), slots[..., 2:]], dim=2)  # cut off like the target, and loud


# ---- The model ---------------------------------------------------------------------------------


class Model(Tracker):
    """A batch holds "video" (B, T, 3, H, W) in 0..1, for training its "flow" and "depth", and with --boxes "truth"."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        c = config
        self.needs = sorted({"video", *SPACES[c.space]})
        if c.boxes:
            self.needs.append("truth")
        outputs = sum(CHANNELS[name] for name in SPACES[c.space])
        self.decoder = BroadcastDecoder(c.dim, outputs, c.hidden, c.layers, c.kernel, c.strided)

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> dict[str, Any]:
        """Slots (B, T, K, D), masks (B, T, K, H, W), the state to go on from; with a target, also the loss."""
        c, video = self.config, batch["video"]
        B, T, _, H, W = video.shape
        past, before = state or (None, video[:, 0])  # `before` is the frame before these
        tracked, attention, past = self.track(batch, past)
        attention = attention.flatten(0, 1)  # (BT, K, N)
        if c.measure:
            earlier = torch.cat([before[:, None], video[:, :-1]], dim=1).flatten(0, 1)
            tracked = with_flow(tracked.flatten(0, 1), attention, earlier, video.flatten(0, 1)).view_as(tracked)

        painted, alpha = self.decoder(tracked.flatten(0, 1), H // c.cell, W // c.cell)
        if c.guide:
            hint = (attention.unflatten(2, (H // 4, W // 4)) + 1e-6).log()  # (BT, K, h, w)
            alpha = alpha + F.interpolate(hint, alpha.shape[2:], mode="bilinear")
        blend, masks = blended(painted, alpha)
        out = {"slots": tracked, "masks": masks.unflatten(0, (B, T)), "state": (past, video[:, -1])}
        out["reconstruction"] = blend.unflatten(0, (B, T))

        # Flow and depth are targets, never inputs. So a trained model needs frames alone.
        names = SPACES[c.space]
        if any(name not in batch for name in names):
            return out
        target = torch.cat([as_target(name, batch[name]) for name in names], dim=2)  # (B, T, C, H, W)
        shrink = H // blend.shape[2]  # 1, unless the decoder paints smaller than the frame
        target = F.avg_pool2d(target.flatten(0, 1), shrink)

        if c.guide:  # L = sum_k m_k |y_k - target|^2. Else the attention would mix any flow from a few fixed slots.
            errors = (painted - target[:, None]).square().mean(2)  # (BT, K, H, W)
            loss = (masks * errors).sum(1).mean()
        else:  # L = |y - target|^2
            loss = F.mse_loss(blend, target)
        return out | {"loss": loss, "losses": {c.space: loss}}
