"""`CaptionGenerator` on tiny random networks: batching, per-request errors and limits."""

import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from factories import LEFT, RIGHT, TOP, make_detections, make_embedding, make_model

from nbt import Caption, CaptionRequest, LabelledBox, NbtError
from nbt.decoding import generation
from nbt.decoding.config import DecodeConfig
from nbt.decoding.constraints import MAX_USER_REGIONS
from nbt.decoding.generation import CaptionGenerator
from nbt.decoding.request import TopDetectionConstraints
from nbt.structures import ImageEmbedding, ImageFeatures
from nbt.text.vocabulary import END

DETECTIONS = make_detections(("dog", LEFT), ("cat", RIGHT), scores=[0.99, 0.9])
FEATURES = ImageFeatures(1000, 1000, DETECTIONS, make_embedding(), "pets.jpg")
SIX_LABELS = ("ant", "bee", "cow", "eel", "fox", "hen")


@pytest.fixture
def generator():
    return CaptionGenerator(make_model())


@pytest.fixture
def search_spy(monkeypatch):
    spy = Mock(wraps=generation.run_beam_search)
    monkeypatch.setattr(generation, "run_beam_search", spy)
    return spy


def get_search_shapes(search_spy):
    """Return the batch size, the constraint count and the beam width of each search so far."""
    shapes = []
    for call in search_spy.call_args_list:
        _, _, constraints, _, settings = call.args
        shapes.append((*constraints.required_regions.shape[:2], settings.beam_width))
    return shapes


def generate_caption(generator, **options):
    (caption,) = generator.stream_captions([CaptionRequest(FEATURES, **options)])
    return caption


def test_generator_groups_requests_by_search_shape(generator, search_spy):
    options = [{}, {"mention": [1, 2]}, {"neutral": True, "top": 2}, {"top": 9}, {"avoid": "sees"}]
    generator.generate_captions([CaptionRequest(FEATURES, **request_options) for request_options in options])
    assert get_search_shapes(search_spy) == [(3, 0, 3), (1, 2, 3), (1, 0, 9)]


@pytest.mark.parametrize(
    ("beam", "has_reranker", "top", "expected"),
    [(None, False, 1, 3), (None, True, 1, 5), (2, True, 1, 2), (2, True, 4, 4)],
)
def test_generator_beam_width_follows_beam_reranker_and_top(search_spy, beam, has_reranker, top, expected):
    generator = CaptionGenerator(make_model(), DecodeConfig(beam=beam), Mock() if has_reranker else None)
    annotation_only_features = ImageFeatures(1, 1, DETECTIONS, None)  # These are never reranked.
    generator.generate_captions([CaptionRequest(annotation_only_features, top=top)])
    assert get_search_shapes(search_spy) == [(1, 0, expected)]


def test_generator_builds_grammar_tables_once(monkeypatch):
    spy = Mock(wraps=generation.build_grammar_tables)
    monkeypatch.setattr(generation, "build_grammar_tables", spy)
    requests = [CaptionRequest(FEATURES)] * (generation.BATCH_SIZE + 1)
    assert len(list(CaptionGenerator(make_model()).stream_captions(requests))) == len(requests)
    assert spy.call_count == 1


@pytest.mark.parametrize(("model_limit", "config_limit", "expected"), [(20, None, 20), (30, None, 30), (30, 8, 8)])
def test_generator_max_words_defaults_to_model_config(model_limit, config_limit, expected):
    network = make_model(" ".join(f"word{index}" for index in range(40)))
    network.config = network.config.model_copy(update={"max_words": model_limit})
    with torch.no_grad():
        network.word_bias[END] = 3
    generator = CaptionGenerator(network, DecodeConfig(max_words=config_limit, word_bonus=20))
    assert len(generate_caption(generator).words) == expected


def test_generator_returns_each_error_in_its_position():
    generator = CaptionGenerator(make_model(), DecodeConfig(max_words=1))
    other_encoder_features = ImageFeatures(
        1, 1, DETECTIONS, ImageEmbedding.from_float_arrays(np.ones((4, 4, 3)), np.ones(3))
    )
    requests = [
        CaptionRequest(FEATURES, boxes=[LabelledBox("dog", (2000, 0, 3000, 50))]),
        CaptionRequest(FEATURES, mention=[1, 2]),
        CaptionRequest(FEATURES, avoid=["a", "sees", "one", "dog", "cat"]),
        CaptionRequest(other_encoder_features),
        CaptionRequest(FEATURES),
    ]
    *errors, caption = generator.generate_captions(requests)
    messages = ["outside", "no caption that satisfies all 2 constraints", "found no caption", "3 channels"]
    for error, message in zip(errors, messages, strict=True):
        assert isinstance(error, NbtError)
        assert message in str(error)
    assert caption == generate_caption(generator)


def test_generator_confines_text_encoder_failure_to_its_request(generator, monkeypatch):
    monkeypatch.setattr("nbt.models.factory.embed_labels", Mock(side_effect=NbtError("download failed")))
    requests = [CaptionRequest(FEATURES, boxes=[LabelledBox(label, TOP)]) for label in ("okapi", "puppy")]
    error, caption = generator.generate_captions(requests)
    assert str(error) == "pets.jpg: download failed"
    assert "puppy" in caption.text.lower()


def test_stream_captions_raises_error_after_earlier_captions(generator):
    stream = generator.stream_captions([CaptionRequest(FEATURES), CaptionRequest(FEATURES, mention=9)])
    assert isinstance(next(stream), Caption)
    with pytest.raises(NbtError, match="none is number 9"):
        next(stream)


def test_generator_combines_top_detections_with_mention(generator):
    caption = generate_caption(generator, mention="cat", top_detections=TopDetectionConstraints(2))
    assert sorted(mention.label for mention in caption.mentions) == ["cat", "dog"]


def test_generator_rejects_constraints_without_pointer():
    generator = CaptionGenerator(make_model(arch="updown"))
    with pytest.raises(NbtError, match=r"pets\.jpg: .* no pointer"):
        generate_caption(generator, mention=1)
    with pytest.raises(NbtError, match=r"mention: .* no pointer"):
        generator.check_options({"mention": (1,)})


@pytest.mark.parametrize(("beam", "top"), [(None, 100), (100, 1)])
def test_generator_rejects_oversized_search_before_running_it(search_spy, beam, top):
    generator = CaptionGenerator(make_model(), DecodeConfig(beam=beam))
    with pytest.raises(NbtError, match=r"6,400 hypotheses.*at most 32"):
        generate_caption(generator, boxes=[LabelledBox(label, TOP) for label in SIX_LABELS], top=top)
    search_spy.assert_not_called()


def test_generator_handles_30000_user_boxes_in_linear_memory(generator):
    corners = np.random.default_rng(0).uniform(0, 900, (30_000, 2))
    boxes = [LabelledBox("dog", (x, y, x + 50, y + 50)) for x, y in corners.tolist()]
    boxes.append(LabelledBox("cat", (0, 0, 5, 5)))  # The smallest box ranks last, but its label is still required.
    tracemalloc.start()
    try:
        caption = generate_caption(generator, boxes=boxes)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6  # A 30,000 x 30,000 IoU matrix takes 3.6e9.
    box_counts = {mention.label: len(mention.boxes) for mention in caption.mentions}
    assert box_counts == {"dog": MAX_USER_REGIONS - 1, "cat": 1}
