"""A real ComfyUI server on a free loopback port, with a scratch base directory. For the demo and the tests."""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp

from lorasafe import entry_folder
from lorasafe.comfyui.internals import editor
from lorasafe.lab.comfyui import boot

Graph = dict[str, Any]
"""A workflow in API form."""

START_SECONDS = 300
SILENCE_SECONDS = 600
LAUNCHER = """
import os, runpy, sys
packages, root = sys.argv.pop(1), sys.argv.pop(1)
sys.path[:0] = [root] if packages in sys.path else [root, packages]
runpy.run_path(os.path.join(root, "main.py"), run_name="__main__")
"""
"""A zip's `lorasafe` is on no path, and Windows portable's Python ignores both PYTHONPATH and a script's folder."""


class PromptError(RuntimeError):
    """ComfyUI refused a graph, or a node raised. `node` is where the editor would show it."""

    def __init__(self, node: str | None, message: str) -> None:
        super().__init__(f"node {node}: {message}")
        self.node = node


@dataclass
class Run:
    """What one prompt gave, by node id."""

    prompt_id: str = ""
    files: dict[str, Path] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    base: Path
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def run(self, graph: Graph) -> Run:
        return asyncio.run(self._run(graph))

    async def _run(self, graph: Graph) -> Run:
        client = uuid.uuid4().hex
        async with aiohttp.ClientSession(self.url) as session, session.ws_connect(f"/ws?clientId={client}") as events:
            async with session.post("/prompt", json={"prompt": graph, "client_id": client}) as response:
                answer = await response.json()
            if not response.ok or answer["node_errors"]:
                raise PromptError(next(iter(answer["node_errors"]), None), json.dumps(answer))
            return await self._follow(events)

    async def _follow(self, events: aiohttp.ClientWebSocketResponse[Any]) -> Run:
        run, running, since = Run(), None, 0.0
        while True:
            message = await events.receive(SILENCE_SECONDS)
            if message.type is aiohttp.WSMsgType.BINARY:
                continue
            if message.type is not aiohttp.WSMsgType.TEXT:
                raise RuntimeError(f"ComfyUI stopped during a prompt:\n{self.log()[-2000:]}")
            event = message.json()
            data = event["data"]
            if event["type"] == "execution_error":
                raise PromptError(data["node_id"], data["exception_message"].strip())
            if event["type"] == editor.EVENT:
                run.texts[data["node"]] = "\n".join(filter(None, [run.texts.get(data["node"]), data["text"]]))
            if event["type"] == "executed":
                for saved in (data["output"] or {}).get("images", []) + (data["output"] or {}).get("latents", []):
                    run.files[data["node"]] = self.base / saved["type"] / saved["subfolder"] / saved["filename"]
            if event["type"] in ("executing", "execution_success"):
                if running is not None:
                    run.seconds[running] = time.perf_counter() - since
                running, since = data.get("node"), time.perf_counter()
            if event["type"] == "execution_success":
                run.prompt_id = data["prompt_id"]
                return run


def prepare(base: Path) -> None:
    """Fills `base` with our pack, and with the stand-ins for the demo's text encoder and VAE."""
    boot.make_base_directory(base)
    entry_folder.write(base / "custom_nodes")
    stub = "from lorasafe.lab.comfyui.stand_ins import NODE_CLASS_MAPPINGS\n"
    (base / "custom_nodes/lorasafe_stand_ins.py").write_text(stub, encoding="utf-8")
    demo = workflow("demo")
    (base / "models/text_encoders" / demo["clip"]["inputs"]["clip_name"]).touch()
    (base / "models/vae" / demo["vae"]["inputs"]["vae_name"]).touch()


def workflow(name: str) -> Graph:
    return json.loads((entry_folder.SOURCES / f"workflows/api/{name}.json").read_text(encoding="utf-8"))


def bypassed(graph: Graph, node: str) -> Graph:
    """A copy of `graph` whose MODEL and CLIP go around `node`."""
    sources = [graph[node]["inputs"].get(name) for name in ("model", "clip")]

    def rewired(value: Any) -> Any:
        return sources[value[1]] if isinstance(value, list) and value[0] == node else value

    return {
        key: other | {"inputs": {name: rewired(value) for name, value in other["inputs"].items()}}
        for key, other in graph.items()
        if key != node
    }


@contextlib.contextmanager
def serving(root: Path, base: Path, gpu: bool = False, front_end: Path | None = None) -> Iterator[Server]:
    """Runs the ComfyUI at `root`, which gets no file of ours: even its database goes into `base`."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(base, probe.getsockname()[1])
    command = [sys.executable, "-X", "utf8", "-c", LAUNCHER, str(Path(__file__).parents[2]), str(root)]
    command += [*boot.comfy_flags(base, gpu), "--disable-api-nodes", f"--database-url=sqlite:///{base / 'comfyui.db'}"]
    command += ["--listen", "127.0.0.1", "--port", str(server.port)]
    command += ["--front-end-root", str(front_end)] if front_end else []
    with (
        (base / "server.log").open("wb") as log,
        subprocess.Popen(command, cwd=base, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listens(server.port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(
                        f"ComfyUI did not start. Check that {sys.executable} has the packages in "
                        f"{root / 'requirements.txt'}. Its last words:\n{server.log()[-2000:]}"
                    )
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
