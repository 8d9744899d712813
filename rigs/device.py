"""A second device without a GPU: torch's PrivateUse1 backend, written in Python.

Tensors say that they are on it, and keep their numbers in a CPU tensor. As with CUDA, mixing them
with CPU tensors raises, bar scalars, indices and copies. It models no streams, memory or kernels.
`install` is for good, and must come before accelerate picks its device.
"""

import contextlib
import os
from collections import Counter

import torch
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map

NAME = "second"
TRAFFIC = Counter()  # of "syncs", and of "bytes" moved either way

aten = torch.ops.aten
_COPYING = {aten.copy_.default, aten._to_copy.default}
_SYNCING = {aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default}
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default}
_INDEXING |= {aten._index_put_impl_.default}
_CREATING = aten.empty.memory_format, aten.empty_strided.default
_CREATING += aten.arange.default, aten.arange.start, aten.arange.start_step
_LIBRARY = torch.library.Library("aten", "IMPL")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=f"{NAME}:0", **layout
        )
        self.host = host
        return self

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError(f"A tensor on {NAME}:0 must be copied to the CPU first.")
        return self.detach().cpu().numpy()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **kwargs or {})


def _host(value):
    return value.host if isinstance(value, OnDevice) else value


def _count(op, args, kwargs):
    TRAFFIC["syncs"] += op in _SYNCING
    if op in _COPYING:
        is_into = op is aten.copy_.default
        source = args[is_into]
        target = args[0].device if is_into else kwargs.get("device") or source.device
        if target.type != source.device.type:
            TRAFFIC.update(syncs=1, bytes=source.numel() * source.element_size())


def _refuse_mixing(op, args, tensors):
    strays = [t for t in tensors if not isinstance(t, OnDevice) and t.ndim]
    if op in _INDEXING and isinstance(args[0], OnDevice):
        strays = [t for t in strays if not any(t is index for index in args[1])]
    writes_host = op._schema.is_mutable and type(args[0]) is torch.Tensor
    if (strays or writes_host) and any(isinstance(t, OnDevice) for t in tensors):
        raise RuntimeError(f"{op} was given tensors on both {NAME}:0 and the CPU.")


def _run(op, *args, **kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    _count(op, args, kwargs)
    if op not in _COPYING:
        _refuse_mixing(op, args, tensors)
    stays = kwargs.get("device") is None or torch.device(kwargs["device"]).type == NAME
    if stays and kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    written = {id(_host(t)): t for t in tensors} if op._schema.is_mutable else {}
    with torch._C._DisableAutocast():
        result = op(*tree_map(_host, args), **tree_map(_host, kwargs))

    def wrapped(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (given := written.get(id(value))) is None:
            return OnDevice(value) if stays else value
        if (given.shape, given.stride()) != (value.shape, value.stride()):  # as after squeeze_
            key = torch._C.DispatchKey.PrivateUse1
            with no_dispatch(), torch._C._SetExcludeDispatchKeyGuard(key, False):
                given.data = OnDevice(value)
        return given

    return tree_map(wrapped, result)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, *_):
        return torch.get_rng_state()

    def set_rng_state(self, state, *_):
        torch.set_rng_state(state)

    def device(self, *_):
        return contextlib.nullcontext()

    def synchronize(self, *_):
        pass

    empty_cache = synchronize


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    for op in _CREATING:
        _LIBRARY.impl(op, lambda *args, op=op, **kwargs: _run(op, *args, **kwargs), "PrivateUse1")
    _LIBRARY.impl("_copy_from", lambda a, b, *_: _run(aten.copy_.default, b, a), "PrivateUse1")
    torch.accelerator.empty_cache = lambda: None  # a Python backend has no caching allocator
    torch.__future__.set_swap_module_params_on_conversion(True)  # which keeps tied weights tied
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{NAME}:0"
