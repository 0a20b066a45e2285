# The first stage of the shipped model.
epochs: 5
validations: 5
optimizer: adamw
learning_rate: 0.002
data:
  max_words: 20
