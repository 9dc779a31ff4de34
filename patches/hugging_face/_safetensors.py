"""`safetensors.safe_open` for the device: the file is read on the CPU, a tensor at a time."""

from typing import Any, Self

import torch

from torch_tenon import _device
from torch_tenon._name import DEVICE

from .._substitutes import as_class


class _Reader:
    """An open file, or a slice of one of its tensors."""

    def __init__(self, stock: Any, device: torch.device) -> None:
        self._stock, self._device = stock, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def __enter__(self) -> Self:
        self._stock.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._stock.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._stock[index].to(self._device)

    def get_tensor(self, name: str) -> Any:
        return self._stock.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._stock.offset_keys()}

    def get_slice(self, name: str) -> "_Reader":
        return _Reader(self._stock.get_slice(name), self._device)


def _safe_open(stock: Any) -> type:
    def make(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        by_index = isinstance(device, int) and _device.is_available()
        if framework not in ("pt", "torch", "pytorch") or not (by_index or DEVICE in str(device)):
            return stock(filename, framework, device, **options)
        where = torch.device(DEVICE, _device._utils._get_device_index(device))
        return _Reader(stock(filename, framework, "cpu", **options), where)

    return as_class(stock, make, stock, _Reader)
