"""Open-vocabulary naming: SigLIP 2 verifies the detections and finds the subject, and OWL-ViT boxes it."""
