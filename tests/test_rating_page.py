"""The rating page in a real browser, at a phone's width. Every vote here is scripted."""

import threading

import pytest
import tiny
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from vqar_reward.apps.rating import rating_server as server
from vqar_reward.data.store import Pair, Store, Study

MARKUP = "<img src=x onerror=\"document.title='run'\"> & co"
CAPTIONS = [MARKUP, "iphone מונח על השולחן במטבח", "a long caption " * 30]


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


def press(browser, *keys):
    webdriver.ActionChains(browser).send_keys(*keys).perform()


def marked(browser):
    return [word.text for word in browser.find_elements(By.CSS_SELECTOR, "label:has(:checked)")]


def open_task(browser, folder, task, *captions):
    """A study of one pair."""
    tiny.picture(0).save(folder / "0.png")
    store = Store(folder / f"{task}.sqlite", create=True)
    store.add([Pair(folder / "0.png", captions[0], "", 0, *captions[1:])], Study(task=task))
    browser.get(f"{serve(server.make_app(store, 1, task=task))}/?rater=script")
    wait_for(browser, 0)
    assert browser.execute_script("return document.documentElement.scrollWidth") == 390
    return store


def test_a_key_cannot_answer_for_text_that_was_never_on_the_screen(browser, tmp_path):
    store = open_task(browser, tmp_path, "votes", "a long caption " * 24 + "and a false end")
    assert browser.find_element(By.ID, "more").is_displayed()
    press(browser, "y")
    WebDriverWait(browser, 30, 0.05).until(lambda _: not browser.find_element(By.ID, "more").is_displayed())
    edges = "return ['img', '[value=yes]'].map(name => document.querySelector(name).getBoundingClientRect())"
    assert all(0 <= box["top"] < box["bottom"] <= 700 for box in browser.execute_script(edges)) and not votes(store)
    press(browser, "y")
    wait_for(browser, 1)


def test_keys_work_in_another_alphabet_and_back_shows_the_current_pair(store, browser):
    browser.get(f"{serve(server.make_app(store, 1))}/?rater=script&notice=stale")
    wait_for(browser, 0)
    browser.execute_cdp_cmd("Input.dispatchKeyEvent", {"type": "keyDown", "key": "н", "code": "KeyY"})
    wait_for(browser, 1)
    browser.back()
    wait_for(browser, 1)
    assert browser.find_element(By.ID, "caption").text == CAPTIONS[1] and "out of date" not in browser.page_source
    press(browser, "n")
    wait_for(browser, 2)
    assert votes(store) == ["yes", "no"]


def test_marking_false_words_by_tap_and_key_with_undo(browser, tmp_path):
    caption = "The boys' T-shirts are <b>red</b>. A cat sits."
    store = open_task(browser, tmp_path, "claims", caption)
    assert browser.find_element(By.ID, "caption").get_attribute("textContent") == caption
    browser.find_element(By.XPATH, "//label[.='cat']").click()
    press(browser, "tf")  # With a word marked, all is not true.
    wait_for(browser, 1)
    assert votes(store) == ["[[37, 40]]"]
    to_shirts, on_to_cat = [Keys.RIGHT] * 3, [Keys.RIGHT] * 4
    for before, keys, vote in (
        (["cat"], [*to_shirts, Keys.ENTER, *on_to_cat, " ", "f"], "[[10, 18]]"),
        (["T-shirts"], [*to_shirts, Keys.ENTER, "ft"], "[]"),
    ):
        press(browser, "u")
        wait_for(browser, 0)
        assert marked(browser) == before
        press(browser, *keys)
        wait_for(browser, 1)
        assert votes(store) == [vote]


def test_unsent_marks_outlast_a_reload_and_an_undo_and_stay_with_their_caption(browser, tmp_path):
    store = open_task(browser, tmp_path, "claims", "A red dog runs.")
    store.add([Pair(tmp_path / "0.png", "A big cat sits.", "", 1)])
    press(browser, "t")
    wait_for(browser, 1)
    browser.find_element(By.XPATH, "//label[.='cat']").click()
    browser.refresh()
    wait_for(browser, 1)
    assert marked(browser) == ["cat"]
    press(browser, "u")
    wait_for(browser, 0)
    assert marked(browser) == []
    press(browser, "t")
    wait_for(browser, 1)
    press(browser, "f")
    wait_for(browser, 2)
    assert votes(store) == ["[]", "[[6, 9]]"]


def test_the_second_tap_of_a_double_tap_does_nothing(browser, tmp_path):
    """The first tap is on the pair before, and then on "More below"."""
    on_a_word = """addEventListener("load", () => setTimeout(() => document.querySelector(".words label")?.click()))"""
    browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": on_a_word})
    store = open_task(browser, tmp_path, "claims", "A dog runs on the grass. " * 16)
    assert marked(browser) == [] and browser.find_element(By.ID, "more").is_displayed()
    double_tap = """
        document.querySelector("#more").click();
        dispatchEvent(new Event("scroll"));
        for (const name of ["[value=true]", ".words label"]) document.querySelector(name).click();
        return document.querySelector("#more").hidden"""
    assert browser.execute_script(double_tap)
    wait_for(browser, 0)
    assert marked(browser) == [] and not votes(store)


def test_a_tap_enlarges_the_photo_and_no_key_answers_behind_it(browser, tmp_path):
    store = open_task(browser, tmp_path, "claims", "A red dog runs.")
    large = browser.find_element(By.CSS_SELECTOR, "dialog img")
    browser.find_element(By.TAG_NAME, "img").click()
    wait_for(browser, 0)
    press(browser, "t")
    assert large.is_displayed() and large.size["width"] > 2 * 390
    browser.find_element(By.CSS_SELECTOR, "dialog button").click()
    wait_for(browser, 0)
    assert not large.is_displayed() and not votes(store)


def test_choosing_between_two_with_undo(browser, tmp_path):
    store = open_task(browser, tmp_path, "pairs", "A dog.", "A cat.")
    sides = [side.text for side in browser.find_elements(By.CSS_SELECTOR, ".sides p")]
    for key, vote in zip(
        "abt", [*({"a dog": "caption", "a cat": "rival"}[text] for text in sides), "tie"], strict=True
    ):
        press(browser, key)
        wait_for(browser, 1)
        assert votes(store) == [vote]
        press(browser, "u")
        wait_for(browser, 0)


def test_rating_by_key_and_button(store, browser):
    browser.get(serve(server.make_app(store, 1)))
    browser.find_element(By.ID, "rater").send_keys("Script\n")
    wait_for(browser, 0)
    assert browser.switch_to.active_element.text == MARKUP and browser.title == "Rate captions"
    names = [button.accessible_name.strip() for button in browser.find_elements(By.CSS_SELECTOR, "form button")]
    assert names == ["YES", "NO", "SKIP", "Undo"]
    directions = []
    for key, answers in (("y", 1), ("y", 2), ("u", 1), ("N", 2)):
        webdriver.ActionChains(browser).send_keys(key).perform()
        wait_for(browser, answers)
        directions.append(browser.find_element(By.ID, "caption").get_attribute("dir"))
    assert directions[:2] == ["rtl", "ltr"]
    browser.find_element(By.ID, "more").click()
    WebDriverWait(browser, 30, 0.05).until(lambda _: not browser.find_element(By.ID, "more").is_displayed())
    wait_for(browser, 2)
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


def test_error_pages_are_laid_out_for_a_phone(store, browser):
    link, token = serve(server.make_app(store, 1, "token" * 4)), "token" * 4
    for visits, message in (([""], "Open the whole link"), ([f"?token={token}", "missing"], "not found")):
        for path in visits:
            browser.get(f"{link}/{path}")
        assert message in browser.find_element(By.TAG_NAME, "p").text
        assert browser.execute_script("return innerWidth") == 390
