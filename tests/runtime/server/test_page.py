"""The page at /ui, in a real browser."""

import threading

import numpy as np
import pytest

from browser import CONTROL, ENTER, ESCAPE, SHIFT, TAB, open_browser
from chats import Script, chat_session
from kvport.decode.sequence import SequenceGroup
from servers import served_toy, wait_until
from toy import reciting, toy_session

PROMPT = "<img src=x onerror='document.title=1'><b>bold</b>"
ANSWER = "<script>document.title=2</script> é🙂 & the rest"
IDLE = "!document.querySelector('#generate').disabled"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def chat(browser):
    """The script of a chat model whose page is open."""
    with served_toy(chat_session(script := Script("One."), "no tools")) as server:
        visit(browser, server.url)
        yield script
        assert browser.errors() == []


def visit(browser, url):
    """Open the page with nothing stored: an earlier server may have had the same port."""
    browser.forget(url)
    browser.errors()
    browser.emulate(900, 600)
    browser.open(url)
    loaded(browser)


def loaded(browser):
    browser.wait_for("document.querySelector('#model')?.textContent")


def send(browser, text):
    """Give the status line, once the answer is over."""
    browser.type("#prompt", text)
    browser.click("#generate")
    browser.wait_for(IDLE)
    return browser.text("#status")


def texts(browser, selector):
    return browser.evaluate(f"[...document.querySelectorAll({selector!r})].map((one) => one.textContent.trim())")


def shows(browser, *turns):
    browser.wait_for(IDLE)
    wait_until(lambda: texts(browser, ".user, .text") == list(turns), 20)


def value(browser, selector):
    return browser.evaluate(f"document.querySelector({selector!r}).value")


def focused(browser):
    return browser.evaluate("document.activeElement.id || document.activeElement.textContent")


def test_a_text_streams_and_stops_and_the_key_lasts_as_long_as_the_tab(browser):
    gate, cut = threading.Event(), ANSWER.index(" ")

    def scorer(tokens):
        if len(tokens) > len(PROMPT) + cut - 1:
            gate.wait(60)
        return reciting(ANSWER)(tokens[len(PROMPT) - 1 :])

    with served_toy(toy_session(scorer, eos_ids=[0], cache="none"), api_key="secret") as server:
        visit(browser, server.url)
        assert ("API key" in send(browser, PROMPT), focused(browser)) == (True, "key")
        browser.type("#key", "secret\n")
        wait_until(lambda: texts(browser, ".completion") == [ANSWER[:cut]])
        browser.click("#stop")
        wait_until(lambda: browser.text("#status") == "Stopped")
        assert focused(browser) == "prompt"

        gate.set()
        browser.click(".again")
        shows(browser, PROMPT + ANSWER)
        assert browser.evaluate("[document.title, document.querySelectorAll('.text span *').length]") == ["kvport", 0]

        browser.reload()
        loaded(browser)
        assert value(browser, "#key") == "secret"
        browser.new_tab()
        browser.open(f"{server.url}/ui")
        shows(browser, PROMPT + ANSWER)
        assert (value(browser, "#key"), "secret" in browser.evaluate("JSON.stringify(localStorage)")) == ("", False)


def test_markdown_is_shown_and_html_stays_text(browser):
    answer = (
        f"{ANSWER}\n\n- **a**\n- ![b](http://other.example/b.png) [c](javascript:alert(1))\n\n```py\nx = 1 < 2\n```"
    )
    script = Script(f"<ponder>{PROMPT}</ponder>{answer}")
    with served_toy(chat_session(script, "qwen 3")) as server:
        assert "usage" in server.http.get("/").json()
        visit(browser, server.url)
        browser.type("#system", "Be brief.")
        assert "ended its answer" in send(browser, PROMPT)
        wait_until(lambda: texts(browser, ".text pre") == ["x = 1 < 2"] and texts(browser, ".tail") == [""])
        assert texts(browser, ".user, .thinking, .text p, .text li strong, .text a") == [
            PROMPT,
            PROMPT,
            ANSWER,
            "a",
            "b",
        ]
        assert browser.evaluate("document.querySelectorAll('#output :is(img, b, script)').length") == 0

        for button, copied in ((".code .copy", "x = 1 < 2"), ("article > .tools .copy", answer)):
            browser.click(button)
            browser.wait_for(f"document.querySelector({button!r}).textContent === 'Copied'")
            browser.type("#prompt", "")
            browser.press(CONTROL + "v")
            assert value(browser, "#prompt") == copied
        send(browser, "And?")
        assert all(text in script.prompt for text in ("system\nBe brief.", PROMPT, answer))
        assert browser.errors() == []


def test_nothing_typed_is_lost_to_a_reload_a_new_chat_back_or_the_template_switch(browser, chat):
    browser.type("#system", "Be brief.")
    browser.type("#temperature", "0,5")
    send(browser, "First?")
    browser.type("#prompt", "A draft")
    for leave, come_back in (("#output", browser.reload), ("#new", browser.back), ("#chat", browser.back)):
        browser.click(leave)
        if leave != "#output":
            shows(browser)
        come_back()
        loaded(browser)
        shows(browser, "First?", "One.")
        assert [value(browser, name) for name in ("#prompt", "#system", "#temperature")] == [
            "A draft",
            "Be brief.",
            "0,5",
        ]
    send(browser, "Second?")
    assert all(text in chat.prompt for text in ("Be brief.", "First?", "One.", "Second?"))


def test_a_chat_is_deleted_with_an_undo(browser, chat):
    send(browser, "First?")
    browser.click("#new")
    send(browser, "Second?")
    assert (texts(browser, "#list a"), "First?" in chat.prompt) == (["Second?", "First?"], False)
    browser.click("#list li:first-child .delete")
    shows(browser)
    browser.press(ENTER)  # The focus is on the undo.
    shows(browser, "Second?", "One.")
    browser.click("#list li:first-child .delete")
    browser.reload()
    loaded(browser)
    assert (texts(browser, "#list a"), "Second" in browser.evaluate("JSON.stringify(localStorage)")) == (
        ["First?"],
        False,
    )


def test_editing_and_asking_again_replace_what_follows_with_an_undo(browser, chat):
    send(browser, "Frist?")
    send(browser, "Second?")
    chat.say("Two.")
    browser.click("article:last-child .again")
    shows(browser, "Frist?", "One.", "Second?", "Two.")
    assert (chat.prompt.count("Second?"), chat.prompt.count("One.")) == (1, 1)

    browser.click("article:first-child .edit")
    browser.type(".editor textarea", "First?")
    browser.reload()
    loaded(browser)
    browser.click(".editor .primary")
    shows(browser, "First?", "Two.")
    assert not any(text in chat.prompt for text in ("Frist?", "Second?", "One."))
    chat.say("Three.")
    browser.click(".again")
    shows(browser, "First?", "Three.")
    browser.click("#undo")
    shows(browser, "First?", "Two.")
    browser.click("#undo")
    shows(browser, "Frist?", "One.", "Second?", "Two.")


def test_the_keyboard_alone_and_a_phone(browser, chat):
    browser.press("a", SHIFT + ENTER, "b", ENTER)
    shows(browser, "a\nb", "One.")
    assert focused(browser) == "prompt"
    browser.press(*[SHIFT + TAB] * 3, ENTER, ESCAPE)
    assert focused(browser) == "Edit"
    browser.press(ENTER, CONTROL + "a", "c", ENTER)
    shows(browser, "c", "One.")

    browser.emulate(360, 640, touch=True)
    browser.type("#prompt", "مرحبا\nبك")
    assert value(browser, "#prompt") == "مرحبا\nبك"
    assert browser.evaluate("getComputedStyle(document.querySelector('#prompt')).direction") == "rtl"


def test_an_error_in_the_middle_of_a_stream_keeps_the_text_so_far(browser):
    script, broken = Script("Half of it."), [True]

    def scorer(tokens):
        logits = script(tokens)
        return logits * np.nan if broken and len(tokens) - len(script.prompt_ids) == 4 else logits

    with served_toy(chat_session(scorer, "no tools")) as server:
        visit(browser, server.url)
        assert "NaN" in send(browser, "Go.")
        shows(browser, "Go.", "Half")
        assert browser.text(".ending.error").startswith("Cut off by an error.")
        broken.clear()
        browser.click(".again")
        shows(browser, "Go.", "Half of it.")
    assert "cannot be reached" in send(browser, "More.")
    shows(browser, "Go.", "Half of it.", "More.", "")


def test_a_message_shows_at_once_and_waits_out_a_full_queue(browser):
    script, gate = Script("At last."), threading.Event()
    session = chat_session(lambda tokens: gate.wait(60) and script(tokens), "no tools")
    with served_toy(session, batch_size=1, queue=0) as server:
        visit(browser, server.url)
        with server.begin("/v1/completions", b'{"prompt": "a", "max_tokens": 1}'):
            wait_until(lambda: server.places() == 1)
            browser.type("#prompt", "Hello?\nNext")
            browser.wait_for("document.querySelector('.ending')?.textContent.includes('queue is full')")
            assert (texts(browser, ".user"), value(browser, "#prompt")) == (["Hello?"], "Next")
            gate.set()
            shows(browser, "Hello?", "At last.")


def test_it_follows_a_long_answer_and_says_what_did_not_fit(browser):
    with served_toy(chat_session(Script("line\n" * 100), "no tools", context_length=400)) as server:
        visit(browser, server.url)
        browser.emulate(360, 640)
        browser.click("#show-settings")
        browser.type("#max_tokens", "200\n")
        assert "token limit" in send(browser, "w" * 60)
        box = "document.querySelector('#output')"
        browser.wait_for(f"{box}.scrollTop > 0 && {box}.scrollHeight - {box}.scrollTop - {box}.clientHeight < 2")
        assert browser.evaluate(f"document.documentElement.scrollWidth <= 360 && {box}.scrollWidth <= 360")
        assert "Shorten it" in send(browser, "w" * 400)
        assert "context is full" in send(browser, "More.")
        assert "Start a new chat" in send(browser, "More.")


def test_it_says_when_text_leaves_the_context_and_when_the_model_changes(browser):
    session = chat_session(Script("word " * 12), "no tools", context_length=100)
    with served_toy(session, defaults={"overflow": "slide", "max_new_tokens": 60}) as server:
        visit(browser, server.url)
        send(browser, "w" * 40)
        send(browser, "More.")
        assert ["outgrew" in texts(browser, ".note")[0], "dropped" in texts(browser, ".note")[1]] == [True, True]
        # What the browser holds if the chat was begun before the server restarted with other weights.
        browser.evaluate(
            "Object.entries(localStorage).forEach(([name, text]) => "
            """localStorage.setItem(name, text.replaceAll('"fingerprint":null', '"fingerprint":"old"')))"""
        )
        browser.reload()
        browser.wait_for("document.querySelector('#status').textContent.includes('another model')")
        send(browser, "More.")
        assert "another model" in browser.text("article:last-child .note")


def test_a_bad_setting_is_named_and_focused_and_a_large_seed_is_kept(browser, monkeypatch):
    seeds, start = [], SequenceGroup.start
    with served_toy(toy_session(), max_tokens=2) as server:
        monkeypatch.setattr(
            SequenceGroup, "start", lambda *given, **rest: seeds.append(given[2]) or start(*given, **rest)
        )
        visit(browser, server.url)
        for field, typed, label in (
            ("seed", "1e3", "Seed"),
            ("seed", 2**64, "Seed"),
            ("temperature", 10**9, "Temperature"),
        ):
            browser.type(f"#{field}", str(typed))
            assert (send(browser, "a").startswith(label), focused(browser)) == (True, field)
            browser.type(f"#{field}", "1")
        browser.type("#seed", str(2**64 - 3))
        send(browser, "a")
    assert seeds == [2**64 - 3]


def test_another_page_may_call_only_a_server_that_allows_it(browser):
    call = """fetch('%s/', {method: 'POST', headers: {Authorization: 'Bearer a'}, body: '{"prompt": "a"}'})"""
    with served_toy(toy_session(), max_tokens=1) as closed, served_toy(toy_session(), max_tokens=1) as site:
        browser.open(f"{site.url}/health")
        with served_toy(toy_session(), max_tokens=1, origins=[site.url]) as opened:
            outcomes = [
                browser.evaluate(call % one.url + ".then((r) => r.status, () => 0)") for one in (opened, closed)
            ]
    assert outcomes == [200, 0]
