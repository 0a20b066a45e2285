"""Train each architecture on COCO with eight objects held out, and print the scores, including NBT's T1 and T2."""

from pipeline import Experiment, run_experiment

EXPERIMENT = Experiment("novel", split_file="split_noc_coco.json", constraint_counts=(1, 2))

if __name__ == "__main__":
    run_experiment(EXPERIMENT, __doc__)
