import argparse
import json
from pathlib import Path

import loop

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float, required=True)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--resume")
args = parser.parse_args()
step = json.loads(Path("settings.json").read_text())["step"]
loop.train(args.x, step, args.epochs, ".", args.resume, print)
