"""Feeds the panel on the nodes: what an adapter is, and its gates in the last run."""

import asyncio
from typing import Any

from aiohttp import web
from server import PromptServer

from ...sba_core.adapter import Adapter
from ...sba_core.errors import SBAError
from ...sba_core.report.description import describe
from . import folders


def send(event: str, data: dict[str, Any]) -> None:
    """To the browser that queued the run. Scripts use the nodes with no server."""
    if server := getattr(PromptServer, "instance", None):
        server.send_sync(event, data, server.client_id)


def show_run(node_id: str | None, adapter: Adapter, report: dict[str, Any]) -> None:
    send("sba.gates", {"node": node_id, "facts": describe(adapter) | {"last_run": report}})


def register_route() -> None:
    async def adapter_facts(request: web.Request) -> web.Response:
        try:
            adapter = await asyncio.to_thread(folders.adapter_named, request.query.get("name", ""))
        except SBAError as error:
            return web.json_response({"error": str(error)})
        return web.json_response(describe(adapter))

    if server := getattr(PromptServer, "instance", None):
        server.routes.get("/sba/adapter")(adapter_facts)
