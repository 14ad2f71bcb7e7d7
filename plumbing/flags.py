"""The flags of train.py: read over a preset, or over the run to resume."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import checkpoint
import prepare
from cli import Parser, Run, Settings, fill, number, path, pick_device
from plumbing.errors import InputError

# On --resume these may be given anew, as files move. Any other change would make it a different run.
MAY_CHANGE = {"steps", "data_dir", "data_url", "cache_dir", "encoder", *vars(Run())} - {"seed", "init_from", "partial"}
MAY_CHANGE |= {"photos", "mask_dir", "mask_background", "mask_ignore", "mask_exact"}


def read_flags(
    argv: list[str] | None, description: str | None = None, exits: bool = True
) -> tuple[Settings, dict[str, Any] | None]:
    """Every setting of a training run, and the checkpoint to resume if there is one."""
    # Four flags decide which other flags there are, and their defaults. They are read first.
    first = Parser(None, add_help=False)
    what = first.add_argument_group("what to train")
    what.add_argument("--model", choices=checkpoint.MODELS, help="[motok]")
    what.add_argument("--data", choices=prepare.DATASETS, help="npy and folder are your own, in --data_dir [toy]")
    presets = "minutes on a CPU, an hour on a GPU, or the paper's [paper on CUDA with a paper's data, else quick]"
    what.add_argument("--preset", choices=["quick", "gpu", "paper"], help=presets)
    what.add_argument("--resume", nargs="?", const="", metavar="RUN", help="go on with the run in --out, or with RUN")
    what.add_argument("--seeds", nargs="+", metavar="N", help="train once for each seed, into the folders OUT/seedN")
    peek = Parser(None, exits, add_help=False, parents=[first])
    peek.add_argument("--out")
    peek.add_argument("--device")
    peek.add_argument("--init_from")
    chosen = {"model": "motok", "data": "toy", "device": "auto"} | vars(peek.parse_known_args(argv)[0])
    out = chosen.get("resume") or chosen.get("out") or f"runs/{chosen['model']}_{chosen['data']}"
    out = os.path.expanduser(out)

    saved = checkpoint.load(out) if "resume" in chosen else None
    if saved:
        if "optimizers" not in saved or (Path(out).is_file() and Path(out).name != "checkpoint.pt"):
            raise InputError(f"{out} is not a run's own whole checkpoint; use --init_from")
        out = str(Path(out).parent) if Path(out).is_file() else out
        settings = saved["settings"] | {"overwrite": False}
    else:
        large = chosen["data"] in prepare.PAPER_DATA and pick_device(chosen["device"]).type == "cuda"
        preset = chosen.get("preset", "paper" if large else "quick")
        config = checkpoint.MODELS[chosen["model"]].preset(preset, chosen["data"])
        settings = {"model": chosen["model"], "preset": preset}
        settings |= asdict(prepare.preset(preset, chosen["data"])) | asdict(config)
        if "init_from" in chosen:
            settings |= inherited(chosen["model"], chosen["init_from"])

    # A setting that is newer than the checkpoint takes its default, which is the old behaviour.
    source, run = fill(prepare.Source, settings), fill(Run, settings)
    config = fill(checkpoint.MODELS[settings["model"]].Config, settings)
    settings |= asdict(source) | asdict(run) | asdict(config)
    parser = Parser(description, exits, parents=[first], usage="%(prog)s [flags]")
    parser.add_settings("data", source, lambda name: name != "data")
    parser.add_settings("the model and its training", config)
    parser.add_settings("the run", run)
    given = vars(parser.parse_args(argv))
    given.pop("resume", None)
    check_data_dir(given, settings)
    if given.pop("seeds", None):
        raise InputError("--seeds makes several runs; read its flags with each_seed")
    if "photos" in given and not (settings | given).get("paste"):
        raise InputError("--photos goes with --model common_fate and a --paste above 0")
    if given.get("partial") and not (given.get("init_from") or saved):
        raise InputError("--partial goes with --init_from")

    for name in given.keys() & {"data_dir", "cache_dir", "init_from", "encoder", "mask_dir", "photos"}:
        place = checkpoint.locate(given[name]) if name == "init_from" else path(given[name])
        is_path = {"encoder": place.is_file(), "mask_dir": len(place.parts) > 1}.get(name, True)  # or else a name
        if is_path:  # so that the run opens from anywhere
            given[name] = str(place.absolute())
    if saved:
        check_resume(given, settings, saved["step"], out)
    elif settings.get("paste") and "paste" not in given:  # a short run need not wait for pictures that it never sees
        run_length = (settings | given)["steps"] * (settings | given)["batch_size"]
        settings["paste"] = min(settings["paste"], run_length)
    if given.get("subset") == "coco":
        settings["skip_seen"] = True
    return settings | given | {"out": out}, saved


def each_seed(argv: list[str] | None, exits: bool = True) -> dict[int, list[str]]:
    """Under --seeds, the flags of each seed's run; else nothing. With --resume, those that have begun go on."""
    peek = Parser(None, exits, add_help=False)
    peek.add_argument("--seeds", nargs="+", type=number(int, zero=True))
    peek.add_argument("--resume", nargs="?", const="")
    peek.add_argument("--seed")
    peek.add_argument("--out")
    args, rest = peek.parse_known_args(argv)
    if "seeds" not in args or {"-h", "--help"} & set(rest):
        return {}
    if "seed" in args or len(set(args.seeds)) < len(args.seeds):
        raise InputError("--seeds takes each seed once, and stands in place of --seed")
    out = path(vars(args).get("resume") or vars(args).get("out") or read_flags(rest, exits=exits)[0]["out"])
    runs: dict[int, list[str]] = {}
    for seed in args.seeds:
        folder = out / f"seed{seed}"
        begun = "resume" in args and (folder / "checkpoint.pt").exists()
        # Else `--resume OUT --seeds 0 1` would train the default model beside the first.
        if "resume" in args and not begun and runs and not alike(rest, runs[args.seeds[0]], exits):
            raise InputError(f"{folder} has not begun; to start it, give --resume with all the flags of the others")
        runs[seed] = [*rest, f"--seed={seed}", f"--out={folder}", *["--resume"] * begun]
    return runs


def alike(argv: list[str], other: list[str], exits: bool) -> bool:
    """Do these flags train the same model in the same way?"""
    one, two = (read_flags(flags, exits=exits)[0] for flags in (argv, other))
    return all(value == two.get(name) for name, value in one.items() if name not in vars(Run()))


def inherited(model: str, run: str) -> Settings:
    """The settings that follow the weights: what they have seen, and what their model's file says depends on them."""
    if not checkpoint.locate(run).exists():
        return {}
    module, earlier = checkpoint.MODELS[model], checkpoint.load(run)["settings"]
    names = getattr(module, "INHERITED", []) if earlier["model"] == model else []
    settings = {name: getattr(fill(module.Config, earlier), name) for name in names}
    return settings | {"skip_seen": earlier.get("skip_seen", False)}


def check_data_dir(given: Settings, settings: Settings) -> None:
    """The built-in clips need no folder. Whoever names one means other data."""
    if "data_dir" in given and "data" not in given and settings["data"] in ("toy", "shapes", "scenes"):
        raise InputError("--data_dir needs --data, to say what is in it: folder, npy, coco and so on")


def check_resume(given: Settings, settings: Settings, step: int, out: str) -> None:
    for name, value in given.items():
        if name not in MAY_CHANGE and value != settings[name]:
            raise InputError(f"{out} was started with --{name} {settings[name]}; for another, use a new --out")
    if path(given.get("out", out)).resolve() != Path(out).resolve():
        raise InputError(f"--resume goes on in {out}; leave out --out, or use --init_from")
    if given.get("steps", step) < step:
        raise InputError(f"{out} is at step {step} already, which is past --steps {given['steps']}")
    if given.get("overwrite"):
        raise InputError("--resume goes on with a run and --overwrite replaces it; give one of them")
