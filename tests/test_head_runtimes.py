"""The head and loss under the rest of torch: precision, compilers, exporters, copies and DDP."""

import copy
import gc
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn

from torchsvm import HingeLoss, NystromFeatures, RandomFourierFeatures, SVMHead

HEADS = {
    "linear": lambda: SVMHead(8, 4),
    "ovo": lambda: SVMHead(8, 4, strategy="ovo"),
    "fourier": lambda: SVMHead(8, 4, features=RandomFourierFeatures(8, 16)),
    "nystrom": lambda: SVMHead(8, 4, features=NystromFeatures(8, 6, refresh_every=4)),
}


class Classifier(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(5, 8), HEADS[name]())
        self.loss = HingeLoss([1.0, 2.0, 1.0, 0.5], strategy=self.network[1].strategy)

    def forward(self, x, y):
        scores = self.network(x)
        return scores, self.loss(scores, y)


def batch(device="cpu", rows=12):
    return 3 * torch.randn(rows, 5, device=device), torch.arange(rows, device=device) % 4


@pytest.fixture(params=HEADS)
def model(request, device):
    model = Classifier(request.param).to(device)
    model(*batch(device))
    return model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_stays_near_float32(model, dtype, autocast, device):
    x, y = batch(device)
    expected = copy.deepcopy(model)(x, y)[1]
    if not autocast:
        model, x = model.to(dtype), x.to(dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        loss = model(x, y)[1]
    loss.backward()
    torch.testing.assert_close(loss, expected, rtol=0.03, atol=0)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_training_compiles_to_one_graph(model, device):
    torch.compiler.reset()
    eager, compiled = (
        copy.deepcopy(model),
        torch.compile(model, fullgraph=True, backend="aot_eager"),
    )
    for _ in range(4):
        x, y = batch(device)
        for step in (eager, compiled):
            step(x, y)[1].backward()
    gradients = [[parameter.grad for parameter in each.parameters()] for each in (model, eager)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-3, atol=1e-4)


def test_pair_scores_cross_the_edge_of_a_compiled_model(device):
    model, (x, y) = Classifier("ovo").to(device), batch(device)
    network = torch.compile(model.network, fullgraph=True, backend="aot_eager")
    loss = torch.compile(model.loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(model.loss(network(x), y), model(x, y)[1])
    torch.testing.assert_close(loss(model.network(x), y), model(x, y)[1])


def test_export_and_onnx_serve_any_batch_size(model, device):
    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model.eval(), batch(device), dynamic_shapes=(rows, rows))
    x, y = batch(device, rows=7)
    expected = model(x, y)
    torch.testing.assert_close(program.module()(x, y), expected)

    pytest.importorskip("onnxscript")
    onnxruntime = pytest.importorskip("onnxruntime")
    graph = torch.onnx.export(program, verbose=False).model_proto.SerializeToString()
    found = onnxruntime.InferenceSession(graph).run(
        None, {"x": x.cpu().numpy(), "y": y.cpu().numpy()}
    )
    found = tuple(torch.as_tensor(array, device=device) for array in found)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_copies_and_saved_states_give_the_same_scores(model, device, request, tmp_path):
    x, y = batch(device)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    loaded = Classifier(request.node.callspec.params["model"]).to(device)
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for twin in (copy.deepcopy(model), loaded):
        assert torch.equal(twin.eval()(x, y)[0], model.eval()(x, y)[0])


def train_one_rank(rank, folder):
    store = distributed.FileStore(f"{folder}/store", 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    states = {}
    for name in HEADS:
        model = Classifier(name)
        network = nn.parallel.DistributedDataParallel(model.network)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            x, y = batch()
            optimiser.zero_grad()
            model.loss(network(x + rank), y).backward()
            optimiser.step()
        with torch.no_grad():
            network.eval()(x)
        states[name] = model.state_dict()
    torch.save(states, f"{folder}/{rank}.pt")
    # While DDP holds the group, gloo's threads outlive it, and can abort the exiting process.
    del network
    gc.collect()
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_with_their_own_seeds_and_data_train_one_model(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, __file__, rank, tmp_path]) for rank in "01"]
    try:
        assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"))


def test_heads_load_none_of_the_heavy_libraries():
    code = (
        "import sys, torchsvm, torchsvm.nn, torchsvm.functional\n"
        "torchsvm.HingeLoss(), torchsvm.SVMHead(4, 2, features=torchsvm.NystromFeatures(4, 8))\n"
        "print({'lightning', 'sklearn', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


if __name__ == "__main__":
    train_one_rank(int(sys.argv[1]), sys.argv[2])
