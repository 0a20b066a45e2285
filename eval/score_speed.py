"""Time `nbt score` and pycocoevalcap on the same files, each as a whole process, and compare their scores.

python eval/score_speed.py RESULTS.json REFERENCES.json --out eval/results/score_speed.json

Exits with status 1 if nbt takes over half of pycocoevalcap's time, or if a score differs by over 0.05.
"""

import json
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from reporting import add_output_argument, create_parser, print_report, report_errors
from timing.measure import NBT_EXECUTABLE

ROUND_COUNT = 5
MAX_TIME_RATIO = 0.5
SCORE_TOLERANCE = 0.05


def time_scorers(commands: Mapping[str, Sequence[str]]) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """Run `commands` in alternation, and return the median seconds and the scores of each, by name."""
    durations: dict[str, list[float]] = {name: [] for name in commands}
    scores = {}
    for _ in range(ROUND_COUNT):
        for name, command in commands.items():
            start_time = time.perf_counter()
            process = subprocess.run(command, check=True, stdout=subprocess.PIPE)
            durations[name].append(time.perf_counter() - start_time)
            scores[name] = json.loads(process.stdout)["scores"]
    return {name: median(values) for name, values in durations.items()}, scores


def find_missed_targets(time_ratio: float, scores: Mapping[str, Mapping[str, float]]) -> list[str]:
    """Describe each target that nbt misses. `time_ratio` is nbt's time divided by pycocoevalcap's."""
    missed = []
    if time_ratio > MAX_TIME_RATIO:
        missed.append(f"nbt took {time_ratio:.2f} of pycocoevalcap's time, expected at most {MAX_TIME_RATIO}")
    for name, expected in scores["pycocoevalcap"].items():
        actual = scores["nbt"][name]
        if abs(actual - expected) > SCORE_TOLERANCE:
            missed.append(f"{name} is {actual}, expected {expected} within {SCORE_TOLERANCE}")
    return missed


@report_errors()
def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("results", help="a COCO results file")
    parser.add_argument("references", help="a COCO captions file")
    add_output_argument(parser)
    args = parser.parse_args()

    input_paths = [args.results, args.references]
    commands = {
        "nbt": [NBT_EXECUTABLE, "score", *input_paths, "--no-java", "--format", "json"],
        "pycocoevalcap": [sys.executable, str(Path(__file__).with_name("coco_scorer.py")), *input_paths],
    }
    seconds, scores = time_scorers(commands)
    time_ratio = seconds["nbt"] / seconds["pycocoevalcap"]
    report = {name: {"seconds": round(seconds[name], 2), **scores[name]} for name in commands}
    print_report({**report, "share_of_time": round(time_ratio, 2)}, args.output_path)

    missed = find_missed_targets(time_ratio, scores)
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
