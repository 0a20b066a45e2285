"""Give a trained model the open vocabulary: a name embedding for each noun of the taxonomy, and the noun detector.

No trained weight changes. A model that is trained on a store with a noun detector needs no such step.
"""

from dataclasses import replace
from pathlib import Path

import torch
from reporting import create_parser, report_errors

from nbt.models.file import TrainedModel, load_model, save_model
from nbt.text.encoder import embed_names
from nbt.text.nouns import get_default_taxonomy
from nbt.vision.detectors import owlvit

# The pointer sees the nouns of these groups as a trained category that people wear or hold, and so picks that verb.
GROUP_PROXIES = {"clothing": "tie", "musical instrument": "baseball bat", "tool": "baseball bat"}


def add_nouns(model: TrainedModel) -> TrainedModel:
    """Return the open-vocabulary copy of `model`."""
    network = model.network
    taxonomy = get_default_taxonomy()
    noun_categories = taxonomy.map_categories(network.vocabulary.slot_only_categories)
    vocabulary = network.vocabulary.add_nouns(noun_categories, taxonomy)
    label_proxies = {}
    for noun, category in noun_categories.items():
        group = taxonomy.list_ancestors(noun)[-1]
        if category == noun and group in GROUP_PROXIES:
            label_proxies[noun] = GROUP_PROXIES[group]
    vocabulary = vocabulary.model_copy(update={"label_proxies": label_proxies, "is_zero_shot": True})
    new_vectors = embed_names(vocabulary.names[len(network.name_vectors) :], network.config.text_encoder)
    return replace(
        model,
        network=network.copy_with_vocabulary(vocabulary, torch.cat([network.name_vectors, new_vectors])),
        extractor_config=model.extractor_config.model_copy(update={"noun_detector": owlvit.DEFAULT_NAME}),
    )


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--out", dest="output_path", type=Path, metavar="FILE", required=True)
    args = parser.parse_args()
    save_model(add_nouns(load_model(args.model)), args.output_path)


if __name__ == "__main__":
    main()
