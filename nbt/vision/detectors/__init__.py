"""Object detectors behind one interface. Each returns boxes, label names and scores, and no features."""
