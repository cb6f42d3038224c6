"""The findings, for people."""

from aimdo_core.base.sizes import format_size

from .findings import DeviceFinding, KernelsFinding, Report


def _row(label: str, value: str) -> str:
    return f"{label:<13}{value}"


def software(report: Report) -> str:
    rows = [_row(name, version or "not installed") for name, version in report.versions.items()]
    rows += [_row("variable", f"{name}={value}") for name, value in report.environment.items()]
    rows.append(_row("vendor", f"{report.vendor or 'none'}: {report.vendor_reason}"))
    plugins = [f"{p.name} {p.version}, {p.status}: {p.reason}" for p in report.plugins]
    rows += [_row("plugin", plugin) for plugin in plugins or ["none is installed"]]
    return "\n".join(rows)


def _device(device: DeviceFinding) -> list[str]:
    traits = [device.architecture, device.generation]
    traits.append("integrated" if device.integrated else "discrete")
    sources, headroom = " and ".join(device.budget_sources), format_size(device.headroom_bytes)
    rows = [
        "",
        _row(f"device {device.index}", f"{device.name} ({', '.join(filter(None, traits))})"),
        _row(
            "  memory",
            f"{format_size(device.free_bytes)} free of {format_size(device.total_bytes)}",
        ),
        _row("  budget", f"from {sources}, with {headroom} of headroom"),
    ]
    if device.settle_ms:
        rows.append(_row("  mappings", f"rest for {device.settle_ms:g} ms before use"))
    for check in device.checks:
        rows.append(_row(f"  {check.name}", f"{'ok' if check.ok else 'FAILED'}: {check.detail}"))
    if device.bus_bytes_per_second:
        rows.append(
            _row("  bus", f"weights stream at {device.bus_bytes_per_second / 1e9:.1f} GB/s")
        )
    return rows


def _kernels(kernels: KernelsFinding) -> list[str]:
    if kernels.reason:
        return ["", _row("kernels", f"none are offered: {kernels.reason}")]
    rows = ["", _row("kernels", f"{len(kernels.offered)} are offered")]
    words = {True: "ok", False: "FAILED", None: "not checked"}
    return rows + [
        _row(f"  device {check.device}", f"{check.name}: {words[check.ok]}: {check.detail}")
        for check in kernels.checks
    ]


def devices_and_verdict(report: Report) -> str:
    rows = [_row("runtime", f"{report.runtime}, {report.runtime_path}")] if report.runtime else []
    rows += [row for device in report.devices for row in _device(device)]
    rows += _kernels(report.kernels) if report.kernels else []
    rows += ["", *(f"Warning: {warning}" for warning in report.warnings)]
    rows += [f"Problem: {problem}" for problem in report.problems] or ["aimdo works here."]
    return "\n".join(rows)
