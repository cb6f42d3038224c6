"""Serves aimdo's report from ComfyUI's server."""

import asyncio
import importlib
from collections.abc import Callable
from typing import Any

from aimdo_core.base.errors import warn_once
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


def install() -> None:
    try:
        _comfy.wrap(_comfy.ADD_ROUTES, _add_routes)
    except (ImportError, AttributeError):
        warn_once(f"this ComfyUI's server is not one that aimdo knows, so it has no {PATH} page")
