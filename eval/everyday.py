"""How often a caption names the subject of an everyday photograph, for nbt and for SmolVLM-256M.

DIRECTORY has `images/CLASS_*.jpg` and `names.json`, which maps each CLASS to the nouns that name it correctly.
The first two images of each class, by file name, are the development split. The others are the report split.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from reporting import add_output_argument, create_parser, print_report, report_errors, write_report
from tqdm import tqdm

from nbt import Caption, Captioner
from nbt.decoding.medium import is_medium_caption
from nbt.io.files import open_json, read_text
from nbt.io.hub import limit_hub_timeouts
from nbt.io.images import load_image
from nbt.metrics.base import build_ratio_metric, compute_confidence_interval, sample_bootstrap
from nbt.results import NO_SCENE_CAPTION
from nbt.text.english import singularize_noun

DEVELOPMENT_IMAGES_PER_CLASS = 2
MAX_NOUN_WORDS = 4
BASELINE_NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
BASELINE_PROMPT = "Describe this image in one short sentence."
BASELINE_MAX_TOKENS = 30


def get_class_id(path: Path) -> str:
    return path.name.partition("_")[0]


def list_split_images(directory: Path, split: str) -> list[Path]:
    """Return the images of `split`, "development" or "report"."""
    paths = []
    for _, group in groupby(sorted((directory / "images").glob("*.jpg")), get_class_id):
        class_paths = list(group)
        if split == "development":
            paths += class_paths[:DEVELOPMENT_IMAGES_PER_CLASS]
        else:
            paths += class_paths[DEVELOPMENT_IMAGES_PER_CLASS:]
    return paths


def has_noun(text: str, nouns: Collection[str]) -> bool:
    """Return whether consecutive whole words of `text` spell one of `nouns`, in the singular or the plural."""
    words = re.findall(r"[a-z0-9-]+", text.lower())
    phrases: set[str] = set()
    for end, head in enumerate(words):
        for start in range(max(0, end + 1 - MAX_NOUN_WORDS), end + 1):
            phrases.update(" ".join([*words[start:end], form]) for form in (head, singularize_noun(head)))
    return not phrases.isdisjoint(nouns)


def summarize_rate(outcomes: Sequence[bool]) -> dict[str, Any]:
    """Return the percentage of true `outcomes`, with its 95% bootstrap interval and the number of cases."""
    if not outcomes:
        return {"value": None, "count": 0}
    metric = build_ratio_metric(outcomes, scale=100)
    low, high = compute_confidence_interval(sample_bootstrap([metric])[0])
    return {"value": round(metric.value, 1), "low": round(low, 1), "high": round(high, 1), "count": len(outcomes)}


def score_captions(captions: Sequence[Caption], nouns_by_image: Sequence[Collection[str]]) -> dict[str, Any]:
    """Score nbt's `captions`, given the correct nouns of each image."""
    is_named = []
    is_boxed = []
    is_confident_and_named = []
    for caption, nouns in zip(captions, nouns_by_image, strict=True):
        is_named.append(has_noun(caption.text, nouns))
        is_boxed.append(any(has_noun(mention.text, nouns) for mention in caption.mentions))
        if not caption.doubtful:
            is_confident_and_named.append(is_named[-1])
    return {
        "named": summarize_rate(is_named),
        "named with a box": summarize_rate(is_boxed),
        "named, of the confident captions": summarize_rate(is_confident_and_named),
        "no scene": sum(caption.text == NO_SCENE_CAPTION for caption in captions),
        "not a photograph": sum(map(is_medium_caption, captions)),
    }


def generate_baseline_captions(paths: Sequence[Path]) -> Iterator[str]:
    """Yield SmolVLM's greedy caption of each image, without image splitting, in float32."""
    limit_hub_timeouts()
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(BASELINE_NAME, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(BASELINE_NAME, dtype=torch.float32)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": BASELINE_PROMPT}]}
    prompt = processor.apply_chat_template([message], add_generation_prompt=True)
    for path in paths:
        inputs = processor(text=prompt, images=[load_image(path).image], return_tensors="pt")
        token_ids = model.generate(**inputs, max_new_tokens=BASELINE_MAX_TOKENS, do_sample=False)
        yield processor.decode(token_ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def load_baseline_captions(paths: Sequence[Path], cache_path: Path) -> Mapping[str, str]:
    """Return SmolVLM's caption by file name. `cache_path`, a JSON lines file, makes the slow generation resumable."""
    captions = dict(map(json.loads, read_text(cache_path).splitlines())) if cache_path.exists() else {}
    missing_paths = [path for path in paths if path.name not in captions]
    if missing_paths:
        with cache_path.open("a", buffering=1, encoding="utf-8") as file:
            for path, text in zip(tqdm(missing_paths), generate_baseline_captions(missing_paths), strict=True):
                captions[path.name] = text
                print(json.dumps([path.name, text]), file=file)
    return captions


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    parser.add_argument("--split", choices=["development", "report"], default="development")
    parser.add_argument("--model", default="default")
    parser.add_argument("--baseline", type=Path, metavar="FILE", help="also score SmolVLM, with this caption cache")
    parser.add_argument("--baseline-stride", type=int, default=1, metavar="N", help="compare on every Nth image")
    parser.add_argument("--captions", type=Path, metavar="FILE", help="save nbt's captions, as JSON lines")
    add_output_argument(parser)
    args = parser.parse_args()

    paths = list_split_images(args.directory, args.split)
    with open_json(args.directory / "names.json", "the correct nouns of each class") as nouns_by_class:
        nouns_by_image = [set(nouns_by_class[get_class_id(path)]) for path in paths]
    captions = list(tqdm(Captioner.load(args.model).caption_many(paths), total=len(paths), disable=None))
    if args.captions:
        write_report("\n".join(json.dumps(caption.to_dict()) for caption in captions), args.captions)

    report = {"split": args.split, "nbt": score_captions(captions, nouns_by_image)}
    if args.baseline:
        subset = slice(None, None, args.baseline_stride)
        baseline_captions = load_baseline_captions(paths[subset], args.baseline)
        baseline_texts = [baseline_captions[path.name] for path in paths[subset]]
        texts = [caption.text for caption in captions[subset]]
        report["named, on the same images"] = {
            "nbt": summarize_rate(list(map(has_noun, texts, nouns_by_image[subset]))),
            BASELINE_NAME: summarize_rate(list(map(has_noun, baseline_texts, nouns_by_image[subset]))),
        }
    print_report(report, args.output_path)


if __name__ == "__main__":
    main()
