"""Joining a Ray cluster, or starting a private one that talks to nothing outside this machine."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from passwright.base.errors import InputError, first_line, missing_extra

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this, Ray listens on the address from which a public DNS server is reached, not on the loopback one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Ray is told of no GPUs, and would otherwise hide them from a stage's backend.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}

_lock = threading.Lock()
_users = 0
"""The runners that rely on a connection which we made."""


def ray_module() -> Any:
    try:
        import ray
    except ImportError:
        raise missing_extra("running on Ray", "ray") from None
    return ray


@contextlib.contextmanager
def kept_private() -> Iterator[dict[str, Any]]:
    """A block in which nodes start on the loopback address and look nothing up. Give each the options yielded.

    Ray's API server asks three clouds' metadata services where it is, even with the dashboard and the statistics off,
    so it is not started. Looking for TPUs can ask one too, so every accelerator is declared absent.
    """
    ray_module()
    from ray._private import accelerators, node, ray_constants

    absent = dict.fromkeys(set(accelerators.get_all_accelerator_resource_names()) - {"GPU"}, 0)
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda *_, **__: None),
    ):
        yield {"include_dashboard": False, "num_gpus": 0, "resources": absent}


@contextlib.contextmanager
def connection(address: str | None) -> Iterator[None]:
    """Connect to the cluster that the program is on, or at `address` or RAY_ADDRESS, or to a private one."""
    global _users
    ray = ray_module()
    with _lock:
        is_ours = _users > 0 or not ray.is_initialized()
        if not ray.is_initialized():
            _connect(ray, address or os.environ.get("RAY_ADDRESS"))
        _users += is_ours
    try:
        yield
    finally:
        with _lock:
            _users -= is_ours
            if is_ours and not _users:
                ray.shutdown()


def _connect(ray: Any, address: str | None) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address in (None, "", "local"):
        with kept_private() as options:
            ray.init("local", **options, **quiet)
        return
    try:
        with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
            ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"there is no Ray cluster at '{address}': {first_line(error)}") from error
