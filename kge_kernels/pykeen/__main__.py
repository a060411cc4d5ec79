"""usage: python -m kge_kernels.pykeen (SCRIPT | -m MODULE) [ARGUMENT ...]

Runs a program as python would, under kge_kernels.pykeen.patch().
"""

import runpy
import sys
from pathlib import Path

from . import patch


def main(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    sys.argv = arguments[is_module:]
    if not sys.argv or sys.argv[0].startswith("-"):
        sys.exit(__doc__)
    program = sys.argv[0]
    if not (is_module or Path(program).exists()):
        sys.exit(f"kge_kernels.pykeen: there is no script {program}")
    # Never closed, since the program's threads and exit handlers may outlast its last line.
    patch()
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(Path(program).resolve().parent)
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
