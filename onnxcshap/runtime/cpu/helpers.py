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
def _orders(helpers: int, process: int) -> SimpleQueue[_Order] | None:
    """Threads do not survive a fork, so each process has its own. None if none may start."""
    orders = SimpleQueue[_Order]()
    for started in range(helpers):
        try:
            threading.Thread(target=_serve, args=[orders], name="onnxcshap", daemon=True).start()
        except RuntimeError:  # at the system's limit, or after the main thread in Python 3.12.0-2
            return orders if started else None
    return orders


def ask_helper(helpers: int, work: Callable[[], None]) -> Future[None]:
    """Offers the work to so many threads. The caller does whatever none of them takes up."""
    future = Future[None]()
    if orders := _orders(helpers, os.getpid()):
        orders.put((work, future))
    return future
