"""The `gnnlayers` command."""

import sys

from gnnlayers._info import report

_USAGE = """\
usage: gnnlayers fit|validate|test --config FILE_OR_NAME [options]
       gnnlayers predict --ckpt_path FILE [options]
       gnnlayers info

Try `gnnlayers fit --config rgcn_umls`, or `gnnlayers fit --help` for the options."""


def main() -> None:
    args = sys.argv[1:]
    if args in ([], ["-h"], ["--help"]):
        print(_USAGE)
    elif args == ["info"]:
        print(report())
    else:
        try:
            from gnnlayers.train import cli
        except ModuleNotFoundError as error:
            sys.exit(f"error: {error}")
        cli.main(args)


if __name__ == "__main__":
    main()
