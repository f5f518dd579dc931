"""Feeds the panel on the nodes: what an adapter is, and its gates in the last run."""

import asyncio
from typing import Any
from weakref import WeakKeyDictionary

import torch
from aiohttp import web
from server import PromptServer
from torch import Tensor

from ...sba_core.adapter import Adapter
from ...sba_core.errors import SBAError
from ...sba_core.gates.study import typical_logits
from ...sba_core.lora.mixing import Mix
from ...sba_core.report.description import describe
from . import folders

_last_runs: WeakKeyDictionary[Adapter, dict[str, Any]] = WeakKeyDictionary()


def facts(adapter: Adapter) -> dict[str, Any]:
    merged = [label for label, _ in adapter.remainders] if isinstance(adapter, Mix) else []
    return describe(adapter) | {"last_run": _last_runs.get(adapter), "merged": merged}


def send(event: str, data: dict[str, Any]) -> None:
    """To the browser that queued the run. Scripts use the nodes with no server."""
    if server := getattr(PromptServer, "instance", None):
        server.send_sync(event, data, server.client_id)


def show_run(node_id: str | None, adapter: Adapter, trace: list[tuple[Tensor, Tensor]]) -> None:
    if not trace:
        return
    timesteps, logits = (torch.stack(part).cpu() for part in zip(*trace, strict=True))
    seen = timesteps.unique().flip(0)
    typical = torch.stack([typical_logits(logits[timesteps == t], adapter.gate.rule) for t in seen])
    _last_runs[adapter] = {"timesteps": seen.tolist(), "logits": typical.nan_to_num().tolist()}
    send("sba.gates", {"node": node_id, "facts": facts(adapter)})


def register_route() -> None:
    async def adapter_facts(request: web.Request) -> web.Response:
        try:
            adapter = await asyncio.to_thread(folders.adapter_named, request.query.get("name", ""))
        except SBAError as error:
            return web.json_response({"error": str(error)})
        return web.json_response(facts(adapter))

    if server := getattr(PromptServer, "instance", None):
        server.routes.get("/sba/adapter")(adapter_facts)
