"""Captions for images that are not photographs, such as screenshots, charts and drawings."""

from dataclasses import replace

from nbt.results import Caption
from nbt.text.english import inflect_articles
from nbt.text.tokenization import detokenize_words
from nbt.text.vocabulary import Vocabulary
from nbt.vision.naming.classifier import DRAWING, MEDIUM_PROMPTS, Medium


def is_medium_caption(caption: Caption) -> bool:
    """Return whether `caption` is a result of `describe_medium`."""
    text = caption.text.lower().removesuffix(".")
    return text in MEDIUM_PROMPTS or text.startswith(f"{DRAWING} of ")


def describe_medium(caption: Caption, medium: Medium, vocabulary: Vocabulary) -> Caption:
    """Replace the text of `caption` by the name of `medium`. A drawing keeps the best-scoring mention of `caption`."""
    words = medium.phrase.split()
    template_words = list(words)
    mentions = sorted(caption.mentions, key=lambda mention: -mention.score)[:1] if medium.phrase == DRAWING else []
    for mention in mentions:
        noun = mention.text.lower()
        articles = [] if mention.plural or noun in vocabulary.uncountable_nouns else ["a"]
        words = inflect_articles([*words, "of", *articles, noun], vocabulary.an_word_set)
        template_words = [*words[:-1], f"<{mention.label}>"]
    text, spans = detokenize_words(words)
    return replace(
        caption,
        text=text,
        template=detokenize_words(template_words)[0],
        mentions=tuple(replace(mention, text=text[slice(*spans[-1])], span=spans[-1]) for mention in mentions),
        words=(),
        alternatives=(),
        confidence=round(medium.probability, 3),
    )
