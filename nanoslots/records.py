"""Compare runs: their curves in one plot, and their last scores beside the settings in which they differ.

python -m nanoslots.records runs/a runs/b --out compare.png
python -m nanoslots.records runs/a runs/b --format markdown     one row for all runs that differ only in their seed
"""

import os
import sys
from pathlib import Path

from nanoslots import cache, checkpoint, cli, visualize
from nanoslots.cli import Parser
from nanoslots.errors import InputError, plain_errors
from nanoslots.training import tables


def logged(folders: list[Path]) -> tables.Runs:
    """The runs' checkpoints by name. A folder of --seeds stands for the runs in it."""
    runs = {}
    for folder in folders:
        seeds = [file.parent for file in sorted(folder.glob("seed*/checkpoint.pt"))]
        if not seeds or (folder / "checkpoint.pt").exists():
            seeds = [folder]
        for run in seeds:
            runs[str(run)] = checkpoint.load(run)
            if not runs[str(run)].get("log"):
                raise InputError(f"{run} has no log to compare: give the folder of a run that has trained")
    return runs


def compare(folders: list[Path], picture: Path | None = None, form: str = "text", average: bool = False) -> str:
    """The table, and the plot if there is a `picture`. Seeds are averaged if asked, or if a folder holds them."""
    runs = logged(folders)
    average = average or runs.keys() != set(map(str, folders))
    text = tables.table(runs, form, average)
    if picture:
        _, rows = tables.groups(runs, average)
        visualize.bands({", ".join(row): [run["log"] for run in row.values()] for row in rows.values()}, picture)
    return text


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=cli.path, help="the folders of the runs")
    parser.add_argument("--out", type=cli.path, default=Path("compare.png"), help="the plot to write [compare.png]")
    parser.add_argument("--overwrite", action="store_true", help="replace that plot; else it is compare_2.png")
    parser.add_argument("--format", choices=tables.FORMATS, help="average over seeds, and print as this")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, not {args.out.name}")
    picture, tries = args.out, 1
    while os.path.lexists(picture) and not args.overwrite:
        tries += 1
        picture = args.out.with_stem(f"{args.out.stem}_{tries}")
    with cache.atomic(picture, args.overwrite) as draft:
        print(compare(args.runs, draft, args.format or "text", average=bool(args.format)))
    print(f"look at {picture}", file=sys.stderr)  # so that the table alone can be sent to a file


if __name__ == "__main__":
    main()
