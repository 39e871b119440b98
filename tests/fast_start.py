"""Set the process up for many small runs. conftest.py imports this before any large library."""

import gc
import os
from contextlib import suppress

gc.disable()  # until the tests are collected: the libraries make many objects, and few of them die

# There are more threads than cores. With this, one that wakes does not interrupt the one that holds the GIL.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# PyG's large temporaries are mapped afresh each time, and huge pages spare most of the faults. torch reads the variable
# when it first allocates. Commands that tests start must not inherit it, since their resident memory is measured.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
import torch  # noqa: E402

torch.empty(1)
del os.environ["THP_MEM_ALLOC_ENABLE"]

# PyG compiles the same two templates for each class of layer, in a new environment each time.
import jinja2  # noqa: E402

_compile, _templates = jinja2.Environment.compile, {}


def _compile_once(environment, source, name=None, filename=None, *others, **named):
    if "torch_geometric" not in (filename or ""):
        return _compile(environment, source, name, filename, *others, **named)
    if source not in _templates:
        _templates[source] = _compile(environment, source, name, filename, *others, **named)
    return _templates[source]


jinja2.Environment.compile = _compile_once
