"""All that the commands write to standard output and standard error."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from onnxcshap.display.labels import printable

SLOW_SECONDS = 10.0


def show(lines: Iterable[str], stream: TextIO) -> None:
    """Write lines, escaping control characters and whatever the stream cannot encode."""
    text = "".join(f"{printable(line)}\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        # Python flushes again on exit, and would report the closed pipe a second time.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise OSError(error.errno, f"cannot print: {error.strerror}") from error


@contextmanager
def progress_bar(
    quiet: bool, work: str = "explaining", unit: str = "pairs"
) -> Iterator[Callable[[int, int], None]]:
    """Yield `progress(done, total)`. A log gets the bar only when the work is slow, and rarely."""
    from tqdm import tqdm

    pause = 0.1 if sys.stderr.isatty() else SLOW_SECONDS
    with tqdm(
        desc=work, unit=f" {unit}", delay=pause, mininterval=pause, leave=False, disable=quiet
    ) as bar:

        def progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield progress
