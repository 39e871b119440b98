"""Log a run's curves for TensorBoard."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch.utils.tensorboard import SummaryWriter

from outcrop.pipeline.stage import InputError, Result

FINISHED = ".finished"


def _folder(parent: Path, title: str, key: str) -> Path:
    return parent.absolute() / f"{quote(title, safe=' =,+')[:200]}-{key[-6:]}"


class Board:
    def __init__(self, writer: SummaryWriter, metric: str) -> None:
        self._writer, self._metric, self._epochs, self._evaluations = writer, metric, 0, 0

    def catch_up(
        self, losses: Sequence[float], seconds: Callable[[int], float], history: Sequence[Mapping[str, Any]]
    ) -> None:
        """Log those that are new."""
        for epoch in range(self._epochs, len(losses)):
            self._writer.add_scalar("train/loss", losses[epoch], epoch + 1)
            self._writer.add_scalar("train/epoch_seconds", seconds(epoch), epoch + 1)
        for each in history[self._evaluations :]:
            self._writer.add_scalar(f"val/{self._metric}", each["score"], each["epoch"])
        self._epochs, self._evaluations = len(losses), len(history)

    def finish(self, metrics: Mapping[str, Any]) -> None:
        self.catch_up(metrics["loss"], metrics["epoch_seconds"].__getitem__, metrics["history"])
        if metrics["test"] is not None:
            self._writer.add_scalar(f"test/{self._metric}", metrics["test"], self._epochs)


@contextmanager
def open_board(parent: Path, title: str, key: str, metric: str) -> Iterator[Board]:
    """A resumed run logs all of its epochs again, and TensorBoard then drops what earlier files say of them."""
    try:
        (folder := _folder(parent, title, key)).mkdir(parents=True, exist_ok=True)
        writer = SummaryWriter(str(folder), purge_step=0, flush_secs=5)
    except OSError as error:
        raise InputError(f"cannot log to {parent}: {error.strerror}. Change `tensorboard`.") from error
    with closing(writer):
        yield Board(writer, metric)
    (folder / FINISHED).touch()


def log_finished(parent: Path, title: str, result: Result) -> None:
    if not any(parent.glob(f"*-{result.key[-6:]}/{FINISHED}")):
        with open_board(parent, title, result.key, result.metrics["metric"]) as board:
            board.finish(result.metrics)
