"""The flags that the package adds to train.py's, and from them each run's settings: new, resumed, or one of --seeds."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nanoslots import after_training, checkpoint, cli, models, own_model, prepare
from nanoslots.checkpoint import INCIDENTAL
from nanoslots.cli import Settings
from nanoslots.datasets import coco_voc
from nanoslots.datasets.own_samples import Samples
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError
from nanoslots.interface import Recipe

# On --resume these may be given anew too, as files move. Any other change would make it a different run.
MAY_CHANGE = INCIDENTAL | {"steps", "precision", "grad_accum", "data_dir", "val_dir", "encoder", "photos"}
MAY_CHANGE |= {"val_samples", "mask_dir", "mask_background", "mask_ignore", "mask_exact"}
Run = tuple[Settings, checkpoint.Saved]  # with the checkpoint to resume, or {}


@dataclass
class More:
    init_from: str | None = None  # start from this run's weights; frame size and slots may differ
    partial: bool = False  # with --init_from: load only the weights that fit this model, and list the others
    save_every: int | None = None  # steps between checkpoints [a tenth of the run, at most 1000]
    film: bool = False  # also write forming.gif, which shows how the masks change during training
    tensorboard: bool = False  # also write the log for TensorBoard; needs pip install ".[tensorboard]"
    workers: int | None = None  # processes that load data [0 on a CPU, else up to 8]
    compile: bool = False  # use torch.compile: it takes minutes to start, but then steps are faster


def add_flags(parser: Any) -> None:
    add = parser.add_argument_group("several seeds, and resuming", argument_default=argparse.SUPPRESS).add_argument
    add("--seeds", type=int, nargs="+", metavar="N", help="train once for each seed, into the folders OUT/seedN")
    add("--resume", nargs="?", const="", metavar="RUN", help="continue the run in RUN, or by default the run in --out")
    parser.add_settings("more settings for the run", More())
    known = "data", "data_dir", "train_samples", "val_samples"  # train.py has these
    parser.add_settings("more settings for the data", Source(), [name for name in vars(Source()) if name not in known])


def typed(parser: Any, argv: list[str]) -> Settings:
    """The flags that were given, without any default. Paths are made absolute, so that the run opens from anywhere."""
    args, _ = parser.parse_known_args(argv, argparse.Namespace(model=None, data=None, preset=None))
    given = {name: x for name, x in vars(args).items() if x is not None}
    for name in given.keys() & {"data_dir", "val_dir", "cache_dir", "init_from", "encoder", "mask_dir", "photos"}:
        place = checkpoint.locate(given[name]) if name == "init_from" else cli.path(given[name])
        is_name = (name == "encoder" and not place.exists()) or (name == "mask_dir" and len(place.parts) < 2)
        if not is_name:
            given[name] = str(place.absolute())
    return given


def without_objects(keywords: Settings) -> tuple[Settings, dict[str, Any]]:
    """The keywords of train.fit that are flags; and apart from them, the user's own "model", "data" and "val"."""
    flags = {name: x for name, x in keywords.items() if x is not None}
    own: dict[str, Any] = {}
    if flags.get("resume") is False:
        del flags["resume"]
    if "seeds" in flags:
        if not isinstance(flags["seeds"], Iterable):
            raise InputError(f"seeds must be a list such as [0, 1, 2], not {flags['seeds']}")
        flags["seeds"] = list(flags["seeds"])

    model = flags.get("model", "motok")
    motion = None
    if not isinstance(flags.get("motion", ""), str):  # the masks themselves
        motion = flags.pop("motion")
    if not isinstance(flags.get("data", ""), str):
        own["data"], flags["data"] = Samples(flags["data"], motion), "npy"  # the presets and rules of arrays
        takes_motion = not isinstance(model, str) or model in ("motok", "motok_plus", "common_fate")
        if motion is not None or ("motion" in own["data"][0] and takes_motion):
            flags.setdefault("motion", "files")
    elif motion is not None:
        raise InputError("your motion masks need data of your own; pass data= as a tensor, an array or a Dataset")
    if "val" in flags:
        own["val"] = Samples(flags.pop("val"))
        if "data" not in own:  # a preset's slice is of the data's own samples
            flags.setdefault("val_samples", own["val"].count)

    if not isinstance(model, str):
        own["model"] = own_model.as_entry(model, own["data"].shape if "data" in own else None, flags)
        flags["model"] = own["model"].name
        flags.setdefault("precision", "float32")  # not all code is safe in 16 bits
    return flags, own


def read(train: Any, table: dict[str, Any], argv: list[str], exits: bool) -> list[Run]:
    """One run, or one for each of --seeds. With --resume, those that have begun go on. `table` has the models."""
    parser = train.make_parser(table, exits)
    add_flags(parser)

    # The first reading finds the model: that of a resumed run, of --model, or of --init_from.
    first = typed(parser, argv)
    if "init_from" in first and "model" not in first:
        model = checkpoint.load(first["init_from"])["settings"]["model"]
        parser.set_defaults(model=model if model in table else "motok")
    chosen = vars(parser.parse_known_args(argv)[0])
    folders = run_folders(first, default=f"runs/{chosen['model']}_{chosen['data']}")
    begun = to_resume(folders, first)
    if begun:  # a seed that has not begun gets the settings of one that has
        earlier = next(iter(begun.values()))["settings"]
        module = models.module_of(earlier, table)
        entry = SimpleNamespace(__name__=module.__name__, preset=lambda *_: cli.fill(module.Config, earlier))
    else:
        earlier = before_flags(table, chosen)
        module = entry = table[chosen["model"]]

    # The second reading knows that model's own flags too.
    steps = after_training.offered(module.Config)
    if steps:
        parser.add_settings("after training, for the scores and pictures", after_training.Steps(), steps)
    if f"{earlier['model']}_plus" in table:
        refuse_plus_flags(parser, argv, table, earlier["model"])
    defaults = asdict(More()) | asdict(Source()) | steps | train.read_flags(parser, {chosen["model"]: entry}, argv)
    given = typed(parser, argv)
    for name in "resume", "seeds", "out":
        defaults.pop(name, None)
        given.pop(name, None)
    if any(saved["format"] < 3 for saved in begun.values()) and earlier["model"] == f"{given.get('model')}_plus":
        del given["model"]  # the command that began this run still goes on with it

    runs = []
    for folder, seed in folders.items():
        saved = begun.get(folder, {})
        settings = defaults | saved.get("settings", earlier) | {"out": str(folder), "overwrite": False}
        for name in sorted(settings.keys() - defaults.keys() - {"out"}):
            if settings[name]:
                cli.warn(f"--{name} no longer exists, so the run in {folder} continues without it")
        settings = with_flags(settings, given | seed, saved)
        models.check(settings, module)
        runs.append((settings, saved))
    return runs


def run_folders(given: Settings, default: str) -> dict[Path, Settings]:
    """Each run's folder, with its seed if that is one of --seeds."""
    out = cli.path(given.get("out") or default)
    if given.get("resume"):
        resumed = cli.path(given["resume"])
        resumed = resumed.parent if resumed.name == "checkpoint.pt" else resumed
        if "out" in given and out.resolve() != resumed.resolve():
            raise InputError(
                f"--resume always writes to the run's folder, {resumed}; "
                "leave out --out, or start a new run with --init_from"
            )
        out = resumed
    if "seeds" not in given:
        return {out: {}}

    folders = {out / f"seed{seed}": {"seed": seed} for seed in given["seeds"]}
    if "seed" in given or len(folders) < len(given["seeds"]) or min(given["seeds"]) < 0:
        raise InputError("give each seed once in --seeds, use no negative seed, and leave out --seed")
    for old in sorted(file.parent for file in out.glob("seed*/checkpoint.pt")):
        if old not in folders and given.get("overwrite"):
            raise InputError(
                f"the old run {old} would stay and be averaged with the new runs; delete it, or change --out"
            )
    return folders


def to_resume(folders: Iterable[Path], given: Settings) -> dict[Path, checkpoint.Saved]:
    """The checkpoints of the runs that go on. Of --seeds, some may not have begun."""
    begun = {}
    for folder in folders:
        if "resume" in given and ("seeds" not in given or (folder / "checkpoint.pt").exists()):
            begun[folder] = checkpoint.load(folder)
            if folder.is_file() or "optimizers" not in begun[folder]:
                raise InputError(
                    f"{folder} is not a run's own whole checkpoint; give --resume the folder that training wrote, "
                    "or load only the weights with --init_from"
                )
    return begun


def before_flags(table: dict[str, Any], chosen: Settings) -> Settings:
    """What a new run has besides its model's preset: a slice of the data, and what --init_from brings along."""
    settings = asdict(prepare.preset(chosen["preset"], chosen["data"])) | {"model": chosen["model"]}
    if "init_from" not in chosen:
        return settings
    earlier = checkpoint.load(chosen["init_from"])["settings"]
    settings["skip_seen"] = earlier.get("skip_seen", False)
    # A model and its variants share the first part of their names. dinosaur_resnet has another network.
    family, before = (re.sub("_(plus|ablation)$", "", one["model"]) for one in (chosen, earlier))
    if family == before and earlier["module"] != "own_model":
        # The weights depend on that run's network. Sizes, schedule, motion masks and later steps are this run's own.
        anew = {"motion", *vars(Recipe()), *after_training.CHANGES[after_training.Steps]}
        own = fields(table[chosen["model"]].Config)
        settings |= {x.name: earlier.get(x.name, x.default) for x in own if x.name not in anew}
    return settings


def refuse_plus_flags(parser: Any, argv: list[str], table: dict[str, Any], model: str) -> None:
    """A flag of motok_plus under --model motok, or the like, gets a line that says whose it is."""
    paper, plus = table[model].Config, table[f"{model}_plus"].Config
    only_plus = vars(plus()).keys() - vars(paper()) - after_training.offered(paper).keys()
    for word in argv:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag.removeprefix("--").removeprefix("no-") in only_plus:
            parser.error(f"{flag} is not in the paper's model; add --model {model}_plus")


def with_flags(settings: Settings, given: Settings, saved: Any) -> Settings:
    prepare.check_data_dir(given, settings)
    if "photos" in given and not (settings | given).get("paste"):
        raise InputError("--photos goes with --model common_fate and a --paste above 0")
    if given.get("partial") and not (given.get("init_from") or saved):
        raise InputError("--partial needs --init_from")
    if saved:
        check_resume(given, settings, saved["step"])
        return settings | given
    if "val_dir" in given:  # the preset's slice is of the data's own samples
        settings["val_samples"] = None
    settings |= given
    if settings.get("paste") and "paste" not in given:  # a short run would never see the others
        settings["paste"] = min(settings["paste"], settings["steps"] * settings["batch_size"])
    folders = [settings["photos"], settings["data_dir"] if settings["data"] == "folder" else None]
    photos = [photo for folder in folders if folder for photo in Path(folder).rglob("*.jpg")]
    if given.get("subset") == "coco" or coco_voc.in_training_subset(photos):
        settings["skip_seen"] = given.get("skip_seen", True)
    return settings


def check_resume(given: Settings, settings: Settings, step: int) -> None:
    out = settings["out"]
    for name, value in given.items():
        if name not in MAY_CHANGE and value != settings[name]:
            raise InputError(f"{out} was started with --{name} {settings[name]}; to change it, use a new --out")
    if given.get("steps", step) < step:
        raise InputError(f"{out} is at step {step} already, which is past --steps {given['steps']}")
    if given.get("overwrite"):
        raise InputError("--resume continues a run, but --overwrite replaces it; give only one of them")
