"""Trains, scores, saves and resumes each model on a pretend accelerator. It changes torch, so it runs alone."""

import sys
from contextlib import suppress

import pretend_device
import torch
from torch.utils._pytree import tree_map_only

import train
from nanoslots import visualize

out, encoder, resnet = sys.argv[1:]
save = torch.save
torch.save = lambda content, file: save(tree_map_only(torch.Tensor, torch.Tensor.cpu, content), file)
visualize.curves = lambda *_: None
SMALL = dict(device="dev", workers=0, steps=1, batch_size=2, train_samples=2, val_samples=1, height=32, width=32)
RUNS = [{"model": name} for name in train.MODELS]
RUNS += [
    dict(model="motok_plus", data="shapes"),
    dict(model="motok_plus", background=True, tidy=True, context=1, refine=32),
]
RUNS += [dict(model="common_fate", regroup=True, paste=2), dict(model="dinosaur", decoder="transformer", smooth=1)]
with pretend_device.Mode(), pretend_device.Fn():
    for n, flags in enumerate(RUNS):
        if flags.get("model", "").startswith(("dinosaur", "common")):
            flags["encoder"] = resnet if flags["model"] == "dinosaur_resnet" else encoder
        train.fit(**SMALL, **flags, out=f"{out}/{n}")
        assert train.fit(resume=f"{out}/{n}", steps=2)["mbo"] > 0

    # Steps 2 and 3 of so many write no row of the log and no checkpoint.
    descend = train.descend

    def counted(*arguments):
        steps = descend(*arguments)
        yield next(steps)
        pretend_device.WAITS.clear()
        yield next(steps)
        yield next(steps)
        raise KeyboardInterrupt

    train.descend = counted
    fate = dict(model="common_fate", encoder=encoder)
    for flags, count in (dict(every_read=True, link=True), 1), (fate, 1), (fate | dict(regroup=True, paste=2), 0):
        with suppress(KeyboardInterrupt):
            train.fit(**SMALL | dict(steps=1000), **flags, out=f"{out}/waits", overwrite=True)
        assert len(pretend_device.WAITS) == 2 * count, (flags, pretend_device.WAITS)
assert pretend_device.OPS and not pretend_device.FAULTS, pretend_device.FAULTS
