"""Work in a process of its own, which starts with no imports done and no memory in use."""

import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def start_python(*arguments, cache=None, **options):
    """`cache` is the folder for parsed files, and the options are `subprocess.Popen`'s."""
    environment = os.environ | ({"TORCHSVM_CACHE": str(cache)} if cache else {})
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **options)


def python_output(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = start_python(*arguments, **pipes, **options)
    output, errors = process.communicate()
    if process.returncode:
        raise RuntimeError(f"{process.args} failed:\n{errors}")
    return output


def torchsvm_output(*arguments, **options):
    return python_output("-m", "torchsvm", *arguments, **options)
