"""Tables and JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def hardware() -> str:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU. `python -m lowrank bench` runs without one.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def _cell(value: Any, digits: int) -> str:
    if isinstance(value, bool):
        return "yes" if value else "NO"
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def table(rows: Sequence[Row], columns: Sequence[str] | None = None, digits: int = 1) -> str:
    """In Markdown."""
    names = columns or list(dict.fromkeys(name for row in rows for name in row))
    lines = [
        names,
        ["---"] * len(names),
        *([_cell(row.get(name, ""), digits) for name in names] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def save(path: Path | None, results: dict[str, Any]) -> None:
    def rounded(text: str) -> float:
        return round(float(text), 3)

    if path is not None:
        tidy = json.loads(json.dumps({"hardware": hardware(), **results}), parse_float=rounded)
        path.write_text(json.dumps(tidy, indent=1) + "\n")
