"""The rating page: plain forms, so that it works with a keyboard, a screen reader and the back button."""

import hashlib
import io
from typing import Any
from urllib.parse import urlencode

from vqar_reward import web
from vqar_reward.apps.rating.rating_tasks import QUESTIONS
from vqar_reward.data.images import Photo
from vqar_reward.data.store import Store, Task, rater_name
from vqar_reward.errors import InputError, import_extra
from vqar_reward.text.words import is_right_to_left

flask = import_extra("flask", "rate", "The rating page")
import_extra("waitress", "rate", "The rating page")  # `web.listen` needs it, and its absence should show at once.

MAX_NAME_LENGTH = 64
_MAX_FORM_BYTES = 65_536  # The longest caption fits, with every word marked.
_PHOTO_SIDE = 1280  # pixels at most. It trades detail against the time that a page takes to load.
_NOTICES = {
    "stale": "That page was out of date, so nothing was changed.",
    "full": "That page was out of date: others had finished its pair, so your answer was not needed.",
    "clash": "The answer was not saved. Mark the false words, or mark none and say that all is true.",
    "missing": "This photo is missing, so the answer was not saved. Skip it, and tell whoever runs this page.",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def make_server(app: Any, host: str, port: int) -> Any:
    return web.listen(app, host, port, threads=16, max_request_body_size=_MAX_FORM_BYTES)


def make_app(
    store: Store, votes_per_pair: int, token: str | None = None, host: str = "127.0.0.1", task: Task = "votes"
) -> Any:
    """Every link is relative, so that a proxy can serve the page under any path."""
    app = flask.Flask(__name__, template_folder=".")
    question = QUESTIONS[task]
    app.jinja_env.filters["direction"] = lambda text: "rtl" if is_right_to_left(text) else "ltr"
    app.jinja_env.globals |= {"task": task, "question": question, "max_name_length": MAX_NAME_LENGTH}
    if token is None:
        web.trust_own_name_only(app, host)
    # Browsers share cookies between the ports of a host, so each study names its own.
    token_hash = hashlib.sha256((token or "").encode()).hexdigest()
    cookie = f"vqar_reward_{token_hash[:8]}"

    @app.before_request
    def require_token() -> Any:
        if token is None:
            return None
        sent_token = flask.request.args.get("token", flask.request.cookies.get(cookie, ""))
        if not web.is_token(sent_token, token):
            flask.abort(403, "Open the whole link that you were given, with its token.")
        if "token" not in flask.request.args:
            return None
        response = flask.redirect("./", 303)  # Takes the token out of the address bar.
        response.set_cookie(cookie, token, path=None, httponly=True, samesite="Lax")
        return response

    @app.after_request
    def add_headers(response: Any) -> Any:
        response.headers.update(_HEADERS)
        response.cache_control.no_store = flask.request.endpoint != "static"
        return response

    @app.get("/")
    def page() -> str:
        rater = _rater()
        turn = store.turn(rater, votes_per_pair) if rater else None
        ticket = store.ticket(turn.ticket) if turn and turn.ticket else None
        notice = _NOTICES.get(flask.request.args.get("notice", ""))
        return flask.render_template("page.html", rater=rater, turn=turn, ticket=ticket, notice=notice)

    @app.post("/vote")
    def vote() -> Any:
        rater = _rater()
        form = flask.request.form
        ticket = store.ticket(form["ticket"])
        button = form["vote"]
        if button not in (*question.buttons, "skip"):
            flask.abort(400, f"A vote is {', '.join(question.buttons)} or skip.")
        if ticket is None:
            return _back_to_page(rater, notice="stale")
        if button != "skip" and not ticket.pair.image.is_file():
            return _back_to_page(rater, notice="missing")
        answer = button if button == "skip" else question.vote(ticket, button, set(form.getlist("word", type=int)))
        if answer is None:
            return _back_to_page(rater, notice="clash")
        if store.vote(ticket.name, answer, votes_per_pair):
            return _back_to_page(rater)
        return _back_to_page(rater, notice="stale" if ticket.vote else "full")

    @app.post("/undo")
    def undo() -> Any:
        rater = _rater()
        if store.undo(flask.request.form["ticket"]):
            return _back_to_page(rater)
        return _back_to_page(rater, notice="stale")

    @app.get("/photo/<ticket>")
    def photo(ticket: str) -> Any:
        """Encoded afresh: raters see what the reward sees, and neither the file's name nor its metadata."""
        picture = Photo(store.photo(ticket) or flask.abort(404)).open()
        buffer = io.BytesIO()
        picture.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
        picture.save(buffer, "JPEG", quality=90, comment=b"")
        return flask.Response(buffer.getvalue(), mimetype="image/jpeg")

    @app.errorhandler(InputError)
    def failed(error: InputError) -> Any:
        app.logger.error("%s", error)
        message = "That did not work. Tell whoever runs this page: its log has the cause."
        return flask.render_template("error.html", message=message), 500

    for status in (400, 403, 404, 405, 500):
        app.register_error_handler(status, _error_page)
    return app


def _error_page(error: Any) -> Any:
    """Flask's own is laid out for a wide screen, and a phone shrinks it."""
    response = error.get_response()
    response.set_data(flask.render_template("error.html", message=error.description))
    return response


def _rater() -> str:
    name = rater_name(flask.request.values.get("rater", ""))
    if len(name) > MAX_NAME_LENGTH:
        flask.abort(400, f"A name has {MAX_NAME_LENGTH} characters at most.")
    return name


def _back_to_page(rater: str, **more: str) -> Any:
    return flask.redirect(f"./?{urlencode({'rater': rater, **more})}", 303)
