"""Starting, watching and ending the ranks of a stage."""

from graphs import run_stages

STAGE = """
import os
import numpy as np
from outcrop import Outcome, Stage


class Probe(Stage):
    ranked = True
    does: str = ""

    def run(self, context):
        ranks, metrics = context.ranks, {}
        exec(self.does, globals(), locals())
        context.say("worked")
        (context.folder / "by").write_text(str(ranks.rank))
        return Outcome(metrics=metrics | {"pids": ranks.gather(os.getpid())})
"""


def probe(folder, does="", **resources):
    (folder / "probing.py").write_text(STAGE)
    return run_stages(folder, {"it": {"use": "probing:Probe", "does": does}}, {"trainers": 3} | resources)["it"]


def test_forked(tmp_path, together):
    assert len(set(probe(tmp_path)["metrics"]["pids"])) == 3


def test_fresh(tmp_path):
    assert len(set(probe(tmp_path, trainers=2)["metrics"]["pids"])) == 2
