import torch
from factories import make_model

from nbt.text.lexicon import Token, get_default_lexicon
from nbt.text.vocabulary import Vocabulary


def test_object_words_exclude_non_object_senses():
    lexicon = get_default_lexicon()
    captions = [
        lexicon.parse_caption("an orange shirt at the train station"),
        lexicon.parse_caption("an orange on a train"),
    ]
    vocabulary = Vocabulary.build(captions, lexicon, min_count=1)
    other_ids = set(range(vocabulary.first_slot_id)) - set(vocabulary.object_word_ids)
    assert [vocabulary.words[word_id] for word_id in vocabulary.object_word_ids] == ["orange", "train"]
    assert {"orange", "train station"} <= {vocabulary.get_token(word_id).text for word_id in other_ids}


def test_slot_encoding_round_trips_for_integers_and_tensors():
    vocabulary = make_model().vocabulary
    slot_ids = torch.arange(vocabulary.first_slot_id, vocabulary.token_count)
    name_ids, plurality = vocabulary.decode_slots(slot_ids)
    assert name_ids.tolist() == [0, 0, 1, 1, 2, 2]
    assert plurality.tolist() == [0, 1, 0, 1, 0, 1]
    assert torch.equal(vocabulary.encode_slots(name_ids, plurality), slot_ids)
    assert vocabulary.decode_slots(vocabulary.encode_slots(2, 1)) == (2, 1)
    assert vocabulary.get_token(vocabulary.get_slot_id("puppy", True)) == Token("puppies", "puppy", plural=True)
