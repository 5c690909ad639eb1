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
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _line(event: object) -> bytes:
    return to_json(event, inf_nan_mode="null") + b"\n"


def application(actions: Actions, secret: str) -> Flask:
    """The secret keeps out the other users of a shared machine. An answer is one JSON event a line."""
    app, model_in_use, weights = Flask(__name__, static_folder=None), Lock(), WeightCache()
    app.config.update(TRUSTED_HOSTS=["127.0.0.1", "localhost"], MAX_CONTENT_LENGTH=MAX_BYTES)
    page = {
        url: ((files("mi_emotions.explore") / "page" / name).read_bytes(), kind) for url, (name, kind) in PAGE.items()
    }

    def show(url: str = "") -> Response:
        return Response(page[url][0], mimetype=page[url][1]) if url in page else abort(404)

    def events(name: str, body: bytes) -> Iterator[bytes]:
        """Tabs take turns with the model, an event at a time. A write to a closed tab ends this generator."""
        try:
            with closing(getattr(actions, name)(TabState.model_validate_json(body))) as steps:
                while True:
                    with model_in_use, frozen_weights(weights):
                        event = next(steps, None)
                    if event is None:
                        return
                    yield _line(event)
        except ValidationError as error:
            first = error.errors()[0]
            yield _line(
                {"error": f"{' '.join(map(str, first['loc'])).replace('_', ' ') or 'The request'}: {first['msg']}."}
            )
        except (InputError, CheckError, OSError, ValueError) as error:
            yield _line({"error": str(error)})
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            yield _line({"error": "Out of memory. Try a shorter conversation."})

    def act(name: str) -> Response:
        if request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin" or not request.is_json:
            abort(403)
        return (
            Response(events(name, request.get_data()), mimetype="application/x-ndjson") if name in NAMES else abort(404)
        )

    def protect(response: Response) -> Response:
        response.headers.update(HEADERS)
        return response

    app.add_url_rule(f"/{secret}/", view_func=show)
    app.add_url_rule(f"/{secret}/<url>", view_func=show)
    app.add_url_rule(f"/{secret}/<name>", view_func=act, methods=["POST"])
    app.register_error_handler(
        RequestEntityTooLarge, lambda _: _line({"error": f"That is over the page's limit of {MAX_BYTES // 10**6} MB."})
    )
    app.after_request(protect)
    return app


def listen(actions: Actions, port: int) -> tuple[BaseWSGIServer, str]:
    """The server, which has yet to be run, and the page's address. Port 0 is any free one."""
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    secret = secrets.token_urlsafe(12)
    server = make_server("127.0.0.1", port, application(actions, secret), threaded=True)
    return server, f"http://127.0.0.1:{server.server_port}/{secret}/"
