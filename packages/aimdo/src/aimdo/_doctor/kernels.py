"""What aimdo-kernels supports here, and whether each operation gives its reference's result."""

from importlib.util import find_spec

from .findings import KernelCheck, KernelsFinding, Report


def examine(report: Report) -> None:
    if not (find_spec("aimdo_kernels") and find_spec("torch")):
        return
    from aimdo_kernels._runtime.targets import devices
    from aimdo_kernels._support import support

    report.kernels = finding = KernelsFinding(list(support().operations), support().reason)
    if finding.reason:
        return
    from aimdo_kernels._check.checking import check_all

    for index, device in enumerate(devices()):
        finding.checks += (
            KernelCheck(index, *each) for each in check_all(support().operations, device)
        )
    report.problems += (
        f"device {check.device}: the kernel {check.name} fails ({check.detail}). Do without "
        "aimdo's kernels on this GPU, or try another Triton. Offloading does not use them"
        for check in finding.checks
        if check.ok is False
    )
