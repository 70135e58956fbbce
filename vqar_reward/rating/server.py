"""The rating page: plain forms, so that it works with a keyboard, a screen reader and the back button."""

import hmac
import io
import ipaddress
from typing import Any

from vqar_reward.data.images import Photo
from vqar_reward.data.store import VOTES, Store
from vqar_reward.errors import InputError, import_extra

flask, waitress = (import_extra(name, "rate", "The rating page") for name in ("flask", "waitress"))

MIN_TOKEN_LENGTH = 16
MAX_NAME_LENGTH = 64
_COOKIE = "vqar_reward_token"
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def check_access(host: str, token: str | None) -> None:
    try:
        loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = False
    if (token is None and not loopback) or (token is not None and len(token) < MIN_TOKEN_LENGTH):
        raise InputError(
            f"Serving on {host} needs a --token of {MIN_TOKEN_LENGTH} characters or more. "
            "`python -c 'import secrets; print(secrets.token_urlsafe())'` makes one."
        )


def make_server(app: flask.Flask, host: str, port: int) -> Any:
    try:
        return waitress.create_server(app, host=host, port=port, threads=16, max_request_body_size=4096)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None


def make_app(store: Store, votes_per_pair: int, token: str | None = None, host: str = "127.0.0.1") -> flask.Flask:
    app = flask.Flask(__name__, template_folder=".")
    if token is None:  # Otherwise a web page could reach this server through a DNS name of its own.
        app.config["TRUSTED_HOSTS"] = ["localhost", f"[{host}]" if ":" in host else host]

    @app.before_request
    def require_token() -> Any:
        if token is None:
            return None
        given = flask.request.args.get("token", flask.request.cookies.get(_COOKIE, ""))
        if not hmac.compare_digest(given.encode(), token.encode()):
            flask.abort(403, "Open the whole link that you were given, with its token.")
        if "token" not in flask.request.args:
            return None
        response = flask.redirect("/", 303)  # Takes the token out of the address bar.
        response.set_cookie(_COOKIE, token, httponly=True, samesite="Lax")
        return response

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(_HEADERS)
        response.cache_control.no_store = flask.request.endpoint != "static"
        return response

    @app.get("/")
    def page() -> str:
        rater = _rater()
        turn = store.turn(rater, votes_per_pair) if rater else None
        return flask.render_template("page.html", rater=rater, turn=turn, max_name_length=MAX_NAME_LENGTH)

    @app.post("/vote")
    def vote() -> Any:
        form, next_page = flask.request.form, _back_to_page()
        if form["vote"] not in VOTES:
            flask.abort(400, "A vote is yes, no or skip.")
        store.vote(form["ticket"], form["vote"])
        return next_page

    @app.post("/undo")
    def undo() -> Any:
        next_page = _back_to_page()
        store.undo(flask.request.form["ticket"])
        return next_page

    @app.get("/photo/<ticket>")
    def photo(ticket: str) -> flask.Response:
        """Encoded afresh: raters see what the reward sees, and neither the file's name nor its metadata."""
        picture, buffer = Photo(store.photo(ticket) or flask.abort(404)).open(), io.BytesIO()
        picture.thumbnail((1280, 1280))
        picture.save(buffer, "JPEG", quality=90, comment=b"")
        return flask.Response(buffer.getvalue(), mimetype="image/jpeg")

    @app.errorhandler(InputError)
    def failed(error: InputError) -> Any:
        app.logger.error("%s", error)
        return "That did not work. Tell whoever runs this page: its log has the cause.", 500

    return app


def _rater() -> str:
    name = " ".join(flask.request.values.get("rater", "").casefold().split())
    if len(name) > MAX_NAME_LENGTH:
        flask.abort(400, f"A name has {MAX_NAME_LENGTH} characters at most.")
    return name


def _back_to_page() -> Any:
    return flask.redirect(flask.url_for("page", rater=_rater()), 303)
