"""What `outcrop doctor` says of the device that training would use."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

from outcrop.pipeline.base.sizes import MIB, format_bytes, ranges
from outcrop.pipeline.memory import system
from outcrop.pipeline.memory.budget import Budget
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.pool import Pool
from outcrop.pipeline.memory.transfers import Buffer, Transfer, wait_all
from outcrop.pipeline.stage import Finding, Resources, attempt
from outcrop.stages.kernels.device import Device
from outcrop.stages.kernels.reference.checks import CHECKS
from outcrop.stages.runtime.device_setup import open_device

MEASURED_BYTES, PIECE_BYTES = 256 * MIB, 16 * MIB


def diagnose(resources: Resources, folder: Path) -> Iterator[Finding]:
    choice, budget = choose_device(resources), Budget(resources, 0)
    yield Finding("device", f"{choice.gpu or 'cpu'} ({choice.reason})", str(choice.gpu or "cpu"))
    with Pool(budget) as pool:
        try:
            device, _ = open_device(pool, budget, resources, choice.gpu, folder)
        except Exception as error:
            yield Finding.of_error("opening the device", error)
            yield from (Finding(name, "NOT RUN, since the device did not open", False, False) for name in CHECKS)
            return
        yield Finding("libraries", f"{format_bytes(resident := system.resident())} of host memory", resident)
        yield from attempt("I/O path", _io_path, device)
        yield from attempt("disk speed", _speeds, device, "disk write", "disk read")
        if choice.gpu:
            yield from attempt("link speed", _link_speeds, device, pool)
        for name in CHECKS:
            yield from attempt(name, _check, device, name)


def _io_path(device: Device) -> Finding:
    return Finding("I/O path", path := device.transfers.describe(), path)


def _check(device: Device, name: str) -> Finding:
    try:
        for check in CHECKS[name]:
            check(device)
    except AssertionError as error:
        return Finding.of_check(name, False, str(error))
    return Finding.of_check(name, True)


def _link_speeds(device: Device, pool: Pool) -> Iterator[Finding]:
    device.transfers.use_host(pool, [], MEASURED_BYTES)
    return _speeds(device, "GPU to host", "host to GPU")


def _speeds(device: Device, out: str, back: str) -> Iterator[Finding]:
    """Time the second round of spills, since an epoch writes over those of the one before."""
    transfers, buffer = device.transfers, device.allocate(MEASURED_BYTES)
    pieces = [(transfers.take(high - low), buffer[low:high]) for low, high in ranges(0, len(buffer), PIECE_BYTES)]

    def speed(move: Callable[[int, Buffer], Transfer]) -> float:
        start = time.perf_counter()
        wait_all([move(*piece) for piece in pieces])
        return len(buffer) / (time.perf_counter() - start)

    speed(transfers.write)
    for name, move in ((out, transfers.write), (back, transfers.read)):
        rate = speed(move)
        yield Finding(name, f"{rate / 1e9:.2f} GB/s", rate)
