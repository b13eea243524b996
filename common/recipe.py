"""A model's recipe, and finding models by their folders."""

from __future__ import annotations

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from easydict import EasyDict

from common.errors import UserError

_ROOT = Path(__file__).resolve().parent.parent
_MODEL_FILES = ("config.py", "model.py", "main_mxrec.py")


class Preset(NamedTuple):
    """Changes to the default recipe."""

    settings: Mapping[str, Any]
    model_cfg: Mapping[str, Any] = {}


class TableSizes(NamedTuple):
    """Rows on each rank in the tiers that are caches. The lowest tier is sized to the data."""

    ddr_device: int = 500_000
    ssd_device: int = 100_000
    ssd_host: int = 2_000_000
    keys_per_sample: float | None = None  # distinct keys, as upstream sized its static exchange on Criteo


@dataclass(frozen=True)
class Recipe:
    name: str  # the model's folder
    model_cfg: EasyDict
    settings: Mapping[str, Any] = field(default_factory=dict)  # fields of Settings
    presets: Mapping[str, Preset] = field(default_factory=dict)
    by_optimizer: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # settings that go with an optimizer
    table_sizes: TableSizes = field(default_factory=TableSizes)


def model_names() -> list[str]:
    folders = (path.parent for path in _ROOT.glob("*/main_mxrec.py"))
    return sorted(folder.name for folder in folders if all((folder / name).is_file() for name in _MODEL_FILES))


def load_recipe(name: str) -> Recipe:
    """Imports only the model's config.py, and so not TensorFlow."""
    if name not in model_names():
        raise UserError(f"there is no model {name!r}; the models are {', '.join(model_names())}")
    return importlib.import_module(f"{name}.config").recipe
