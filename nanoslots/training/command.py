"""What the package adds to the command train.py: more flags, several seeds, and a user's own module and samples."""

import argparse
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from data import InputError
from nanoslots import after_training, cli, models, own_model, prepare
from nanoslots.cli import Settings
from nanoslots.datasets import coco_voc
from nanoslots.datasets.own_samples import Samples
from nanoslots.datasets.source import Source
from nanoslots.models import MODELS, with_old_formats  # noqa: F401  # for train.py
from nanoslots.scoring import tables
from nanoslots.training.hooks import Hooks

DATASETS = prepare.DATASETS
FILES = ["config.json", "curves.png", "masks.gif", "labels.png", "forming.gif", "tensorboard/events.out.tfevents.*"]
# On --resume these may be given anew too.
MAY_CHANGE = models.INCIDENTAL | {"val_dir", "photos", "mask_dir", "mask_background", "mask_ignore", "mask_exact"}
Run = tuple[Settings, models.Saved]  # with the checkpoint to resume, or {}


@dataclass
class More:
    film: bool = False  # also write forming.gif, which shows how the masks change during training
    tensorboard: bool = False  # also write the log for TensorBoard; needs pip install -e ".[tensorboard]"
    workers: int | None = None  # processes that load data [0 on a CPU, else up to 8]
    compile: bool = False  # use torch.compile: it takes minutes to start, but then steps are faster


def add_flags(parser: Any, chosen: Settings, config: Any) -> Settings:
    """Add the package's flags to the parser of train.py, and return their defaults."""
    seeds = "train once for each seed, into the folders OUT/seedN"
    group = parser.add_argument_group("several seeds", argument_default=argparse.SUPPRESS)
    group.add_argument("--seeds", nargs="+", metavar="N", help=seeds)
    parser.add_settings("more settings for the run", More())
    known = "data", "data_dir", "train_samples", "val_samples"  # train.py has these
    parser.add_settings("more settings for the data", Source(), [name for name in vars(Source()) if name not in known])
    steps = after_training.offered(type(config))
    if steps:
        parser.add_settings("after training, for the scores and pictures", after_training.Steps(), steps)
    if chosen["data"] not in DATASETS:
        raise InputError(f"this run's data set, {chosen['data']}, is not in prepare.DATASETS; add it there first")
    return asdict(More()) | asdict(prepare.preset(chosen["preset"], chosen["data"])) | steps


@dataclass
class Command:
    """It takes the place of `train.start`. The fields are the table and the functions of train.py that it calls."""

    table: dict[str, Any]
    as_flags: Callable
    read_flags: Callable
    read_checkpoint: Callable
    train: Callable

    def __call__(self, argv: list[str], keywords: Settings) -> Any:
        """Train once; or under --seeds once for each, and then print their mean and spread."""
        keywords, own = without_objects(keywords)
        seeds = keywords.pop("seeds", None)
        argv, table, scores = argv + self.as_flags(keywords), dict(self.table), {}
        if seeds is not None:
            argv += ["--seeds", *map(str, seeds)]
        if "model" in own:
            table[own["model"].name] = own["model"]
        has_seeds = peek(argv)[0].seeds is not None
        runs = self.read_seeds(argv, table) if has_seeds else [self.read(argv, table)]
        for settings, resumed in runs:
            with cli.guarded(), Hooks(settings, resumed, own) as hooks:
                scores[f"seed{settings['seed']}"] = self.train(hooks.settings, resumed, hooks, table)
        if len(runs) > 1 and Hooks.rank == 0:
            print(tables.table(tables.logged([Path(settings["out"]) for settings, _ in runs], self.read_checkpoint)))
        return scores if has_seeds else scores.popitem()[1]

    def read_seeds(self, argv: list[str], table: dict[str, Any]) -> list[Run]:
        """A run for each of --seeds. With --resume, those that have begun go on, and the others get their settings."""
        asked, rest = peek(argv)
        if not asked.seeds or not all(map(str.isdecimal, asked.seeds)):
            raise InputError("--seeds takes whole numbers from 0 on, such as --seeds 0 1 2")
        seeds = list(map(int, asked.seeds))
        if len(set(seeds)) < len(seeds) or "seed" in flag_names(rest):
            raise InputError("give each seed once in --seeds, and leave out --seed")
        for name in "model", "data":
            rest += self.as_flags({name: getattr(asked, name)})
        out = cli.path(asked.resume or asked.out or self.read(rest, table)[0]["out"])
        folders = {out / f"seed{seed}": seed for seed in seeds}
        for old in sorted(file.parent for file in out.glob("seed*/checkpoint.pt")):
            if old not in folders and "--overwrite" in rest:
                raise InputError(f"the old run {old} would stay among the new ones; delete it, or change --out")

        begun = [folder for folder in folders if asked.resume is not None and (folder / "checkpoint.pt").exists()]
        runs = []
        for folder, seed in folders.items():
            if folder in begun:
                runs.append(self.read([*rest, f"--resume={folder}"], table))
            else:
                settings, _ = self.read([*rest, f"--resume={begun[0]}"] if begun else rest, table)
                runs.append((settings | {"seed": seed, "out": str(folder)}, {}))
        return runs

    def read(self, argv: list[str], table: dict[str, Any]) -> Run:
        asked, _ = peek(argv)
        folder = cli.path(asked.resume or asked.out or f"runs/{asked.model or 'motok'}_{asked.data or 'toy'}")
        if asked.resume is not None and folder.exists():
            saved = self.read_checkpoint(folder)
            name = saved["settings"]["model"]
            table[name] = models.module_of(saved["settings"], table)  # a student's model may not be listed
            # Before format 3, the _plus models had the papers' names. The command that began such a run still works.
            if name == f"{asked.model}_plus" and saved.get("first_format", saved["format"]) < 3:
                argv = [*argv, f"--model={name}", f"--resume={folder}"]
        try:
            settings, resumed = self.read_flags(argv, table, add_flags)
        except InputError as error:
            name_plus_flags(str(error), asked.model or "motok", table)
            raise
        given = {name: settings[name] for name in flag_names(argv) if name in settings}
        complete(settings, given, table[settings["model"]])
        if not resumed:
            parent = self.read_checkpoint(settings["init_from"])["settings"] if settings["init_from"] else {}
            choose_defaults(settings, given, table[settings["model"]], parent)
        return settings, resumed


def peek(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """The flags that say which runs are meant, and the rest. train.py checks them later."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--seeds", nargs="*")
    for name in "--resume", "--out", "--model", "--data":
        parser.add_argument(name, nargs="?", const="")
    return parser.parse_known_args(argv)


def flag_names(words: Iterable[str]) -> list[str]:
    return [match[1] for word in words if (match := re.match(r"--(?:no-)?(\w+)", word))]


def name_plus_flags(message: str, model: str, table: dict[str, Any]) -> None:
    """A flag of motok_plus under --model motok, or the like, gets a line that says whose it is."""
    if message.startswith("unrecognized") and f"{model}_plus" in table:
        for name in set(flag_names(message.split())) & vars(table[f"{model}_plus"].Config()).keys():
            raise InputError(f"--{name} is not in the paper's model; add --model {model}_plus") from None


def complete(settings: Settings, given: Settings, module: Any) -> None:
    """Check the package's flags, and make their paths absolute, so that the run opens from any folder."""
    models.check(settings, module)
    prepare.check_data_dir(given, settings)
    if "photos" in given and not settings.get("paste"):
        raise InputError("--photos goes with --model common_fate and a --paste above 0")
    for name in given.keys() & {"val_dir", "cache_dir", "mask_dir", "photos"}:
        if name != "mask_dir" or len(cli.path(given[name]).parts) > 1:  # that one may be a folder's name
            settings[name] = str(cli.path(given[name]).absolute())


def choose_defaults(settings: Settings, given: Settings, module: Any, parent: Settings) -> None:
    """The defaults of a new run that depend on its other settings. `parent` has the settings of --init_from."""
    preset = vars(module.preset(settings["preset"], settings["data"]))
    defaults = {name: preset[name] for name in after_training.CHANGES[after_training.Steps] if name in preset}
    if "val_dir" in given:  # the preset's slice is of the data's own samples
        defaults["val_samples"] = None
    if settings.get("paste"):  # a short run would never see the others
        defaults["paste"] = min(settings["paste"], settings["steps"] * settings["batch_size"])
    folders = [settings["photos"], settings["data_dir"] if settings["data"] == "folder" else None]
    photos = [photo for folder in folders if folder for photo in Path(folder).rglob("*.jpg")]
    has_seen = parent.get("skip_seen") or settings["subset"] == "coco" or coco_voc.in_training_subset(photos)
    defaults["skip_seen"] = bool(has_seen)
    settings |= {name: x for name, x in defaults.items() if name not in given}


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
