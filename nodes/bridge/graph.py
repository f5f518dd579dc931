"""Walks a graph in the API's form, where a linked input is `[node id, output number]`."""

from typing import Any

from ...sba_core.storage import digest

Graph = dict[str, dict[str, Any]]  # which the host calls a prompt
ENCODERS = {"CLIPTextEncode": ("text",), "CLIPTextEncodeSDXL": ("text_g", "text_l")}


class OnlyARunCanTell(Exception):
    """The graph alone does not give a value."""


def sources(graph: Graph, node_id: str) -> dict[str, str]:
    """The node behind each of this node's linked inputs."""
    found = {}
    for name, value in graph[node_id].get("inputs", {}).items():
        if isinstance(value, list) and len(value) == 2 and str(value[0]) in graph:
            found[name] = str(value[0])
    return found


def typed_text(graph: Graph, node_id: str | None) -> str | None:
    """What is typed in this node, if it is one of the host's text encoders."""
    node = graph.get(node_id or "", {})
    texts = [node["inputs"].get(name) for name in ENCODERS.get(node.get("class_type", ""), ())]
    return ", ".join(texts) if texts and all(isinstance(text, str) for text in texts) else None


def ancestors(graph: Graph, node_id: str) -> list[str]:
    """Every node that feeds this one, however far back."""
    found = [node_id]
    for current in found:  # which grows
        for source in sources(graph, current).values():
            if source not in found:
                found.append(source)
    return found[1:]


def users(graph: Graph, node_id: str) -> list[str]:
    """The nodes that take this one's first output, less those that the page marks as off."""
    found = []
    for user, node in graph.items():
        if [node_id, 0] in node["inputs"].values() and not node.get("off"):
            found.append(user)
    return found


def signatures(graph: Graph) -> dict[str, str]:
    """For each node, a digest of its kind, its inputs and all that feeds it, whatever their ids."""
    signed: dict[str, str] = {}

    def sign(node_id: str) -> str:
        if node_id not in signed:
            signed[node_id] = ""  # ends a cycle
            node = graph[node_id]
            inputs = dict(node.get("inputs", {}))
            for name, source in sources(graph, node_id).items():
                inputs[name] = [sign(source), inputs[name][1]]
            signed[node_id] = digest([node.get("class_type"), sorted(inputs.items())])
        return signed[node_id]

    for node_id in graph:
        sign(node_id)
    return signed
