"""Any nn.Module as one of the project's models. All that it must do is to turn a batch into "loss" and "masks"."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

import dinosaur
import motok
from nanoslots import interface
from nanoslots.errors import InputError
from nanoslots.interface import Output, Pretrained, Recipe

SCHEDULE = "steps batch_size lr warmup schedule".split()


@dataclass
class Config(Recipe):
    """The loop's settings. Those of the network are the module's own business."""

    motion: Literal["plane", "flow", "parallax", "salient", "files", "gt", "all", "none"] = "none"  # see docs/data.md
    refine: int = 0  # after training, fit masks to the frame's edges, at this short side


def config_for(module: nn.Module, shape: tuple[int, ...] | None = None, as_paper: bool = False) -> Config:
    """What the module's own `config` says; else the `shape` (T, H, W) of the user's samples; else our defaults."""
    config = Config(motion="flow" if "motion" in getattr(module, "needs", []) else "none")
    if shape:
        config.frames, config.height, config.width = shape
    own: Any = getattr(module, "config", None)
    said = {name: x for name, x in vars(own).items() if hasattr(config, name)} if is_dataclass(own) else {}
    for paper in motok.Config(), dinosaur.Config():
        if isinstance(own, type(paper)) and not as_paper:  # a bare MoTok() would train for days, and warm up for hours
            said = {name: x for name, x in said.items() if name not in SCHEDULE or x != getattr(paper, name)}
    config = replace(config, **said)
    if shape:
        config.frames = min(config.frames, shape[0])
    return config


class Adapter(nn.Module):
    """It gives the module what interface.Model asks for, and checks what comes back."""

    channels_last = False  # in that layout, a `view` in the user's code could fail

    def __init__(self, module: Any, config: Config) -> None:
        super().__init__()
        self.own_module, self.config = module, config
        self.temporal = getattr(module, "temporal", True)
        self.whole_clips = "state" not in inspect.signature(module.forward).parameters
        self.draws_frames = getattr(module, "draws_frames", hasattr(module, "draw"))
        self.needs = sorted({"video", *getattr(module, "needs", [])} - {"motion"})
        if config.motion != "none":
            self.needs.append("motion")
        options = interface.options(module)  # train.py asks the adapter for these
        self.own_rates = {f"own_module.{prefix}": x for prefix, x in (options.own_rates or {}).items()}
        self.slow_parts = tuple(f"own_module.{prefix}" for prefix in options.slow_parts)
        vars(config).update({name: getattr(options, name) for name in ("crop", "frame_gap", "weight_decay", "slow_lr")})
        if not list(module.parameters()):
            raise InputError(f"{type(module).__name__} must have weights to learn, and has none")
        config.slots = self.try_out()

    @torch.no_grad()
    def try_out(self) -> int:
        """One pass on random frames, so that a mistake shows before any data is read. Returns the number of slots."""
        c, device = self.config, next(self.parameters()).device
        B, T = 2, c.frames if self.temporal else 1
        channels = {"video": [3], "flow": [2], "depth": [1]}
        batch = {name: torch.zeros(B, T, c.height, c.width, dtype=torch.int32) for name in self.needs}
        noise = torch.Generator().manual_seed(0)
        for name in channels.keys() & batch.keys():
            batch[name] = torch.rand(B, T, *channels[name], c.height, c.width, generator=noise)
        holds = "a batch is a dict of " + ", ".join(f"'{name}' {tuple(x.shape)}" for name, x in batch.items())
        try:
            with evaluating(self):
                masks = self({name: x.to(device) for name, x in batch.items()})["masks"]
        except KeyError as key:
            cure = "; pass motion='flow', or your own masks" if key.args == ("motion",) else ""
            raise InputError(f"the model looks for {key}, but {holds}{cure}") from key
        except (AttributeError, TypeError, RuntimeError) as error:
            error.add_note(f"The model was being tried out, and {holds}.")
            raise
        if masks.min() < 0 or (masks.float().sum(2) - 1).abs().max() > 0.02:
            raise InputError("the model's masks must be (B, T, K, h, w) and sum to 1 over the K slots, as by a softmax")
        return int(masks.shape[2])

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> Output:
        B, T, _, H, W = batch["video"].shape if "video" in batch else batch["features"].shape
        batch = {name: x.contiguous() for name, x in batch.items()}
        if "motion" in self.needs and "motion" not in batch and self.whole_clips:  # in scoring, nothing is said to move
            batch["motion"] = batch["video"].new_zeros(B, T, H, W, dtype=torch.int32)
        out = self.own_module(batch) if self.whole_clips else self.own_module(batch, state=state)

        if not isinstance(out, dict) or "masks" not in out or (self.training and "loss" not in out):
            got = f"the keys {list(out)}" if isinstance(out, dict) else f"a {type(out).__name__}"
            raise InputError(f"the model must return a dict with 'loss' and 'masks', but gave {got}")
        if self.training and not is_loss(out["loss"]):
            raise InputError("the model's 'loss' must be a tensor of one number that has a gradient, such as a mean()")

        masks = by_frame(out["masks"], "masks", "K, h, w", B, T)
        slots = masks.new_zeros(B, T, masks.shape[2], 0)
        if "slots" in out:
            slots = by_frame(out["slots"], "slots", "K, D", B, T)
        if slots.shape[2] != masks.shape[2]:
            raise InputError(f"the model must give a slot for each of its {masks.shape[2]} masks, not {slots.shape[2]}")
        losses = {name: torch.as_tensor(x, device=masks.device).mean() for name, x in out.get("losses", {}).items()}
        found = {"masks": masks, "slots": slots, "losses": losses, "state": out.get("state")}
        if "loss" in out:
            found["loss"] = out["loss"].reshape(()) if self.training else out["loss"]
        if not self.whole_clips:  # it follows our interface, so these mean what they do there
            found |= {name: out[name] for name in ("tokens", "reconstruction", "features") if name in out}
        return found

    def draw(self, slots: Tensor, masks: Tensor) -> Tensor:
        picture: Tensor = self.own_module.draw(slots, masks)
        if picture.shape[:-2] != (len(slots), 3):
            raise InputError(f"the model's draw must return (B, 3, H, W) in 0..1, but gave {tuple(picture.shape)}")
        return picture


class PretrainedAdapter(Adapter):
    def frozen_encoder(self) -> Any:
        return self.own_module.frozen_encoder()

    def encode(self, video: Tensor) -> Any:
        return self.own_module.encode(video)


def is_loss(x: Any) -> bool:
    return isinstance(x, Tensor) and x.numel() == 1 and x.requires_grad


def by_frame(x: Any, name: str, axes: str, B: int, T: int) -> Tensor:
    """With the axes B and T first. A model of images may have joined the two."""
    count = len(axes.split())
    if isinstance(x, Tensor) and x.shape[:-count] in ((B, T), (B * T,)):
        return x.reshape(B, T, *x.shape[-count:])
    got = tuple(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
    raise InputError(f"the model's {name} must be a tensor (B, T, {axes}) with B = {B} and T = {T}, but are {got}")


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Evaluation mode for a while. Each part then gets back the mode that it had."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def adapted(module: Any, config: Config) -> Any:
    if not isinstance(module, nn.Module):
        raise InputError(
            f"model must be a name, an nn.Module or a function that makes one, not {type(module).__name__}"
        )
    return (PretrainedAdapter if isinstance(module, Pretrained) else Adapter)(module, config)


def to_train(module: Any, config: Config) -> interface.Model:
    """The module's own config is told how it is trained, since a loss may depend on the length of the run."""
    model = adapted(module, config)
    own: Any = getattr(module, "config", None)
    if is_dataclass(own):
        module.config = replace(own, **{name: x for name, x in asdict(config).items() if name in vars(own)})  # type: ignore[type-var]
    return model  # type: ignore[no-any-return]


def Model(config: Config) -> None:  # what checkpoint.build calls
    how = 'module.load_state_dict(torch.load(FILE, weights_only=True)["weights"]), or pass it to train.fit as model'
    raise InputError(f"this run is of a module of your own, which you must build: then call {how}")
