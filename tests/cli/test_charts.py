"""Charts of the candidates at each step."""

from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from kvport_cli.output.charts import Choice, Step, heatmap, save_charts, steps_of
from toy import chaotic


def pictures(folder="."):
    paths = sorted(Path(folder).glob("*/*.png"))
    assert all(imread(path).std() > 0 for path in paths)
    return [path.name for path in paths]


def test_steps_hold_the_models_probabilities_and_the_recent_text(toy):
    model, ids = toy(), list("漢\n a".encode())
    events = list(model.events([ids], top=3, max_new_tokens=8, temperature=1.5, seed=0))
    steps = steps_of(model.tokenizer, ids, events, last_k_tokens=6)
    assert steps[0].recent == "\\u6f22↵␣a"
    assert {len(step.choices) for step in steps} == {3, 4}
    for step, token in zip(steps, events[-1].result.token_ids, strict=True):
        probabilities = torch.from_numpy(chaotic(ids)).softmax(-1)
        assert [choice.probability for choice in step.choices[:3]] == pytest.approx(
            probabilities.topk(3)[0].tolist(), rel=1e-4
        )
        (chosen,) = (choice for choice in step.choices if choice.chosen)
        assert chosen.probability == pytest.approx(probabilities[token].item(), rel=1e-4)
        ids.append(token)


def test_the_chosen_cell_is_framed():
    steps = [Step(n + 1, "", [Choice("a", 0.5, n == 0), Choice("b", 0.3, n == 1)]) for n in range(2)]
    (axes,) = heatmap(steps).axes
    assert np.floor([patch.get_xy() for patch in axes.patches]).tolist() == [[0, 0], [1, 1]]


def test_a_long_heatmap_is_paged(cli, toy):
    toy()
    cli.text("run", "m", "--prompt", "a", "--max-new-tokens", 33, "--show_heatmaps", "--last_k_tokens", 3)
    assert pictures() == ["heatmap-001.png", "heatmap-002.png"]


def test_a_bar_chart_for_each_step_of_each_sample(cli, toy):
    toy()
    cli.text(
        "run",
        "m",
        "--prompt",
        "a",
        "--max-new-tokens",
        2,
        "--num-samples",
        2,
        "--chart_type",
        "barchart",
        "--out-dir",
        "o",
    )
    assert pictures("o") == [f"sample-{sample}-barchart-000{step}.png" for sample in (1, 2) for step in (1, 2)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["heatmap", "barchart"])
def test_text_is_not_read_as_mathematics(toy, tmp_path, kind):
    model, ids = toy(), list("$\\bad{$ 🙂\x00".encode())  # Not valid as mathtext, so parsing it would raise.
    steps = steps_of(model.tokenizer, ids, list(model.events([ids], top=3, max_new_tokens=1)), last_k_tokens=20)
    assert steps[0].recent.startswith("$\\bad{$")
    assert [imread(path).ndim for path in save_charts(kind, steps, tmp_path)] == [3]
