"""``torchsvm fit``"""

from collections.abc import Sequence

from torchsvm.cli.config import make_parser, parse
from torchsvm.cli.job import Job
from torchsvm.runs import classes_in_any_argument


@classes_in_any_argument()
def run(arguments: Sequence[str]) -> None:
    parser = make_parser("fit")
    Job(parser, parse(parser, arguments)).run()
