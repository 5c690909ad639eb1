"""Serve the page on loopback, under a secret path, to no other site."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing
from importlib.resources import files
from threading import Lock

from flask import Flask, Response, abort, request
from pydantic import ValidationError
from pydantic_core import to_json
from werkzeug.exceptions import RequestEntityTooLarge
from werkzeug.serving import BaseWSGIServer, make_server

from mi_emotions.errors import CheckError, InputError
from mi_emotions.explore.actions import NAMES, Actions
from mi_emotions.explore.view import TabState
from mi_emotions.models.frozen_weights import WeightCache, frozen_weights
from mi_emotions.models.hardware import is_out_of_memory

MAX_BYTES = 8_000_000
PAGE = {"": ("page.html", "text/html"), "page.js": ("page.js", "text/javascript"), "page.css": ("page.css", "text/css")}
"""The file and the MIME type that are served at each URL below the secret path."""
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _json_line(event: object) -> bytes:
    return to_json(event, inf_nan_mode="null") + b"\n"


def _first_problem(error: ValidationError) -> str:
    """Return a sentence on the first invalid field of a request."""
    problem = error.errors()[0]
    field = " ".join(map(str, problem["loc"])).replace("_", " ")
    if not field:
        field = "The request"
    return f"{field}: {problem['msg']}."


def application(actions: Actions, secret: str) -> Flask:
    """Return the app that serves the page and its actions, all under the path `/secret/`.

    The secret keeps out the other users of a shared machine. An action's answer is one JSON event a line.
    """
    app = Flask(__name__, static_folder=None)
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=MAX_BYTES)
    model_in_use = Lock()
    weights = WeightCache()
    page_folder = files("mi_emotions.explore") / "page"
    page_files = {url: ((page_folder / name).read_bytes(), mimetype) for url, (name, mimetype) in PAGE.items()}

    def show(url: str = "") -> Response:
        if url not in page_files:
            abort(404)
        content, mimetype = page_files[url]
        return Response(content, mimetype=mimetype)

    def answer(name: str, body: bytes) -> Iterator[bytes]:
        """Yield a line for each event of an action, and one for an error that the user can act on.

        Tabs take turns with the model, an event at a time. A write to a closed tab ends this generator.
        """
        try:
            action = getattr(actions, name)
            view = TabState.model_validate_json(body)
            with closing(action(view)) as events:
                while True:
                    with model_in_use, frozen_weights(weights):
                        event = next(events, None)
                    if event is None:
                        return
                    yield _json_line(event)
        except ValidationError as error:
            yield _json_line({"error": _first_problem(error)})
        except (InputError, CheckError, OSError, ValueError) as error:
            yield _json_line({"error": str(error)})
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            yield _json_line({"error": "Out of memory. Try a shorter conversation."})

    def act(name: str) -> Response:
        is_same_origin = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
        if not is_same_origin or not request.is_json:
            abort(403)
        if name not in NAMES:
            abort(404)
        return Response(answer(name, request.get_data()), mimetype="application/x-ndjson")

    def refuse_too_large(_: RequestEntityTooLarge) -> bytes:
        return _json_line({"error": f"That is over the page's limit of {MAX_BYTES // 10**6} MB."})

    def protect(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    app.add_url_rule(f"/{secret}/", view_func=show)
    app.add_url_rule(f"/{secret}/<url>", view_func=show)
    app.add_url_rule(f"/{secret}/<name>", view_func=act, methods=["POST"])
    app.register_error_handler(RequestEntityTooLarge, refuse_too_large)
    app.after_request(protect)
    return app


def listen(actions: Actions, port: int) -> tuple[BaseWSGIServer, str]:
    """Return the server, which has yet to be run, and the page's address. Port 0 is any free one."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    secret = secrets.token_urlsafe(12)
    server = make_server("127.0.0.1", port, application(actions, secret), threaded=True)
    return server, f"http://127.0.0.1:{server.server_port}/{secret}/"
