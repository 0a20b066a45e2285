"""Converting tokens to text, and hypotheses to a `Caption`."""

from factories import LEFT, RIGHT, TOP, make_detections, make_model

from nbt.decoding.caption_builder import build_caption
from nbt.decoding.constraints import SearchSpace
from nbt.decoding.detokenization import decode_text, decode_words
from nbt.decoding.hypotheses import DecodedStep, Hypothesis
from nbt.decoding.step import NO_REGION
from nbt.structures import ImageFeatures
from nbt.text.vocabulary import END


def test_build_caption_produces_text_spans_and_pixel_boxes():
    vocabulary = make_model("see an old").vocabulary
    labeled_boxes = [("dog", LEFT), ("dog", RIGHT), ("cat", TOP), ("cat", LEFT), ("dog", TOP)]
    regions = make_detections(*labeled_boxes, scores=[1, 0.95, 0.9, 0.9, 0.5])
    tokens_and_regions = [
        (vocabulary.get_slot_id("puppy", True), 1),
        *((vocabulary.word_ids[word], NO_REGION) for word in ("see", "a", "old")),
        (vocabulary.get_slot_id("cat", False), 2),
    ]
    steps = [DecodedStep(token, region, 0.5, 0.5, [0], [1.0]) for token, region in tokens_and_regions]
    features = ImageFeatures(200, 100, regions, None)

    caption = build_caption([Hypothesis(steps, 0)], features, SearchSpace(regions), vocabulary)

    assert caption.to_dict() == {
        "confidence": None,
        "image": None,
        "width": 200,
        "height": 100,
        "caption": "Puppies see an old cat.",
        "template": "<dog> see an old <cat>.",
        "mentions": [
            {
                "text": "Puppies",
                "span": [0, 7],
                "label": "dog",
                "plural": True,
                "score": 0.95,
                "boxes": [[120, 40, 200, 100], [0, 40, 80, 100]],
            },
            {
                "text": "cat",
                "span": [19, 22],
                "label": "cat",
                "plural": False,
                "score": 0.9,
                "boxes": [[60, 0, 140, 30]],
            },
        ],
    }


def test_decode_text_inflects_articles_and_skips_end():
    vocabulary = make_model("an old").vocabulary
    tokens = [vocabulary.word_ids["a"], vocabulary.word_ids["old"], vocabulary.get_slot_id("cat", False), END, END]
    assert decode_text(vocabulary, tokens) == "an old cat"


def test_decode_words_corrects_only_number_word_of_counted_slot():
    vocabulary = make_model("two").vocabulary
    two = vocabulary.word_ids["two"]
    cats = vocabulary.get_slot_id("cat", True)
    dogs = vocabulary.get_slot_id("dog", True)
    assert decode_words(vocabulary, [two, cats, two, dogs], {3: 4}) == ["two", "cats", "four", "dogs"]
    assert decode_words(vocabulary, [two, cats, dogs], {2: 4}) == ["two", "cats", "dogs"]
