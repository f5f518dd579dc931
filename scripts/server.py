"""A real ComfyUI on loopback, with the pack installed and all its files in one folder."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

from .environment import CACHE, PYTHON, ROOT

PACK_PARTS = ("__init__.py", "nodes", "sba_core", "web", "workflows", "pyproject.toml")
WIDGET_KINDS = "INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"
Graph = dict[str, dict[str, Any]]


class RunFailed(Exception):
    """ComfyUI refused a prompt, or a node raised."""


@dataclass(frozen=True)
class Server:
    """A running ComfyUI, as its HTTP API shows it. `base` holds its files."""

    url: str
    base: Path

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def queue(self, graph: Graph) -> str:
        try:
            answer = self.request("/prompt", {"prompt": graph})
        except HTTPError as error:
            raise RunFailed(error.read().decode()) from None
        if answer["node_errors"]:
            raise RunFailed(json.dumps(answer["node_errors"]))
        return answer["prompt_id"]

    def wait(self, prompt_id: str) -> dict[str, Any]:
        """Each node's `ui` output."""
        while not (record := self.request(f"/history/{prompt_id}").get(prompt_id)):
            time.sleep(0.05)
        for kind, detail in record["status"]["messages"]:
            if kind in ("execution_error", "execution_interrupted"):
                raise RunFailed(detail.get("exception_message", "interrupted"))
        return record["outputs"]

    def run(self, graph: Graph) -> dict[str, Any]:
        return self.wait(self.queue(graph))

    def pictures(self, outputs: dict[str, Any]) -> list[Path]:
        images = [image for output in outputs.values() for image in output.get("images", [])]
        return [self.base / i["type"] / i["subfolder"] / i["filename"] for i in images]


def install_pack(base: Path) -> None:
    """Puts a fresh copy of the checkout into `base/custom_nodes`."""
    pack = base / "custom_nodes" / "comfyui-sba"
    shutil.rmtree(pack, ignore_errors=True)
    pack.mkdir(parents=True)
    for part in PACK_PARTS:
        copy = shutil.copytree if (ROOT / part).is_dir() else shutil.copy
        copy(ROOT / part, pack / part)


@contextmanager
def serving(
    comfyui: Path, base: Path, flags: Sequence[str] = (), launcher: Sequence[str] = ()
) -> Iterator[Server]:
    """A running server, which logs to `base/comfyui.log` and writes nothing into `comfyui`.

    `launcher` is Python's arguments before `main.py`, such as a module that runs it.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    packs = [pack.name for pack in (base / "custom_nodes").iterdir()]
    command = [
        str(PYTHON), *launcher, str(comfyui / "main.py"),
        "--listen", "127.0.0.1", "--port", str(port),
        "--base-directory", str(base), "--database-url", "sqlite:///:memory:",
        "--disable-api-nodes", "--disable-all-custom-nodes", "--whitelist-custom-nodes", *packs,
        *flags,
    ]  # fmt: skip
    own = {} if comfyui.is_relative_to(CACHE) else {"PYTHONDONTWRITEBYTECODE": "1"}
    server = Server(f"http://127.0.0.1:{port}", base)
    log = base / "comfyui.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=base, env=os.environ | own, stdout=output, stderr=output
        )
    try:
        while not _answers(server):
            if process.poll() is not None:
                raise RunFailed(
                    f"ComfyUI did not start:\n{log.read_text(errors='replace')[-3000:]}"
                )
            time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()


def _answers(server: Server) -> bool:
    try:
        server.request("/queue")
    except (URLError, ConnectionError):
        return False
    return True


def as_graph(workflow: dict[str, Any], server: Server) -> Graph:
    """A saved workflow in the API's form."""
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    known = server.request("/object_info")
    graph = {}
    for node in workflow["nodes"]:
        if node["type"] not in known and node["type"].endswith("Note"):
            continue
        inputs = _named_widgets(node.get("widgets_values") or [], known[node["type"]]["input"])
        for wire in node.get("inputs", []):
            if wire.get("link"):
                inputs[wire["name"]] = sources[wire["link"]]
        graph[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return graph


def _named_widgets(values: list[Any], declared: dict[str, Any]) -> dict[str, Any]:
    """A workflow stores widgets' values by place. Those added since it was saved are left out."""
    names = []
    for group in ("required", "optional"):
        for name, (kind, *more) in declared.get(group, {}).items():
            if isinstance(kind, list) or kind in WIDGET_KINDS:
                names.append(name)
                if more and more[0].get("control_after_generate"):
                    names.append(None)  # The page's own widget, which the server never sees.
    return {name: value for name, value in zip(names, values, strict=False) if name}
