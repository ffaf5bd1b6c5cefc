"""The page's files, and its Markdown."""

import pytest

from kvport.server.page import MAX_MARKDOWN_CHARACTERS, render_markdown
from servers import served_toy
from toy import toy_session


def test_the_files_are_open_and_rendering_needs_the_key():
    with served_toy(toy_session(), api_key="secret") as server:

        def rendered(text, key="secret"):
            return server.http.post("/ui/markdown", json={"text": text}, headers={"Authorization": f"Bearer {key}"})

        assert server.http.get("/ui/main.js").headers["content-type"].startswith("text/javascript")
        assert server.http.get("/ui/page.py").status_code == 404
        assert rendered("a | b\n--|--\n<i> | *c*").json()["html"].count("<td>&lt;i&gt;</td>\n<td><em>c</em></td>") == 1
        assert rendered("a", key="wrong").status_code == 401
        assert rendered("a" * (MAX_MARKDOWN_CHARACTERS + 1)).status_code == 400


@pytest.mark.parametrize(
    "text",
    ["|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 200, f"[a]: http://{'b' * 500}\n\n" + "[a] " * 200],
    ids=["table", "references"],
)
def test_a_short_text_does_not_swell(text):
    assert len(render_markdown(text)) < 5 * len(text)
