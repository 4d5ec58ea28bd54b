"""The pre-commit hook `opweld-check`, which is given the files that a commit adds or changes.

Those are not enough. A spec may call ops that are declared beside it, and a deleted spec is not
listed at all. So it checks whole folders, and always those that have a lock.
"""

from __future__ import annotations

import os
import subprocess
import sys

from opweld.cli.app import main
from opweld.spec.names import LOCK_FILE


def _locks() -> list[str]:
    command = ["git", "ls-files", "-z", "--", f":(glob)**/{LOCK_FILE}"]
    listed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [os.fsdecode(path) for path in listed.split(b"\0") if path]


if __name__ == "__main__":
    options = [arg for arg in sys.argv[1:] if arg.startswith("-") and not os.path.exists(arg)]
    files = [arg for arg in sys.argv[1:] if arg not in options]
    if folders := sorted({os.path.dirname(path) or "." for path in (*files, *_locks())}):
        sys.argv[1:] = ["check", *options, "--", *folders]
        main()
