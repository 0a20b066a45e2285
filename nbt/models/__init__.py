"""The captioning networks, their loss, and the model file."""
