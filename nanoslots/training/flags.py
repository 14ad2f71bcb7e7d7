"""From the flags of train.py to each run's settings: over a preset, or over the run to resume."""

import argparse
from collections.abc import Callable
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

from nanoslots import checkpoint, cli, prepare, toy
from nanoslots.cli import Parser, Settings
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError

# These say where and how a run is carried out, and not what it is.
INCIDENTAL = set("out device workers compile overwrite tensorboard film save_every eval_every".split())
INCIDENTAL |= {"cache_dir", "data_url"}
# On --resume these may be given anew too, as files move. Any other change would make it a different run.
MAY_CHANGE = INCIDENTAL | {"steps", "precision", "grad_accum", "data_dir", "val_dir", "encoder", "photos"}
MAY_CHANGE |= {"mask_dir", "mask_background", "mask_ignore", "mask_exact"}
Run = tuple[Settings, checkpoint.Saved | None]  # with the checkpoint to resume, if there is one


def read(make_parser: Callable[[], Parser], models: dict[str, Any], argv: list[str] | None) -> list[Run]:
    """One run, or one for each of --seeds. With --resume, those that have begun go on."""
    parser = make_parser()
    defaults = vars(parser.parse_args([]))
    unset = argparse.Namespace(**dict.fromkeys(defaults))
    args, rest = parser.parse_known_args(argv, unset)  # the rest are the model's flags and the data's
    given = {name: value for name, value in vars(args).items() if value is not None}
    chosen = defaults | given
    out = cli.path(given.get("resume") or given.get("out") or f"runs/{chosen['model']}_{chosen['data']}")
    resumes, seeds = given.pop("resume", None) is not None, given.pop("seeds", None)
    if (
        given.pop("out", None)
        and resumes
        and cli.path(args.out).resolve() != (out.parent if out.is_file() else out).resolve()
    ):
        raise InputError(f"--resume goes on in {out}; leave out --out, or use --init_from")

    def run(folder: Path, resume: bool, **more: Any) -> Run:
        saved = checkpoint.load(folder) if resume else None
        if saved and ("optimizers" not in saved or folder.is_file() and folder.name != "checkpoint.pt"):
            raise InputError(f"{folder} is not a run's own whole checkpoint; use --init_from")
        if saved:
            folder = folder.parent if folder.is_file() else folder
            settings = saved["settings"] | {"overwrite": False}
        else:
            settings = from_preset(models[chosen["model"]], chosen)
        settings = {name: x for name, x in defaults.items() if name not in ("resume", "seeds")} | settings
        return with_flags(make_parser(), settings | {"out": str(folder)}, given | more, rest, saved), saved

    if not seeds:
        return [run(out, resumes)]
    if "seed" in given or len(set(seeds)) < len(seeds):
        raise InputError("--seeds takes each seed once, and stands in place of --seed")
    runs = []
    for seed in seeds:
        folder = out / f"seed{seed}"
        runs.append(run(folder, resumes and (folder / "checkpoint.pt").exists(), seed=seed))
    # Else `--resume OUT --seeds 0 1` would train the default model beside the first.
    for (new, is_resumed), (begun, saved) in product(runs, runs):
        if (
            saved
            and not is_resumed
            and any(new[name] != begun.get(name) for name in new.keys() - INCIDENTAL - {"seed"})
        ):
            raise InputError(f"{new['out']} has not begun; to start it, give --resume with all the flags of the others")
    return runs


def from_preset(module: Any, chosen: Settings) -> Settings:
    settings = {"model": chosen["model"], "preset": chosen["preset"]}
    settings["module"] = module.__name__.removeprefix("nanoslots.")
    settings |= asdict(prepare.preset(chosen["preset"], chosen["data"]))
    settings |= asdict(module.preset(chosen["preset"], chosen["data"]))
    if chosen["init_from"] and checkpoint.locate(chosen["init_from"]).exists():
        # Some settings follow the weights: what they have seen, and what the model's file says they depend on.
        earlier = checkpoint.load(chosen["init_from"])["settings"]
        settings["skip_seen"] = earlier.get("skip_seen", False)
        if earlier["model"] == chosen["model"]:
            config = cli.fill(module.Config, earlier)
            settings |= {name: getattr(config, name) for name in getattr(module, "INHERITED", [])}
    return settings


def with_flags(parser: Parser, settings: Settings, given: Settings, rest: list[str], saved: Any) -> Settings:
    """Only now is it known which flags the model has, and their defaults."""
    source, config = cli.fill(Source, settings), cli.fill(checkpoint.module_of(settings).Config, settings)
    settings = settings | asdict(source) | asdict(config)
    parser.add_settings("data", source, [name for name in asdict(source) if name != "data"])
    parser.add_settings("the model and its training", config)
    parser.add_argument("-h", "--help", action="help", help="show this")
    known = vars(parser.parse_args([]))
    given = given | {name: x for name, x in vars(parser.parse_args(rest)).items() if name not in known}

    check_data_dir(given, settings)
    if "photos" in given and not (settings | given).get("paste"):
        raise InputError("--photos goes with --model common_fate and a --paste above 0")
    if given.get("partial") and not (given.get("init_from") or saved):
        raise InputError("--partial goes with --init_from")
    for name in given.keys() & {"data_dir", "val_dir", "cache_dir", "init_from", "encoder", "mask_dir", "photos"}:
        place = checkpoint.locate(given[name]) if name == "init_from" else cli.path(given[name])
        is_path = {"encoder": place.is_file(), "mask_dir": len(place.parts) > 1}.get(name, True)  # or else a name
        if is_path:  # so that the run opens from anywhere
            given[name] = str(place.absolute())
    if saved:
        check_resume(given, settings, saved["step"])
    if "val_dir" in given and not saved:  # the preset's slice is of the data's own samples
        settings["val_samples"] = None
    settings |= given
    if settings.get("paste") and not saved and "paste" not in given:  # a short run would never see the others
        settings["paste"] = min(settings["paste"], settings["steps"] * settings["batch_size"])
    if given.get("subset") == "coco":
        settings["skip_seen"] = given.get("skip_seen", True)
    return settings


def check_data_dir(given: Settings, settings: Settings) -> None:
    """The built-in clips need no folder. Whoever names one means other data."""
    if "data_dir" in given and "data" not in given and settings["data"] in toy.KINDS:
        raise InputError("--data_dir needs --data, to say what is in it: folder, npy, coco and so on")


def check_resume(given: Settings, settings: Settings, step: int) -> None:
    out = settings["out"]
    for name, value in given.items():
        if name not in MAY_CHANGE and value != settings[name]:
            raise InputError(f"{out} was started with --{name} {settings[name]}; for another, use a new --out")
    if given.get("steps", step) < step:
        raise InputError(f"{out} is at step {step} already, which is past --steps {given['steps']}")
    if given.get("overwrite"):
        raise InputError("--resume goes on with a run and --overwrite replaces it; give one of them")
