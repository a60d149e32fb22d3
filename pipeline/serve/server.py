"""Listens on a socket, and serves the app until a signal asks it to stop."""

import errno
import logging
import signal
import socket

import uvicorn
from uvicorn.server import HANDLED_SIGNALS

from pipeline import Embedder, InvalidInput
from pipeline.serve.app import create_app
from pipeline.serve.jobs import Jobs
from pipeline.serve.models import Models
from pipeline.serve.settings import Settings

_GRACE_SECONDS = 3  # at shutdown, for clients that have stopped reading or writing

logger = logging.getLogger(__name__)


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InvalidInput(f"Port {port} is in use. Choose another with --port.") from None
        raise InvalidInput(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from None
    # Connections inherit this. With Nagle's algorithm, a token can wait 40 ms for a delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(models: Models, settings: Settings, embedder: Embedder | None) -> None:
    jobs = Jobs(settings.max_queue)
    with listen(settings) as listener:
        config = uvicorn.Config(
            create_app(models, jobs, settings, embedder),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep an idle connection
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()
        server = _Server(config, jobs)
        # uvicorn raises the signal again once it has stopped, which would look like a crash.
        for number in HANDLED_SIGNALS:
            signal.signal(number, server.handle_exit)
        host, port = listener.getsockname()[:2]
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        logger.info(
            f"Serving {models.starting.name} on {models.device}, with a context of "
            f"{models.starting.max_context:,} tokens, at http://{address}/v1"
        )
        server.run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, jobs: Jobs) -> None:
        super().__init__(config)
        self._jobs = jobs

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down.")
        self._jobs.stop()  # or uvicorn would wait for every reply to end
        await super().shutdown(sockets)
