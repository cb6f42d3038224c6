"""Gathers the findings. Nothing that is wrong with the machine may stop it."""

import contextlib
import logging
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata

from aimdo_core import VERSION
from aimdo_core.backend import discovery
from aimdo_core.backend.plugin import Plugin, runtime_of
from aimdo_core.base.errors import AimdoError, logger
from aimdo_core.device.device import Device
from aimdo_core.device.registry import open_device

from .findings import DeviceFinding, PluginFinding, Report

RELEVANT_VARIABLES = re.compile(
    r"AIMDO_.*|PYTORCH_.*ALLOC_CONF|.*_VISIBLE_DEVICES|HSA_OVERRIDE_GFX_VERSION"
)


def _torch_version() -> str | None:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return None


def _examine_plugin(name: str, entry: metadata.EntryPoint) -> PluginFinding:
    version = entry.dist.version if entry.dist else None
    try:
        discovery.load(entry)
    except AimdoError as error:
        return PluginFinding(name, version, "rejected", str(error))
    wanted, reason = None, "no back end is chosen"
    with contextlib.suppress(AimdoError):
        wanted, reason = discovery.choose()
    return PluginFinding(name, version, "chosen" if name == wanted else "unused", reason)


def survey_software() -> Report:
    report = Report(
        versions={
            "aimdo": VERSION,
            "python": platform.python_version(),
            "torch": _torch_version(),
            "system": platform.platform(),
        },
        environment={
            k: v for k, v in sorted(os.environ.items()) if RELEVANT_VARIABLES.fullmatch(k)
        },
        vendor=discovery.vendor,
        vendor_reason=discovery.vendor_reason,
        plugins=[_examine_plugin(*item) for item in sorted(discovery.installed().items())],
    )
    try:
        discovery.backend()
    except AimdoError as error:
        report.problems.append(str(error))
    return report


def _words(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _describe(plugin: Plugin, device: Device) -> DeviceFinding:
    traits = device.traits()
    sources = [_words(traits.free_source)]
    if traits.system_budget:
        sources.append("the DXGI budget")
    if traits.integrated and "system RAM" not in sources:
        sources.append("system RAM")
    if device.limits.capacity < device.total_bytes:
        sources.append("vram_limit")
    return DeviceFinding(
        index=device.ordinal,
        name=_words(traits.name),
        total_bytes=device.total_bytes,
        free_bytes=device.free_bytes(),
        integrated=bool(traits.integrated),
        architecture=_words(traits.architecture) or None,
        generation=plugin._generation(_words(traits.architecture)),
        budget_sources=sources,
        headroom_bytes=device.limits.headroom,
        settle_ms=traits.settle_ns / 1e6,
    )


@contextlib.contextmanager
def _noting_failure(report: Report, place: str) -> Iterator[None]:
    try:
        yield
    except AimdoError as error:
        report.problems.append(
            place + str(error).removesuffix("; for a diagnosis, run: aimdo doctor")
        )
    except Exception as error:
        report.problems.append(
            f"{place}torch failed ({type(error).__name__}: {error}). Install the build of torch "
            "that suits this GPU and its driver: see pytorch.org/get-started"
        )


@contextlib.contextmanager
def _noting_warnings(report: Report) -> Iterator[None]:
    def take(record: logging.LogRecord) -> bool:
        report.warnings.append(record.getMessage().removeprefix("aimdo: "))
        return False

    logger.addFilter(take)
    try:
        yield
    finally:
        logger.removeFilter(take)


def examine_devices(report: Report) -> None:
    plugin = discovery.backend()
    with _noting_warnings(report), _noting_failure(report, ""):
        ordinals = runtime_of(plugin).ordinals()
        from .self_test import SelfTest

        for ordinal in ordinals:
            place = f"device {ordinal}: "
            with _noting_failure(report, place):
                device = open_device(plugin, ordinal)
                traits = device.traits()
                report.runtime = plugin._runtime_name(traits.runtime_version)
                report.runtime_path = _words(traits.runtime_path) or None
                report.devices.append(finding := _describe(plugin, device))
                for check in SelfTest(device, finding).run():
                    finding.checks.append(check)
                    if not check.ok:
                        report.problems.append(f"{place}{check.detail}. {check.remedy}")
