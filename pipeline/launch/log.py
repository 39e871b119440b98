"""One log for all ranks."""

import sys
from collections import Counter, defaultdict
from contextlib import ExitStack

from outcrop.pipeline.base.progress import Advance, Progress
from outcrop.pipeline.launch.messages import Output, Shown

MOST_LINES = 10_000  # that are remembered


class Log(ExitStack):
    """It shows the leader's progress and what any rank prints. A line that all ranks print is shown once."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress, self._tracks = progress, dict[int, tuple[ExitStack, Advance]]()
        self._printed: dict[int, Counter[int]] = defaultdict(Counter)  # how often each rank has printed a line
        self.callback(self._end_tracks)

    def _end_tracks(self) -> None:
        for stack, _ in self._tracks.values():
            stack.close()

    def print(self, rank: int, output: Output) -> None:
        if len(self._printed) > MOST_LINES:
            self._printed.clear()
        counts = self._printed[hash(output)]
        if counts[rank] == max(counts.values(), default=0):
            print(output.text, end="", file=getattr(sys, output.stream), flush=True)
        counts[rank] += 1

    def show(self, shown: Shown) -> None:
        match shown:
            case "say", (text,):
                self._progress.say(text)
            case "track", (name, label, total, done):
                self._tracks[name] = (
                    (stack := ExitStack()),
                    stack.enter_context(self._progress.track(label, total, done)),
                )
            case "advance", (name, remark):
                self._tracks[name][1](remark)
            case "end", (name,):
                self._tracks.pop(name)[0].close()
