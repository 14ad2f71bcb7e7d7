"""Save and load checkpoint.pt, and build the trained model from it.

This command writes a small copy to share, in half precision and without the optimiser's state or local paths:

    python -m nanoslots.checkpoint RUN small.pt
"""

import io
import os
import re
import zlib
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from nanoslots import ROOT, after_training, cache, cli, models
from nanoslots.cli import Parser, Settings
from nanoslots.errors import InputError, plain_errors
from nanoslots.interface import Model, Pretrained

FORMAT = 3
# Weights of the rivals' own copies of layers, and their names in the layers that they share today.
CONV_GRU = {r"^encoder\.(?=gates|candidate)": "encoder.conv_gru."}
PLACES = {r"^(embedding|decoder)\.table": r"\1.places.table"}
STEVE = {r"^slot_attention\.": "corrector.", r"^encoder\.position": "encoder.project.2.code"}
RENAMED = {"baselines.savi": CONV_GRU, "baselines.slate": PLACES, "baselines.steve": CONV_GRU | PLACES | STEVE}
# These settings say where and how a run is carried out, and not what it is.
INCIDENTAL = set("out device workers compile overwrite tensorboard film save_every eval_every".split())
INCIDENTAL |= {"cache_dir", "data_url"}
Saved = dict[str, Any]  # a checkpoint's content; docs/training.md has its keys


def upgraded(settings: Settings, version: int) -> Settings:
    """The settings of an earlier format, as they are written today."""
    if version == 1:
        model, gone = settings["model"], ["share_cores"]
        if model == "common_fate":  # it has since gained four settings, and lost three
            settings = {"regroup": False, "paste": 0, "early_block": 0, "photo_bias": 0.0} | settings
            gone += ["wholes", "zoom", "background"]
        settings = {name: x for name, x in settings.items() if name not in gone}
        file = models.MODELS.get(f"{model}_plus") or models.MODELS.get(model)  # no setting named it yet
        settings["module"] = file.__name__.removeprefix("nanoslots.") if file else model
    if version <= 2 and settings["module"] == f"additions.{settings['model']}_plus":  # these had the papers' names
        settings = settings | {"model": f"{settings['model']}_plus"}
    return settings


def encoder_checksum(model: Model) -> int:
    """It stands in a checkpoint for the frozen encoder. It is the same for a copy in half precision."""
    checksum = 0
    if isinstance(model, Pretrained):
        for p in model.frozen_encoder().parameters():
            if not p.requires_grad:  # an encoder that learns is in the checkpoint itself
                checksum = zlib.crc32(p.half().cpu().numpy().tobytes(), checksum)
    return checksum


def check_encoder(model: Model, saved: Saved) -> None:
    if "encoder" in saved and saved["encoder"] != encoder_checksum(model):
        raise InputError(
            f"this model was trained with {saved['settings']['encoder']}, but --encoder now has other weights; "
            "give the original weights"
        )


def save(path: Path, content: Saved, overwrite: bool = True) -> None:
    buffer = io.BytesIO()
    torch.save(content | {"format": FORMAT}, buffer)
    with cache.atomic(path, overwrite) as draft, draft.open("wb") as file:
        file.write(buffer.getbuffer())  # unlike torch.save, this says so when the disk is full
        file.flush()
        os.fsync(file.fileno())  # on the disk before it replaces the last one


def locate(run: str | Path) -> Path:
    """A run's folder or file. The shipped checkpoints are found from any folder."""
    path = cli.path(run)
    return ROOT / path if not path.exists() and path.parent == Path("checkpoints") else path


def load(run: str | Path) -> dict[str, Any]:
    """The checkpoint of a run's folder, or a checkpoint file."""
    path = locate(run)
    path = path / "checkpoint.pt" if path.is_dir() else path
    if not path.exists():
        raise FileNotFoundError(f"there is no checkpoint at {path}")
    try:
        content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        if content["format"] < FORMAT:
            content["settings"] = upgraded(content["settings"], content["format"])
        for old, new in RENAMED.get(content["settings"]["module"], {}).items():
            content["weights"] = {re.sub(old, new, name): x for name, x in content["weights"].items()}
    except Exception:  # a damaged file can fail in many ways
        raise InputError(f"{path} is damaged, or is not a nanoslots checkpoint") from None
    if content["format"] > FORMAT:
        raise InputError(f"{path} needs a newer nanoslots: it has format {content['format']}")
    return content


def restore(model: Model, content: Saved, partial: bool = False) -> None:
    """Load weights, also into a model with another frame size or number of slots. With `partial`, those that fit."""
    network = getattr(model, "own_module", model)  # see own_model.py
    own, saved = dict(network.state_dict()), dict(content["weights"])
    if ("clips_seen" in own) != ("clips_seen" in saved):  # only one of the two has MoTok's --ramp, which counts them
        own.pop("clips_seen", None)
        saved.pop("clips_seen", None)
    fitted, others = dict(saved), []
    if not any(name.startswith("frozen.") for name in saved):  # such a checkpoint leaves them to the model
        own = {name: x for name, x in own.items() if not name.startswith("frozen.")}
    for name in sorted(own.keys() | saved.keys()):
        if name in own and name in saved and own[name].shape != saved[name].shape:
            if name.endswith(".table"):  # a learned code for each position
                fitted[name] = F.interpolate(saved[name].float(), own[name].shape[2:], mode="bilinear")
            if saved[name].shape + (1, 1) == own[name].shape:  # a linear layer that is now a 1x1 convolution
                fitted[name] = saved[name][..., None, None]
            if name == "first_slots":  # keep the learned ones, and draw any more as at the start of training
                more = torch.randn(len(own[name]), saved[name].shape[1], generator=torch.Generator().manual_seed(0))
                fitted[name] = torch.cat([saved[name], more])[: len(more)]
        if name not in own or name not in saved or own[name].shape != fitted[name].shape:
            if not partial:
                name_of_model = content["settings"]["model"]
                cures = (
                    f"use the same --model {name_of_model}, --preset and layer widths, or --init_from with --partial"
                )
                raise InputError(f"the checkpoint does not fit this model at the weight {name}; {cures}")
            why = "of another shape" if name in saved else "new"
            if name not in own:
                why = "not in this model"
            others.append(f"  {name}: {why}")
            fitted.pop(name, None)
    if partial:
        if not fitted:
            raise InputError("--partial found no weight in the checkpoint that fits this model; check --model")
        print("\n".join([f"took {len(fitted)} of this model's {len(own)} tensors; the rest start at random", *others]))
    network.load_state_dict(fitted, strict=False)


def load_model(run: str | Path, device: torch.device | str = "cpu", **changes: Any) -> tuple[Any, dict[str, Any]]:
    """A trained model, ready to use, and its settings. `changes` overrides some: slots=5."""
    content = load(run)
    config = models.module_of(content["settings"]).Config
    known = [field.name for field in fields(config)] + [*after_training.offered(config), *content["settings"]]
    for name in changes.keys() - known:
        raise InputError(f"--{name} does not apply to {content['settings']['model']}")
    settings = content["settings"] | changes
    model = models.build(settings)
    check_encoder(model, content)
    restore(model, content)
    model.to(device)
    model.eval()
    return model, settings


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("run", help="a run's folder or checkpoint")
    parser.add_argument("out", type=cli.path, help="the file to write")
    parser.add_argument("--about", help="a note to store in the file, such as the training data and its licence")
    args = parser.parse_args(argv)
    full = load(args.run)
    paths = "out", "data_dir", "val_dir", "cache_dir", "data_url", "init_from", "mask_dir", "photos"
    shared = {name: value for name, value in full["settings"].items() if name not in paths}
    if Path(shared.get("encoder", "")).is_absolute():
        shared["encoder"] = Path(shared["encoder"]).name
    halved = dict(full["weights"])
    for name, x in halved.items():
        if x.is_floating_point() and x.half().isfinite().all():  # half precision ends at 65,504
            halved[name] = x.half()
    kept = {name: full[name] for name in ("step", "encoder", "about") if name in full}
    if args.about:
        kept["about"] = args.about
    save(args.out, kept | {"settings": shared, "weights": halved}, overwrite=False)


if __name__ == "__main__":
    main()
