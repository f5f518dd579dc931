"""The page's one request: given the graph as it is now, what should each node show?"""

import asyncio
from typing import Any

import folder_paths
from aiohttp import web
from server import PromptServer

from ...sba_core.storage import digest
from ..bridge import results
from .views import views


def register() -> None:
    """Scripts use the nodes with no server."""
    server = getattr(PromptServer, "instance", None)
    if server:
        server.routes.post("/sba/panels")(_panels)


async def _panels(request: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(_answer, await request.json()))


def _answer(question: dict[str, Any]) -> dict[str, Any]:
    """It has the `graph`, its id as `workflow`, and a refused run's errors as `refusal`."""
    refusal = question.get("refusal")
    execution = results.refused(refusal) if refusal else results.latest(question.get("workflow"))
    files = [folder_paths.get_filename_list(folder) for folder in ("sba", "loras")]
    busy = bool(PromptServer.instance.prompt_queue.currently_running)
    return {"views": views(question["graph"], execution), "files": digest(files), "busy": busy}
