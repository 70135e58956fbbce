"""The rating page in a real browser, at a phone's width. Every vote here is scripted."""

import threading

import pytest
import tiny
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from vqar_reward.data.store import Pair, Store
from vqar_reward.rating import server

MARKUP = "<img src=x onerror=\"document.title='run'\"> & co"
CAPTIONS = [MARKUP, "iphone מונח על השולחן במטבח", "a long caption " * 200]


@pytest.fixture
def store(tmp_path):
    tiny.picture(0).save(tmp_path / "0.png")
    store = Store(tmp_path / "votes.sqlite", create=True)
    store.add(Pair(tmp_path / "0.png", text, "", at) for at, text in enumerate(CAPTIONS))
    return store


def serve(app):
    listener = server.make_server(app, "127.0.0.1", 0)
    threading.Thread(target=listener.run, daemon=True).start()
    return f"http://127.0.0.1:{listener.effective_port}"


def wait_for(browser, answers, state="ready"):
    shown = f"return document.documentElement.dataset.state == '{state}' && document.body.innerText"
    WebDriverWait(browser, 30, 0.05).until(lambda _: f"script: {answers}." in (browser.execute_script(shown) or ""))


def votes(store):
    return [row["vote"] for row in store.votes()]


def test_rating_by_key_and_button(store, browser):
    browser.get(serve(server.make_app(store, 1)))
    browser.find_element(By.ID, "rater").send_keys("Script\n")
    wait_for(browser, 0)
    assert browser.switch_to.active_element.text == MARKUP and browser.title == "Rate captions"
    names = [button.accessible_name.strip() for button in browser.find_elements(By.TAG_NAME, "button")]
    assert names == ["YES", "NO", "SKIP", "Undo"]
    directions = []
    for key, answers in (("y", 1), ("y", 2), ("u", 1), ("N", 2)):
        webdriver.ActionChains(browser).send_keys(key).perform()
        wait_for(browser, answers)
        directions.append(browser.find_element(By.ID, "caption").get_attribute("dir"))
    assert directions[:2] == ["rtl", "ltr"]
    edges = "return ['img', '[value=skip]'].map(name => document.querySelector(name).getBoundingClientRect())"
    assert all(0 <= box["top"] < box["bottom"] <= 700 for box in browser.execute_script(edges))
    browser.find_element(By.CSS_SELECTOR, "[value=skip]").click()
    wait_for(browser, 3)
    assert "Nothing is left" in browser.find_element(By.TAG_NAME, "h1").text and votes(store) == ["yes", "no", "skip"]


def test_a_tap_as_the_pair_appears_is_not_a_vote(store, browser):
    taps = """addEventListener("load", () => [0, 120, 450].forEach(
        (delay) => setTimeout(() => document.querySelector("[value=yes]").click(), delay)))"""
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": taps})
    browser.get(f"{serve(server.make_app(store, 1))}/?rater=script")
    wait_for(browser, 0)
    browser.execute_script("for (const vote of ['no', 'yes']) document.querySelector(`[value=${vote}]`).click()")
    wait_for(browser, 1)
    assert votes(store) == ["no"]


def test_a_photo_that_does_not_load_can_only_be_skipped(store, browser, tmp_path):
    (tmp_path / "0.png").write_text("damaged")
    browser.get(f"{serve(server.make_app(store, 1))}/?rater=script")
    wait_for(browser, 0, "broken")
    assert browser.find_element(By.ID, "no-photo").is_displayed()
    webdriver.ActionChains(browser).send_keys("ys").perform()
    wait_for(browser, 1, "broken")
    assert votes(store) == ["skip"]


def test_two_studies_behind_a_proxy_with_a_path_prefix(store, browser):
    def behind_proxy(app):
        """A proxy strips the prefix, and tells the server nothing of it."""
        mounted = {"/study": lambda environ, respond: app(environ | {"SCRIPT_NAME": ""}, respond)}
        return f"{serve(DispatcherMiddleware(NotFound(), mounted))}/study/"

    links = {token: behind_proxy(server.make_app(store, 1, token)) for token in ("first" * 4, "second" * 4)}
    for token, link in links.items():
        browser.get(f"{link}?token={token}")
    for answers, link in enumerate(links.values()):
        browser.get(f"{link}?rater=script")
        wait_for(browser, answers)
        browser.find_element(By.CSS_SELECTOR, "[value=yes]").click()
        wait_for(browser, answers + 1)
        assert browser.current_url.startswith(link)
