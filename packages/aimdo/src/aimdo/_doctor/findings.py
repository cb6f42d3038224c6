"""What the doctor finds. The field names are those of `--json`."""

from dataclasses import dataclass, field


@dataclass
class Check:
    name: str
    ok: bool
    detail: str
    remedy: str | None = None


@dataclass
class PluginFinding:
    name: str
    version: str | None
    status: str  # "chosen", "unused" or "rejected"
    reason: str


@dataclass
class DeviceFinding:
    index: int
    name: str
    total_bytes: int
    free_bytes: int
    integrated: bool
    architecture: str | None
    generation: str | None
    budget_sources: list[str]
    headroom_bytes: int
    settle_ms: float
    checks: list[Check] = field(default_factory=list)
    bus_bytes_per_second: float | None = None


@dataclass
class KernelCheck:
    device: int
    name: str
    ok: bool | None  # None if it ran, and its reference is not installed
    detail: str


@dataclass
class KernelsFinding:
    offered: list[str]
    reason: str | None  # why none is
    checks: list[KernelCheck] = field(default_factory=list)


@dataclass
class Report:
    versions: dict[str, str | None]
    environment: dict[str, str]
    vendor: str | None
    vendor_reason: str
    plugins: list[PluginFinding] = field(default_factory=list)
    runtime: str | None = None
    runtime_path: str | None = None
    devices: list[DeviceFinding] = field(default_factory=list)
    kernels: KernelsFinding | None = None
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
