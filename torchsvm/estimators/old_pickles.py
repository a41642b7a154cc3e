"""Opens the estimators that release 0.2.0 pickled, objects and all.

`torchsvm.moved` lets pickle find the classes that have since moved or gone.
"""

from typing import Any

import torch

from torchsvm.model.fitted import Model
from torchsvm.model.packing import choices_behind
from torchsvm.tasks import Classification

SOLVER_STATE = (
    *("point", "average", "checked", "distance", "gradients", "loss", "moved"),
    *("steps", "next_check", "movement", "done", "converged", "total_weight"),
)


def migrate(state: dict[str, Any]) -> dict[str, Any]:
    """An `SVC`'s old state as today's."""
    state = dict(state)
    old, solver = state.pop("classifier_"), state.pop("_solver")
    expansion, support_labels = state.pop("_expansion"), state.pop("_support_labels")
    about = old.about
    model = Model(
        Classification.of_module(old.svm, old.classes),
        old.svm,
        old.calibration,
        old.schema,
        old.support,
        None if expansion is old.svm else expansion,
        about.pop("feature_names", None),
        about.pop("sparse", False),
        about,
    )
    memory = None
    if solver is not None:
        memory = {name: getattr(solver, name) for name in SOLVER_STATE} | {
            "whitening": vars(solver.whitening),
            "basis": {} if solver.basis is None else dict(solver.basis.state_dict()),
            "batch": solver.batch_weight,
            "spread": float(solver.average[:, :-1].norm()),
        }
    elif support_labels is not None:
        memory = dict(zip(("y", "weight"), map(torch.tensor, support_labels), strict=True))
    return state | {
        "_model": model,
        "_memory": memory and {"plan": choices_behind(model), "solver": memory},
    }
