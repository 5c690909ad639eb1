"""The page in headless Chromium, on a tiny model. `.ci/run` runs these."""

import json
import re
import time
from threading import Event, Thread

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait
from test_conversations import chat

import mi_emotions as me
from mi_emotions.explore.actions import Actions
from mi_emotions.explore.server import listen
from mi_emotions.tasks.chatting import Step

pytestmark = pytest.mark.release
AWKWARD = "</script><b>bold</b> **stars** [a](http://example.com) 😀 &amp; <img src=x onerror=alert(1)>"


class Page:
    def __init__(self, browser, address):
        self.browser, self.address = browser, address

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def open(self):
        self.browser.get(self.address)
        self.until(lambda: self.browser.switch_to.active_element == self["message"])

    def until(self, condition):
        WebDriverWait(self.browser, 30, 0.05).until(lambda _: condition())

    def texts(self, selector=".text"):
        return self.browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(n => n.textContent)", selector
        )

    def put(self, name, value):
        self.browser.execute_script("arguments[0].value = arguments[1]", self[name], value)

    def send(self, text):
        self.put("message", text)
        self["message"].send_keys(Keys.ENTER)

    def settled(self, messages):
        self.until(
            lambda: (
                len(self.texts()) == messages
                and not self["said"].text
                and all("·" in head for head in self.texts(".head"))
            )
        )


@pytest.fixture
def page(browser, session, tmp_path):
    server, address = listen(Actions(session), 0)
    Thread(target=server.serve_forever, daemon=True).start()
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    browser.set_window_size(1300, 1000)
    browser.get_log("performance")
    (page := Page(browser, address)).open()
    page.put("max-tokens", 10)
    yield page
    urls = re.findall(
        r'"url":"((?:https?|wss?):[^"]*)', "".join(entry["message"] for entry in browser.get_log("performance"))
    )
    errors = [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    browser.get("about:blank")
    server.shutdown()
    assert urls and all(url.startswith(address) for url in urls) and not errors


@pytest.fixture
def endless(session, monkeypatch):
    """A model that repeats the awkward text until it is stopped, which sets the event."""
    stopped = Event()

    def replies(*_):
        try:
            while True:
                time.sleep(0.02)
                yield Step([AWKWARD], [])
        finally:
            stopped.set()

    monkeypatch.setattr(session, "replies", replies)
    return stopped


def test_chat_steer_by_keyboard_and_click_compare_and_save(page, bench, tmp_path):
    page.send(AWKWARD)
    page.settled(2)
    plain = "".join(bench.model().stream(AWKWARD, 10, 0.7))
    assert page.texts()[0] == AWKWARD and not page.texts("#chat img, .text b, #chat a")
    page["valence"].send_keys(Keys.END)
    page["extra"].send_keys(Keys.DOWN)
    page.until(page["strength"].is_displayed)
    page["strength"].send_keys(Keys.END)
    page["again"].click()
    page.settled(3)
    assert "unsteered" in page.texts(".head")[1] and "valence +12" in page.texts(".head")[2]
    assert page.texts()[1] != page.texts()[2]
    page.browser.find_element("css selector", ".text").send_keys(Keys.RIGHT)
    assert "valence" in page["token"].text
    ActionChains(page.browser).move_to_element_with_offset(page["plane"], -60, -60).click().perform()
    page.until(lambda: page.texts(".target") and page["valence"].get_attribute("value") != "12")
    page.browser.find_element("css selector", ".swap").click()
    page.browser.find_element("css selector", "#saving summary").click()
    for button, name in (("save-chat", "conversation.jsonl"), ("save-direction", "direction.safetensors")):
        page[button].click()
        page.until((tmp_path / name).exists)
    assert json.loads((tmp_path / "conversation.jsonl").read_text()) == {"messages": chat([AWKWARD, plain])}
    table = me.read(bench.model(), bench.axes, tmp_path / "conversation.jsonl", unchecked=True)
    assert table["emotion"][0] in page.texts(".head")[0]
    assert me.Direction.load(tmp_path / "direction.safetensors", bench.axes.site.layer).scale > 0


def test_stop_keeps_the_part_that_was_written(page, endless):
    page.send("Go on.")
    page.until(lambda: AWKWARD in "".join(page.texts()))
    page["stop"].click()
    assert endless.wait(20)
    page.settled(2)
    assert page.texts()[1].startswith(AWKWARD) and not page.texts("#chat img, .text b, #chat a")


def test_leaving_the_page_stops_its_reply(page, endless):
    page.send("Go on.")
    page.until(lambda: AWKWARD in "".join(page.texts()))
    page.browser.get("about:blank")
    assert endless.wait(20)


def test_a_transcript_opens_and_outlives_bad_input_and_a_reload(page, tmp_path):
    turns = ["The boiler broke.", AWKWARD]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": chat(turns)}))
    page.browser.find_element("css selector", "#opening summary").click()
    page["file"].send_keys(str(tmp_path / "chat.jsonl"))
    page.settled(2)
    page.put("pasted", '[{"role": "user", "content": ')
    page["paste"].click()
    page.until(lambda: "JSON" in page["error"].text)
    page.send("word " * 9000)
    page.until(lambda: "the limit is" in page["error"].text)
    assert page.texts() == turns and page["message"].get_attribute("value") == "word " * 9000
    page.open()
    page.settled(2)
    assert page.texts() == turns
