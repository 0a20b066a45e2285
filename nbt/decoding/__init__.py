"""From a network and image features to a grounded caption. docs/decoding.md describes the algorithms.

`generation.CaptionGenerator` runs the stages in this order:

    request -> constraints -> constraint_tensors -> beam_search -> reranking -> caption_builder -> confidence

Shapes, in addition to those in nbt/data/regions.py: B requests, J constraints per request, S = 2 ** J beams per
request, W hypotheses per beam, R = B * S * W rows (one per hypothesis), M slots filled in one step.
"""
