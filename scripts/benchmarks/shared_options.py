"""The options that several commands take."""

from pathlib import Path


def add_data(parser):
    meaning = "the folder of public sets, as NAME/train.svm.gz and NAME/test.svm.gz"
    parser.add_argument("--data", type=Path, required=True, help=meaning)


def add_device(parser, default="cpu"):
    parser.add_argument("--device", default=default, help="for torchsvm (default: %(default)s)")


def add_seeds(parser):
    parser.add_argument("--seeds", type=int, default=3, help="runs to average (default: 3)")


def add_selection(parser, flag, names):
    parser.add_argument(flag, nargs="+", choices=names, default=list(names), help="default: all")
