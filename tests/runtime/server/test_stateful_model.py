"""A served model with fixed-size state, and a draft."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from servers import served
from state_files import HYBRID, greedy, write_state_file


@pytest.mark.slow
def test_clients_get_what_they_would_alone_though_the_file_is_written_over(tmp_path):
    path, draft = (write_state_file(tmp_path / name, HYBRID) for name in ("model.onnx", "draft.onnx"))
    prompts = [[*range(40), *[seed] * seed] for seed in range(1, 13)]
    with served(path, tmp_path / "log", "--draft", str(draft)) as server, ThreadPoolExecutor(6) as pool:

        def complete(prompt):
            return server.openai().completions.create(model="m", prompt=prompt, temperature=0, max_tokens=30)

        if sys.platform == "linux":
            path.write_bytes(b"")
        for prompt, answer in zip(prompts, pool.map(complete, prompts), strict=True):
            alone = bytes(greedy(prompt, 30, HYBRID)).decode(errors="replace")
            assert answer.choices[0].text == alone
        assert server.metric("kvport_reused_tokens_total") >= 40 * 6
