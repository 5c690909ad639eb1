"""Steering with a planted writer in place of the model and its scorers: choosing and judging run unchanged."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch

import mi_emotions as me
from calibration.worlds import Draw, World
from mi_emotions.experiments.steering.dose import steer_dose
from mi_emotions.experiments.steering.score import RANDOM_DIRECTIONS, describe_sweep, score_verdict
from mi_emotions.experiments.steering.stories import steer_stories
from mi_emotions.experiments.steering.trials import AXES, Trials
from mi_emotions.methods.axes import Axes, Site
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Edit, ModelId

D_MODEL, READING_LAYER = 256, 16
MODEL = ModelId("planted", None, "0", D_MODEL, 20)


@dataclass
class Writer(Trials):
    """Its stories are two numbers, valence and arousal, which the scorers read back."""

    study: me.Study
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
    """The strengths at which perplexity reaches 1.5 times the baseline's."""
    ablation: float = 0.0
    asking: float = 3.0
    model = SimpleNamespace(n_layers=MODEL.n_layers, ablation=lambda direction, share: Edit(direction, ablation=share))

    def __post_init__(self):
        self.random = np.random.default_rng(self.study.seed)
        self.slopes = self.stray * self.random.normal(size=(2, D_MODEL))
        self.slopes[:, :2] += [[self.gain, self.leak], [self.leak, self.gain]]
        self.stories = {}

    def _story(self, trial):
        key, strength = (trial.seed, trial.request, trial.edit), trial.edit.strength if trial.edit else 0
        if trial.seed not in self.stories:
            self.stories[trial.seed] = self.random.normal(0, 0.7, 2)
        if key not in self.stories:
            perplexity = 1.5 ** ((strength / self.breaks[strength > 0]) ** 2)
            scores = self.stories[trial.seed] + self.random.normal(0, 0.7, 2) - self.harm * np.log2(perplexity)
            if trial.edit:
                pushed = self.slopes @ trial.edit.direction.vector.numpy() * strength
                scores += pushed * self.by_layer.get(trial.edit.direction.layer, 1) + self.ablation * bool(
                    trial.edit.ablation
                )
            if trial.request:
                scores[AXES.index(trial.axis)] += self.asking * trial.strength
            self.stories[key] = {
                "text": "{} {}".format(*scores),
                "perplexity": 5 * perplexity * np.exp(self.random.normal(0, 0.1)),
            }
        return self.stories[key]

    def write(self, trials, label):
        names = ("axis", "condition", "strength", "prompt", "seed", "direction")
        rows = pd.DataFrame([{name: getattr(t, name) for name in names} | self._story(t) for t in trials])
        return rows.assign(tokens=48, repetition=0.2), [Prompt((), 0, 0)] * len(trials)

    def score(self, axis, texts, masked=False):
        return np.array([float(text.split()[AXES.index(axis)]) for text in texts])


def axes_at(layer):
    pair, zero = torch.eye(2, D_MODEL), torch.zeros(D_MODEL)
    site = Site(MODEL, layer, "story", "", "")
    return Axes(site, AXES, "sigma", ("a", "b"), pair, torch.ones(2), zero, pair, zero + 1, pair, zero[:2])


PLANE = SimpleNamespace(axes_at=axes_at, numbers=SimpleNamespace(chosen_layer=READING_LAYER))


def dose(seed, **planted):
    return Draw(steer_dose(Writer(me.Study(seed=seed), **planted), PLANE)[1])


def stories(seed, seeds=12, r=0.9, **planted):
    writer = Writer(me.Study(seed=seed, steering={"study_seeds": seeds}), **planted)
    numbers, verdicts, *_ = steer_stories(writer, axes_at(13), dict.fromkeys(AXES, r))
    shift = numbers.valence.ablation, writer.ablation
    return Draw(verdicts, {"A paired shift, over 12 seeds": shift} if seeds == 12 else {})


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
OURS, THEIRS = "valence arousal", "study_valence study_arousal"
CLAIMS = f"{THEIRS} study_independent study_ablation"
WORLDS = [
    world("fitted axes that steer", partial(dose, gain=0.4, stray=0.02), true=OURS),
    world("fitted axes that do nothing", dose, false=OURS),
    world("fitted axes like any other direction", partial(dose, stray=0.15), false=OURS),
    world("fitted axes that only hurt fluency, mostly on one side", partial(dose, harm=5, breaks=(-5, 20)), false=OURS),
    world("fitted axes that steer a little", partial(dose, gain=0.11), weak=OURS),
    world("scorers that see nothing", partial(dose, asking=0), weak=OURS),
    world(
        "principal axes that steer",
        partial(stories, gain=2, ablation=2.5, stray=0.05),
        true=f"{THEIRS} study_ablation",
        weak="study_independent",
    ),
    world("principal axes that steer, on 60 seeds", partial(stories, gain=2, ablation=2.5, seeds=60), true=CLAIMS),
    world("principal axes that do nothing", stories, false=CLAIMS),
    world("principal axes like any other direction", partial(stories, stray=0.6), false=CLAIMS),
    world(
        "principal axes that move both scores", partial(stories, gain=2, leak=2), true=THEIRS, false="study_independent"
    ),
    world("principal axes that only hurt fluency", partial(stories, harm=3, breaks=(-1.2, 20)), false=CLAIMS),
    world("principal axes that steer a little", partial(stories, gain=0.45, ablation=1.1), weak=CLAIMS),
    world("components that are not the axes", partial(stories, r=0.1), weak=CLAIMS),
    world("a good-news direction that steers", partial(score, slope=3), true="score"),
    world("a good-news direction like any other", score, false="score"),
    world("a good-news direction just past the others", partial(score, slope=1.05, prompts=10), weak="score"),
]
