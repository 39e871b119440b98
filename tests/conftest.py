import pytest
from graphs import awkward_graph
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def small(tmp_path):
    return awkward_graph(tmp_path)


@pytest.fixture
def make_tasks(tmp_path):
    from outcrop.pipeline.memory.budget import Budget
    from outcrop.pipeline.progress import Progress
    from outcrop.pipeline.resources import Resources
    from outcrop.pipeline.tasks import Tasks

    return lambda buffers, threads=2: Tasks(Budget(Resources(buffers=buffers), 0), threads, tmp_path, Progress("test"))
