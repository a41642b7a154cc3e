"""The solvers of fixed-size models, by the names that plans give them."""

from torchsvm.solvers.newton.lasso import LassoSolver
from torchsvm.solvers.newton.solver import NewtonSolver
from torchsvm.solvers.sgd.solver import SGDSolver
from torchsvm.solvers.solver import Solver

FIXED_SOLVERS: dict[str, type[Solver]] = {
    "sgd": SGDSolver,
    "newton": NewtonSolver,
    "lasso": LassoSolver,
}
