"""The `gnnlayers` command."""

import sys
from importlib.util import find_spec

from gnnlayers._info import report

_USAGE = """\
usage: gnnlayers fit|validate|test --config FILE_OR_NAME [options]
       gnnlayers info

Try `gnnlayers fit --config rgcn_umls`, or `gnnlayers fit --help` for the options."""


def main() -> None:
    args = sys.argv[1:]
    if args in ([], ["-h"], ["--help"]):
        print(_USAGE)
    elif args == ["info"]:
        print(report())
    elif missing := [name for name in ("lightning", "jsonargparse") if find_spec(name) is None]:
        sys.exit(f"gnnlayers: training needs {' and '.join(missing)}: install the `train` extra")
    else:
        from gnnlayers.train import cli

        cli.main(args)


if __name__ == "__main__":
    main()
