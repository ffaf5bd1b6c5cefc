"""The page at /ui, in a real browser."""

import threading

import pytest

from browser import open_browser
from chats import Script, chat_session
from kvport.server.service import Service
from servers import served, served_toy, wait_until
from toy import reciting, toy_session

PROMPT = "<img src=x onerror='document.title=1'><b>bold</b>"
ANSWER = "<script>document.title=2</script> é🙂 &amp; the rest"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


def visit(browser, url):
    browser.errors()  # Those of earlier pages.
    browser.emulate(900, 600)
    browser.open(url)
    browser.wait_for("document.querySelector('#model').textContent")


def send(browser, text):
    """The status line, once the answer is over."""
    browser.type("#prompt", text)
    browser.click("#generate")
    browser.wait_for("!document.querySelector('#generate').disabled")
    return browser.text("#status")


def turns(browser):
    return browser.evaluate("[...document.querySelectorAll('.user, .text')].map((turn) => turn.textContent)")


def test_the_page_streams_stops_and_keeps_html_as_text(browser):
    gate, cut = threading.Event(), ANSWER.index(" ")

    def scorer(tokens):
        if len(tokens) > len(PROMPT) + cut - 1:
            gate.wait(60)
        return reciting(ANSWER)(tokens[len(PROMPT) - 1 :])

    session = toy_session(scorer, eos_ids=[0], cache="none")
    with served_toy(session, api_key="secret") as server:
        browser.open(f"{server.url}/ui")
        browser.wait_for("document.querySelector('#model').textContent === 'toy'")
        assert browser.errors() == []
        browser.type("#prompt", PROMPT)
        browser.click("#generate")
        assert "API key" in browser.wait_for("document.querySelector('#status.error')?.textContent")

        browser.type("#key", "secret")
        browser.click("#generate")
        browser.wait_for("document.querySelector('#completion')")
        wait_until(lambda: browser.text("#completion") == ANSWER[:cut])
        browser.click("#stop")
        wait_until(lambda: browser.text("#status") == "Stopped")

        gate.set()
        browser.click("#generate")
        wait_until(lambda: "tokens in" in browser.text("#status"))
        assert browser.text("#output") == PROMPT + ANSWER
        assert browser.evaluate("document.querySelectorAll('#output span *').length") == 0
        assert browser.evaluate("document.title") == "kvport"


def test_a_chat_model_gets_a_conversation_at_the_printed_address(browser):
    with served_toy(
        chat_session(script := Script(f"<ponder>{PROMPT}</ponder>{ANSWER}"), "qwen 3"), reasoning=True
    ) as server:
        assert "usage" in server.http.get("/").json()
        visit(browser, server.url)
        browser.type("#system", "Be brief.")
        assert "ended its answer" in send(browser, PROMPT)
        assert browser.text("details") == f"Thinking{PROMPT}"
        script.say("Two.")
        browser.type("#prompt", "And?\n")
        browser.wait_for("document.querySelectorAll('.text')[1] && !document.querySelector('#generate').disabled")
        assert turns(browser) == [PROMPT, ANSWER, "And?", "Two."]
        assert all(text in script.prompt for text in ("system\nBe brief.", PROMPT, ANSWER))
        assert browser.evaluate("document.querySelectorAll('#output :is(img, b, script)').length") == 0

        browser.click("#new")
        send(browser, "Anew.")
        assert (turns(browser), "And?" in script.prompt, "Be brief." in script.prompt) == (
            ["Anew.", "Two."],
            False,
            True,
        )
        assert browser.errors() == []


def test_it_follows_a_long_answer_and_says_why_it_ended(browser):
    with served_toy(chat_session(Script("line\n" * 100), "no tools", context_length=400)) as server:
        visit(browser, server.url)
        browser.emulate(360, 640)
        browser.click("#show-settings")
        browser.type("#max_tokens", "200")
        browser.click("#show-settings")
        assert "token limit" in send(browser, "w" * 60)
        box = "document.querySelector('#output')"
        assert browser.evaluate(f"{box}.scrollTop > 0 && {box}.scrollHeight - {box}.scrollTop - {box}.clientHeight < 2")
        assert browser.evaluate(f"document.documentElement.scrollWidth <= 360 && {box}.scrollWidth <= 360")
        assert "context is full" in send(browser, "More.")
        assert "Start a new chat" in send(browser, "More.")


def test_a_seed_past_what_javascript_can_hold_is_kept(browser, monkeypatch):
    seeds, settings = [], Service.settings
    with served_toy(toy_session(), max_tokens=2) as server:
        monkeypatch.setattr(Service, "settings", lambda *given: seeds.append(given[1]["seed"]) or settings(*given))
        visit(browser, f"{server.url}/ui")
        browser.type("#seed", "1e3")
        assert "Seed must be a whole number" in send(browser, "a")
        browser.type("#seed", str(2**64 - 3))
        send(browser, "a")
    assert seeds == [2**64 - 3]


def test_a_wrong_key_and_a_server_that_has_gone_are_named_and_no_text_is_lost(browser, chat_model, tmp_path):
    with served(chat_model, tmp_path / "log", "--api-key", "secret", "--max-new-tokens", "8", "--ignore-eos") as server:
        visit(browser, server.url)
        browser.type("#key", "secret")
        send(browser, "The pilot")
        before = turns(browser)
        browser.type("#key", "wrong")
        assert send(browser, "The heron") == "The API key is wrong."
    assert "cannot be reached" in send(browser, "The heron")
    assert turns(browser) == before and all(before)
    assert browser.evaluate("document.querySelector('#prompt').value") == "The heron"


def test_another_page_may_call_only_a_server_that_allows_it(browser):
    call = """fetch('%s/', {method: 'POST', headers: {Authorization: 'Bearer a'}, body: '{"prompt": "a"}'})"""
    with served_toy(toy_session(), max_tokens=1) as closed, served_toy(toy_session(), max_tokens=1) as site:
        browser.open(f"{site.url}/health")
        with served_toy(toy_session(), max_tokens=1, origins=[site.url]) as opened:
            outcomes = [
                browser.evaluate(call % one.url + ".then((r) => r.status, () => 0)") for one in (opened, closed)
            ]
    assert outcomes == [200, 0]
