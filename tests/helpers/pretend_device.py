"""A pretend accelerator, for finding device mistakes without a GPU. A rough sketch, on private parts of torch 2.13.

Tensors on the device "dev" hold real CPU values. FAULTS counts what CUDA or MPS would refuse: tensors of two
devices in one operation, a CPU generator, and float64. It runs no real kernel. Move tensors to the CPU before saving.

    with Mode(), Fn():
        train.fit(device="dev", workers=0, steps=1, ...)
    assert not FAULTS
"""

import collections
import os
import traceback

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import backend_registration as br
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map


class M(br._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16, torch.float32]


br._setup_privateuseone_for_python_backend("dev", M())
torch.autograd.set_multithreading_enabled(False)
DEV = torch.device("dev", 0)
aten = torch.ops.aten
OPS = collections.Counter()
FAULTS = collections.Counter()
WAITS = []  # where the host has read a value from the device


def where():
    f = [
        x for x in traceback.extract_stack() if x.filename.startswith(os.getcwd()) and "site-packages" not in x.filename
    ]
    return f"{os.path.relpath(f[-1].filename)}:{f[-1].lineno}" if f else "?"


class T(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(c, x):
        r = torch.Tensor._make_wrapper_subclass(
            c, x.shape, strides=x.stride(), storage_offset=x.storage_offset(), dtype=x.dtype, device=DEV
        )
        r.x = x
        return r

    def __repr__(s):
        return f"T({s.x})"

    def tolist(s):
        WAITS.append(where())
        return s.x.tolist()

    def __tensor_flatten__(s):
        return ["x"], None

    @staticmethod
    def __tensor_unflatten__(t, m, a, b):
        return T(t["x"])

    @classmethod
    def __torch_dispatch__(c, f, ty, a=(), k=None):
        return run(f, a, k or {})


INDEX = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}
READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}  # such as item, nonzero and unique


def run(f, a, k):
    ts = [x for x in tree_leaves((a, k)) if isinstance(x, torch.Tensor)]
    dev = [x for x in ts if isinstance(x, T)]
    want = k.get("device")
    todev = want is not None and torch.device(want).type == "dev"
    if not dev and not todev:
        return f(*a, **k)
    OPS[str(f)] += 1
    has_mask = f in INDEX and any(x.dtype == torch.bool for x in tree_leaves(a[1]) if isinstance(x, T))
    if dev and (has_mask or READS & set(f.tags) and f not in INDEX or want is not None and not todev):
        WAITS.append(where())
    cpu = [x for x in ts if not isinstance(x, T) and x.ndim]
    if f in INDEX and isinstance(a[0], T):
        cpu = [x for x in cpu if len(a) > 2 and x is a[2]]
    if dev and cpu and f is not aten.copy_.default:
        FAULTS[f"mixed {f} {where()}"] += 1
    if k.get("generator") is not None:
        FAULTS[f"generator {f} {where()}"] += 1
    if todev:
        k = k | {"device": torch.device("cpu")}
    back = {id(x.x) if isinstance(x, T) else id(x): x for x in ts}

    def un(x):
        return x.x if isinstance(x, T) else x

    out = f(*tree_map(un, a), **tree_map(un, k))
    if want is not None and not todev:
        return out.clone() if any(out is x.x for x in dev) else out

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        if f._schema.is_mutable and id(x) in back:
            o = back[id(x)]
            if isinstance(o, T) and o.shape != x.shape:
                return_and_correct_aliasing(f, a, k, o)
            return o
        if x.dtype == torch.float64:
            FAULTS[f"float64 {f} {where()}"] += 1
        return T(x)

    return tree_map(wrap, out)


class Mode(TorchDispatchMode):
    def __torch_dispatch__(s, f, ty, a=(), k=None):
        return run(f, a, k or {})


class Fn(TorchFunctionMode):
    def __torch_function__(s, f, ty, a=(), k=None):
        k = k or {}
        if f is torch.Tensor.new_tensor and isinstance(a[0], T):
            return torch.tensor(a[1], dtype=a[0].dtype).to(DEV)
        if f is torch.tensor and k.get("device") is not None:
            return torch.tensor(*a, **(k | {"device": None})).to(k["device"])
        if f in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(a[0], T):

            def fix(i):
                return torch.tensor(i) if isinstance(i, list) else i

            a = (a[0], tuple(map(fix, a[1])) if isinstance(a[1], tuple) else fix(a[1]), *a[2:])
            if len(a) == 3 and not isinstance(a[2], torch.Tensor):
                a = (a[0], a[1], torch.full((), a[2], dtype=a[0].dtype, device=DEV))
        if f is torch._fused_adam_:
            OPS["aten._fused_adam_.default"] += 1
        if getattr(f, "__name__", "") == "gru_cell":
            x, h, wi, wh, bi, bh = a
            L = torch.nn.functional.linear
            ir, iz, i_ = L(x, wi, bi).chunk(3, 1)
            hr, hz, h_ = L(h, wh, bh).chunk(3, 1)
            n = (i_ + (ir + hr).sigmoid() * h_).tanh()
            return n + (iz + hz).sigmoid() * (h - n)
        return f(*a, **k)
