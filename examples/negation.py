"""Does the model hear "not"? Run it with `mi-emotions run examples/negation.py --model smollm2-135m`."""

import pandas as pd

import mi_emotions as me


class Settings(me.Settings):
    words: list[str] = ["happy", "pleased", "proud", "well", "safe", "lucky", "hopeful", "fine", "loved", "welcome"]
    """Pleasant words, each of which is read with and without "not"."""


class Numbers(me.Numbers):
    drop: me.Estimate
    p: float


class Negation(me.Result[Numbers]):
    drops: pd.DataFrame


def run(job: me.Job[Settings]) -> Negation:
    metric = me.valence_score(job.model.chat, ["great", "glad"], ["sorry"])

    def score(word):
        plain, negated = job.model.score([f"I am {word} today.", f"I am not {word} today."], metric)
        return {"drop": (plain - negated)[None]}

    drops = me.gather(job.map("Scoring words", job.settings.words, score), "drop").numpy()
    numbers = Numbers(drop=me.statistics.mean(drops), p=me.statistics.paired_p(drops, job.study.seed))
    verdict = me.Verdict(
        claim="Negating a pleasant word lowers the valence score",
        verdict=numbers.drop.positive(matters=0.5),
        evidence=f"The score drops by {numbers.drop} nats (p = {numbers.p:.2g}).",
        rule="Holds if the drop is at least 0.5 nats and its interval over words lies above 0.",
    )
    return Negation(job.record(numbers, {"drop": verdict}), pd.DataFrame({"word": job.settings.words, "drop": drops}))


def blocks(result: Negation):
    return [me.Table("The drop for each word, in nats.", result.drops.round(2).to_dict("records"))]


negation = me.Experiment(
    "negation", 'Does the model hear "not"?', me.Code(run, Negation, blocks), Settings, precise=True
)
