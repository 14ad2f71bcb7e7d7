"""What each threshold of the tracker is worth: checkpoints/video.pt with one knocked out at a time.

    python benchmarks/tracking.py DIR      labelled clips, as for --data folder

It scores the frames that the ViT sees, without --refine.
"""

import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import metrics
from nanoslots import after_training, checkpoint, prepare
from nanoslots.prediction import inference, tracks
from nanoslots.scoring import samples
from nanoslots.scoring.tally import FullTally

KNOCK_OUTS = {"SAME": -1, "DISTANCE": 0, "VIEWS": 1, "MEMORY": 0, "NEW": 0.5, "LEAST": 1, "CORE": 1}

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    model, _ = checkpoint.load_model("checkpoints/video.pt")
    source = prepare.Source("folder", sys.argv[1])
    scores: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for whole in samples.for_model(model, prepare.clips(source, "val", model), source):
        clip = after_training.thinned(whole, model)
        outputs = list(tracks.in_shots(model, ({"features": x[None]} for x in clip.read("features"))))
        for name, value in {"CUT": tracks.CUT, **KNOCK_OUTS}.items():  # the first changes nothing
            own, tally = getattr(tracks, name), FullTally(background=True, outlines=False)
            setattr(tracks, name, value)
            for out, truth in zip(tracks.identified(outputs), clip.read("truth"), strict=True):
                tally.add(inference.id_map(out, truth.shape), {"truth": truth.numpy()})
            setattr(tracks, name, own)
            for score, values in tally.scores().items():
                scores["none" if value == own else f"`{name} = {value}`"][score] += values

    print("| Change | mBO | Id switches | Count error |\n|---|---|---|---|")
    for title, found in scores.items():
        means = metrics.percent(found)
        print(f"| {title} | {means['mbo']:.1f} | {means['id_switches']:.0f} | {means['count_error']:.0f} |")
