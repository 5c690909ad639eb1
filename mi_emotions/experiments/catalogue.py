"""The stored experiments by name, in the order in which they run and are reported."""

from mi_emotions.experiments.circumplex import Circumplex
from mi_emotions.experiments.features import Features
from mi_emotions.experiments.flip_test import FlipTest
from mi_emotions.experiments.layer_dissociation import LayerDissociation
from mi_emotions.experiments.results import Result
from mi_emotions.experiments.steering import Steering
from mi_emotions.experiments.train_sae import TrainedSae

RESULTS: dict[str, type[Result]] = {
    kind.experiment: kind for kind in (Circumplex, TrainedSae, Features, FlipTest, LayerDissociation, Steering)
}
