"""What the child processes tell the command: lines of JSON, which survive a crash or a time-out."""

import json
import os
from pathlib import Path


def note(**record):
    with Path(os.environ["TIGA_CHECK_RECORDS"]).open("a") as file:
        print(json.dumps(record), file=file)


def read(path):
    """Without a last line that was cut short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
