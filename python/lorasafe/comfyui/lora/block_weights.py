"""A slot's multipliers by block, such as `blocks.0-7=0.5, *audio*=0`, read against the loaded model's names."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from lorasafe.comfyui.lora import block_vectors

LIMIT = 100.0
MAX_RULES = 1000
MAX_CHARACTERS = 100_000
SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
# A comma between digits is decimal, unless those digits begin the next entry's path.
ENTRY = re.compile(
    r"(?P<selector>[\w.*-]+) *[=:] *(?P<number>[-+]?(?:\d+,\d+|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?:[,;\s]+|$)", re.ASCII
)
# Word processors and input methods put in other dashes and commas, and JSON adds quotes and brackets.
AS_TYPED = str.maketrans("\u2010\u2011\u2012\u2013\u2014\u2212\u3001\t", "------, ", "\"'`{}\u201c\u201d\u200b\ufeff")


class Rule(NamedTuple):
    parts: tuple[str | range, ...]
    multiplier: float

    def matches(self, path: list[str]) -> bool:
        """Whether `path` starts with the parts. One such as `*audio*` may come at any depth after the one before it."""
        reached = [0]
        for part in self.parts:
            floats = isinstance(part, str) and part.startswith("*") and part != "*"
            places = range(reached[0], len(path)) if floats else reached
            reached = [place + 1 for place in places if place < len(path) and _is(part, path[place])]
            if not reached:
                return False
        return True


class BlockWeights(NamedTuple):
    model: tuple[Rule, ...] = ()
    text: tuple[Rule, ...] = ()
    """For the text encoders, which only a list of numbers speaks of."""


def _is(part: str | range, name: str) -> bool:
    if isinstance(part, range):
        return name.isdecimal() and int(name) in part
    return fnmatchcase(name, part) if "*" in part else name == part


def read(text: str, parameters: Collection[str]) -> BlockWeights:
    """Raises `ValueError`, with the cause and an example for this model, unless `text` fits its `parameters`."""
    if not text:
        return BlockWeights()
    paths = [name.split(".") for name in parameters]
    try:
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has over {MAX_CHARACTERS} characters")
        text = unicodedata.normalize("NFKC", text).translate(AS_TYPED).lower()
        if parameter := block_vectors.read(text, paths):
            return BlockWeights(*map(_rules, parameter))
        entries = _entries(text)
        rules, lowered = _rules(entries), [name.lower().split(".") for name in parameters]
        for (selector, _), rule in zip(entries, rules, strict=True):
            if not any(map(rule.matches, lowered)):
                raise ValueError(f"{selector!r:.200} matches nothing in this model")
    except ValueError as error:
        raise ValueError(f"{error}. For example: {_example(paths)}.") from None
    return BlockWeights(rules)


def _entries(text: str) -> list[tuple[str, float]]:
    text = re.sub(r"(?<=\d) *- *(?=\d)", "-", text).lstrip(",; \r\n")
    entries: list[tuple[str, float]] = []
    position = 0
    while position < len(text):
        entry = ENTRY.match(text, position)
        if entry is None:
            rest = re.split(r"[,;\n]", text[position:])[0].strip()
            raise ValueError(f"{rest!r:.200} is not a module path, = and a number")
        if len(entries) == MAX_RULES:
            raise ValueError(f"it has over {MAX_RULES} entries, so use ranges")
        entries.append((entry["selector"], float(entry["number"].replace(",", "."))))
        position = entry.end()
    return entries


def _rules(entries: Iterable[tuple[str, float]]) -> tuple[Rule, ...]:
    rules = []
    for selector, number in entries:
        if abs(number) > LIMIT:
            raise ValueError(f"{number:g} is not a number from {-LIMIT:g} to {LIMIT:g}")
        names = selector.lower().removeprefix("diffusion_model.").rstrip(".").split(".")
        spans = [(name, SPAN.fullmatch(name)) for name in names]
        parts = tuple(range(int(span[1]), int(span[2] or span[1]) + 1) if span else name for name, span in spans)
        rules.append(Rule(parts, number))
    return tuple(rules)


def multiplier(rules: tuple[Rule, ...], parameter: str) -> float:
    """The last match wins, and the rest is 1."""
    path = parameter.lower().split(".")
    return next((rule.multiplier for rule in reversed(rules) if rule.matches(path)), 1.0)


def _example(paths: list[list[str]]) -> str:
    """The model's largest lists of blocks, each with its whole range."""
    largest = list(block_vectors.lists_of_blocks(paths).items())[:2]
    return ", ".join(f"{name}.0-{count - 1}=0.5" for name, count in largest) or f"{paths[0][0]}=0.5"
