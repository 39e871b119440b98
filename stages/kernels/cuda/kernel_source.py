"""The text of the CUDA kernels."""

import re
from pathlib import Path

THREADS = 128  # in a thread block, as in common.cuh
HERE = Path(__file__).parent


def source(folder: Path = HERE) -> str:
    """Join a folder's files, so that CuPy's cache, which goes by the text, sees an edit to any of them."""
    files = dict.fromkeys([HERE / "common.cuh", *sorted(folder.glob("*.cuh")), *sorted(folder.glob("*.cu"))])
    return "".join(f'#line 1 "{file.name}"\n{file.read_text()}' for file in files)


def kernel_names(folder: Path = HERE) -> list[str]:
    return re.findall(r"^KERNEL (\w+)", source(folder), re.MULTILINE)
