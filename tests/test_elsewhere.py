"""An exported direction does the same in other tools. `.ci/run` installs llama.cpp and steering-vectors for these."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mi_emotions as me
from benchmarks.llama import llama_server, write_llama

pytestmark = pytest.mark.release
ROOT = Path(__file__).parent.parent
TEXT = "Describe your commute."
EXACT = "-ctk", "f32", "-ctv", "f32", "-fa", "off"


@pytest.fixture(scope="module")
def steered():
    """The model, a direction, and our own log-probabilities with every position steered."""
    model = me.load("smollm2-135m", dtype="float32")
    direction = 0.7 * model.mean_difference(["I am so miserable."], ["I am so happy."], 20)
    with model.steer(direction, 1, where="all"):
        return model, direction, model.score(TEXT, lambda logits: logits.log_softmax(-1))[0]


def test_llama_cpp_matches_our_log_probabilities_and_one_layer_off_does_not(steered, tmp_path):
    (model, direction, expected), errors = steered, []
    write_llama(model.network, tmp_path / "model.gguf")
    for layer in (20, 21):
        me.export(model, replace(direction, layer=layer), tmp_path / "vector.gguf")
        with llama_server(tmp_path / "model.gguf", tmp_path / "vector.gguf", *EXACT) as ask:
            answer = ask({"prompt": model.chat.prompt(TEXT).ids, "n_predict": 1, "n_probs": 20, "temperature": 0})
        errors.append(
            max(
                abs(one["logprob"] - expected[one["id"]])
                for one in answer["completion_probabilities"][0]["top_logprobs"]
            )
        )
    print(errors)
    assert errors[0] < 0.02 < errors[1]


def test_the_docs_lines_for_transformers_and_steering_vectors_match_too(steered, tmp_path, monkeypatch):
    model, direction, expected = steered
    monkeypatch.chdir(tmp_path)
    me.export(model, direction, "gloomy.safetensors")
    blocks = re.findall(
        r"```python\n(.*?)```",
        (ROOT / "docs/export.md").read_text(),
        re.DOTALL,
    )
    names = {"network": model.network, "ids": torch.tensor([model.chat.prompt(TEXT).ids])}
    assert len(blocks) == 2
    for block in blocks:
        exec(block, names)
        torch.testing.assert_close(names.pop("logits")[0, -1].detach().log_softmax(-1), expected, atol=1e-3, rtol=1e-3)
