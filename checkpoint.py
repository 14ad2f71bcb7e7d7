"""The models by name, how one is made from settings, and what checkpoint.pt holds.

python checkpoint.py RUN small.pt    # a copy to share: half precision, no optimiser, no paths
"""

import io
import os
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cache
import cli
import common_fate
import dinosaur
import motok
import slot_attention
from baselines import dinosaur_ablation, dinosaur_resnet, savi, slate, steve
from plumbing import moved
from plumbing.errors import InputError, plain_errors
from plumbing.interface import Model, Pretrained, Recipe

# To add a model, write a file with Config, preset and Model like these, and name it here.
MODELS: dict[str, Any] = {
    "motok": motok,
    "dinosaur": dinosaur,
    "slot_attention": slot_attention,
    "common_fate": common_fate,
    "savi": savi,
    "steve": steve,
    "slate": slate,
    "dinosaur_resnet": dinosaur_resnet,
    "dinosaur_ablation": dinosaur_ablation,
}
FORMAT = 1
AFTER_TRAINING = (
    "slots",
    "masks",
    "zoom",
    "extra_iterations",
    "smooth",
    "refine",
    "vit_every",
    "wholes",
    "photo_bias",
    "tidy",
    "encoder",
)
Saved = dict[str, Any]  # a checkpoint's content; docs/training.md has its keys


def build(settings: cli.Settings) -> Model:
    module = MODELS[settings["model"]]
    if settings["slots"] > 255:
        raise InputError("--slots can be 255 at most, as id maps have 8 bits")
    config = cli.fill(module.Config, settings)
    if lacking := [name for name in Recipe.__annotations__ if name not in vars(config)]:
        raise TypeError(f"{module.__name__}.Config lacks {lacking[0]}, which the loop needs; see interface.Recipe")
    model: Model = module.Model(config)
    return model


# ---- Checkpoints -------------------------------------------------------------------------------


def weights(model: Model) -> dict[str, Tensor]:
    """All but a frozen encoder, which is large and can be downloaded again."""
    everything = model.state_dict()
    if not isinstance(model, Pretrained):
        return dict(everything)
    return {name: x for name, x in everything.items() if not name.startswith("frozen.")}


def encoder_checksum(model: Model) -> int:
    """It stands in a checkpoint for the frozen encoder. It is the same for a copy in half precision."""
    checksum = 0
    for p in model.frozen_encoder().parameters() if isinstance(model, Pretrained) else []:
        checksum = zlib.crc32(p.half().cpu().numpy().tobytes(), checksum)
    return checksum


def check_encoder(model: Model, saved: Saved) -> None:
    if "encoder" in saved and saved["encoder"] != encoder_checksum(model):
        raise InputError(f"--encoder has other weights than {saved['settings']['encoder']} had when this model trained")


def save(path: Path, content: dict[str, Any]) -> None:
    with cache.atomic(path) as draft, draft.open("wb") as file:
        torch.save({"format": FORMAT} | content, buffer := io.BytesIO())
        file.write(buffer.getbuffer())  # unlike torch.save, this says so when the disk is full
        file.flush()
        os.fsync(file.fileno())  # on the disk before it replaces the last one


def locate(run: str | Path) -> Path:
    """A run's folder or file. The shipped checkpoints are found from any folder."""
    path = cli.path(run)
    return Path(__file__).parent / path if not path.exists() and path.parent == Path("checkpoints") else path


def load(run: str | Path) -> dict[str, Any]:
    """The checkpoint of a run's folder, or a checkpoint file."""
    path = locate(run)
    path = path / "checkpoint.pt" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        version, model = content["format"], content["settings"]["model"]
    except Exception:  # a damaged file can fail in many ways
        raise InputError(f"{path} is damaged, or is not a nanoslots checkpoint") from None
    if version > FORMAT or model not in MODELS:
        raise InputError(f"{path} needs a newer nanoslots: it has format {version} and model {model}")
    return content


def restore(model: Model, saved: dict[str, Tensor], partial: bool = False) -> None:
    """Load weights, also into a model with another frame size or number of slots. With `partial`, those that fit."""
    own, fitted, others = weights(model), dict(saved), []
    if not any(name.startswith("frozen.") for name in saved):  # such a checkpoint leaves them to the model
        own = {name: x for name, x in own.items() if not name.startswith("frozen.")}
    for name in sorted(own.keys() | saved.keys()):
        if name in own and name in saved and own[name].shape != saved[name].shape:
            if name.endswith(".table"):  # a learned code for each position
                fitted[name] = F.interpolate(saved[name].float(), own[name].shape[2:], mode="bilinear")
            if name == "first_slots":  # keep the learned ones, and draw any more as at the start of training
                more = torch.randn(len(own[name]), saved[name].shape[1], generator=torch.Generator().manual_seed(0))
                fitted[name] = torch.cat([saved[name], more])[: len(more)]
        if name not in own or name not in saved or own[name].shape != fitted[name].shape:
            if not partial:
                cures = "use its --model, --preset and widths, or with --init_from add --partial"
                raise InputError(f"the checkpoint does not fit this model, at {name}; {cures}")
            why = "not in this model" if name not in own else "of another shape" if name in saved else "new"
            others.append(f"  {name}: {why}")
            fitted.pop(name, None)
    if partial:
        if not fitted:
            raise InputError("--partial has nothing to take: no weight of the checkpoint fits this model")
        print("\n".join([f"took {len(fitted)} of this model's {len(own)} tensors; the rest start at random", *others]))
    model.load_state_dict(fitted, strict=False)


def load_model(run: str | Path, device: torch.device | str = "cpu", **changes: Any) -> tuple[Any, dict[str, Any]]:
    """A trained model, ready to use, and its settings. `changes` overrides some: slots=5."""
    content = load(run)
    known = {field.name for field in fields(MODELS[content["settings"]["model"]].Config)} | content["settings"].keys()
    if unknown := changes.keys() - known:
        raise InputError(f"--{unknown.pop()} does not apply to {content['settings']['model']}")
    settings = content["settings"] | changes
    model = build(settings)
    check_encoder(model, content)
    restore(model, content["weights"])
    model.to(device)
    model.eval()
    return model, settings


def add_changes(parser: cli.Parser) -> None:
    title = "changes to the trained model (default: as trained; each applies to the models that have it)"
    parser.add_settings(title, dinosaur.Config(), AFTER_TRAINING.__contains__, defaults=False)
    parser.add_settings("MoTok only", motok.Config(), "tidy".__eq__, defaults=False)
    own = "vit_every", "wholes", "photo_bias"
    parser.add_settings("common_fate only", common_fate.Config(), own.__contains__, defaults=False)


def changes(args: object) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in AFTER_TRAINING}


__getattr__ = moved(__name__, {"plumbing.interface": "Output Options options device_of"})

if __name__ == "__main__":
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder or checkpoint")
    parser.add_argument("out", type=cli.path, help="the file to write")
    parser.add_argument("--about", default=None, help="a note to keep in it: what it trained on, under which licence")
    args = parser.parse_args()
    with plain_errors():
        if args.out.exists():
            raise FileExistsError(f"{args.out} exists already")
        full = load(args.run)
        paths = "out", "data_dir", "cache_dir", "data_url", "init_from", "mask_dir", "photos"
        shared = {name: value for name, value in full["settings"].items() if name not in paths}
        if Path(shared.get("encoder", "")).is_absolute():
            shared["encoder"] = Path(shared["encoder"]).name
        halved = {name: x.half() if x.is_floating_point() else x for name, x in full["weights"].items()}
        kept = {name: full[name] for name in ("step", "encoder", "about") if name in full}
        about = {"about": args.about} if args.about else {}
        save(args.out, kept | about | {"settings": shared, "weights": halved})
