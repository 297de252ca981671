"""What the editor asks the server: a LoRA file's description, and the reports of cached nodes."""

from __future__ import annotations

import asyncio
from typing import Any

import folder_paths
from aiohttp import web

from lorasafe import native
from lorasafe.comfyui.internals import editor


def add_to(routes: web.RouteTableDef) -> None:
    routes.get("/lorasafe/lora")(_lora)
    routes.get("/lorasafe/reports/{prompt_id}")(_reports)


async def _reports(request: web.Request) -> web.Response:
    return web.json_response(editor.remembered(request.match_info["prompt_id"]))


async def _lora(request: web.Request) -> web.Response:
    answer, status = await asyncio.to_thread(_describe, request.query.get("name", ""))
    return web.json_response(answer, status=status)


def _describe(asked: str) -> tuple[dict[str, Any], int]:
    """The path comes from ComfyUI's list and never from the request, whose slashes may lean either way."""
    wanted = asked.replace("\\", "/")
    name = next((name for name in folder_paths.get_filename_list("loras") if name.replace("\\", "/") == wanted), None)
    path = name and folder_paths.get_full_path("loras", name)
    if not path:
        return {"problem": "It is not in models/loras. Put it there, or pick another file."}, 404
    if native.problem() or not path.lower().endswith((".safetensors", ".sft")):
        return {}, 200  # A pickle has no header, and is read only when the node runs.
    from lorasafe.lora import describe

    try:
        return describe(path)._asdict(), 200
    except (ValueError, OSError) as error:
        return {"problem": str(error).replace(path, asked)}, 200
