"""Connecting to Ray, or starting it, so that it contacts nothing that the user did not name."""

from __future__ import annotations

import importlib
import ipaddress
import logging
import os
import socket
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from onnxcshap.errors import ClusterError, InputError

LOCAL = "local"
_SECONDS_TO_CONNECT = 10
_OBJECT_STORE_BYTES = 2**28  # only chunks' numbers pass through it


@contextmanager
def _setting(table: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: table[name]} if name in table else {}
    table[name] = value
    try:
        yield
    finally:
        table.pop(name, None)
        table.update(before)


@contextmanager
def _replaced(module: str, *names: str, value: Any) -> Iterator[None]:
    """One of Ray's internals. If a release has moved it, nothing starts."""
    try:
        owner: Any = importlib.import_module(module)
        for name in names[:-1]:
            owner = getattr(owner, name)
        before = getattr(owner, names[-1])
    except (ImportError, AttributeError):
        raise ClusterError(
            "this release of Ray cannot be kept to loopback; start a cluster and give its address"
        ) from None
    setattr(owner, names[-1], value)
    try:
        yield
    finally:
        setattr(owner, names[-1], before)


@contextmanager
def on_loopback() -> Iterator[None]:
    """Ray's processes that start in here listen on loopback, and look for no other address."""
    with (
        # Its mode for laptops. Otherwise it swaps 127.0.0.1 for the address of a route out.
        _setting(os.environ, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0"),
        _setting(os.environ, "RAY_USAGE_STATS_ENABLED", "0"),
        _replaced("ray._private.ray_constants", "ENABLE_RAY_CLUSTER", value=False),
        # With the dashboard and reporting both off, this server still asks for cloud metadata.
        _replaced("ray._private.node", "Node", "start_api_server", value=lambda *_, **__: None),
    ):
        yield


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port[:6]) < 2**16:
        raise InputError(f"Ray's address must be local, or its head's HOST:PORT, not {address!r}")
    return host.strip("[]"), int(port)


def _is_loopback(address: str) -> bool:
    """Also checks that something answers there, since Ray would go on trying for minutes."""
    try:
        with socket.create_connection(host_and_port(address), _SECONDS_TO_CONNECT) as connection:
            return ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ClusterError(f"no Ray cluster answers at {address}: {reason}") from None


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the module `ray`. A connection that the caller has made is used, and left open."""
    import ray
    import ray.data

    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("ray", "ray.data")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if not ray.is_initialized():
            stack.enter_context(_setting(os.environ, "RAY_USAGE_STATS_ENABLED", "0"))
            if address == LOCAL or _is_loopback(address):
                stack.enter_context(on_loopback())
            stack.callback(ray.shutdown)
            own: dict[str, Any] = {"object_store_memory": _OBJECT_STORE_BYTES}
            try:
                ray.init(
                    address,
                    include_dashboard=False,
                    log_to_driver=False,
                    logging_level=logging.CRITICAL,
                    **(own if address == LOCAL else {}),
                )
            except Exception as error:  # Ray raises plain ones too
                raise ClusterError(f"cannot use Ray at {address}: {error}") from error
        yield ray
