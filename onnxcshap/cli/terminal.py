"""All that the commands write to standard output and standard error."""

import codecs
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from onnxcshap.display.labels import printable

SLOW_SECONDS = 10.0
# On Windows, a pipe or a file has a code page that lacks most of our signs.
_STAND_INS = {
    "×": "x", "·": "*", "…": "...", "–": "-", "−": "-", "→": "->", "←": "<-", "±": "+/-",
    "≥": ">=", "≤": "<=", "≈": "~", "√": "sqrt", "µ": "u", "μ": "u", "π": "pi", "Σ": "sum",
    "α": "alpha", "β": "beta", "γ": "gamma",
}  # fmt: skip


def _stand_in(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    signs = (_STAND_INS.get(sign, sign) for sign in error.object[error.start : error.end])
    return "".join(signs).encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error("onnxcshap", _stand_in)


def show(lines: Iterable[str], stream: TextIO) -> None:
    """Write lines, escaping control characters. What the stream cannot encode is put in ASCII."""
    text = "".join(f"{printable(line)}\n" for line in lines)
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "onnxcshap").decode(encoding))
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
