"""Reporting each epoch."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Report = Callable[[int, float, float | None], object]


@contextlib.contextmanager
def reporter(progress: bool | Report | None, epochs: int) -> Iterator[Report]:
    """The caller's function, a bar on stderr, or nothing. None means a bar on a terminal."""
    if callable(progress):
        yield progress
        return
    if not (sys.stderr is not None and sys.stderr.isatty() if progress is None else progress):
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("training", total=epochs)

        def report(epoch: int, train_loss: float, valid_loss: float | None) -> None:
            loss = train_loss if valid_loss is None else valid_loss
            bar.update(task, completed=epoch + 1, description=f"epoch {epoch + 1}, loss {loss:.4g}")

        yield report
