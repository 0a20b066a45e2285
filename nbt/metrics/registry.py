"""The scorers of a report. To add a metric, subclass `Scorer` in a new module and list the class here."""

from nbt.metrics import diagnostics, generalization, grounding, java, language, objects
from nbt.metrics.scorer import Scorer

# In report order. A scorer can read the results of earlier ones in `Hypotheses.metrics`.
SCORERS: list[type[Scorer]] = [
    language.LanguageScorer,
    java.JavaScorer,
    generalization.NovelObjectScorer,
    objects.ChairScorer,
    diagnostics.DiagnosticScorer,
    grounding.GroundingScorer,
    generalization.CompositionScorer,
]
