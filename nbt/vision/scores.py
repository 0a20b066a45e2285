"""The common scale of detection scores.

Every threshold on a score refers to DETR's scale, whose scores crowd toward 1. Other evidence is first calibrated
to the log-odds that the label is present in the image, and then mapped to the score at which DETR is as often right.
"""

import numpy as np
from numpy.typing import ArrayLike

# The logistic regression of a label's presence on the logit of DETR's score, on COCO validation images.
_DETR_SLOPE = 0.78
_DETR_INTERCEPT = -1.09
_MAX_PROBABILITY = 0.999


def convert_to_score(log_odds: ArrayLike) -> np.ndarray:
    """Map the calibrated `log_odds` of a label's presence to float32 scores of the same shape."""
    logits = (np.asarray(log_odds) - _DETR_INTERCEPT) / _DETR_SLOPE
    return np.asarray((1 + np.tanh(logits / 2)) / 2, np.float32)


def compute_log_odds(probabilities: ArrayLike) -> np.ndarray:
    """Return log(p / (1 - p)), clipped to finite values."""
    clipped = np.clip(np.asarray(probabilities), 1 - _MAX_PROBABILITY, _MAX_PROBABILITY)
    return np.asarray(np.log(clipped / (1 - clipped)))
