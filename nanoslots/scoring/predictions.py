"""Another program's masks, scored as ours are: x.png for a photo x, and c/*.png for a clip c."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import data
from data import Clip, InputError, Size
from metrics import VOID
from nanoslots import prepare
from nanoslots.datasets import ground_truth
from nanoslots.datasets.source import DataRequest, Source
from nanoslots.media import frames, imaging, read_masks, results
from nanoslots.media.read_masks import Rule
from nanoslots.scoring import discovery, samples
from nanoslots.scoring.samples import Report


def predicted_masks(folder: Path, clip: Clip) -> list[Path | None]:
    """A file for each frame: by name if they bear the frames' names, else in order. Unlabelled frames need none."""
    if clip.is_photo:
        if clip.name not in frames.pictures_in(folder):
            raise InputError(f"{folder} has no mask for the photo {clip.name}")
        return [frames.pictures_in(folder)[clip.name]]
    place = folder / clip.name
    masks = frames.pictures_in(place)
    if masks and masks.keys() <= set(clip.stems):
        for t, stem in zip(clip.frames, clip.stems, strict=True):
            if stem not in masks and (clip.read("truth", None, [t]) != VOID).any():
                raise InputError(f"{place} has no mask for frame {stem}, which is labelled")
        return [masks.get(stem) for stem in clip.stems]
    if not masks and place.is_dir() and any(map(Path.is_dir, data.listing(place))):
        raise InputError(f"{place} holds folders, perhaps one for each object; it must hold one mask for each frame")
    if len(masks) != len(clip.frames):
        raise InputError(f"{place} has {len(masks)} masks for {clip.name}, which has {len(clip.frames)} frames")
    return list(masks.values())


def labelled(folder: Path, source: Source) -> list[Clip]:
    """The labelled samples, as photos if `folder` has masks of photos, and else as clips."""
    if not folder.is_dir():
        raise FileNotFoundError(f"--predictions {folder} is not a folder")
    for as_clips in (False, True) if frames.pictures_in(folder) else (True,):
        source.left_out.clear()
        wanted = DataRequest("val", source.val_samples, [], (160, 160), temporal=as_clips)
        clips = samples.labelled(prepare.load(source, wanted), source)
        if any(clip.name in frames.pictures_in(folder) for clip in clips):
            break
        if as_clips and clips and not any(clip.name and (folder / clip.name).is_dir() for clip in clips):
            example = f"{clips[0].name}.png" if clips[0].is_photo else f"{clips[0].name}/"
            raise InputError(f"--predictions {folder} has nothing with a sample's name, such as {example}")
    if len({clip.name for clip in clips if clip.name}) < len(clips):
        raise InputError(
            f"--predictions needs a unique name for each sample, but --data {source.data} lacks such names"
        )
    return clips


def report(folder: Path, clips: list[Clip], source: Source, background: str | None = None) -> Report:
    """The masks are read as labels are."""
    theirs = Rule(background, "none", source.mask_exact, flag="--predicted_background")

    def find(clip: Clip, size: Size) -> Iterator[dict[str, Any]]:
        files = predicted_masks(folder, clip)
        first = next(filter(None, files))
        rule = theirs
        if any(map(results.is_id_map, filter(None, files))):
            rule = Rule(background or "0", "none", exact=True)
        maps = read_masks.ids(lambda: (read_masks.read(file) if file else None for file in files), first, rule)
        frame = imaging.upright_size(clip.files["video"]) if clip.is_photo else size
        for mask, ids in zip(files, maps, strict=True):
            data.check_proportions(ids.shape, frame, mask, Path(clip.name))
            if clip.is_photo:
                file = ground_truth.photo_labels(source.cache, [mask, rule, "prediction"], iter([ids]))
                yield {"model": Clip({"video": file, "truth": file}).read("truth", size)[0]}
            else:
                yield {"model": imaging.resized(ids, size)}

    outlines = source.data in ("davis", "folder")
    scores = discovery.score(find, clips, source, (320, 320), background=True, outlines=outlines)
    scores["protocol"]["mask_source"] = str(folder)
    return scores
