"""A mock GPU. It computes on the CPU, but is a device of its own and refuses what CUDA refuses.

    with strict_device.activate() as mode:
        emnav.train(settings, data, run, strict_device.DEVICE)
    mode.launches, mode.host_syncs  # Counters: operators by name, and host synchronisations by file and line

Importing it claims torch's one PrivateUse1 slot for the rest of the process, through a private, experimental API.
So test_device.py imports it only in a process of its own.
"""

import functools
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

backend_registration._setup_privateuseone_for_python_backend("strict")
DEVICE = torch.device("strict", 0)
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
SYNCHRONISING = {
    "_local_scalar_dense",
    "nonzero",
    "bincount",
    "masked_select",
    "equal",
    "allclose",
    "_unique2",
    "unique_dim",
}
NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        with torch.inference_mode(cpu_tensor.is_inference()):
            self = cls._make_wrapper_subclass(
                cls,
                cpu_tensor.shape,
                cpu_tensor.stride(),
                cpu_tensor.storage_offset(),
                dtype=cpu_tensor.dtype,
                device=DEVICE,
            )
        self.cpu_tensor = cpu_tensor
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise RuntimeError("a device tensor was used outside activate()")

    def tolist(self):  # torch refuses this for subclasses, where CUDA copies to the host
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        cpu_tensor = self.cpu_tensor.clone()
        cpu_tensor.untyped_storage().from_device = True
        return cpu_tensor.__reduce_ex__(protocol)


_foreach_utils._foreach_supported_types.append(DeviceTensor)
# Saved tensors are marked as CUDA's, so a torch.load without map_location fails as it would on a CPU machine.
torch.serialization.register_package(1, lambda s: "cuda:0" if hasattr(s, "from_device") else None, lambda *_: None)


def map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(function, each) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def get_operator_info(func):
    name = func.overloadpacket.__name__
    takes_host_scalars = torch.Tag.pointwise in func.tags or name in ("fill_", "masked_fill_", "_foreach_mul_")
    return name, func.has_kernel_for_dispatch_key(COMPOSITE), takes_host_scalars, func._schema.is_mutable


class StrictDeviceMode(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = Counter()
        self.host_syncs = Counter()

    def record_host_sync(self, cause):
        frame = sys._getframe()
        while frame.f_back and frame.f_globals["__name__"].split(".")[0] in ("torch", __name__):
            frame = frame.f_back
        self.host_syncs[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {cause}"] += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, composite, takes_host_scalars, mutates = get_operator_info(func)
        kwargs = kwargs or {}
        on_device = []
        on_host = []

        def unwrap(tensor):
            (on_device if isinstance(tensor, DeviceTensor) else on_host).append(tensor)
            return getattr(tensor, "cpu_tensor", tensor)

        values = map_tensors(unwrap, args)
        options = {key: map_tensors(unwrap, kwargs[key]) for key in kwargs}
        returns_on_device = kwargs["device"].type == DEVICE.type if kwargs.get("device") else bool(on_device)
        if not (on_device or returns_on_device or name == "to"):
            return func(*args, **kwargs)
        if composite:  # inference mode does not decompose these
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)

        if name in ("_to_copy", "copy_"):
            if on_host or not returns_on_device:
                self.record_host_sync("copy")
        elif name in INDEXING and args[0] is on_device[0] and not any(each.is_cpu and each.ndim for each in args[2:3]):
            if on_host or any(each.dtype == torch.bool for each in args[1] if each is not None):
                self.record_host_sync("index by a mask or from the host")
        elif on_device and any(each.ndim or not takes_host_scalars for each in on_host):
            raise RuntimeError(f"{func}: expected all tensors to be on the same device, but found {DEVICE} and cpu")
        if name in ("mm", "bmm", "addmm", "baddbmm", "mv", "dot") and not args[0].is_floating_point():
            raise RuntimeError(f"{func}: CUDA has no product of integers")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{func}: a CPU generator on {DEVICE}")
        if name in SYNCHRONISING or func is torch.ops.aten.repeat_interleave.Tensor:
            self.record_host_sync(name)
        elif not func.is_view and name not in NO_KERNEL and torch.Tag.inplace_view not in func.tags:
            self.launches[name] += 1

        result = func(*values, **options | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
        if mutates and torch.Tag.inplace_view in func.tags:  # squeeze_ and the like change the wrapper's shape too
            with torch.utils._mode_utils.no_dispatch():
                args[0].data = DeviceTensor(result)
        if mutates:
            return None if result is None else kwargs.get("out", args[0])
        return map_tensors(DeviceTensor, result) if returns_on_device else result


# torch.tensor(..., device=...) and indexing by a list copy to the device without passing through a mode.
@torch.library.impl("aten::empty_strided", "privateuseone")
def empty_strided(size, stride, dtype=None, **_):
    return DeviceTensor(torch.empty_strided(size, stride, dtype=dtype))


@torch.library.impl("aten::_copy_from", "privateuseone")
def copy_from(source, target, non_blocking=False):
    target.cpu_tensor.copy_(source)
    return target


@contextmanager
def activate():
    with torch.autograd.set_multithreading_enabled(False), StrictDeviceMode() as mode:
        yield mode
