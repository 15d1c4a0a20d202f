"""Renders a report as one HTML page, which fetches nothing and runs no script."""

from pathlib import Path

import jinja2

from torch_report import plots, tables
from torch_report.results import Report


def render(report: Report) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return str(template.render(report=report, tables=tables, plots=plots))
