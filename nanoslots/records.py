"""Compare runs. Plot their curves together, and print their last scores with the settings that differ.

python -m nanoslots.records runs/a runs/b --out compare.png
python -m nanoslots.records runs/a runs/b --format markdown     one row for all runs that differ only in their seed
"""

import os
import sys
from pathlib import Path
from typing import Any

from data import InputError
from nanoslots import cache, cli, visualize
from nanoslots.scoring.tables import FORMATS, groups, logged, table
from train import Parser, plain_errors, read_checkpoint


def compare(folders: Any, picture: str | Path | None = None, form: str = "text", average: bool = False) -> str:
    """The table, and the plot if there is a `picture`. Seeds are averaged if asked, or if a folder holds them."""
    if form not in FORMATS:
        raise InputError(f"form must be one of {', '.join(FORMATS)}, not {form}")
    folders = [cli.path(folder) for folder in ([folders] if isinstance(folders, str | Path) else folders)]
    runs = logged(folders, read_checkpoint)
    average = average or runs.keys() != set(map(str, folders))
    text = table(runs, form, average)
    if picture:
        _, rows = groups(runs, average)
        logs = {", ".join(row): [run["log"] for run in row.values()] for row in rows.values()}
        visualize.bands(logs, cli.path(picture))
    return text


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("runs", nargs="+", type=cli.path, help="the folders of the runs")
    parser.add_argument("--out", type=cli.path, default=Path("compare.png"), help="the plot to write [compare.png]")
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace an existing plot; without this flag, the new plot gets a number, as in compare_2.png",
    )
    parser.add_argument("--format", choices=FORMATS, help="average over seeds, and print the table in this format")
    args = parser.parse_args(argv)
    if args.out.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--out must end in .png, .pdf or .svg, not {args.out.name}")
    picture, tries = args.out, 1
    while os.path.lexists(picture) and not args.overwrite:
        tries += 1
        picture = args.out.with_stem(f"{args.out.stem}_{tries}")
    with cache.new_file(picture, args.overwrite) as draft:
        print(compare(args.runs, draft, args.format or "text", average=bool(args.format)))
    print(f"look at {picture}", file=sys.stderr)  # so that the table alone can be sent to a file


if __name__ == "__main__":
    main()
