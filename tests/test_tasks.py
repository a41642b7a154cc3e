"""The contract of a task, and the rules that keep the layers apart."""

import ast
import graphlib
import json
import pickle
import pickletools
import re
from pathlib import Path

import grimp
import numpy as np
import pytest
import torch
from problems import rings

import torchsvm
from torchsvm.functional.strategies import STRATEGIES
from torchsvm.settings import Settings
from torchsvm.tasks import Classification, restore_task, task_of
from torchsvm.tasks.task import StackLimits

PACKAGE = Path(torchsvm.__file__).parent
TASKS = [
    Classification(["no", "yes"]),
    *(
        Classification(list("abcd"), name, squared)
        for name in STRATEGIES
        for squared in (False, True)
    ),
]


@pytest.fixture(params=TASKS, ids=lambda task: f"{task.strata}-{task.strategy}-{task.squared}")
def case(request):
    task = request.param
    y = torch.from_numpy(task.encode(np.resize(task.labels, 40)))
    return task, y, 3 * torch.randn(40, task.outputs, dtype=torch.float64)


@pytest.fixture(params=["regression", "multilabel", "one_class"])
def separate_case(request):
    """A task whose outputs each have their own loss."""
    numbers = np.random.default_rng(0).normal(5, 3, (40, 3))
    targets = {"regression": numbers, "multilabel": numbers > 5, "one_class": np.zeros(40)}
    task = task_of(targets[request.param], request.param)
    y = task.encode(targets[request.param])
    task = task.measured(Settings(), y, None, len(y))
    return task, torch.from_numpy(y), torch.randn(40, task.outputs, dtype=torch.float64)


def test_the_stacks_hold_each_slot_and_output_once(case):
    assert_stacks_are_whole(*case[:2])


def test_a_separate_tasks_stack_holds_each_output_once(separate_case):
    assert_stacks_are_whole(*separate_case[:2])


def test_a_separate_tasks_slope_is_that_of_its_loss(separate_case):
    task, y, scores = separate_case
    loss, slope = task.loss_and_slope(scores.T, y)
    moved, _ = task.loss_and_slope(scores.T + 1e-7, y)
    torch.testing.assert_close((loss - moved) / 1e-7, slope, atol=1e-5, rtol=0)


def test_a_separate_task_agrees_with_its_module_and_survives_json(separate_case):
    task, _, scores = separate_case
    again = restore_task(json.loads(json.dumps(task.fields())))
    identity = torch.eye(task.outputs, dtype=scores.dtype)
    svm = again.machine(task.outputs, None, identity, identity[0] * 0)
    torch.testing.assert_close(svm(scores), task.label_scores(scores))
    assert again.fields() == task.fields()


def assert_stacks_are_whole(task, y):
    slots, outputs = torch.zeros(len(y) * task.slots), torch.zeros(task.outputs)
    for make in task.dual_problems(
        y, torch.ones(len(y)), torch.randperm(len(y)), StackLimits(45, 99)
    ):
        stack = make()
        places = (stack.rows[:, None] * task.slots + stack.slots)[stack.is_real]
        slots += places.bincount(minlength=len(slots))
        outputs[stack.outputs] += 1
        assert (stack.lower <= 0).all() & (stack.upper >= 0).all()
    assert (slots == 1).all() & (outputs == 1).all()


def test_the_loss_is_zero_just_where_the_margin_is_met(case):
    task, y, scores = case
    y = torch.where(torch.arange(len(y)) % 2 == 0, task.decide(scores), y)
    loss, _ = task.loss_and_slope(scores.T, y)
    assert torch.equal(loss.sum(0) == 0, task.margins(scores, y) >= 1)


def test_decisions_agree_with_the_module_and_survive_json(case):
    task, _, scores = case
    again = restore_task(json.loads(json.dumps(task.fields())))
    identity = torch.eye(task.outputs, dtype=scores.dtype)
    svm = again.machine(task.outputs, None, identity, identity[0] * 0)
    assert torch.equal(svm(scores).argmax(1), task.decide(scores))
    assert again.fields() == task.fields()


def sources(*apart_from):
    files = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    return {path: (PACKAGE / path).read_text() for path in files if path.parts[0] not in apart_from}


def test_only_solvers_know_their_classes():
    assert not [
        p for p, text in sources("solvers").items() if re.search(r"(Exact|SGD)Solver", text)
    ]


def test_only_tasks_and_modules_compare_strategies():
    for path, text in sources("tasks", "nn", "functional").items():
        comparisons = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Compare)]
        values = [getattr(part, "value", None) for node in comparisons for part in ast.walk(node)]
        # scikit-learn's decision_function_shape shares the word "ovo".
        allowed = {"ovo"} if path.name == "svc.py" else set()
        assert {value for value in values if value in STRATEGIES} <= allowed, path


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("torchsvm", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("options", [{}, {"kernel": "linear"}, {"n_components": 20}], ids=str)
def test_a_pickle_names_no_code_but_its_estimator(options):
    x, y = rings(100)
    svc = torchsvm.SVC(**options).fit(x, y)
    words = [word for _, word, _ in pickletools.genops(pickle.dumps(svc)) if isinstance(word, str)]
    assert [word for word in words if re.match(r"torch(svm)?\.", word)] == [
        "torchsvm.estimators.svc"
    ]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(svc)).predict_proba(x), svc.predict_proba(x)
    )
