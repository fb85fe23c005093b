"""`make banking77`: a small BERT learns intents from the published CSV, by the recipe for classifiers."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support import recipes
from tests.support.data import SHARED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, nargs="?", default=SHARED / "data/as-published/banking77_test.csv")
    if not (data := parser.parse_args().csv.resolve()).is_file():
        parser.error(f"{data} is not there. Pass a file of PolyAI-LDN/task-specific-datasets, banking_data")
    with tempfile.TemporaryDirectory() as folder:
        model = str(recipes.save_bert(Path(folder), width=64, dropout=0.1))
        settings = {"learning_rate": 3e-3, "logging_steps": 100}
        result = recipes.follow(
            "Classifiers", model, str(data), folder, steps=1500, shuffle=True, settings=settings
        )
    print(f"Accuracy on held-out rows: {result.accuracy:.1%}. Chance is 1.3%.")
    sys.exit(bool(result.accuracy < 0.3))


if __name__ == "__main__":
    main()
