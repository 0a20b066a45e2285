"""Compute BLEU-4, ROUGE-L and CIDEr with pycocoevalcap, whose tokenizer needs Java.

python eval/coco_scorer.py RESULTS.json REFERENCES.json

score_speed.py times this script as the baseline, so it imports nothing from nbt.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer


def compute_coco_scores(
    hypotheses: Mapping[Any, str], references: Mapping[Any, Sequence[str]]
) -> tuple[dict[str, float], np.ndarray]:
    """Score `hypotheses` against `references`, both keyed by image id.

    Returns:
        The corpus scores by metric name, and the CIDEr of each image in the order of `hypotheses`, all times 100.
    """
    reference_tokens = _tokenize_captions({image_id: references[image_id] for image_id in hypotheses})
    hypothesis_tokens = _tokenize_captions({image_id: [text] for image_id, text in hypotheses.items()})
    cider, cider_per_image = Cider().compute_score(reference_tokens, hypothesis_tokens)
    bleu_by_order, _ = Bleu(4).compute_score(reference_tokens, hypothesis_tokens, verbose=0)
    rouge, _ = Rouge().compute_score(reference_tokens, hypothesis_tokens)
    scores = {"CIDEr": cider, "BLEU-4": bleu_by_order[3], "ROUGE-L": rouge}
    return {name: round(100 * value, 2) for name, value in scores.items()}, 100 * cider_per_image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="a COCO results file")
    parser.add_argument("references", type=Path, help="a COCO captions file")
    args = parser.parse_args()

    hypotheses = {entry["image_id"]: entry["caption"] for entry in json.loads(args.results.read_bytes())}
    references = defaultdict(list)
    for entry in json.loads(args.references.read_bytes())["annotations"]:
        references[entry["image_id"]].append(entry["caption"])
    scores, _ = compute_coco_scores(hypotheses, references)
    print(json.dumps({"scores": scores}))


def _tokenize_captions(captions: Mapping[Any, Sequence[str]]) -> dict[Any, list[str]]:
    entries = {}
    for image_id, texts in captions.items():
        # PTBTokenizer reads one caption per line, so a line break would shift all later captions.
        entries[image_id] = [{"caption": " ".join(text.split())} for text in texts]
    return PTBTokenizer().tokenize(entries)


if __name__ == "__main__":
    main()
