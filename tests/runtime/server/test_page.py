import threading

from browser import open_browser
from servers import served_toy, wait_until
from toy import reciting, toy_session

PROMPT = "<img src=x onerror='document.title=1'><b>bold</b>"
ANSWER = "<script>document.title=2</script> é🙂 &amp; the rest"


def test_the_page_streams_stops_and_keeps_html_as_text():
    gate, cut = threading.Event(), ANSWER.index(" ")

    def scorer(tokens):
        if len(tokens) > len(PROMPT) + cut - 1:
            gate.wait(60)
        return reciting(ANSWER)(tokens[len(PROMPT) - 1 :])

    session = toy_session(scorer, eos_ids=[0], cache="none")
    with open_browser() as browser, served_toy(session, api_key="secret") as server:
        browser.open(f"{server.url}/ui")
        browser.wait_for("document.querySelector('#model').textContent === 'toy'")
        assert browser.errors() == []
        browser.type("#prompt", PROMPT)
        browser.click("#generate")
        assert "API key" in browser.wait_for("document.querySelector('#status.error')?.textContent")

        browser.type("#key", "secret")
        browser.click("#generate")
        wait_until(lambda: browser.text("#completion") == ANSWER[:cut])
        browser.click("#stop")
        wait_until(lambda: browser.text("#status") == "Stopped")

        gate.set()
        browser.click("#generate")
        wait_until(lambda: "tokens in" in browser.text("#status"))
        assert browser.text("#output") == PROMPT + ANSWER
        assert browser.evaluate("document.querySelectorAll('#output span *').length") == 0
        assert browser.evaluate("document.title") == "kvport"
