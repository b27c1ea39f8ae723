"""NumPy with CuPy's rule: host and device arrays never mix, and only a call moves one across."""

from collections import deque
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin


def _unwrapped(value, host_allowed=False):
    if isinstance(value, list | tuple):
        return type(value)(_unwrapped(each, host_allowed) for each in value)
    if isinstance(value, np.ndarray) and value.ndim and not host_allowed:
        raise TypeError("a host array was used on the device")
    return value.memory if isinstance(value, DeviceArray) else value


def _wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrapped, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function, host_allowed=False):
    def call(*args, **options):
        given = {name: _unwrapped(value) for name, value in options.items()}
        return _wrapped(function(*_unwrapped(args, host_allowed), **given))

    return call


class DeviceArray(NDArrayOperatorsMixin):
    fetched = deque(maxlen=1000)  # the sizes of the latest copies to the host

    def __init__(self, memory):
        self.memory = memory

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data)

    def get(self):
        self.fetched.append(self.memory.size)
        return self.memory.copy()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, dl_device=None, **options):
        if dl_device != (1, 0):
            raise BufferError("the array is on a GPU")
        return self.get().__dlpack__(**options)

    def __array__(self, *args, **options):
        raise TypeError("a device array was used on the host")

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return _on_device(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function, types, args, options):
        return _on_device(function, host_allowed=function is np.asarray)(
            *args, **options
        )  # `like=`

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        member = getattr(self.memory, name)
        return _on_device(member) if callable(member) else _wrapped(member)

    def __getitem__(self, key):
        return _wrapped(self.memory[_unwrapped(key, host_allowed=True)])

    def __setitem__(self, key, value):
        self.memory[_unwrapped(key, host_allowed=True)] = _unwrapped(value)

    def __len__(self):
        return len(self.memory)

    def __float__(self):
        return float(self.memory)

    def __bool__(self):
        return bool(self.memory)


class DeviceLibrary:
    """Stands in for the module `cupy`."""

    def __init__(self, module=np):
        self._module = module

    def asnumpy(self, array):
        return array.get()

    def from_dlpack(self, array):
        return DeviceArray(array.memory)

    def asarray(self, array, *args):
        return array if isinstance(array, DeviceArray) else DeviceArray(np.array(array, *args))

    def __getattr__(self, name):
        member = getattr(self._module, name)
        return _on_device(member) if callable(member) else DeviceLibrary(member)
