"""A pretend GPU. Tensors stay on the CPU, but their storage is tagged, and a real device's rules are enforced.

It proves that tensors are put in the right place, and nothing about a real device's kernels, speed or memory.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, DEVICE = torch.device("cpu"), torch.device("mps", 0)
T = torch.Tensor
INDEXING = (T.__getitem__, T.__setitem__)
MAY_MIX = (T.copy_, T.data.__set__, T.grad.__set__, torch._has_compatible_shallow_copy_type, T.expand_as, T.view_as)


def is_there(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "is_pretend", False)


def _put(tensor, there):
    if tensor.dtype == torch.float64 and there:
        raise TypeError("float64 on MPS")
    tensor.untyped_storage().is_pretend = there
    return tensor


def _moved(tensor, there, dtype=None):
    return _put(tensor.to(dtype or tensor.dtype, copy=is_there(tensor) != there), there)


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, T)]
        there = any(map(is_there, tensors))
        if any(x.is_meta for x in tensors):
            return func(*args, **kwargs)
        if there and func in (T.device.__get__, T.is_cpu.__get__):
            return DEVICE if func == T.device.__get__ else False
        if there and func in (T.numpy, T.__array__):
            raise TypeError("numpy() of a tensor on a device")
        if func is T.cpu:
            return _moved(args[0], False)
        if func is T.to:
            other = next((x for x in args[1:2] if isinstance(x, T)), None)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **{k: v for k, v in kwargs.items() if k != "copy"})
            target = is_there(other) if other is not None else there if device is None else device.type == DEVICE.type
            return _moved(args[0].clone() if kwargs.get("copy") else args[0], target, dtype)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            target = torch.device(kwargs["device"]).type == DEVICE.type
            if target and kwargs.get("generator") is not None:
                raise RuntimeError("a CPU generator on a device")
            return _moved(func(*args, **kwargs | {"device": CPU}), target)
        if there and func not in MAY_MIX:
            # A tensor on the CPU may index one on a device, and a scalar on the CPU may go anywhere.
            operands = [args[0], *args[2:]] if func in INDEXING else tensors
            mixes = any(
                isinstance(x, T) and not is_there(x) and (x.ndim or func in INDEXING and x is args[0]) for x in operands
            )
            if mixes and not (func is T.__setitem__ and is_there(args[0]) and isinstance(args[1], int | slice)):
                raise RuntimeError(f"{getattr(func, '__name__', func)} mixes devices")
        result = func(*args, **kwargs)
        for tensor in tree_leaves(result) if there and func not in MAY_MIX else ():
            if isinstance(tensor, T):
                _put(tensor, True)
        return result
