"""The flags that the package adds to train.py's, and from them each run's settings: new, resumed, or one of --seeds."""

import argparse
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from nanoslots import checkpoint, cli, prepare, toy
from nanoslots.cli import Settings
from nanoslots.datasets.source import Source
from nanoslots.errors import InputError
from nanoslots.prediction import after_training

# These say where and how a run is carried out, and not what it is.
INCIDENTAL = set("out device workers compile overwrite tensorboard film save_every eval_every".split())
INCIDENTAL |= {"cache_dir", "data_url"}
# On --resume these may be given anew too, as files move. Any other change would make it a different run.
MAY_CHANGE = INCIDENTAL | {"steps", "precision", "grad_accum", "data_dir", "val_dir", "encoder", "photos"}
MAY_CHANGE |= {"mask_dir", "mask_background", "mask_ignore", "mask_exact"}
Run = tuple[Settings, checkpoint.Saved | None]  # with the checkpoint to resume, if there is one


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


def module_for(settings: Settings, models: dict[str, Any]) -> Any:
    """A resumed run's model need not be in the table."""
    module = models.get(settings["model"])
    if module and module.__name__.removeprefix("nanoslots.") == settings["module"]:
        return module
    return checkpoint.module_of(settings)


def read(make_parser: Callable, read_flags: Callable, models: dict[str, Any], argv: list[str] | None) -> list[Run]:
    """One run, or one for each of --seeds. With --resume, those that have begun go on. train.py gives the functions."""
    parser = with_more_flags(make_parser())
    first, rest = typed(parser, argv)  # the rest are the model's flags
    chosen = vars(parser.parse_args([])) | first
    out = cli.path(first.get("resume") or first.get("out") or f"runs/{chosen['model']}_{chosen['data']}")
    resumes, seeds = "resume" in first, first.get("seeds")
    if (
        resumes
        and "out" in first
        and cli.path(first["out"]).resolve() != (out.parent if out.is_file() else out).resolve()
    ):
        raise InputError(f"--resume goes on in {out}; leave out --out, or use --init_from")

    def run(folder: Path, resume: bool, **more: Any) -> Run:
        saved = checkpoint.load(folder) if resume else None
        if saved and ("optimizers" not in saved or folder.is_file() and folder.name != "checkpoint.pt"):
            raise InputError(f"{folder} is not a run's own whole checkpoint; use --init_from")
        if saved:
            folder = folder.parent if folder.is_file() else folder
            module = module_for(saved["settings"], models)
            config = cli.fill(module.Config, saved["settings"])  # it stands in for the preset
            entry: Any = SimpleNamespace(__name__=module.__name__, preset=lambda *_: config)
            earlier = saved["settings"] | {"overwrite": False}
        else:
            entry = module = models[chosen["model"]]
            earlier = before_flags(module, chosen)

        parser = with_more_flags(make_parser())
        steps = after_training.offered(module.Config)
        if steps:
            parser.add_settings("after training, for the scores and pictures", after_training.Steps(), steps)
        check_model_flags(parser, rest, module, earlier.get("model", chosen["model"]), models)
        settings = asdict(More()) | asdict(Source()) | steps | read_flags(parser, {chosen["model"]: entry}, argv)
        given = typed(parser, argv)[0] | more
        for name in "resume", "seeds", "out":
            settings.pop(name, None)
            given.pop(name, None)
        if saved and saved["format"] < 3 and earlier["model"] == f"{given.get('model')}_plus":
            del given["model"]  # the command that began this run still goes on with it
        settings = with_flags(settings | earlier | {"out": str(folder)}, given, saved)
        checkpoint.check(settings, module)
        return settings, saved

    if not seeds:
        return [run(out, resumes)]
    if "seed" in first or len(set(seeds)) < len(seeds) or min(seeds) < 0:
        raise InputError("--seeds takes each seed once, none below 0, and stands in place of --seed")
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


def before_flags(module: Any, chosen: Settings) -> Settings:
    """What a new run has besides its model's preset: a slice of the data, and what --init_from brings along."""
    settings = asdict(prepare.preset(chosen["preset"], chosen["data"]))
    if chosen.get("init_from") and checkpoint.locate(chosen["init_from"]).exists():
        # Some settings follow the weights: what they have seen, and what the model's file says they depend on.
        earlier = checkpoint.load(chosen["init_from"])["settings"]
        settings["skip_seen"] = earlier.get("skip_seen", False)
        if earlier["model"] == chosen["model"]:
            config = cli.fill(module.Config, earlier)
            settings |= {name: getattr(config, name) for name in getattr(module, "INHERITED", [])}
    return settings


def check_model_flags(parser: Any, words: list[str], module: Any, model: str, models: dict[str, Any]) -> None:
    """A flag of motok_plus under --model motok, or the like, gets a line that says whose it is."""
    plus = models.get(f"{model}_plus")
    if plus is None:
        return
    only_plus = {field.name for field in fields(plus.Config)} - {field.name for field in fields(module.Config)}
    for word in words:
        flag = word.partition("=")[0]
        if flag.startswith("--") and flag.removeprefix("--").removeprefix("no-") in only_plus:
            if flag.removeprefix("--") not in after_training.offered(module.Config):
                parser.error(f"{flag} is not in the paper's model; add --model {model}_plus")


def with_flags(settings: Settings, given: Settings, saved: Any) -> Settings:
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
