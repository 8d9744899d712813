"""Serve the viewer on loopback, to whoever has its token."""

import logging
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any

import flask
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server

from reward_lens.errors import InputError, VerificationError
from reward_lens.measure import Analysis
from reward_lens.record import Record
from reward_lens.report.page import environment
from reward_lens.view import worker
from reward_lens.view.pages import PAGES, Viewer, show
from reward_lens.view.source import Source
from reward_lens.view.worker import Place

HOST = "127.0.0.1"
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; form-action 'self'"
HEADERS = {
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def plainly(place: Place) -> Analysis:
    return Analysis(Record(*place))


@contextmanager
def serving(
    records: Sequence[Record], port: int, opener: Callable[[Place], Analysis] = plainly
) -> Iterator[tuple[BaseWSGIServer, str]]:
    """A server that is ready to serve, and its address. `opener` must be picklable."""
    try:
        listener = socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on port {port}: {error}. Try --port 0.") from None
    logging.getLogger("werkzeug").setLevel(logging.ERROR)  # each line would hold the token
    token, port = secrets.token_urlsafe(24), listener.getsockname()[1]
    pool = ProcessPoolExecutor(1, get_context("spawn"), worker.begin, (opener,))
    try:
        app = application(records, pool, token)
        with make_server(HOST, port, app, threaded=True, fd=listener.fileno()) as server:
            yield server, f"http://{HOST}:{port}/?token={token}"
    finally:
        listener.close()
        pool.kill_workers()


def application(records: Sequence[Record], executor: Executor, token: str) -> flask.Flask:
    """The token is in every link and in no cookie, which other local ports would be sent."""
    app = flask.Flask(__name__, static_folder=None)
    sources = [Source(record, executor) for record in records]
    sources[0].findings()
    app.extensions["viewer"] = Viewer(sources, executor, environment("reward_lens.view"))
    app.register_blueprint(PAGES)

    @app.before_request
    def require_token() -> flask.Response | None:
        is_given = secrets.compare_digest(
            flask.request.args.get("token", "").encode(), token.encode()
        )
        return None if is_given else flask.Response(status=403)

    @app.url_defaults
    def add_token(_: str, values: dict[str, Any]) -> None:
        values["token"] = token

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        if response.status_code != 403:
            response.headers["Content-Security-Policy"] = f"{POLICY}; script-src 'nonce-{token}'"
        return response

    @app.errorhandler(BrokenExecutor)
    def explain_death(_: Exception) -> tuple[str, int]:
        told = "The process that computes findings died, as for lack of memory. Restart the viewer."
        return show("error.html", message=told), 503

    @app.errorhandler(InputError)
    @app.errorhandler(VerificationError)
    @app.errorhandler(HTTPException)
    def explain(error: Exception) -> tuple[str, int]:
        status = 400 if isinstance(error, InputError) else getattr(error, "code", 409)
        return show("error.html", message=str(error)), status

    return app
