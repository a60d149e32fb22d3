"""The recipes in models/."""

import tomllib
from dataclasses import dataclass, field
from pathlib import Path

PROJECT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Recipe:
    name: str
    model_type: str
    features: list[str]
    hub_ids: list[str]
    checked_on_real_weights: list[str]
    export: dict
    tiny: dict
    siblings: dict = field(default_factory=dict)
    gains: dict = field(default_factory=dict)


RECIPES = {
    file.stem: Recipe(**tomllib.loads(file.read_text(encoding="utf-8")))
    for file in sorted((PROJECT / "models").glob("*.toml"))
}
FAMILIES = list(RECIPES)
