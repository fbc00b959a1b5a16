"""The public import path of `write_report`, which implements the `report` command."""

from dasklrr.report.page import write_report

__all__ = ["write_report"]
