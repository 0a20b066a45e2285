"""Train each architecture on the robust split of COCO (Lu et al. 2018), and print the scores."""

from pipeline import Experiment, run_experiment

EXPERIMENT = Experiment("robust", split_file="split_robust_coco.json")

if __name__ == "__main__":
    run_experiment(EXPERIMENT, __doc__)
