"""Runs in the agent's box: `python3 -I scrub.py NAME...` removes installed and vendored copies of those modules.

It prints this Python's version.
"""

import glob
import os
import shutil
import sys

for folder in filter(os.path.isdir, sys.path):
    for name in sys.argv[1:]:
        for place in ("", "*/_vendor/", "*/vendor/", "*/extern/"):
            for pattern in (name, name + ".py", f"__pycache__/{name}.*"):
                if not place and folder == os.path.dirname(os.__file__):  # The standard library is no copy.
                    continue
                for copy in glob.glob(f"{glob.escape(folder)}/{place}{pattern}"):
                    if os.path.isdir(copy) and not os.path.islink(copy):
                        shutil.rmtree(copy)
                    else:
                        os.remove(copy)
print(*sys.version_info[:2], sep=".")
