"""The script of a recorded run. Its hash is in that run, so this file never changes."""

import os
import sys
import time
from pathlib import Path

done = int(Path(sys.argv[1]).read_text()) if sys.argv[1:] else 0
print(f"from {done}" if done else "size: 7")
for epoch in range(done + 1, 5):
    print(f"loss: {10 - epoch}")
    Path("last.txt").write_text(str(epoch))
    while epoch == 2 and "STORED_HOLD" in os.environ:
        time.sleep(1)
