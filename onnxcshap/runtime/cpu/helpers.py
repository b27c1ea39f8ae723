"""The threads that help a caller with its work.

`ThreadPoolExecutor` will not do: it refuses all work once the main thread has ended, though the
program's other threads run on.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue

_Order = tuple[Callable[[], None], Future[None]]


def _carry_out(work: Callable[[], None], future: Future[None]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)


def _serve(orders: SimpleQueue[_Order]) -> None:
    while True:
        _carry_out(*orders.get())  # in a call, so that an idle thread holds no arrays


@cache
def _orders(helpers: int, process: int) -> SimpleQueue[_Order]:
    """Threads do not survive a fork, so each process has its own."""
    orders = SimpleQueue[_Order]()
    for _ in range(helpers):
        threading.Thread(target=_serve, args=[orders], name="onnxcshap", daemon=True).start()
    return orders


def ask_helper(helpers: int, work: Callable[[], None]) -> Future[None]:
    """Hands the work to the first free one of so many threads."""
    future = Future[None]()
    _orders(helpers, os.getpid()).put((work, future))
    return future
