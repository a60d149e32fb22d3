"""Runs and their JSON file. A ratio is only ever taken between samples of one run."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pipeline import InvalidInput

LABELS = ("part", "case", "engine")  # every other key of a sample is a figure


@dataclass
class Run:
    model: str
    weights: str
    device: str
    isa: str | None  # the instruction set that every engine was held to
    date: str
    machine: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    first_replies: dict[str, str] = field(default_factory=dict)  # to show that each engine works
    notes: list[str] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)

    @property
    def title(self) -> str:
        held = f", held to {self.isa}" if self.isa else ""
        return f"{self.model.rpartition('/')[2]} {self.weights}, {self.device}{held}"

    def distinct(self, label: str, **where: str) -> list[str]:
        return list(dict.fromkeys(sample[label] for sample in self.matching(**where)))

    def matching(self, **where: str) -> list[dict[str, Any]]:
        return [sample for sample in self.samples if where.items() <= sample.items()]

    def values(self, part: str, case: str, engine: str, figure: str) -> list[float]:
        samples = self.matching(part=part, case=case, engine=engine)
        return [sample[figure] for sample in samples if figure in sample]

    def medians(self, part: str, case: str, figure: str) -> dict[str, float]:
        """Of each engine that has the figure."""
        found = {name: self.values(part, case, name, figure) for name in self.distinct("engine")}
        return {name: statistics.median(values) for name, values in found.items() if values}


def by_title(runs: list[Run]) -> dict[str, list[Run]]:
    """The runs of each model, weight format and device, latest first."""
    titles = dict.fromkeys(run.title for run in runs)
    return {title: [run for run in reversed(runs) if run.title == title] for title in titles}


def load(file: Path) -> list[Run]:
    try:
        return [Run(**run) for run in json.loads(file.read_bytes())["runs"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InvalidInput(f"{file} does not hold results of this benchmark.") from error


def save(file: Path, runs: list[Run]) -> None:
    write_json(file, {"runs": [asdict(run) for run in runs]})


def write_json(file: Path, content: object) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(file.name + ".partial")
    partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    partial.replace(file)
