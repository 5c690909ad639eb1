"""Run every check on a model and the anchor words in its settings, and say how each went."""

from dataclasses import dataclass
from typing import Unpack

from mi_emotions.errors import InputError
from mi_emotions.experiments.keywords import StudyKeywords
from mi_emotions.framework.job import load_for, study_with
from mi_emotions.framework.study import Study
from mi_emotions.methods.anchors import Anchors
from mi_emotions.models.checks import CHECKS, full_recovery
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.model import Model


@dataclass(frozen=True)
class Check:
    """The outcome of one check."""

    name: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"{'ok    ' if self.passed else 'FAILED'} {self.name}: {self.detail}"


def check(model: AnyModel, study: Study | None = None, **shared: Unpack[StudyKeywords]) -> list[Check]:
    """Run each check that the experiments rely on.

    If the first fails, the others would compare infinities, and do not run.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        **shared: Any top-level setting, such as `anchors` or `dtype`.

    Example:
        >>> print(*me.check("smollm2-135m"), sep="\\n")
    """
    study = study_with(study, "", shared)
    model = load_for(model, study)
    checks: list[Check] = []
    for name, run in CHECKS.items():
        passed, detail = run(model)
        checks.append(Check(name, passed, detail))
        if not checks[0].passed:
            return checks
    checks.append(Check("full recovery", *full_recovery(model)))
    checks.append(Check("anchors", *_check_anchors(model, study)))
    return checks


def _check_anchors(model: Model, study: Study) -> tuple[bool, str]:
    """Return whether enough anchor words are single tokens for this model, and what to say about them."""
    try:
        anchors = Anchors.build(model.chat, study.anchor_words())
    except InputError as error:
        return False, str(error)
    dropped = sorted({word for words in anchors.dropped.values() for word in words})
    dropped_words = ", ".join(dropped)
    return True, f"{len(anchors.words)} are single tokens; dropped: {dropped_words or 'none'}"
