"""Write built-in clips in the npy layout (docs/data.md):

    python -m nanoslots.toy shapes DIR --train 100 --val 10

toy      flat textured blobs under a moving camera; 12 frames of 64x64. They are drawn by data.py
shapes   3 to 6 plain solids on plain ground, with shadows, under a still camera; 8 frames of 64x64
scenes   11 to 23 textured solids under a moving camera, like MOVi-E but not it; 12 frames of 128x128
scenes_wild    the same with walls, skies, rough ground and objects of any look; 12 frames, or 2 to train on
scenes_track   scenes_wild with clips that teach and test tracking: 24 frames, or 3 fast ones to train on

In each, some objects stand still, so motion alone does not find them all.
"""

from data import make_clip  # noqa: F401  # the docs take the three functions from here
from nanoslots import cli
from nanoslots.datasets.rendered import KINDS, draw, make_scenes, make_shapes, seeds  # noqa: F401
from train import Parser, plain_errors


@plain_errors()
def main(argv: list[str] | None = None) -> None:
    parser = Parser(__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("folder", type=cli.path, help="gets the folders train and val")
    parser.add_argument("--train", type=int, metavar="N", help="clips to train on")
    parser.add_argument("--val", type=int, metavar="N", help="clips to score")
    args = parser.parse_args(argv)
    if any(count is not None and count < 1 for count in (args.train, args.val)):
        parser.error("--train and --val must be above 0")
    for split in ("train", "val"):  # clips that were there would pass for these
        if (args.folder / split).exists():
            raise FileExistsError(f"{args.folder / split} exists already; choose another folder")
    for split, count in ("train", args.train), ("val", args.val):
        folders = [args.folder / split / str(seed) for seed in seeds(args.kind, split, count)]
        draw(args.kind, folders)
        print(f"{len(folders)} clips in {args.folder / split}")


if __name__ == "__main__":
    main()
