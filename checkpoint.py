"""checkpoint.pt: what it holds, and how a model is made from it.

python checkpoint.py RUN small.pt    # a copy to share: half precision, no optimiser, no paths
"""

import io
import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import cache
import cli
import dinosaur
import motok
import slot_attention

# To add a model, write a file with Config, preset and Model like these, and name it here.
MODELS: dict[str, Any] = {"motok": motok, "dinosaur": dinosaur, "slot_attention": slot_attention}
FORMAT = 1
AFTER_TRAINING = ("slots", "masks", "zoom", "extra_iterations", "smooth", "encoder")  # the last, if its file has moved


def build(settings: dict[str, Any]) -> Any:
    module = MODELS[settings["model"]]
    if settings["slots"] > 255:
        raise ValueError("--slots can be 255 at most, as id maps have 8 bits")
    return module.Model(cli.fill(module.Config, settings))


def weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """All but the frozen encoder, which is large and can be downloaded again."""
    return {name: x for name, x in model.state_dict().items() if not name.startswith("frozen.")}


def save(path: Path, content: dict[str, Any]) -> None:
    with cache.atomic(path) as draft, draft.open("wb") as file:
        torch.save({"format": FORMAT} | content, buffer := io.BytesIO())
        file.write(buffer.getbuffer())  # unlike torch.save, this says so when the disk is full
        file.flush()
        os.fsync(file.fileno())  # on the disk before it replaces the last one


def load(run: str | Path) -> dict[str, Any]:
    """The checkpoint of a run's folder, or a checkpoint file."""
    path = Path(run) / "checkpoint.pt" if Path(run).is_dir() else Path(run)
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        version, model = content["format"], content["settings"]["model"]
    except Exception:  # a damaged file can fail in many ways
        raise ValueError(f"{path} is damaged, or is not a nanoslots checkpoint") from None
    if version > FORMAT or model not in MODELS:
        raise ValueError(f"{path} needs a newer nanoslots: it has format {version} and model {model}")
    return content


def restore(model: torch.nn.Module, saved: dict[str, Tensor]) -> None:
    """Load weights, also into a model with another frame size or number of slots."""
    own, fitted = weights(model), dict(saved)
    for name in sorted(own.keys() | saved.keys()):
        if name in own and name in saved and own[name].shape != saved[name].shape:
            if name.endswith(".table"):  # a learned code for each position
                fitted[name] = F.interpolate(saved[name].float(), own[name].shape[2:], mode="bilinear")
            if name == "first_slots":  # keep the learned ones, and draw any more as at the start of training
                more = torch.randn(len(own[name]), saved[name].shape[1], generator=torch.Generator().manual_seed(0))
                fitted[name] = torch.cat([saved[name], more])[: len(more)]
        if name not in own or name not in saved or own[name].shape != fitted[name].shape:
            raise ValueError(f"the checkpoint does not fit this model, at {name}; use its --model, --preset and widths")
    model.load_state_dict(fitted, strict=False)


def load_model(run: str | Path, device: torch.device | str = "cpu", **changes: Any) -> tuple[Any, dict[str, Any]]:
    """A trained model, ready to use, and its settings. `changes` overrides some: slots=5."""
    content = load(run)
    if unknown := changes.keys() - content["settings"].keys():
        raise ValueError(f"--{unknown.pop()} does not apply to {content['settings']['model']}")
    settings = content["settings"] | changes
    model = build(settings)
    restore(model, content["weights"])
    return model.to(device).eval(), settings


def add_changes(parser: cli.Parser) -> None:
    title = "changes to the trained model (default: as trained; for MoTok only --slots)"
    parser.add_settings(title, dinosaur.Config(), AFTER_TRAINING.__contains__, defaults=False)


def changes(args: object) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in AFTER_TRAINING}


if __name__ == "__main__":
    parser = cli.Parser(__doc__)
    parser.add_argument("run", help="a run's folder or checkpoint")
    parser.add_argument("out", type=Path, help="the file to write")
    args = parser.parse_args()
    with cli.plain_errors():
        if args.out.exists():
            raise FileExistsError(f"{args.out} exists already")
        full = load(args.run)
        paths = "out", "data_dir", "cache_dir", "data_url", "init_from"
        shared = {name: value for name, value in full["settings"].items() if name not in paths}
        if Path(shared.get("encoder", "")).is_absolute():
            shared["encoder"] = Path(shared["encoder"]).name
        halved = {name: x.half() if x.is_floating_point() else x for name, x in full["weights"].items()}
        save(args.out, {"settings": shared, "step": full["step"], "weights": halved})
