"""Lora Block Weight's lists of numbers, such as `1,0,0,1,…`, as module paths with their multipliers."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

NUMBER = re.compile(r"[-+]?(?:\d+[.,]\d+|\d+\.?|\.\d+)", re.ASCII)
# A preset's name and a colon may come first, and brackets may stand around the numbers.
VECTOR = re.compile(
    r"\s*(?:[\w.-]+ *:(?=\s*[-+.\d]+[,; ]+[-+.\d]))?\s*[\[(]?(?P<numbers>[-+.,;\d\s]+)[\])]?\s*", re.ASCII
)
UNET = ("input_blocks", "middle_block", "output_blocks")
FLUX = ("double_blocks", "single_blocks")
Entries = list[tuple[str, float]]


class Place(NamedTuple):
    """What one number of the list multiplies."""

    model: str | None = None
    text: str | None = None


BASE = Place("*", "*")
"""The text encoders, and the layers outside the blocks. It comes first, so the blocks' own numbers win."""


def lists_of_blocks(paths: list[list[str]]) -> dict[str, int]:
    """The length of each numbered list among a model's parameters, the list with the most parameters first."""
    sizes, lengths = Counter[str](), Counter[str]()
    for path in paths:
        depth = next((depth for depth, name in enumerate(path) if name.isdecimal()), 0)
        if name := ".".join(path[:depth]):
            sizes[name] += 1
            lengths[name] = max(lengths[name], int(path[depth]) + 1)
    return {name: lengths[name] for name, _ in sizes.most_common()}


def _layouts(paths: list[list[str]]) -> dict[int, list[Place]]:
    """The lists that fit a model, by their length."""
    lengths = lists_of_blocks(paths)
    names = next((names for names in (UNET, FLUX) if lengths.keys() >= set(names)), list(lengths)[:1])
    blocks = [
        Place(block)
        for name in names
        for block in ([name] if name == "middle_block" else (f"{name}.{index}" for index in range(lengths[name])))
    ]
    layouts = [blocks, [BASE, *blocks]]
    if names is UNET:  # The shorter lists have only the blocks with attention.
        attending = {".".join(path[:depth]) for path in paths if "transformer_blocks" in path for depth in (1, 2)}
        layouts = [[BASE, *blocks], [BASE, *(block for block in blocks if block.model in attending)]]
    if names is FLUX:
        layouts.append([Place(text="clip_l"), Place(text="t5xxl"), Place("*_in"), *blocks, Place("final_layer")])
    return {len(layout): layout for layout in layouts if blocks}


def _readings(numbers: str) -> list[list[str]]:
    """The numbers with every comma between two of them, and with decimal commas if they can be read so."""
    plain = re.findall(r"[^,;\s]+", numbers)
    decimal = [word.strip(",") for word in re.findall(r"[^;\s]+", numbers) if word.strip(",")]
    readings = [words for words in (decimal, plain) if all(map(NUMBER.fullmatch, words))]
    return readings[:1] if ";" in numbers or plain == decimal else readings


def read(text: str, paths: list[list[str]]) -> tuple[Entries, Entries] | None:
    """The entries for the model and for its text encoders, or `None` if `text` is no list of numbers."""
    parameter = VECTOR.fullmatch(text)
    readings = _readings(parameter["numbers"]) if parameter else []
    if not any(readings):
        return None
    layouts = _layouts(paths)
    fitting = [words for words in readings if len(words) in layouts]
    if len(fitting) > 1:
        raise ValueError("its commas may be decimal or not, and both fit this model, so write numbers with a point")
    if not fitting:
        lengths = " or ".join(map(str, sorted(layouts))) or "none"
        raise ValueError(
            f"it is a list of {len(readings[-1])} numbers, and this model takes {lengths}, or module paths"
        )
    numbers = [float(word.replace(",", ".")) for word in fitting[0]]
    placed = list(zip(layouts[len(numbers)], numbers, strict=True))
    # A UNet's shorter list turns the other blocks off, as in Lora Block Weight.
    in_unet = [place for place in layouts[max(layouts)] if (place.model or "").startswith(UNET)]
    placed += [(place, 0.0) for place in in_unet if place not in layouts[len(numbers)]]
    return (
        [(place.model, number) for place, number in placed if place.model],
        [(place.text, number) for place, number in placed if place.text],
    )
