"""An exported direction does the same in other tools. `.ci/run` installs llama.cpp and steering-vectors for these."""

import json
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from einops import rearrange

import mi_emotions as me

pytestmark = pytest.mark.release
ROOT = Path(__file__).parent.parent
TEXT = "Describe your commute."
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def steered():
    """The model, a direction, and our own log-probabilities with every position steered."""
    model = me.load("smollm2-135m", dtype="float32")
    direction = 0.7 * model.mean_difference(["I am so miserable."], ["I am so happy."], 20)
    with model.steer(direction, 1, where="all"):
        return model, direction, model.score(TEXT, lambda logits: logits.log_softmax(-1))[0]


def write_llama(network, path):
    config, writer = network.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(512)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([f"t{n}" for n in range(config.vocab_size)])
    writer.add_token_merges(["t 1"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves the rotary halves
            weight = rearrange(weight, "(head half at) d -> (head at half) d", half=2, at=config.head_dim // 2)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.detach().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


@contextmanager
def llama_server(weights, vector):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = ["llama-server", "-m", weights, "--control-vector", vector, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(
        [*words, "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-warmup", "--log-disable"]
    ) as server:

        def ask(body):
            request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
            for _ in range(300):
                try:
                    return json.load(LOOPBACK.open(request))
                except urllib.error.URLError:
                    assert server.poll() is None
                    time.sleep(0.2)
            pytest.fail("llama-server did not start")

        try:
            yield ask
        finally:
            server.terminate()


def test_llama_cpp_matches_our_log_probabilities_and_one_layer_off_does_not(steered, tmp_path):
    (model, direction, expected), errors = steered, []
    write_llama(model.network, tmp_path / "model.gguf")
    for layer in (20, 21):
        me.export(model, replace(direction, layer=layer), tmp_path / "vector.gguf")
        with llama_server(tmp_path / "model.gguf", tmp_path / "vector.gguf") as ask:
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
        (ROOT / "docs/steering.md").read_text().partition("## Take a direction elsewhere")[2],
        re.DOTALL,
    )
    names = {"network": model.network, "ids": torch.tensor([model.chat.prompt(TEXT).ids])}
    assert len(blocks) == 2
    for block in blocks:
        exec(block, names)
        torch.testing.assert_close(names.pop("logits")[0, -1].detach().log_softmax(-1), expected, atol=1e-3, rtol=1e-3)
