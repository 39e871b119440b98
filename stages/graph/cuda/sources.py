"""The text of the CUDA kernels."""

import re
from pathlib import Path

THREADS = 128  # in a thread block, as in common.cuh


def source() -> str:
    """Join the files, so that CuPy's cache, which goes by the text, sees an edit to any of them."""
    folder = Path(__file__).parent
    files = [folder / "common.cuh", *sorted(folder.glob("*.cu"))]
    return "".join(f'#line 1 "{file.name}"\n{file.read_text()}' for file in files)


def kernel_names() -> list[str]:
    return re.findall(r"^KERNEL (\w+)", source(), re.MULTILINE)
