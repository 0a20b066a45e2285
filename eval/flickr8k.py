"""Train NBT from scratch on the official train split of Flickr8k, and print the scores."""

from pipeline import Experiment, run_experiment

EXPERIMENT = Experiment("flickr8k", dataset="flickr8k", annotation_file="Flickr8k.token.txt", models=["flickr8k"])

if __name__ == "__main__":
    run_experiment(EXPERIMENT, __doc__)
