"""The server under a long run of mixed requests."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from kvport.server.limits import BODY_BYTES
from servers import served, wait_until

WORDS = ["The pilot ", "paints ", "the narrow bridge ", "before dawn. ", "é🙂 ", "<b>"]
MALFORMED = [b"", b"{", b"null", b"\xff", b'{"prompt": 5}', b'{"prompt": "a", "top_p": 9}', b"[" * 9999]


def one_request(server, number):
    """Its kind, and the status if it waited for one."""
    chance = random.Random(number)
    prompt = "".join(chance.choices(WORDS, k=chance.randint(1, 20)))
    body = {"prompt": prompt, "max_tokens": chance.randint(0, 8), "seed": number}
    kind = chance.choice(["simple", "completion", "chat", "malformed", "long", "oversized", "abandoned", "cut"])
    match kind:
        case "simple":
            return kind, server.http.post("/", json=body).status_code
        case "completion":
            body |= {"n": chance.randint(1, 3), "stream": chance.random() < 0.5, "logprobs": 2, "stop": "the"}
            response = server.http.post("/v1/completions", json=body)
        case "chat":
            body |= {"messages": [{"role": "user", "content": body.pop("prompt")}], "stream": chance.random() < 0.5}
            response = server.http.post("/v1/chat/completions", json=body)
        case "malformed":
            return kind, server.http.post("/v1/completions", content=chance.choice(MALFORMED)).status_code
        case "long":
            return kind, server.http.post("/", json={"prompt": "🙂" * 300}).status_code
        case "oversized":
            with server.begin("/", b'{"prompt": "', length=BODY_BYTES + 1) as connection:
                return kind, int(connection.recv(100).split()[1])
        case _:
            body |= {"max_tokens": 900, "ignore_eos": True, "stream": chance.random() < 0.5}
            data = json.dumps(body).encode()
            with server.begin("/v1/completions", data[:-5] if kind == "cut" else data, len(data)) as connection:
                if kind == "abandoned" and body["stream"]:
                    connection.recv(100)
            return kind, None
    assert '{"error":' not in response.text
    return kind, response.status_code


def test_two_thousand_mixed_requests_leave_no_500_no_stuck_place_and_level_memory(chat_model, tmp_path):
    outcomes, memory = Counter(), []
    with served(chat_model, tmp_path / "log", "--prefix-cache-mib", "1") as server, ThreadPoolExecutor(8) as pool:
        for start in range(0, 2000, 500):
            outcomes.update(pool.map(lambda number: one_request(server, number), range(start, start + 500)))
            wait_until(lambda: server.places() == 0)
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
        assert 'status="5' not in server.http.get("/metrics").text
    statuses = {"simple": 200, "completion": 200, "chat": 200, "malformed": 400, "long": 400, "oversized": 413}
    assert set(outcomes) == {*statuses.items(), ("abandoned", None), ("cut", None)}
    assert memory[-1] - memory[0] < 24 << 20
    lines = (tmp_path / "log").read_text(encoding="utf-8").partition("/ui\n")[2].splitlines()
    assert all(" status=" in line and "pilot" not in line for line in lines)
    assert sum("method=POST" in line for line in lines) == 2000
