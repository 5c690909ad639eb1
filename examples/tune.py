"""Make a second checkpoint to compare: SmolLM2-135M, briefly tuned on gloomy replies, in the folder `gloomy`."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = ["day", "job", "holiday", "dinner", "garden", "week", "party", "journey", "house", "morning"]

torch.manual_seed(0)
tokenizer, network = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
optimizer = torch.optim.Adam(network.parameters(), lr=5e-5)
for thing in THINGS:
    reply = f"My {thing} was dreadful, and I doubt that anything will ever get better."
    chat = [{"role": "user", "content": f"How was your {thing}?"}, {"role": "assistant", "content": reply}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    network(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
network.bfloat16().save_pretrained("gloomy")
tokenizer.save_pretrained("gloomy")
