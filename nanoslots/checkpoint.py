"""Load any run's model together with its settings, and make a checkpoint small enough to share.

This command writes a small copy to share, in half precision and without the optimiser's state or local paths:

    python -m nanoslots.checkpoint RUN small.pt
"""

from dataclasses import fields
from pathlib import Path
from typing import Any

import train
from data import InputError
from nanoslots import after_training, cache, cli, models
from train import Parser, plain_errors
from train import read_checkpoint as load


def load_model(run: str | Path, device: Any = "cpu", **changes: Any) -> tuple[Any, dict[str, Any]]:
    """`train.load`, with the steps after training, and the model's settings. `changes` overrides some: slots=5."""
    saved = load(run)
    module, settings = models.module_of(saved["settings"]), saved["settings"] | changes
    of_config = {field.name: changes[field.name] for field in fields(module.Config) if field.name in changes}
    for name in changes.keys() - of_config.keys() - after_training.offered(module.Config).keys():
        raise InputError(f"--{name} does not apply to {settings['model']}")
    models.check(settings, module)
    model = train.load(run, device, {settings["model"]: module}, **of_config)
    after_training.give(model, settings)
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
    with cache.new_file(args.out) as draft:
        train.write_checkpoint(draft, kept | {"settings": shared, "weights": halved})


if __name__ == "__main__":
    main()
