"""Renders a report as one HTML page, which fetches nothing and runs no script."""

from pathlib import Path

import jinja2
import markupsafe

from torch_report import plots, tables
from torch_report.results import Report

_MAX_OPERATORS = 25


def render(report: Report) -> str:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    sections = [
        {
            "table": tables.latencies(report, each),
            "plot": markupsafe.Markup(plots.latencies(report, each)),
            "profiles": tables.profiles(each, _MAX_OPERATORS),
        }
        for each in report.comparisons
    ]
    page: str = template.render(
        report=report,
        verdict=tables.verdict(report),
        properties=tables.properties(report),
        sections=sections,
    )
    return page
