"""Start-up, settings and totals."""

import contextlib
import importlib
import logging
import operator
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import aimdo
from aimdo_comfyui import _session
from aimdo_core.backend import discovery, vendor
from aimdo_core.base import background
from aimdo_core.base.errors import AimdoError, PageoutError, logger
from aimdo_core.base.sizes import format_size

MAX_HEADROOM = 1 << 60


def __getattr__(name: str) -> Any:
    if name == "devctxs":
        return [get_devctx(index) for index in [*_session.attached, *_session.waiting]]
    return _session.module_attribute(name)


def detect_vendor() -> str | None:
    return vendor.detect_vendor()[0]


def _choose(implementation: str | None) -> tuple[str, str]:
    if os.environ.get("AIMDO_BACKEND", "").strip():
        return discovery.choose()
    if implementation:
        return implementation, f"{implementation} was asked for"
    name, reason = discovery.vendor, discovery.vendor_reason
    if not name:
        logger.warning("aimdo: %s, so CUDA is assumed", reason)
    return name or "cuda", reason


def init(
    implementation: str | None = None,
    simple_vram_headroom: int | None = None,
    nvml_pressure: bool = False,
) -> bool:
    """NVML is read wherever it is the better source, whatever `nvml_pressure` says."""
    if implementation not in (None, "cuda", "rocm"):
        raise KeyError(f'implementation={implementation!r}: pass "cuda", "rocm" or None')
    if not _session.lib:
        try:
            _session.lib = _session.Lib(discovery.use(*_choose(implementation)))
        except AimdoError as error:
            logger.info("aimdo is not active: %s", error)
            return False
    if simple_vram_headroom is not None:
        set_simple_vram_headroom(simple_vram_headroom)
    return True


def _with_headroom(entry: Any) -> tuple[int | None, int]:
    pair = entry if isinstance(entry, tuple) else (entry, 0)
    if len(pair) != 2 or pair[1] < 0:
        raise ValueError(f"{entry!r} must be an index, or (index, a headroom of 0 bytes or more)")
    return None if pair[0] is None else operator.index(pair[0]), int(pair[1])


def init_devices(device_ids: Iterable[Any]) -> bool:
    wanted = [_with_headroom(entry) for entry in device_ids]
    if not _session.lib or not wanted:
        return False
    if _session.attached:
        logger.warning("aimdo: its devices are attached already; call deinit() to choose others")
        return False
    try:
        _session.attach(wanted)
    except (AimdoError, RuntimeError) as error:
        logger.warning("aimdo is not active: %s", error)
        _session.detach()
        return False
    cards = ", ".join(
        f"{device.traits().name.decode(errors='replace')} ({format_size(device.total_bytes)})"
        for device in _session.devices()
    )
    logger.info("aimdo %s is active in place of comfy-aimdo, on %s", aimdo.__version__, cards)
    while _session.after_attaching:
        _session.after_attaching.pop()()
    return True


def init_device(device_id: int, extra_vram_headroom: int = 0) -> bool:
    return init_devices([(device_id, extra_vram_headroom)])


def deinit() -> None:
    _session.detach()
    _session.lib = None


def get_devctx(device_id: int) -> int:
    return _session.device(device_id).handle


def set_simple_vram_headroom(headroom: int) -> None:
    if not 0 <= headroom <= MAX_HEADROOM:
        raise ValueError(f"a headroom of {headroom} is out of range: give 0 to 2**60 bytes")
    _session.plugin()
    _session.simple_headroom = int(headroom)
    _session.apply_headroom()
    for device in _session.devices():
        with contextlib.suppress(PageoutError):  # it has been logged, and the setting stands
            device.pageouts.run()


def get_simple_vram_headroom() -> int:
    _session.plugin()
    return _session.simple_headroom


def get_total_vram_usage() -> int:
    background.catch_up()
    infos = [device.info() for device in _session.devices()]
    return sum(info.held_bytes + info.seen_bytes for info in infos)


def analyze() -> None:
    for device in _session.devices():
        info = device.info()
        sizes = map(format_size, (info.held_bytes, info.seen_bytes, info.evicted_bytes))
        logger.debug(
            "aimdo: device %d has %s of ours and %s of torch's; %s evicted", device.ordinal, *sizes
        )
    for vbar in _session.open_vbars():
        logger.debug(
            "aimdo: VBAR %#x has %s resident, and its watermark at page %d of %d",
            vbar.base_addr,
            format_size(vbar.loaded_size()),
            vbar.get_watermark(),
            vbar.get_nr_pages(),
        )


def record(stream: Any, assert_graph_breaks: bool = False) -> Any:
    return importlib.import_module(f"{__package__}.malloc_graph").record(
        stream, assert_graph_breaks
    )


set_log_none = partial(logger.setLevel, logging.CRITICAL + 1)
set_log_critical = partial(logger.setLevel, logging.CRITICAL)
set_log_error = partial(logger.setLevel, logging.ERROR)
set_log_warning = partial(logger.setLevel, logging.WARNING)
set_log_info = partial(logger.setLevel, logging.INFO)
set_log_debug = set_log_verbose = set_log_vverbose = partial(logger.setLevel, logging.DEBUG)
