"""Train and calibrate a starter bundle. Run it again to continue after an interruption.

python -m benchmarks.synthesis.train_starter --out DIR
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import opentps_stfrue as stfrue
from benchmarks.synthesis import starter_data
from opentps_stfrue.cli.console import open_progress_bar


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=starter_data.WORK_DIRECTORY)
    parser.add_argument("--steps", type=int, default=24_000)
    parser.add_argument("--gpu", action="store_true", help="three times the scans, in larger batches and patches")
    parser.add_argument("--train-only", action="store_true", help="stop at WORK/trained, as on a GPU server")
    parser.add_argument("--small", action="store_true", help="a few patients, to try the script")
    arguments = parser.parse_args(argv)
    trained_model = arguments.work / "trained"
    with open_progress_bar() as progress:
        if not trained_model.exists():
            stfrue.train(
                starter_data.prepare_training_set(arguments.work, arguments.small, 3 if arguments.gpu else 1),
                out=trained_model,
                network="guided",
                preset="gpu" if arguments.gpu else "small",
                steps=arguments.steps,
                progress=progress,
            )
        if arguments.train_only:
            return
        if arguments.small:
            calibration_set = starter_data.prepare_held_out_set(["head-neck"], "calibration", arguments.work, 3)
            stfrue.calibrate(trained_model, calibration_set, out=arguments.out, alpha=0.4, progress=progress)
            return
    # This imports OpenTPS, which a GPU server may lack.
    from benchmarks.dose.calibrate_starter import calibrate_starter

    calibrate_starter(trained_model, arguments.out)


if __name__ == "__main__":
    main()
