"""Workers that run as actors on a Ray cluster."""

import logging
import os
import socket
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from greenroom.core.errors import GreenroomError
from greenroom.distributed.worker import NodeLostError, Worker, WorkerServer, unwrap_reply


class RayCluster:
    """A connection to the cluster at `address`. An existing connection is reused, and `close` leaves it open."""

    def __init__(self, address: str) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        try:
            import ray
        except ImportError:
            raise GreenroomError('--ray needs Ray. Install it with: pip install ".[ray]"') from None
        self._owns_connection = not ray.is_initialized()
        if not self._owns_connection:
            return
        try:
            if address != "auto":  # Fail early: Ray would retry an unreachable address for minutes.
                url = urlsplit(address if "://" in address else f"//{address}")
                socket.create_connection((url.hostname or "", url.port or 0), timeout=5).close()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError) as error:
            raise GreenroomError(
                f"There is no Ray cluster at {address} ({str(error).rstrip('.')}). Start one with `ray start --head "
                "--disable-usage-stats`, and pass its HOST:PORT. Without --ray, the work runs on this machine."
            ) from None
        except RuntimeError as error:
            raise GreenroomError(
                f"Cannot connect to the cluster at {address}. Every node needs the same versions of Python and Ray."
                f"\n{error}"
            ) from None

    @property
    def core_count(self) -> int:
        """The number of CPU cores on all nodes."""
        import ray

        return max(int(ray.cluster_resources().get("CPU", 0)), 1)

    def create_worker(self, serialized_factory: bytes) -> Worker:
        return _RayWorker(serialized_factory)

    def close(self) -> None:
        import ray

        if self._owns_connection:
            ray.shutdown()


class _RayWorker(Worker):
    def __init__(self, serialized_factory: bytes) -> None:
        import ray

        # Reserve only a fraction of a core, so that the workers of a lost node can always be scheduled on the others.
        actor_class = ray.remote(num_cpus=0.01, scheduling_strategy="SPREAD")(WorkerServer)
        self._actor: Any = actor_class.remote(serialized_factory)

    def send(self, method_name: str, *arguments: object) -> None:
        self._pending_reply = self._actor.call.remote(method_name, arguments)

    def receive(self) -> object:
        import ray

        try:
            return unwrap_reply(ray.get(self._pending_reply))
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise GreenroomError(f"A worker on the cluster failed ({cause}). Check that node's packages.") from None
            raise NodeLostError(f"A worker on the cluster was lost ({type(error).__name__}).") from None

    def kill(self) -> None:
        import ray

        ray.kill(self._actor)

    def close(self) -> None:
        import ray

        with suppress(ray.exceptions.RayError):
            ray.get(self._actor.close.remote(), timeout=10)
        self.kill()
