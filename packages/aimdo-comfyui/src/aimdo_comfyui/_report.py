"""Serves aimdo's report from ComfyUI's server."""

import asyncio
import importlib
from collections.abc import Callable
from typing import Any

from aimdo_core.base.patching import Patch
from aimdo_core.diagnostics.report import render

from . import _comfy

PATH = "/aimdo"


async def _answer(request: object) -> Any:
    page = await asyncio.to_thread(render)
    body = page.encode(errors="backslashreplace")
    return importlib.import_module("aiohttp.web").Response(body=body, content_type="text/html")


def _add_routes(stock: Callable[..., Any], server: Any, *args: Any, **kwargs: Any) -> Any:
    server.routes.get(PATH)(_answer)
    return stock(server, *args, **kwargs)


PATCHES = (Patch(_comfy.ADD_ROUTES, _add_routes, f"ComfyUI has no {PATH} page: update aimdo"),)
