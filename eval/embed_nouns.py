"""Write SigLIP 2's text embeddings of the taxonomy and of the medium prompts into the package.

Run it after any change to nbt/text/nouns.txt or to `MEDIUM_PROMPTS`. It takes a few minutes on a CPU.
"""

from collections.abc import Sequence
from itertools import batched, chain
from typing import Any

import torch
from reporting import create_parser, report_errors
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from nbt.io.files import write_atomically
from nbt.io.hub import WEIGHT_FILES, load_pretrained, resolve_model_directory
from nbt.text.nouns import get_default_taxonomy
from nbt.vision.naming.classifier import ENCODER_NAME, MEDIUM_PROMPTS, TABLE_PATH

BATCH_SIZE = 16
TOKEN_COUNT = 64  # SigLIP was trained with this padding, and other lengths give other embeddings.


def embed_prompts(prompts: Sequence[str], model: Any, tokenizer: Tokenizer) -> Tensor:
    """Return unit embeddings [len(prompts), C]."""
    batches = []
    for batch in tqdm(list(batched(prompts, BATCH_SIZE)), unit="batch", disable=None):
        token_ids = torch.tensor([encoding.ids for encoding in tokenizer.encode_batch(batch)])
        batches.append(model.text_model(input_ids=token_ids).pooler_output)
    return F.normalize(torch.cat(batches))


@report_errors()
def main() -> None:
    create_parser(__doc__).parse_args()
    directory = resolve_model_directory(ENCODER_NAME, (*WEIGHT_FILES, "tokenizer.json"))
    model = load_pretrained("SiglipModel", directory)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.enable_padding(length=TOKEN_COUNT)

    phrases_by_noun = [noun.build_phrases() for noun in get_default_taxonomy().nouns.values()]
    prompts = [f"a photo of {phrase}." for phrase in chain.from_iterable(phrases_by_noun)]
    embeddings_by_noun = embed_prompts(prompts, model, tokenizer).split(list(map(len, phrases_by_noun)))
    table = {
        "nouns": F.normalize(torch.stack([embeddings.sum(0) for embeddings in embeddings_by_noun])).half(),
        "media": embed_prompts(list(chain.from_iterable(MEDIUM_PROMPTS.values())), model, tokenizer).half(),
        "logit_scale": model.logit_scale.exp(),
        "logit_bias": model.logit_bias.clone(),
    }
    with write_atomically(TABLE_PATH) as temporary_path:
        save_file(table, temporary_path)


if __name__ == "__main__":
    main()
