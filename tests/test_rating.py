"""The store of votes, the rating page, and the server as people run it. Every vote here is scripted."""

import re
import shutil
import socket
import sqlite3
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode, urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import numpy as np
import pytest
import tiny
import torch
from typer.testing import CliRunner

from vqar_reward import InputError, aggregate, load_ratings, web
from vqar_reward.apps.rating import queue
from vqar_reward.apps.rating import rating_server as server
from vqar_reward.cli import app
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import split_of
from vqar_reward.data.store import Pair, Store, Study
from vqar_reward.text.words import is_right_to_left, plain_style

MARKUP = "<img src=x onerror=\"document.title='run'\"> & co"
TOKEN = "a-token-for-the-tests"


@pytest.fixture
def store(tmp_path):
    tiny.picture(0).save(tmp_path / "secret-name.png")
    store = Store(tmp_path / "votes.sqlite", create=True)
    captions = [MARKUP, "a dog", "a cat"]
    store.add(Pair(tmp_path / "secret-name.png", text, "secret-source", at) for at, text in enumerate(captions))
    return store


def cast(store):
    return [(row["caption"], row["vote"]) for row in store.votes()]


def ticket_in(page):
    return re.search(r'name="ticket" value="([^"]+)"', page)[1]


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Run `rate` up to the moment at which it would serve."""
    monkeypatch.setattr(server, "make_server", lambda *_: SimpleNamespace(run=lambda: None))
    return lambda *words: rate(tmp_path, *words)


def rate(folder, *words):
    return CliRunner().invoke(app, list(map(str, ["rate", "--output", folder / "votes.sqlite", *words])))


def test_ten_raters_at_once_give_each_pair_its_votes_and_none_twice(store, tmp_path):
    store.add(Pair(tmp_path / "secret-name.png", f"caption {n}", "", n) for n in range(17))

    def rate(rater):
        while ticket := store.turn(rater, 4).ticket:
            store.vote(ticket, "yes")

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(rate, [f"script {n}" for n in range(10)]))
    votes = store.votes()
    assert list(Counter(row["caption"] for row in votes).values()) == [4] * 20
    assert len({(row["caption"], row["rater"]) for row in votes}) == 80


def test_repeated_and_late_requests_count_once(store):
    tickets = []
    for vote in ("yes", "no"):
        tickets.append(store.turn("script", 1).ticket)
        store.vote(tickets[-1], vote)
        store.vote(tickets[-1], "skip")
    assert cast(store) == [(MARKUP, "yes"), ("a dog", "no")]
    store.turn("script", 1)
    store.undo(tickets[1])
    store.undo(tickets[1])
    store.vote(tickets[1], "no")
    assert cast(store) == [(MARKUP, "yes")] and store.turn("script", 1).caption == "a dog"


def test_an_undone_answer_is_asked_again_though_fewer_votes_are_now_wanted(store):
    for rater in "aabb":
        store.vote(store.turn(rater, 2).ticket, "yes", 2)
    for _ in range(2):
        assert store.undo(store.turn("b", 1).last_ticket)
    for caption in (MARKUP, "a dog"):
        turn = store.turn("b", 1)
        assert turn.caption == caption and store.vote(turn.ticket, "no", 1)
    assert [vote for _, vote in cast(store)] == ["yes", "yes", "no", "no"]


def test_an_abandoned_pair_goes_to_another_rater(store, monkeypatch):
    assert [store.turn(rater, 1).caption for rater in "aab"] == [MARKUP, MARKUP, "a dog"]
    monkeypatch.setattr("vqar_reward.data.store.HOLD_SECONDS", -1)
    assert store.turn("c", 1).caption == MARKUP


def test_votes_outlast_a_second_import_and_a_move(store, tmp_path, tmp_path_factory):
    store.vote(store.turn("script", 1).ticket, "yes")
    Store(tmp_path / "votes.sqlite", create=True).add([Pair(tmp_path / "secret-name.png", MARKUP, "", 0)])
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("deeper") / "moved")
    rated = load_ratings(moved / "votes.sqlite")
    assert rated[["image", "caption", "rating"]].values.tolist() == [[str(moved / "secret-name.png"), MARKUP, 1]]


@pytest.mark.parametrize(("version", "message"), [(0, "not written by"), (5, "Upgrade")])
def test_another_format_is_refused(store, tmp_path, version, message):
    with closing(sqlite3.connect(tmp_path / "votes.sqlite")) as db:
        db.execute(f"PRAGMA user_version = {version}")
    with pytest.raises(InputError, match=message):
        Store(tmp_path / "votes.sqlite", create=True)


def test_a_file_that_is_not_sqlite_is_refused_and_kept(tmp_path):
    (tmp_path / "notes.sqlite").write_text("image,caption,vote\n")
    with pytest.raises(InputError, match="not a database"):
        Store(tmp_path / "notes.sqlite", create=True)
    assert (tmp_path / "notes.sqlite").read_text() == "image,caption,vote\n"


def test_pairs_are_distinct_and_keep_their_sources(photo_folder):
    table = photo_folder / "pairs.csv"
    table.write_text("image,caption,source\n200.png,A dog.,first\n200.png,a dog,second\n200.png,,third\n")
    assert [(pair.caption, pair.source) for pair in queue.read_pairs([Source(table)])] == [("A dog.", "first; second")]


def test_the_queue_goes_photo_by_photo(other_ratings):
    pairs = sorted(queue.read_pairs([Source(other_ratings)]), key=lambda pair: pair.place)
    assert len(list(groupby(pair.image for pair in pairs))) == 40


def test_only_the_train_split_is_ordered_by_uncertainty(photo_folder, reward):
    pairs = queue.read_pairs([Source(photo_folder)])
    ordered = queue.uncertain_first(pairs, reward)
    train = sorted((pair for pair in ordered if split_of(pair.image.name) == "train"), key=lambda pair: pair.place)
    spread = (
        torch.tensor(reward.ensemble_logits(*zip(*((p.image, p.caption) for p in train), strict=True))).sigmoid().std(1)
    )
    assert len(train) > 2 and (np.diff(spread) <= 1e-6).all()
    assert {pair.review_reason for pair in train} == {"uncertain"}
    assert 0 < len(kept := [pair for pair in ordered if pair not in train]) == len(set(kept) & set(pairs))


def test_the_page_hides_the_source_and_serves_only_its_photos(store):
    client = server.make_app(store, 1).test_client()
    page = client.get("/?rater=script").text
    assert "secret" not in page and "&lt;img" in page
    assert client.get(f"/photo/{ticket_in(page)}").mimetype == "image/jpeg"
    others = ["/photo/secret-name.png", "/photo/../votes.sqlite", "/static/../store.py", "/votes.sqlite"]
    assert [client.get(path).status_code for path in others] == [404] * 4
    assert client.post("/vote", data={"ticket": ticket_in(page), "vote": "maybe"}).status_code == 400
    assert client.get("/", headers={"Host": "rebound.example"}).status_code == 400


def test_a_token_guards_every_route(store):
    client = server.make_app(store, 1, TOKEN).test_client()
    ticket = store.turn("script", 1).ticket
    refused = [client.get(path) for path in ("/", "/?token=wröng", f"/photo/{ticket}")]
    refused.append(client.post("/vote", data={"ticket": ticket, "vote": "yes"}))
    assert [response.status_code for response in refused] == [403] * 4 and not store.votes()
    assert client.get(f"/?token={TOKEN}").location == "./"
    assert client.get(f"/photo/{ticket}").status_code == 200


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", None), ("raters.example", None), ("0.0.0.0", "short")])
def test_anything_but_loopback_needs_a_long_token(host, token):
    with pytest.raises(InputError, match="needs a --token"):
        web.check_access(host, token)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "flask", None)
    monkeypatch.delitem(sys.modules, server.__name__)
    monkeypatch.delattr("vqar_reward.apps.rating.rating_server")
    result = CliRunner().invoke(app, ["rate", "pairs.csv", "--output", "votes.sqlite"])
    assert result.exit_code == 1 and 'pip install ".[rate]"' in result.output


@contextmanager
def killed_server(*words):
    """Gives the link that it printed."""
    program = [sys.executable, "-m", "vqar_reward", "rate", *words]
    with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, loopback has one address.")
def test_a_killed_server_comes_back_at_its_address_with_its_answers(photo_folder, tmp_path):
    words = "--output", tmp_path / "votes.sqlite", "--token", TOKEN
    fetch = build_opener(ProxyHandler({}), HTTPCookieProcessor()).open
    with killed_server(photo_folder, *words, "--host", "127.0.0.2", "--port", "0") as link:
        fetch(link)
        page = fetch(urljoin(link, "?rater=script")).read().decode()
        fetch(urljoin(link, "vote"), urlencode({"rater": "script", "ticket": ticket_in(page), "vote": "no"}).encode())
    with killed_server(*words) as again:
        assert again == link and link.startswith("http://127.0.0.2:")
        assert "</bdi>: 1." in fetch(urljoin(link, "?rater=script")).read().decode()
    assert load_ratings(tmp_path / "votes.sqlite").rating.to_list() == [0]


def test_a_file_keeps_its_settings_and_a_hash_of_its_token(store, start):
    start("--votes-per-pair", 7, "--port", 8731, "--token", TOKEN)
    assert "was served with a token" in start().output
    assert "with another token" in start("--token", TOKEN[::-1]).output
    assert f":8731/?token={TOKEN}\nEach pair gets 7 votes" in start("--token", TOKEN).output
    assert TOKEN.encode() not in store.path.read_bytes()
    assert start("--token", TOKEN[::-1], "--new-token").exit_code == 0
    assert "with another token" in start("--token", TOKEN).output
    assert "holds the task `votes`" in start("--task", "claims").output


@pytest.mark.parametrize("exists", [False, True])
def test_a_start_on_a_busy_port_changes_nothing(photo_folder, tmp_path, exists):
    votes = tmp_path / "votes.sqlite"
    if exists:
        Store(votes, create=True).add([Pair(photo_folder / "200.png", "a dog", "", 0)])
    before = exists and votes.read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as busy:
        result = rate(tmp_path, photo_folder, "--port", busy.getsockname()[1], "--token", TOKEN, "--votes-per-pair", 9)
    assert "Cannot listen" in result.output and (votes.exists() and votes.read_bytes()) == before


def test_a_restart_checks_the_photos(start, photo_folder):
    start(photo_folder)
    (photo_folder / "200.png").write_text("damaged")
    result = start()
    assert result.exit_code == 0 and "1 of the study's 12 photos" in result.output and "200.png" in result.output
    shutil.rmtree(photo_folder)
    assert "None of the study's photos" in start().output


def test_a_copy_that_comes_later_takes_the_first_ones_name(store, start, tmp_path):
    shutil.copy(tmp_path / "secret-name.png", tmp_path / "copy.png")
    (tmp_path / "more.csv").write_text("image,caption\ncopy.png,a new caption")
    start(tmp_path / "more.csv")
    assert store.photos() == [tmp_path / "secret-name.png"] and store.turn("script", 1).wanted_votes == 4


@pytest.mark.parametrize("reloads", [False, True])
def test_a_rater_who_returns_adds_nothing_to_a_full_pair(store, monkeypatch, reloads):
    client, left_open = server.make_app(store, 1).test_client(), store.turn("away", 1).ticket
    monkeypatch.setattr("vqar_reward.data.store.HOLD_SECONDS", -1)
    store.vote(store.turn("other", 1).ticket, "yes")
    if reloads:
        assert store.turn("away", 1).caption == "a dog"
    answered = client.post("/vote", data={"rater": "away", "ticket": left_open, "vote": "no"})
    assert "out of date" in client.get(urljoin("/vote", answered.location)).text and cast(store) == [(MARKUP, "yes")]


@pytest.mark.parametrize(
    ("name", "study"), [("votes", Study()), ("votes-2", Study(4, needs_token=True)), ("votes-3", Study(4))]
)
def test_a_released_file_is_read_unchanged_and_goes_on_with_all_its_votes(start, tmp_path, name, study):
    votes = Path(shutil.copy(Path(__file__).with_name("released") / f"{name}.sqlite", tmp_path / "votes.sqlite"))
    stored, store = votes.read_bytes(), Store(votes)
    before = store.votes()
    assert (len(before), store.study(), votes.read_bytes()) == (4, study, stored)
    tiny.picture(0).save(tmp_path / "0.png")
    (tmp_path / "more.csv").write_text("image,caption\n0.png,A dog.\n0.png,A bird.")
    assert start(tmp_path / "more.csv", "--token", TOKEN).exit_code == 0
    while ticket := store.turn("third", study.votes_per_pair).ticket:
        store.vote(ticket, "no")
    assert store.votes()[:4] == before and {text for text, _ in cast(store)[4:]} == {"a dog", "a cat", "A bird."}


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("The boys' T-shirts.", "the boys' t-shirts"),
        ("A 1½ m dog - wet , with 10² spots at -5 .", "a 1½ m dog - wet , with 10² spots at -5"),
        ("Two dogs:\n- One runs.\n- One sits.\n", "two dogs:\n- one runs.\n- one sits"),
        ("A flag of the U.S.", "a flag of the u.s."),
        ("It waits...", "it waits..."),
    ],
)
def test_raters_see_what_was_written_but_for_case_and_the_final_stop(written, shown):
    assert plain_style(written) == shown


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("رجل يحمل هاتف Samsung Galaxy", True),
        ("2 هاتف Samsung Galaxy Note Ultra", True),
        ("iphone מונח על השולחן", True),
        ("A sign says مرحبا بكم في مدينة دبي", False),
        ("123", False),
    ],
)
def test_direction_follows_the_first_letter_unless_a_name_leads(caption, expected):
    assert is_right_to_left(caption) == expected


def test_copies_are_queued_once_and_a_link_keeps_its_name(tmp_path):
    tiny.picture(0).save(tmp_path / "blob.png")
    (tmp_path / "link.png").symlink_to("blob.png")
    shutil.copy(tmp_path / "blob.png", tmp_path / "copy.png")
    store = Store(tmp_path / "votes.sqlite", create=True)
    for rows in ("link.png,a dog\ncopy.png,A dog.", "copy.png,a  dog"):
        (tmp_path / "pairs.csv").write_text(f"image,caption\n{rows}")
        store.add(queue.read_pairs([Source(tmp_path / "pairs.csv")]))
    turn = store.turn("script", 1)
    assert (store.photo(turn.ticket).name, turn.wanted_votes) == ("link.png", 1)


def test_a_stale_page_changes_nothing_and_says_so(store):
    client, tickets = server.make_app(store, 2).test_client(), []
    for _ in range(2):
        tickets.append(store.turn("script", 2).ticket)
        store.vote(tickets[-1], "yes")
    for route in ("/vote", "/undo"):
        answered = client.post(route, data={"rater": "script", "ticket": tickets[0], "vote": "no"})
        page = client.get(urljoin(route, answered.location))
        assert "out of date" in page.text and not re.search(r'"u" disabled', page.text)
    assert cast(store) == [(MARKUP, "yes"), ("a dog", "yes")]


def test_only_a_rater_who_could_still_get_a_pair_is_told_to_come_back(store, tmp_path):
    client = server.make_app(store, 2).test_client()
    for rater in ("Ann Lee", "b"):
        while ticket := store.turn(rater.casefold(), 2).ticket:
            if rater == "b":
                break
            store.vote(ticket, "yes")
    assert "five minutes" not in client.get("/?rater=ann+lee").text
    while ticket := store.turn("c", 2).ticket:
        store.vote(ticket, "no")
    assert "five minutes" in client.get("/?rater=c").text
    assert aggregate(tmp_path / "votes.sqlite", tmp_path / "out", drop_raters=["Ann  Lee"])["dropped_raters"] == [
        "ann lee"
    ]


def test_raters_do_not_see_a_tokenizers_spacing():
    assert plain_style("a man ' s double - decker bus") == "a man's double-decker bus"
    assert plain_style("A dog - a beagle.") == "a dog - a beagle"
