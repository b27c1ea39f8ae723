"""The options and the Markdown that the commands share."""

import argparse
from collections.abc import Iterable, Sequence


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints each row as soon as it is measured."""

    def print_row(row: Sequence[object]) -> None:
        print("|", " | ".join(map(str, row)), "|", flush=True)

    print_row(header)
    print_row(["---"] * len(header))
    for row in rows:
        print_row(row)
