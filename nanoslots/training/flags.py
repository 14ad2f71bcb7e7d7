"""The flags that the package adds to train.py's, and from them each run's settings: new, resumed, or one of --seeds."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nanoslots import after_training, checkpoint, cli, models, own_model, prepare
from nanoslots.checkpoint import INCIDENTAL
from nanoslots.cli import Settings
from nanoslots.datasets.own_samples import Samples
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError
from nanoslots.interface import Recipe

# On --resume these may be given anew too, as files move. Any other change would make it a different run.
MAY_CHANGE = INCIDENTAL | {"steps", "precision", "grad_accum", "data_dir", "val_dir", "encoder", "photos"}
MAY_CHANGE |= {"val_samples", "mask_dir", "mask_background", "mask_ignore", "mask_exact"}
Run = tuple[Settings, checkpoint.Saved, Any]  # with the checkpoint to resume, or {}; and the model's file


@dataclass
class More:
    init_from: str | None = None  # start from this run's weights; frame size and slots may differ
    partial: bool = False  # with --init_from: take the weights that fit, list the rest
    save_every: int | None = None  # steps between checkpoints [a tenth of the run, at most 1000]
    film: bool = False  # also write forming.gif, of the masks as they form in training
    tensorboard: bool = False  # also write the log for TensorBoard; needs its extra
    workers: int | None = None  # processes that load data [0 on a CPU, else up to 8]
    compile: bool = False  # torch.compile: minutes to start, then faster steps


def with_more_flags(parser: Any) -> Any:
    add = parser.add_argument_group("several runs, and stopped ones", argument_default=argparse.SUPPRESS).add_argument
    add("--seeds", type=int, nargs="+", metavar="N", help="train once for each seed, into the folders OUT/seedN")
    add("--resume", nargs="?", const="", metavar="RUN", help="go on with the run in --out, or with RUN")
    parser.add_settings("more for the run", More())
    known = "data", "data_dir", "train_samples", "val_samples"  # train.py has these
    parser.add_settings("more for the data", Source(), [name for name in vars(Source()) if name not in known])
    return parser


def typed(parser: Any, argv: list[str] | None) -> tuple[Settings, list[str]]:
    """The flags that were given, without any default; and the words that this parser does not know."""
    args, rest = parser.parse_known_args(argv, argparse.Namespace(model=None, data=None, preset=None))
    return {name: x for name, x in vars(args).items() if x is not None}, rest


def without_objects(keywords: Settings) -> tuple[Settings, dict[str, Any]]:
    """The keywords of train.fit that are flags; and apart from them, the user's own "model", "data" and "val"."""
    flags = {name: x for name, x in keywords.items() if x is not None}
    own: dict[str, Any] = {}
    if flags.get("resume") is False:
        del flags["resume"]
    if "seeds" in flags:
        if not isinstance(flags["seeds"], Iterable):
            raise InputError(f"seeds is a list, such as [0, 1, 2], and not {flags['seeds']}")
        flags["seeds"] = list(flags["seeds"])

    model = flags.get("model", "motok")
    motion = None if isinstance(flags.get("motion", ""), str) else flags.pop("motion")
    if not isinstance(flags.get("data", ""), str):
        own["data"], flags["data"] = Samples(flags["data"], motion), "npy"  # the presets and rules of arrays
        takes_motion = not isinstance(model, str) or model in ("motok", "motok_plus", "common_fate")
        if motion is not None or ("motion" in own["data"][0] and takes_motion):
            flags.setdefault("motion", "files")
    elif motion is not None:
        raise InputError("motion masks of your own go with data of your own, as a tensor, an array or a Dataset")
    if "val" in flags:
        own["val"] = Samples(flags.pop("val"))
        if "data" not in own:  # a preset's slice is of the data's own samples
            flags.setdefault("val_samples", own["val"].count)

    if not isinstance(model, str):
        own["model"] = own_model.as_entry(model, own["data"].shape if "data" in own else None, flags)
        flags["model"] = own["model"].name
        flags.setdefault("precision", "float32")  # not all code is safe in 16 bits
    return flags, own


def read(train: Any, table: dict[str, Any], argv: list[str] | None, exits: bool) -> list[Run]:
    """One run, or one for each of --seeds. With --resume, those that have begun go on. `table` has the models."""
    argv = sys.argv[1:] if argv is None else argv
    parser = with_more_flags(train.make_parser(table, exits))
    first = typed(parser, argv)[0]  # the model's own flags are not known yet
    if "init_from" in first and not first.keys() & {"model", "resume"}:
        model = checkpoint.load(first["init_from"])["settings"]["model"]
        argv = [f"--model={model}", *argv] if model in table else argv
    chosen = vars(parser.parse_known_args(argv)[0])
    out = cli.path(first.get("resume") or first.get("out") or f"runs/{chosen['model']}_{chosen['data']}")
    if first.get("resume") and "out" in first:
        if cli.path(first["out"]).resolve() != (out.parent if out.is_file() else out).resolve():
            raise InputError(f"--resume goes on in {out}; leave out --out, or use --init_from")

    def run(folder: Path, resume: bool, **more: Any) -> Run:
        saved = checkpoint.load(folder) if resume else {}
        module = entry = table[chosen["model"]]
        if saved:
            if "optimizers" not in saved or (folder.is_file() and folder.name != "checkpoint.pt"):
                raise InputError(f"{folder} is not a run's own whole checkpoint; use --init_from")
            folder, earlier = folder.parent if folder.is_file() else folder, saved["settings"] | {"overwrite": False}
            module = table.get(earlier["model"])
            if not module or module.__name__.removeprefix("nanoslots.") != earlier["module"]:
                module = models.module_of(earlier)  # it need not be in the table
            entry = SimpleNamespace(__name__=module.__name__, preset=lambda *_: cli.fill(module.Config, earlier))
        else:
            earlier = before_flags(module, chosen)

        parser = with_more_flags(train.make_parser(table, exits))
        steps = after_training.offered(module.Config)
        if steps:
            parser.add_settings("after training, for the scores and pictures", after_training.Steps(), steps)
        check_model_flags(parser, argv, module, table.get(f"{earlier.get('model', chosen['model'])}_plus"))
        settings = asdict(More()) | asdict(Source()) | steps | train.read_flags(parser, {chosen["model"]: entry}, argv)
        given = typed(parser, argv)[0] | more
        for name in "resume", "seeds", "out":
            settings.pop(name, None)
            given.pop(name, None)
        if saved and saved["format"] < 3 and earlier["model"] == f"{given.get('model')}_plus":
            del given["model"]  # the command that began this run still goes on with it
        settings = with_flags(settings | earlier | {"out": str(folder)}, given, saved)
        models.check(settings, module)
        return settings, saved, module

    if "seeds" not in first:
        return [run(out, "resume" in first)]
    folders = {seed: out / f"seed{seed}" for seed in first["seeds"]}
    if "seed" in first or len(folders) < len(first["seeds"]) or min(folders) < 0:
        raise InputError("--seeds takes each seed once, none below 0, and stands in place of --seed")
    begun = {file.parent for file in out.glob("seed*/checkpoint.pt")}
    left = sorted(begun - set(folders.values()))
    if left and first.get("overwrite"):
        raise InputError(f"{left[0]} would stay, and be averaged with the new runs; delete it, or change --out")
    runs = [run(folder, "resume" in first and folder in begun, seed=seed) for seed, folder in folders.items()]
    check_same_recipe(runs)
    return runs


def check_same_recipe(runs: list[Run]) -> None:
    """Else `--resume OUT --seeds 0 1` would train the default model beside the first."""
    resumed = [settings for settings, saved, _ in runs if saved]
    fresh = [settings for settings, saved, _ in runs if not saved]
    for begun, new in product(resumed, fresh):
        if any(new[name] != begun.get(name) for name in new.keys() - INCIDENTAL - {"seed"}):
            raise InputError(f"{new['out']} has not begun; to start it, give --resume with all the flags of the others")


def before_flags(module: Any, chosen: Settings) -> Settings:
    """What a new run has besides its model's preset: a slice of the data, and what --init_from brings along."""
    settings = asdict(prepare.preset(chosen["preset"], chosen["data"]))
    if "init_from" not in chosen:
        return settings
    earlier = checkpoint.load(chosen["init_from"])["settings"]
    settings["skip_seen"] = earlier.get("skip_seen", False)
    is_alike = earlier["model"].removesuffix("_plus") == chosen["model"].removesuffix("_plus")
    if is_alike and earlier["module"] != "own_model":
        # The weights depend on that run's network. Sizes, schedule, motion masks and later steps are this run's own.
        anew = {"motion", *vars(Recipe()), *after_training.CHANGES[after_training.Steps]}
        settings |= {name: x for name, x in vars(cli.fill(module.Config, earlier)).items() if name not in anew}
    return settings


def check_model_flags(parser: Any, words: list[str], module: Any, plus: Any) -> None:
    """A flag of motok_plus under --model motok, or the like, gets a line that says whose it is."""
    if plus is None:
        return
    only_plus = vars(plus.Config()).keys() - vars(module.Config()) - after_training.offered(module.Config).keys()
    for word in words:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag.removeprefix("--").removeprefix("no-") in only_plus:
            parser.error(f"{flag} is not in the paper's model; add --model {plus.__name__.rpartition('.')[2]}")


def with_flags(settings: Settings, given: Settings, saved: Any) -> Settings:
    prepare.check_data_dir(given, settings)
    if "photos" in given and not (settings | given).get("paste"):
        raise InputError("--photos goes with --model common_fate and a --paste above 0")
    if given.get("partial") and not (given.get("init_from") or saved):
        raise InputError("--partial goes with --init_from")
    for name in given.keys() & {"data_dir", "val_dir", "cache_dir", "init_from", "encoder", "mask_dir", "photos"}:
        place = checkpoint.locate(given[name]) if name == "init_from" else cli.path(given[name])
        is_path = {"encoder": place.exists(), "mask_dir": len(place.parts) > 1}.get(name, True)  # or else a name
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


def check_resume(given: Settings, settings: Settings, step: int) -> None:
    out = settings["out"]
    for name, value in given.items():
        if name not in MAY_CHANGE and value != settings[name]:
            raise InputError(f"{out} was started with --{name} {settings[name]}; for another, use a new --out")
    if given.get("steps", step) < step:
        raise InputError(f"{out} is at step {step} already, which is past --steps {given['steps']}")
    if given.get("overwrite"):
        raise InputError("--resume goes on with a run and --overwrite replaces it; give one of them")
