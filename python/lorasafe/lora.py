"""Reads LoRA files with numpy alone: neither torch nor ComfyUI is imported.

>>> lora = Lora("style.safetensors")
>>> for delta in lora.deltas():
...     weights[delta.key][delta.rows] += delta.values
"""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorasafe import _native

__all__ = ["Delta", "Description", "Layer", "Lora", "describe", "merge"]


class Layer(NamedTuple):
    name: str
    """As the file spells it."""
    kind: str
    """`LoRA`, `LoHa`, `LoKr`, `DoRA`, `diff`, `set`, `OFT` or `GLoRA`."""
    rank: int | None
    scale: float


class Delta(NamedTuple):
    key: str
    """The parameter: ComfyUI's name for a layer of Flux, and the file's own for any other."""
    rows: slice
    """The rows that it covers, which for separate q, k and v factors are only some."""
    values: NDArray[np.float32]
    """With the file's scale applied. A convolution's axes after the first are flattened."""


class Description(NamedTuple):
    made_for: str | None
    """The model that its layers point to, or else the one that its trainer named."""
    rank: int | None
    """The rank that most of its layers have."""
    trigger_words: list[str]


def describe(path: str | os.PathLike[str]) -> Description:
    """Reads only the header of a safetensors file. Raises `ValueError`, naming the file and the cause, without one."""
    return Description(*_native.describe_lora(os.fspath(path)))


class Lora:
    """A safetensors file, read whole. Raises `ValueError`, naming the file and the cause, if it is unusable."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name = os.fspath(path)
        self._file = _native.LoraFile(self._name, self._name)
        if not self._file.layers():
            raise ValueError(f"{self._name}: it holds no adapter that can be read. Check that it is a LoRA.")

    def __repr__(self) -> str:
        return f"<Lora {self._name!r}: {'; '.join([self._file.summary(), *self._file.warnings()])}>"

    @property
    def format(self) -> str:
        """The naming convention and the kinds of adapter, such as `kohya LoRA`."""
        return self._file.format()

    @property
    def metadata(self) -> dict[str, str]:
        return self._file.metadata()

    @property
    def layers(self) -> list[Layer]:
        return [Layer(*layer) for layer in self._file.layers()]

    def deltas(self, strength: float = 1.0) -> Iterator[Delta]:
        """What the file adds to each parameter, computed one at a time.

        DoRA and replaced values depend on the base weight, so a file with those raises `ValueError`: use `merge`.
        Tensors that are left out give a `UserWarning`.
        """
        _check(strength)
        patches = self._file.patches()
        if dependent := next((patch for patch in patches if not patch.adds), None):
            raise ValueError(f"{self._name}: the change to {dependent.key!r} depends on the base weight. Use `merge`.")
        for doubt in self._file.warnings():
            warnings.warn(f"{self._name}: {doubt}", stacklevel=2)
        for patch in patches:
            values, _, shape = patch.delta(strength)
            rows = slice(None) if patch.rows is None else slice(patch.rows[0], sum(patch.rows))
            yield Delta(patch.key, rows, values if shape[1] == 1 else values.reshape(shape))


def merge(weights: Mapping[str, NDArray[Any]], stack: Iterable[tuple[Lora, float]]) -> dict[str, NDArray[np.float32]]:
    """Applies each LoRA at its strength, in order and in f32, and returns the parameters that changed.

    `weights` is the whole diffusion model, under ComfyUI's names and with no prefix; it is not modified. Text-encoder
    layers are left out. A file for another model raises `ValueError`, and one that applies only in part, or whose
    scale is in doubt, gives a `UserWarning`.
    """
    loras = [(lora, strength) for lora, strength in stack if _check(strength) != 0]
    files = [(lora._file, strength) for lora, strength in loras]
    shapes = {key: weight.shape for key, weight in weights.items()}
    merged = _native.merge_loras(shapes, files, lambda key: np.asarray(weights[key], np.float32).ravel())
    changed = {key: values.reshape(shape) for key, (values, _, shape) in merged.items()}
    model = _native.LoraModel("the given weights", shapes | {key: value.shape for key, value in changed.items()}, [])
    for lora, _ in loras:
        fit = lora._file.fit(model, None)
        if fit.warnings:
            warnings.warn(f"{lora._name}: {'; '.join(fit.report)}", stacklevel=2)
    return changed


def _check(strength: float) -> float:
    if not math.isfinite(strength):
        raise ValueError(f"a strength must be a finite number, not {strength}")
    return strength
