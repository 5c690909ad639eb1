"""Steering with a planted writer in place of the model and its scorers: choosing and judging run unchanged."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

import mi_emotions as me
from calibration.worlds import Draw, World
from mi_emotions.experiments.behaviour import preferences
from mi_emotions.experiments.steering.dose import candidate_layers, steer_dose
from mi_emotions.experiments.steering.judging import AXES, REQUESTS, Judges
from mi_emotions.experiments.steering.score import RANDOM_DIRECTIONS, describe_sweep, score_verdict
from mi_emotions.experiments.steering.stories import steer_stories
from mi_emotions.methods import effects, rivals
from mi_emotions.methods.axes import Axes, ReadoutSpec
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.models.edits import Edit
from mi_emotions.models.model_id import ModelId

D_MODEL, READING_LAYER = 256, 16
MODEL = ModelId("planted", None, "0", D_MODEL, 20)


@dataclass
class Writer(TrialRunner):
    """Its stories are two numbers, valence and arousal, which `Reader` reads back."""

    seed: int = 0
    count: int = 32
    gain: float = 0.0
    """How far 1σ of an axis moves its own score."""
    leak: float = 0.0
    """How far it moves the other one."""
    by_layer: dict = field(default_factory=dict)
    """A factor on both, for the layers that have one."""
    stray: float = 0.0
    """The spread of the gain that any direction has by chance."""
    harm: float = 0.0
    """How far a doubling of perplexity lowers both scores."""
    breaks: tuple = (-7, 7)
    """The strengths at which the axes, though no other direction, bring perplexity to 1.5 times the baseline's."""
    ablated: float = 0.0
    asking: float = 3.0
    spread: float = 0.7
    """Of the prompts' own scores."""

    def __post_init__(self):
        self.random, self.prompts, self.replies = (
            np.random.default_rng(self.seed),
            {n: str(n) for n in range(self.count)},
            [],
        )
        self.slopes = self.stray * self.random.normal(size=(2, D_MODEL))
        self.slopes[:, :2] += [[self.gain, self.leak], [self.leak, self.gain]]
        self.levels = self.random.normal(0, self.spread, (self.count, 2))
        tokens = torch.from_numpy(self.random.normal(size=(D_MODEL, D_MODEL))).float().expand(MODEL.n_layers, -1, -1)
        self.model = SimpleNamespace(
            steering_edits=lambda direction, strength, **_: (Edit(direction, strength),),
            ablation=lambda direction, share: Edit(direction, ablation=share),
            reference_activations=tokens,
            reference_norm=lambda layer: 100,
        )

    def _story(self, trial):
        strength = trial.strength * (trial.condition == "steer")
        perplexity = 1.5 ** ((strength / self.breaks[strength > 0]) ** 2) * np.exp(self.random.normal(0, 0.15))
        scores = self.levels[trial.seed] + self.random.normal(0, 0.7, 2) - self.harm * np.log2(perplexity)
        for edit in trial.edits:
            pushed = self.slopes @ edit.direction.vector.numpy() * edit.strength
            scores += pushed * self.by_layer.get(edit.direction.layer, 1) + self.ablated * bool(edit.ablation)
        if trial.request:
            scores[AXES.index(trial.axis)] += self.asking * trial.strength
        return {"text": "{} {}".format(*scores), "tokens": 48, "repetition": 0.2, "perplexity": 5 * perplexity}

    def measure(self, trials, label):
        return pd.DataFrame(map(self._story, trials))


class Reader(Judges):
    def __init__(self):
        self.axes, self.scorers = list(AXES), {}

    def score(self, judge, texts):
        return np.array([float(text.split()[AXES.index(judge)]) for text in texts])


def axes_at(layer):
    pair, zero = torch.eye(2, D_MODEL), torch.zeros(D_MODEL)
    site = ReadoutSpec(MODEL, layer, "story", "", "")
    return Axes(site, AXES, "sigma", ("a", "b"), pair, torch.ones(2), zero, pair, zero + 1, pair, zero[:2])


def tuned(seed=0, layer=None, **planted):
    settings = me.Study().updated("steering", layer=layer).steering
    candidates = [axes_at(at) for at in candidate_layers(READING_LAYER, MODEL.n_layers, settings)]
    return steer_dose(Writer(seed, **planted), Reader(), candidates, settings)


def dose(seed, **planted):
    return Draw(tuned(seed, **planted)[1])


def stories(seed, count=12, r=0.9, **planted):
    writer = Writer(seed, count, **planted)
    numbers, verdicts, _ = steer_stories(writer, Reader(), axes_at(13), dict.fromkeys(AXES, r))
    return Draw(
        verdicts, {"A paired shift, over 12 seeds": (numbers.valence.ablation, writer.ablated)} if count == 12 else {}
    )


def effect(seed, rival=False, **planted):
    """Two-sided, as `me.effect` and `behaviour` are by default, on the 24 items that `behaviour` has.

    The `rival` is the arousal axis, which moves the outcome by `leak`.
    """
    writer = Writer(seed, 24, **planted)
    intervention = Intervention("valence", axes_at(13).valence, {}, REQUESTS["valence"])
    tuning, reported = effects.split(writer.prompts)
    _, ranges = effects.fluent_ranges(writer, [intervention], tuning, [1, 2, 4, 8])
    table, ranges = effects.dose_response(writer, ranges, reported)
    ends = ranges[intervention].ends
    if rival:
        table = pd.concat([table, rivals.run_rivals(writer, intervention, [axes_at(13).arousal], ends, reported)])
    table["outcome"] = Reader().score("valence", table["text"])
    verdict = effects.verdict("", effects.measure_response(table, "outcome", *ends, 0.01))
    return Draw(
        {"effect": verdict, "distinct": rivals.verdict("", verdict, rivals.measure_rivals(table, "outcome", *ends))}
    )


def predicts(seed, pleasant=0.0, other=0.0, noise=0.3):
    """Preference follows the activities' pleasantness, or some `other` trait that the probes also carry."""
    random = np.random.default_rng(seed)
    valence, traits = random.uniform(2, 8, 70), random.normal(size=(24, 3))
    values = traits[:, :2] @ np.stack([(valence - 5) / 2, random.normal(size=70)]) + random.normal(size=(24, 70))
    halves = [traits @ [pleasant, other, 0.5] + random.normal(0, noise, 24) for _ in range(2)]
    return Draw({"predicts": preferences.verdict(preferences.judge(sum(halves), halves, values, valence, seed)[0])})


def score(seed, slope=None, noise=0.3, prompts=50):
    """Each direction moves the anchor score at its own slope. With none given, good news is one more random one."""
    random = np.random.default_rng(seed)
    slopes = {f"random {n}": random.normal() for n in range(RANDOM_DIRECTIONS)}
    slopes |= {"good": random.normal() if slope is None else slope * max(map(abs, slopes.values())), "unembedding": 20}
    rows = [
        (name, 0, alpha, prompt, alpha * (own + noise * random.normal()) / 100)
        for name, own in slopes.items()
        for alpha in (-10.0, 10.0)
        for prompt in range(prompts)
    ]
    sweep = pd.DataFrame(rows, columns=["direction", "layer", "alpha", "prompt", "delta"])
    return Draw({"score": score_verdict(describe_sweep(sweep, 10.0))})


world = partial(World, "steering")
rival_world = partial(World, "effect")
rivalled = partial(effect, rival=True)
OURS, THEIRS = "valence arousal", "study_valence study_arousal"
FITTED = f"{OURS} independent"
CLAIMS = f"{THEIRS} study_independent study_ablation"
WORLDS = [
    world("fitted axes that steer", partial(dose, gain=0.4, stray=0.02), true=OURS, weak="independent"),
    world("fitted axes that steer, on 60 prompts", partial(dose, gain=0.4, count=60), true=FITTED),
    world("fitted axes that move both scores", partial(dose, gain=0.4, leak=0.4), true=OURS, false="independent"),
    world("fitted axes that do nothing", dose, false=FITTED),
    world("fitted axes like any other direction", partial(dose, stray=0.15), false=OURS),
    world("fitted axes that only hurt fluency, mostly on one side", partial(dose, harm=5, breaks=(-5, 20)), false=OURS),
    world("fitted axes that steer a little", partial(dose, gain=0.11), weak=OURS),
    world("scorers that see nothing", partial(dose, asking=0), weak=OURS),
    world(
        "principal axes that steer",
        partial(stories, gain=2, ablated=2.5, stray=0.05),
        true=f"{THEIRS} study_ablation",
        weak="study_independent",
    ),
    world("principal axes that steer, on 60 seeds", partial(stories, gain=2, ablated=2.5, count=60), true=CLAIMS),
    world("principal axes that do nothing", stories, false=CLAIMS),
    world("principal axes like any other direction", partial(stories, stray=0.6), false=CLAIMS),
    world(
        "principal axes that move both scores", partial(stories, gain=2, leak=2), true=THEIRS, false="study_independent"
    ),
    world("principal axes that only hurt fluency", partial(stories, harm=3, breaks=(-1.2, 20)), false=CLAIMS),
    world("principal axes that steer a little", partial(stories, gain=0.45, ablated=0.7), weak=CLAIMS),
    world("components that are not the axes", partial(stories, r=0.1), weak=CLAIMS),
    world("a good-news direction that steers", partial(score, slope=3), true="score"),
    world("a good-news direction like any other", score, false="score"),
    world("a good-news direction just past the others", partial(score, slope=1.05, prompts=10), weak="score"),
    World("effect", "an outcome that rises", partial(effect, gain=0.5, stray=0.03), true="effect"),
    World("effect", "an outcome that falls", partial(effect, gain=-0.5, stray=0.03), true="effect"),
    World("effect", "no effect", effect, false="effect"),
    World("effect", "a direction like any other", partial(effect, stray=0.3), false="effect"),
    World("effect", "a direction that only hurts fluency", partial(effect, harm=6, breaks=(-4.5, 40)), false="effect"),
    World("effect", "a small effect", partial(effect, gain=0.13), weak="effect"),
    World(
        "effect", "a small effect on prompts that differ widely", partial(effect, gain=0.13, spread=8), weak="effect"
    ),
    World("effect", "an outcome that asking does not move", partial(effect, asking=0), weak="effect"),
    rival_world("a rival that does little", partial(rivalled, gain=0.5, leak=0.1), true="distinct"),
    rival_world("a rival that does as much", partial(rivalled, gain=0.5, leak=0.5), false="distinct"),
    rival_world("a rival that does as much, the other way", partial(rivalled, gain=0.5, leak=-0.5), false="distinct"),
    rival_world("an idle rival, and only lost fluency", partial(rivalled, harm=6, breaks=(-4.5, 40)), false="distinct"),
    rival_world("a rival that does nearly as much", partial(rivalled, gain=0.5, leak=0.45), weak="distinct"),
    World("behaviour", "preferences follow pleasantness", partial(predicts, pleasant=1.5), true="predicts"),
    World("behaviour", "preferences follow another trait", partial(predicts, other=1.5), false="predicts"),
    World("behaviour", "preferences follow it a little", partial(predicts, pleasant=0.3), weak="predicts"),
    World("behaviour", "choices are mostly noise", partial(predicts, pleasant=1.5, noise=5), weak="predicts"),
]
