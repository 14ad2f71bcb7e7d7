"""A user's own nn.Module as one of the project's models. All that it must do is to give a "loss" and "masks"."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor, nn

import dinosaur
import motok
from data import InputError
from nanoslots import cache
from nanoslots.cli import Settings
from nanoslots.interface import Output, Pretrained, Recipe, evaluating

PAPERS = motok.Config, dinosaur.Config


@dataclass
class Config(Recipe):
    """The loop's settings. Those of the network are the module's own business."""

    motion: motok.Motion = "none"  # where the motion masks come from; see docs/data.md
    refine: int = 0  # after training, fit masks to edges in the frame, resized to a short side of N pixels
    crop: bool = False  # crop photos at random
    frame_gap: int = 1  # the frames of a training clip lie up to this far apart
    weight_decay: float = 0.0  # with muon: how fast the weight matrices shrink
    slow_lr: float = 1.0  # with muon: a factor on the learning rate of the module's `slow_parts`


def fits(name: str, value: Any) -> bool:
    """Can the setting of this name have this value? A user's `clip` may name an encoder, and `optimizer` be "sgd"."""
    kind = get_type_hints(Config)[name]
    if get_args(kind):
        return value in get_args(kind)
    return isinstance(value, (int, float) if kind is float else kind)


def asked_by(module: nn.Module, keywords: Settings) -> Settings:
    """The loop's settings in the module's own `config`. That is only read, and `keywords` go before it."""
    own: Any = getattr(module, "config", None)
    if isinstance(own, Mapping):
        own = SimpleNamespace(**own)
    asked = {name: getattr(own, name) for name in vars(Config()) if getattr(own, name, None) is not None}
    if ("height" in asked) != ("width" in asked):  # alone, that is a size of the network
        asked = {name: x for name, x in asked.items() if name not in ("height", "width")}

    for name in sorted(asked.keys() - keywords.keys()):
        is_alone = name == "steps" and not asked.keys() & {"lr", "batch_size"}  # it may count slot iterations
        if is_alone or not fits(name, asked[name]):
            raise InputError(
                f"the module's config.{name} may not mean the same as the setting in train.fit; "
                f"give fit its own {name}=..."
            )

    # A bare MoTok() would train for days. If any of its schedule was set, only the paper's two lengths are left out.
    for paper in PAPERS:
        if isinstance(own, paper) and keywords.get("preset") != "paper":
            schedule = ["steps", "warmup", "batch_size", "schedule", "lr"]
            untouched = [name for name in schedule if asked[name] == getattr(paper, name)]
            for name in untouched:
                if untouched == schedule or name in ("steps", "warmup"):
                    del asked[name]
            changes = [f"{name}={getattr(Config, name)}" for name in untouched if name not in asked | keywords]
            if changes:
                print(
                    f"for a short run, fit uses {', '.join(changes)}, and not the paper's values in the module's config"
                )
                print("to keep a value, give it to fit as a keyword; to keep all, give preset='paper'")
    return {name: x for name, x in asked.items() if fits(name, x)}


def config_for(module: nn.Module, shape: tuple[int, ...] | None, keywords: Settings) -> Config:
    """What the module asks for; else the `shape` (T, H, W) of the user's samples; else our defaults."""
    if not isinstance(module, nn.Module):
        raise InputError(f"model must be a name, an nn.Module or a function that makes one, not {type(module)}")
    config = Config(motion="flow" if "motion" in getattr(module, "needs", []) else "none")
    if shape:
        config.frames, config.height, config.width = shape
    config = replace(config, **asked_by(module, keywords))
    if shape:
        config.frames = min(config.frames, shape[0])
    if keywords.get("data") in ("coco", "voc") or (shape and shape[0] == 1):  # photos
        config.frames, config.motion = 1, "none"
    return config


class Adapter(nn.Module):
    """It gives the module what interface.Model asks for, and checks what comes back."""

    def __init__(self, module: Any, config: Config) -> None:
        super().__init__()
        if not list(module.parameters()):
            raise InputError(f"{type(module).__name__} must have weights to learn, and has none")
        self.own_module, self.config = module, config
        self.temporal = getattr(module, "temporal", True)
        self.takes_state = "state" in inspect.signature(module.forward).parameters
        self.needs = sorted({"video", *getattr(module, "needs", [])} - {"motion", "features"})
        if config.motion != "none":
            self.needs.append("motion")
        config.slots = self.try_out()

        # What else the contract allows, and train.make_optimizers reads, is the module's own.
        if hasattr(module, "draw"):
            self.draw = self.checked_draw
        if isinstance(module, Pretrained):
            self.frozen_encoder, self.encode = module.frozen_encoder, module.encode
            self.needs.append("features")
        self.own_rates = {f"own_module.{prefix}": x for prefix, x in getattr(module, "own_rates", {}).items()}
        self.slow_parts = tuple(f"own_module.{prefix}" for prefix in getattr(module, "slow_parts", ()))
        if isinstance(getattr(module, "config", None), PAPERS):  # only then do these names mean what they do here
            for name in vars(module.config).keys() & {"background", "masks", "zoom", "extra_iterations", "smooth"}:
                setattr(config, name, getattr(module.config, name))

    def to(self, device: Any, memory_format: Any = None) -> "Adapter":  # type: ignore[override]
        """With another layout of its weights, a `view` in the user's code could fail."""
        return super().to(device)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """A checkpoint keeps the user's module whole, under its own names."""
        return self.own_module.state_dict(*args, **options)

    def load_state_dict(self, *args: Any, **options: Any) -> Any:
        return self.own_module.load_state_dict(*args, **options)

    @torch.no_grad()
    def try_out(self) -> int:
        """One pass on random frames, so that a mistake shows before any data is read. Returns the number of slots."""
        c, device = self.config, next(self.parameters()).device
        B, T = 2, c.frames if self.temporal else 1
        channels = {"video": 3, "flow": 2, "depth": 1}
        batch = {name: torch.zeros(B, T, c.height, c.width, dtype=torch.int32) for name in self.needs}
        noise = torch.Generator().manual_seed(0)
        for name in channels.keys() & batch.keys():
            batch[name] = torch.rand(B, T, channels[name], c.height, c.width, generator=noise)
        holds = "a batch is a dict of " + ", ".join(f"'{name}' {tuple(x.shape)}" for name, x in batch.items())
        try:
            with evaluating(self):
                masks = self({name: x.to(device) for name, x in batch.items()})["masks"]
        except KeyError as key:
            cure = "; pass motion='flow', or your own masks" if key.args == ("motion",) else ""
            raise InputError(f"the model looks for {key} and does not find it; {holds}{cure}") from key
        except (AttributeError, TypeError, RuntimeError) as error:
            error.add_note(f"This error came from a test call of the model before any data was read; {holds}.")
            raise
        if masks.min() < 0 or (masks.float().sum(2) - 1).abs().max() > 0.02:
            raise InputError("the model's masks must be (B, T, K, h, w) and sum to 1 over the K slots, as by a softmax")
        return int(masks.shape[2])

    def forward(self, batch: dict[str, Tensor], state: Any = None) -> Output:
        B, T, _, H, W = batch["video"].shape
        batch = {name: x.contiguous() for name, x in batch.items()}
        if "motion" in self.needs and not self.takes_state:  # in scoring, nothing is said to move
            batch.setdefault("motion", batch["video"].new_zeros(B, T, H, W, dtype=torch.int32))
        out = self.own_module(batch, state=state) if self.takes_state else self.own_module(batch)

        if not isinstance(out, dict) or "masks" not in out or (self.training and "loss" not in out):
            got = f"the keys {list(out)}" if isinstance(out, dict) else f"a {type(out).__name__}"
            raise InputError(f"the model must return a dict with 'loss' and 'masks', but gave {got}")
        loss = out.get("loss")
        if self.training and not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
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
        if self.takes_state:  # it follows our interface, so these mean what they do there
            found |= {name: out[name] for name in ("tokens", "reconstruction", "features") if name in out}
        return found

    def checked_draw(self, slots: Tensor, masks: Tensor) -> Tensor:
        picture: Tensor = self.own_module.draw(slots, masks)
        if picture.shape[:-2] != (len(slots), 3):
            raise InputError(f"the model's draw() must return (B, 3, H, W) in 0..1, but gave {tuple(picture.shape)}")
        return picture


def by_frame(x: Any, name: str, axes: str, B: int, T: int) -> Tensor:
    """With the axes B and T first. A model of images may have joined the two."""
    count = len(axes.split())
    if isinstance(x, Tensor) and x.shape[:-count] in ((B, T), (B * T,)):
        return x.reshape(B, T, *x.shape[-count:])
    got = tuple(x.shape) if isinstance(x, Tensor) else f"a {type(x).__name__}"
    raise InputError(f"the model's {name} must be a tensor (B, T, {axes}) with B = {B} and T = {T}, but are {got}")


def as_model(module: Any, source: Any, **sizes: Any) -> Any:
    """A trained module, ready for use. One that keeps the whole contract needs no adapter."""
    if all(hasattr(module, name) for name in ("config", "needs", "temporal")):
        return module
    shape = source.samples.shape if hasattr(source, "samples") else None
    config = config_for(module, shape, vars(Config()))  # it is not trained here, so no setting is in doubt
    return Adapter(module, replace(config, **sizes))


def as_entry(model: Any, shape: tuple[int, ...] | None, keywords: Settings) -> Any:
    """A module, or a function that makes one, in the place of a model's file."""
    if "slots" in keywords:
        raise InputError("a module keeps the slots that it was built with; set their number in the module, not in fit")
    is_function = callable(model) and not isinstance(model, nn.Module)
    make: Callable[[], Any] = model if is_function else lambda: model
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        module = make()
        config = config_for(module, shape, keywords)
        learned = {weight for weight in module.parameters() if weight.requires_grad}
        if keywords.get("seeds") and not learned.isdisjoint(make().parameters()):
            raise InputError("each seed needs new weights, so model must be a function that makes them: lambda: Net()")

    def build(config: Config) -> Adapter:
        made = make()
        if hasattr(made, "clips_in_run"):  # motok_plus's ramp is a share of this run, whatever its config expected
            made.clips_in_run = config.steps * config.batch_size
        return Adapter(made, config)

    entry = SimpleNamespace(__name__="own_model", Config=Config, preset=lambda *_: config, Model=build)
    entry.name = type(module).__name__
    entry.fingerprint = fingerprint(module) if is_function else ""
    return entry


def fingerprint(module: nn.Module) -> str:
    """Of a module with the weights of seed 0. No setting tells two of a user's networks apart, but this does."""
    size = sum(weight.detach().abs().sum().item() for weight in module.parameters())
    classes = [type(part) for part in module.modules() if not type(part).__module__.startswith("torch.")]
    code = [kind.forward.__code__ for kind in classes]
    numbers = [x for forward in code for x in forward.co_consts if isinstance(x, int | float)]
    return cache.key(f"{size:.4g}", [forward.co_names for forward in code], numbers)


def Model(config: Config) -> None:  # what train.make_model calls
    how = (
        'module.load_state_dict(torch.load(FILE, weights_only=True)["weights"]), '
        "or pass the module to train.fit as model="
    )
    raise InputError(f"this run trained your own module; build that module in Python, then call {how}")
