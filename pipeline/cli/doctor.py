"""Ask each stage type what it finds on this machine. A failure is a finding like any other."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from outcrop.pipeline.base.errors import InputError
from outcrop.pipeline.base.parameters import local_path
from outcrop.pipeline.memory.devices import choose_device
from outcrop.pipeline.memory.resources import Resources
from outcrop.pipeline.stage.protocol import Finding, attempt
from outcrop.pipeline.stage.registry import own_types


def examine(device: str, scratch: Path) -> Iterator[Finding]:
    try:
        resources = Resources(device=device)
    except ValidationError as error:
        raise InputError(f"--device: {error.errors()[0]['ctx']['error']}.") from error
    if not local_path(scratch, "--scratch").is_dir():
        raise InputError(f"--scratch: {scratch} is not a folder. Name one on the disk to be measured.")
    choose_device(resources)  # a device that is not there is a wrong argument, and nothing can be checked on it
    with tempfile.TemporaryDirectory(prefix="outcrop-doctor-", dir=scratch) as folder:
        checks = []  # held back, so that they stand together after what is said of the machine
        for name, stage in own_types().items():
            for finding in attempt(f"stage {name}", stage.diagnose, resources, Path(folder)):
                if isinstance(finding.value, bool):
                    checks.append(finding)
                else:
                    yield finding
    yield from checks
