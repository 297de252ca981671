"""Plans from `rust/core/src/placement/`, which documents every field. This module needs no torch."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lorasafe import _native

Record = Mapping[str, Any]


class Budget(NamedTuple):
    """What one device gets. Refusals use the unit that was `typed`, and `note` says that it was too much."""

    device: str
    bytes: int
    typed: str | None = None
    note: str | None = None


class Share(NamedTuple):
    """One device's blocks."""

    resident: list[str]
    streamed: list[str]
    peak_bytes: int


class DeviceMap(NamedTuple):
    shares: list[Share]
    chunk_tokens: int | None
    in_ram: list[str]
    table: str
    figures: dict[str, Any]
    """The table as plain data, for the editor: `Figures` in `rust/core/src/placement/table.rs`."""

    @property
    def streamed_bytes(self) -> int:
        """What crosses the bus in each call of the model."""
        return int(self.figures["streamed_bytes"])


def plan_model(
    model: Record,
    workload: Record,
    budgets: Sequence[Budget | tuple[str, int]],
    available: Mapping[str, int] | None = None,
) -> DeviceMap:
    devices = [_device(Budget(*budget), (available or {}).get(budget[0])) for budget in budgets]
    return _plan(*_native.place_model(json.dumps([model, workload, devices])))


def plan_encoders(
    tensors: Sequence[Record], workload: Record, budget: Budget, available: int | None = None
) -> DeviceMap:
    return _plan(*_native.place_encoders(json.dumps([tensors, workload, _device(budget, available)])))


def _device(budget: Budget, available: int | None) -> Record:
    return {"name": budget.device, "budget": budget.bytes, "typed": budget.typed, "available": available}


def _plan(text: str, table: str) -> DeviceMap:
    plan = json.loads(text)
    shares = [Share(*(share[field] for field in Share._fields)) for share in plan["devices"]]
    return DeviceMap(shares, plan["chunk_tokens"], plan["in_ram"], table, plan["figures"])
