import torch

from nbt.text import encoder


def test_embed_labels_encodes_each_label_once_per_encoder(monkeypatch):
    calls = []

    def embed_lengths(names, encoder_name):
        calls.append((encoder_name, names))
        return torch.tensor([[float(len(name))] for name in names])

    monkeypatch.setattr(encoder, "embed_names", embed_lengths)
    monkeypatch.setattr(encoder, "_label_cache", {})
    assert encoder.embed_labels(["yak", "okapi"], "first").tolist() == [[3], [5]]
    assert encoder.embed_labels(["ibex", "yak"], "first").tolist() == [[4], [3]]
    assert encoder.embed_labels(["okapi"], "first").tolist() == [[5]]
    encoder.embed_labels(["yak"], "second")
    assert calls == [("first", ["yak", "okapi"]), ("first", ["ibex"]), ("second", ["yak"])]
