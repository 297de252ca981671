"""CPU time per step. The model has every block but is so narrow that its arithmetic takes almost no time."""

from __future__ import annotations

from lorasafe import report
from lorasafe.lab.bench.cases import Case, Method
from lorasafe.lab.bench.results import Row, Table
from lorasafe.lab.comfyui.bench import timing
from lorasafe.lab.comfyui.bench.subject import Subject, accelerate


def measure(case: Case, method: Method) -> Table:
    subject = Subject(case)
    model = subject.with_loras(subject.load())
    rows = [Row("eager"), Row("ours")]
    for number in range(1, method.rounds + 1):
        timing.progress(f"round {number}")
        for row in rows:
            row.times += timing.sample(accelerate(row.name, model), case.grid, case.text, method.steps).warm_steps
    rows[1].note = str(report.last_report())
    return Table(f"CPU time of {case}", rows, baseline="eager")
