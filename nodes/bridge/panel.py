"""Tells the panel on a node what a sampler did with its adapter."""

from typing import Any

from ...sba_core.adapter import Adapter
from ...sba_core.report.description import describe
from . import results


def show_run(node_id: str | None, adapter: Adapter, report: dict[str, Any]) -> None:
    """`report` is from `run_report`. An adapter with no node, as on a sheet, has no panel."""
    if node_id:
        results.keep("sampling", report | {"facts": describe(adapter)}, node_id)
