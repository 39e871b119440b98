"""An algorithm's functions give the same numbers as CUDA C, built here for the host, as they do on the CPU."""

import ctypes
import math
from itertools import product

import numba
import numpy as np
import pytest
from linked_on_host import library_of
from user_functions import CLOSE, EXACT

from outcrop.pipeline import InputError, OutcropError
from outcrop.stages.runtime.sampler import functions
from outcrop.stages.runtime.sampler.algorithms import BUILT_IN, Keys, View
from outcrop.stages.runtime.sampler.cuda import kernel_builder, nvrtc
from outcrop.stages.runtime.sampler.cuda.translator import translated
from outcrop.stages.sample import Action, Algorithm

AWKWARD = [0.0, -0.0, 1, -1, 0.5, 2.5, -3.5, 7, -13, 12, 0.3, 1e-310, 1e19, -1e300, math.inf, -math.inf, math.nan]
FUNCTIONS = EXACT | CLOSE


@pytest.fixture(scope="module")
def views():
    """`p` and `q` take every pair of awkward numbers, and the other fields usual ones."""
    rng, keys = np.random.default_rng(0), np.array(list(product(AWKWARD, AWKWARD)))
    counts, shares = rng.integers([10, 400, 400, 2, 2], size=(len(keys), 5)), rng.random((len(keys), 3))
    return np.c_[counts[:, :3], 4 * shares[:, 0], counts[:, 3:], shares[:, 1], keys, shares[:, 2]].tolist()


@numba.njit
def on_the_cpu(address, view):
    return functions.call_for_number(address, Keys(view.p, view.q, view.probability), view[:7])


@numba.njit
def with_few_fields(address):
    return functions.call_for_number(address, Keys(0.5, 2.0, 0.25), (3, np.float32(1.5), True))


@pytest.mark.parametrize(("field", "expected"), list(enumerate([3, 1.5, 1, 0, 0, 0, 0, 0.5, 2, 0.25])))
def test_fields_that_a_kernel_leaves_out_are_zero(field, expected):
    addresses, _alive = functions.compiled(Algorithm("walk", edge_bias=lambda x: x[field]), "it")
    assert with_few_fields(addresses.edge_bias) == expected


def renamed(function, name):
    return translated(function, "edge_bias").replace("edge_bias", name)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_translated_functions_give_the_numbers_of_the_cpu(views):
    library = library_of("".join(renamed(each, f"f{number}") for number, each in enumerate(FUNCTIONS.values())))
    for number, (name, function) in enumerate(FUNCTIONS.items()):
        addresses, _alive = functions.compiled(Algorithm("walk", edge_bias=function), name)
        call = ctypes.CFUNCTYPE(*[ctypes.c_double] * 11)((f"f{number}", library))
        found, expected = np.array([[call(*view), on_the_cpu(addresses.edge_bias, View(*view))] for view in views]).T
        np.testing.assert_allclose(found, expected, rtol=1e-13 * (name in CLOSE), err_msg=name)
        assert name in CLOSE or (np.signbit(found) == np.signbit(expected))[expected == 0].all(), name
        assert len(set(expected[expected == expected])) > 1, f"{name} shows nothing"


def test_an_action_is_an_integer():
    text = translated(lambda x: Action.RESTART if x.luck < x.probability else Action.STAY, "update")
    call = ctypes.CFUNCTYPE(ctypes.c_longlong, *[ctypes.c_double] * 10)(("update", library_of(text)))
    assert [call(*[0] * 6, luck, 1, 1, 0.5) for luck in (0.2, 0.7)] == [Action.RESTART, Action.STAY]


LARGE = np.zeros(1 << 18)  # numba refers to this one by its address on the host


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: np.random.random(), "a call of `numba_get_np_random_state`"),
        (lambda x: np.ones(int(x.step))[0], "a call of `NRT_"),
        (lambda x: LARGE[int(x.step)], "the address of `numba.dynamic.globals"),
    ],
    ids=["random", "allocation", "host memory"],
)
def test_what_only_the_cpu_can_do_is_named(function, cause):
    with pytest.raises(OutcropError, match=f"cannot translate the `edge_bias` of it .*{cause}.*`device: cpu`"):
        kernel_builder.linked(Algorithm("walk", edge_bias=function), "it", (9, 0))


def importing(x):
    import os

    return os.getpid()


@pytest.mark.parametrize(
    "function",
    [2.0, math.sqrt, lambda x, y: 1.0, lambda x: "text", lambda x: x.degree.log(), importing],
    ids=range(6),
)
def test_a_users_mistake_is_an_input_error(function):
    with pytest.raises(InputError, match=r"`edge_bias` of it.*Give a function of one argument"):
        functions.compiled(Algorithm("walk", edge_bias=function), "it")


@pytest.mark.parametrize("build", [functions.compiled, kernel_builder.whole_source], ids=["cpu", "gpu"])
@pytest.mark.parametrize("error", [AttributeError, TypeError, numba.core.errors.LoweringError])
def test_a_librarys_failure_is_not_the_users(monkeypatch, build, error):
    def broken(*_, **__):
        raise error("module 'numpy' has no attribute 'row_stack'")

    monkeypatch.setattr(numba, "cfunc", broken)
    with pytest.raises(OutcropError, match=r"a library failed .*row_stack.*numba \d") as failure:
        build(Algorithm("walk", edge_bias=lambda x: x.degree), "it")
    assert not isinstance(failure.value, InputError)


def test_a_failure_of_nvrtc_is_not_the_users(monkeypatch):
    monkeypatch.setattr(kernel_builder, "OPTIONS", ("--no-such-option",))
    with pytest.raises(OutcropError, match=f"NVRTC {nvrtc.version()} failed on Outcrop's .*no-such-option") as failure:
        kernel_builder.linked(BUILT_IN["jump"][0], "jump", (8, 6))
    assert not isinstance(failure.value, InputError)
