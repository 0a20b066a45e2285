"""Train each architecture on the Karpathy split of COCO, and print the scores."""

from pipeline import Experiment, run_experiment

EXPERIMENT = Experiment("standard", score_oracle=True)

if __name__ == "__main__":
    run_experiment(EXPERIMENT, __doc__)
