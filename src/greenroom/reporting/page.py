"""Writes self-contained HTML pages, with their images embedded."""

import base64
import json
import math
from collections.abc import Sequence
from pathlib import Path

import jinja2

from greenroom.core.errors import GreenroomError
from greenroom.reporting import curves
from greenroom.reporting.run_record import RunRecord
from greenroom.training.inferred_inventory import is_report
from greenroom.training.inventory import Inventory
from greenroom.utils.atomic_files import write_atomically


def write_report_page(records: Sequence[RunRecord], path: Path, learning_curve: bytes | None = None) -> None:
    """Write the report of one run, or a comparison of several. `learning_curve` is a PNG, if already rendered."""
    check_destination(path)
    if path.name == "report.html" and (inventory := Inventory(path.parent)).kind and not path.exists():
        inventory.add_files(path)
    setting_names = list(dict.fromkeys(name for record in records for name in record.settings))
    write_page(
        "report.html",
        path,
        records=records,
        learning_curve=learning_curve or curves.render_learning_curve(records),
        diagnostics=curves.render_diagnostics(records),
        setting_names=setting_names,
        differing_names={
            name
            for name in setting_names
            if any(record.settings.get(name) != records[0].settings.get(name) for record in records)
        },
    )


def check_destination(path: Path) -> None:
    if path.exists() and not is_report(path):
        raise GreenroomError(f"{path} exists and is not a Greenroom report. Choose another --out.")


def write_page(template_name: str, path: Path, **values: object) -> None:
    loader = jinja2.PackageLoader("greenroom.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "data_uri": _encode_data_uri,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
        "with_error": _format_with_error,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, environment.get_template(template_name).render(values).encode())


def _format_with_error(score: float | None, error: float | None) -> str:
    """Format `score ± error` to two significant digits of the error."""
    if score is None or not error:
        return "none" if score is None else f"{score:,.6g}"
    if 0 < abs(score) < 1e-4:
        return f"{score:.4g} ± {error:.2g}"
    digits = min(max(1 - math.floor(math.log10(error)), 0), 6)
    return f"{score:,.{digits}f} ± {error:,.{digits}f}"


def _encode_data_uri(image: bytes | Path) -> str:
    """`image` is the content of a PNG, or the path of a GIF."""
    image_format, content = ("gif", image.read_bytes()) if isinstance(image, Path) else ("png", image)
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
