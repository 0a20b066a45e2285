# The second stage of the shipped model. The benchmark scripts also use it for --self-critical.
max_steps: 2000
validations: 4
self_critical:
  min_captions: 5
model:
  regions:
    min_share: 0.8
data:
  max_words: 20
