"""What aimdo-kernels supports here, and whether each operation gives its reference's result."""

from importlib.util import find_spec

from .findings import KernelCheck, KernelsFinding, Report


def _examine_triton(report: Report) -> None:
    """Packing and the expert cache use it too."""
    from aimdo_core.torch_compat.triton_support import refusal, summary_of

    try:
        reason = refusal(*(device.architecture or "" for device in report.devices))
    except Exception as error:  # importing it loads its compilers
        reason = f"Triton cannot be imported ({summary_of(error)}): install the one for your torch"
    if reason:
        report.warnings.append(f"{reason}. Until then, aimdo runs without its kernels")


def examine(report: Report) -> None:
    if report.devices and find_spec("triton"):
        _examine_triton(report)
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
