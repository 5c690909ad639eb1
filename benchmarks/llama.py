"""A Llama-architecture model in llama.cpp's server, on loopback. Prompts go in as token ids."""

import json
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import gguf
import torch
from einops import rearrange

LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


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
        name, weight = names.get_name(name, try_suffixes=[".weight"]), weight.detach().cpu()
        if weight.dtype == torch.bfloat16 and weight.ndim == 2:
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, weight.float().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


@contextmanager
def llama_server(weights, vector, *options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = ["llama-server", "-m", weights, "--control-vector", vector, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*words, *map(str, options), "--no-warmup", "--log-disable"]) as server:

        def ask(body):
            request = urllib.request.Request(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode())
            for _ in range(300):
                try:
                    return json.load(LOOPBACK.open(request))
                except urllib.error.URLError:
                    assert server.poll() is None
                    time.sleep(0.2)
            raise TimeoutError("llama-server did not start")

        try:
            yield ask
        finally:
            server.terminate()
