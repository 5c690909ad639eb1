"""`python -m benchmarks.explore`: the page's wait for a first token, and what colouring costs, through its server."""

import copy
import json
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import typer

import mi_emotions as me
from benchmarks import timing
from mi_emotions.data import builtin
from mi_emotions.explore.actions import Actions
from mi_emotions.explore.server import application
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.models.chat import shared_prefix
from mi_emotions.tasks.chatting import ChatSession
from mi_emotions.tasks.workbench import Workbench

REPEATS = 5


@torch.no_grad()
def plain_pass(model, messages):
    """Transformers over the newest message, with all before it in its cache."""
    ids = model.chat.transcript(messages).ids
    known = shared_prefix(model.chat.transcript(messages[:-1]).ids, ids) if messages[:-1] else 0
    cache = model.network(torch.tensor([ids[:known]]), logits_to_keep=1).past_key_values if known else None
    times = []
    for own in [copy.deepcopy(cache) for _ in range(REPEATS)]:
        start = perf_counter()
        model.network(torch.tensor([ids[known:]]), past_key_values=own, logits_to_keep=1)
        times.append(perf_counter() - start)
    return median(times)


def main(model: str = "smollm2-360m", out: Path = Path("results")):
    bench = Workbench(me.Study(model=model, out=out), unchecked=True)
    session = ChatSession(bench)
    for part in ("axes", "probes"):
        session.compute(part)
    client = application(Actions(session), "key").test_client()

    def token_times(messages, tab, max_tokens=1):
        view, start = (
            {"messages": messages, "tab": tab, "max_tokens": max_tokens, "steer": {"valence": 1}},
            perf_counter(),
        )
        return [
            perf_counter() - start
            for line in client.post("/key/reply", json=view).response
            if "pieces" in json.loads(line)
        ]

    texts = [story.text for story in builtin.wide_stories()[::40]]
    chat = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts[:19])]
    row = {}
    for messages in (chat[:1], chat):
        waits = []
        for tab in (f"{len(messages)} {n}" for n in range(REPEATS)):
            if len(messages) > 1:  # as the page does once a reply has ended
                client.post("/key/read", json={"messages": messages[:-1], "tab": tab}).get_data()
            waits.append(token_times(messages, tab)[0])
        ours, plain = median(waits), plain_pass(bench.model(), messages)
        row[f"turn_{len(messages) // 2 + 1}"] = {"seconds": ours, "over_plain": ours / plain}
    columns = {"on": session.columns(), "off": TokenColumns()}
    gaps = {"on": [], "off": []}
    for name in [*columns] * REPEATS:
        session.columns = lambda _, name=name: columns[name]
        gaps[name] += torch.tensor(token_times(chat[:1], "", 20)).diff().tolist()
    on, off = map(median, gaps.values())
    row |= {"tokens_a_second": 1 / on, "cost_of_colours": 1 - off / on}
    timing.keep({"page": row}, out / "commands.json", bench.model().id.name)


if __name__ == "__main__":
    typer.run(main)
