"""Ask each stage type what it finds on this machine."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from outcrop.pipeline.errors import InputError
from outcrop.pipeline.resources import Resources
from outcrop.pipeline.stage import Finding
from outcrop.pipeline.uses import own_types


def examine(device: str, scratch: Path) -> Iterator[Finding]:
    try:
        resources = Resources(device=device)
    except ValidationError as error:
        raise InputError(f"--device: {error.errors()[0]['ctx']['error']}.") from error
    if not scratch.is_dir():
        raise InputError(f"--scratch: {scratch} is not a folder. Name one on the disk to be measured.")
    with tempfile.TemporaryDirectory(prefix="outcrop-doctor-", dir=scratch) as folder:
        checks = []  # held back, so that they stand together after what is said of the machine
        for stage in own_types().values():
            for finding in stage.diagnose(resources, Path(folder)):
                if isinstance(finding.value, bool):
                    checks.append(finding)
                else:
                    yield finding
    yield from checks
