# NBT in the benchmarks. docs/training.md has the defaults.
epochs: 4
validations: 1
batch_parts: 1
data:
  max_words: 20
  layout_captions: 1
model:
  arch: nbt
