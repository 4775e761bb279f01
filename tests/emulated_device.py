"""An emulated GPU: tensors keep real values in main memory and obey CUDA's or MPS's placement rules.

A tensor is on the device when its storage carries a flag, so views and `.data` follow by themselves.
`Rules` sees each call of torch's Python API, refuses what the device would refuse, and answers
questions about placement. `Inheritance` sits below autograd and flags what kernels compute from
flagged tensors, which covers gradients. docs/contributing.md lists what this cannot see.
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

HostGenerator = torch.Generator
PROJECT = ("cfinterp", "analyses", "benchmarks")
UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "backward", "grad"}
"""Calls that only pass tensors or device names along."""
FOLLOW_THE_FIRST = {"copy_", "_foreach_copy_", "view_as", "expand_as", "reshape_as", "new_tensor"}
"""Calls whose later arguments may be anywhere."""
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
CONVERSIONS = {"as_tensor", "asarray", "tensor"}
NO_MPS_KERNEL = {"linalg_eigh", "linalg_eigvalsh", "linalg_eig", "linalg_eigvals", "poisson"}


class DeviceFault(BaseException):
    """What would fail on the real device. No `except Exception` in the code under test hides it."""


def _found(kind, values):
    for value in values:
        if isinstance(value, kind):
            yield value
        elif isinstance(value, list | tuple):
            yield from _found(kind, value)


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _is_flagged(tensor):
    return getattr(_storage(tensor), "emulated", False)


def _flag(result, value=True):
    for tensor in _found(Tensor, [result]):
        _storage(tensor).emulated = value
    return result


class Inheritance(TorchDispatchMode):
    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **kwargs or {})
        sources = args[:1] if kernel is torch.ops.aten.copy_.default else args
        return _flag(result) if any(map(_is_flagged, _found(Tensor, sources))) else result


class Rules(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.answers = {"device": torch.device(kind, 0), "is_cpu": False, f"is_{kind}": True}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in self.answers and _is_flagged(args[0]):
                return self.answers[attribute]
            return function(*args)
        if name in UNCHECKED or function is torch.device:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as") or (
            name in CONVERSIONS and args and isinstance(args[0], Tensor)
        ):
            return self._convert(name, *args, **kwargs)

        there = self._place(name, args, kwargs)
        if asked := kwargs.get("device") is not None:
            there = self._names_it(kwargs["device"])
            kwargs["device"] = "cpu" if there else kwargs["device"]
        for generator in _found(HostGenerator, (*args, *kwargs.values())):
            if self._names_it(generator.device) != there:
                raise DeviceFault(
                    f"{name} got a generator on {generator.device}, for another device"
                )
        if there:
            self._check_call(name, args, kwargs)
        result = function(*args, **kwargs)
        if there and self.kind == "mps":
            self._check_dtype(name, result)
        return _flag(result, there) if there or asked else result

    def _names_it(self, device):
        return isinstance(device, int) or torch.device(device).type == self.kind

    def _place(self, name, args, kwargs):
        """Whether the call runs on the device. Only scalars and indices may come from the host."""
        tensors = list(_found(Tensor, (*args, *kwargs.values())))
        if not any(map(_is_flagged, tensors)):
            return False
        first = _is_flagged(tensors[0])
        if name in FOLLOW_THE_FIRST or name == "__deepcopy__":
            return first
        strays = [tensor for tensor in tensors if tensor.ndim and not _is_flagged(tensor)]
        if name in INDEXING:
            indices = list(_found(Tensor, args[1:2]))
            if name == "__setitem__" and not any(index.ndim for index in indices):
                return first  # assigning to a slice is a copy, which may cross devices
            if not first and not any(index.ndim and _is_flagged(index) for index in indices):
                if name == "__getitem__":
                    return False
            elif first:
                strays = [tensor for tensor in strays if all(tensor is not i for i in indices)]
        in_place = name.endswith("_") and not name.endswith("__")
        if strays or (in_place and not first):
            raise DeviceFault(f"{name} got tensors on both {self.kind} and cpu")
        return True

    def _check_call(self, name, args, kwargs):
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise DeviceFault(f"a tensor on {self.kind} cannot become a NumPy array")
        if self.kind != "mps":
            return
        if name in NO_MPS_KERNEL:
            raise DeviceFault(f"MPS has no kernel for {name}")
        bounds = _found(int, (*args, kwargs.get("low"), kwargs.get("high")))
        if name in ("randint", "randint_like", "random_") and any(abs(b) >= 2**31 for b in bounds):
            raise DeviceFault(f"on MPS the bounds of {name} must stay below 2**31")

    def _check_dtype(self, name, result):
        if any(tensor.dtype == torch.float64 for tensor in _found(Tensor, [result])):
            raise DeviceFault(f"MPS has no float64, which {name} would give")

    def _convert(self, name, tensor, *args, copy=False, **kwargs):
        here, dtype, waits = _is_flagged(tensor), None, True
        if name in ("cpu", "cuda"):
            there = name == "cuda"
        elif args and isinstance(args[0], Tensor):
            there, dtype = _is_flagged(args[0]), args[0].dtype
        else:
            kwargs.pop("requires_grad", None)
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            there, waits = here if device is None else self._names_it(device), not non_blocking
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
        moves = there != here
        result = tensor.to(dtype or tensor.dtype, copy=copy or moves or name == "tensor")
        if self.kind == "mps" and there:
            self._check_dtype(name, result)
        if self.kind == "mps" and moves and not waits:
            raise DeviceFault("a non_blocking copy on MPS may read memory that was already freed")
        if moves and result.grad_fn is not None:
            result.grad_fn.register_hook(lambda grads, _: (_flag(grads[0].clone(), here),))
        return _flag(result, there)


class _AnyGenerator(type(HostGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class Generator(HostGenerator, metaclass=_AnyGenerator):
    """Draws what the CPU's would, so that a result on the device can be compared with the CPU's."""

    device = None

    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.device = torch.device(device)


def _for_the_project(answer, real):
    """Only the project's code hears `answer`. Torch would go on to call a driver that is not there."""

    def ask(*args, **kwargs):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return answer if caller.startswith(PROJECT) else real(*args, **kwargs)

    return ask


def _without_triton(function, **options):
    def fail(*args, **kwargs):
        raise RuntimeError("Cannot find a working triton installation.")

    return fail


@contextlib.contextmanager
def emulate(kind):
    """Give this thread one device of the kind "cuda" or "mps", and yield it."""
    backend, state = getattr(torch, kind), torch.get_rng_state()
    card = SimpleNamespace(name="Emulated GPU", total_memory=2**33)
    answers = {
        (torch.cuda, "is_available"): kind == "cuda",
        (torch.cuda, "device_count"): int(kind == "cuda"),
        (torch.cuda, "is_bf16_supported"): False,
        (torch.cuda, "get_device_name"): card.name,
        (torch.cuda, "get_device_properties"): card,
        (torch.cuda, "mem_get_info"): (card.total_memory, card.total_memory),
        (torch.backends.mps, "is_available"): kind == "mps",
        (torch.mps, "recommended_max_memory"): card.total_memory,
    }
    patches = {key: _for_the_project(value, getattr(*key)) for key, value in answers.items()}
    patches |= {
        (torch, "Generator"): Generator,
        (torch, "compile"): _without_triton,
        (backend, "get_rng_state"): lambda *_: state,
    }
    for key in ("set_rng_state", "manual_seed", "synchronize", "empty_cache"):
        patches[backend, key] = lambda *_: None
    patches[torch.cuda, "_lazy_init"] = lambda: None
    with contextlib.ExitStack() as stack:
        for (owner, key), value in patches.items():
            stack.enter_context(mock.patch.object(owner, key, value))
        stack.enter_context(Inheritance())
        stack.enter_context(Rules(kind))
        yield torch.device(kind)
