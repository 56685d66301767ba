"""The HTML report: one file, which holds its data, its scripts and plotly.js."""

from dasktrain.results.report.page import write_report

__all__ = ["write_report"]
