"""``torchsvm fit``"""

from collections.abc import Sequence

from torchsvm.cli.config import make_parser, parse
from torchsvm.cli.job import Job


def run(arguments: Sequence[str]) -> None:
    parser = make_parser("fit")
    Job(parser, parse(parser, arguments)).run()
