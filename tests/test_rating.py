"""The store of votes, the rating page, and the server as people run it. Every vote here is scripted."""

import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import groupby
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tiny
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from typer.testing import CliRunner

from vqar_reward import InputError, load_ratings
from vqar_reward.cli import app
from vqar_reward.data.sources import Source
from vqar_reward.data.splits import split_of
from vqar_reward.data.store import Pair, Store
from vqar_reward.rating import queue, server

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


@pytest.mark.parametrize(("version", "message"), [(0, "not written by"), (2, "Upgrade")])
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
    assert [(pair.caption, pair.source) for pair in queue.read_pairs([Source(table)])] == [("a dog", "first; second")]


def test_the_queue_goes_photo_by_photo(other_ratings):
    pairs = sorted(queue.read_pairs([Source(other_ratings)]), key=lambda pair: pair.place)
    assert len(list(groupby(pair.image for pair in pairs))) == 40


def test_only_the_train_split_is_ordered_by_uncertainty(photo_folder, reward):
    pairs = queue.read_pairs([Source(photo_folder)])
    ordered = queue.uncertain_first(pairs, reward)
    train = sorted((pair for pair in ordered if split_of(pair.image.name) == "train"), key=lambda pair: pair.place)
    spread = reward([pair.image for pair in train], [pair.caption for pair in train]).members.sigmoid().std(1)
    assert len(train) > 2 and (np.diff(spread) <= 1e-6).all()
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
    assert client.get(f"/?token={TOKEN}").location == "/"
    assert client.get(f"/photo/{ticket}").status_code == 200


@pytest.mark.parametrize(("host", "token"), [("0.0.0.0", None), ("raters.example", None), ("0.0.0.0", "short")])
def test_anything_but_loopback_needs_a_long_token(host, token):
    with pytest.raises(InputError, match="needs a --token"):
        server.check_access(host, token)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "flask", None)
    monkeypatch.delitem(sys.modules, server.__name__)
    monkeypatch.delattr("vqar_reward.rating.server")
    result = CliRunner().invoke(app, ["rate", "pairs.csv", "--output", "votes.sqlite"])
    assert result.exit_code == 1 and 'pip install ".[rate]"' in result.output


def test_an_acknowledged_answer_survives_a_killed_server(photo_folder, tmp_path):
    words = ["-m", "vqar_reward", "rate", photo_folder, "--output", tmp_path / "votes.sqlite", "--port", "0"]
    fetch = build_opener(ProxyHandler({})).open
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE, text=True) as process:
        try:
            link = re.search(r"http://127\.0\.0\.1:\d+/", process.stdout.readline())[0]
            form = {"rater": "script", "ticket": ticket_in(fetch(f"{link}?rater=script").read().decode()), "vote": "no"}
            fetch(f"{link}vote", urlencode(form).encode())
        finally:
            process.kill()
    assert load_ratings(tmp_path / "votes.sqlite").rating.to_list() == [0]


@pytest.fixture
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("This needs chromium and chromedriver.")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    for flag in "headless no-sandbox disable-gpu disable-background-networking disable-component-update".split():
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def test_rating_in_a_browser_by_key_and_button(store, browser):
    listener = server.make_server(server.make_app(store, 1), "127.0.0.1", 0)
    threading.Thread(target=listener.run, daemon=True).start()

    def wait_for(answers):
        shown = "return document.readyState == 'complete' && document.body.innerText"
        WebDriverWait(browser, 20, 0.05).until(lambda _: f"script: {answers}." in (browser.execute_script(shown) or ""))

    browser.get(f"http://127.0.0.1:{listener.effective_port}/")
    browser.find_element(By.ID, "rater").send_keys("Script\n")
    wait_for(0)
    assert browser.find_element(By.ID, "caption").text == MARKUP and browser.title == "Rate captions"
    assert browser.find_element(By.TAG_NAME, "img").get_property("naturalWidth") > 0
    WebDriverWait(browser, 20, 0.05).until(lambda _: browser.switch_to.active_element.text == MARKUP)
    names = [button.accessible_name.strip() for button in browser.find_elements(By.TAG_NAME, "button")]
    assert names == ["YES", "NO", "SKIP", "Undo"]
    for key, answers in (("y", 1), ("y", 2), ("u", 1), ("N", 2)):
        webdriver.ActionChains(browser).send_keys(key).perform()
        wait_for(answers)
    browser.find_element(By.CSS_SELECTOR, "[value=skip]").click()
    wait_for(3)
    assert "Nothing is left" in browser.find_element(By.TAG_NAME, "h1").text
    assert cast(store) == [(MARKUP, "yes"), ("a dog", "no"), ("a cat", "skip")]
