"""A fused program must do what the original does, whatever is refused and however it was captured."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import passwright as pw
from fx.programs import calls, compiled_graph, export, module_of, observe, op_name, refusing
from passwright.compat.partitioner import CapabilityBasedPartitioner

X = torch.arange(4.0)


def exported(forward, **state):
    return export(module_of(forward, state=torch.zeros(4), **state), X.clone())


def unlifted(forward, **state):
    return exported(forward, **state).module()


def functional(forward, **state):
    return exported(forward, **state).run_decompositions({})


def traced(forward, **state):
    tracer = torch.fx.Tracer()
    tracer.proxy_buffer_attributes = True
    module = module_of(forward, state=torch.zeros(4), **state)
    return torch.fx.GraphModule(module, tracer.trace(module))


def fused(model, support):
    return pw.fuse(model, pw.partition(model, support))


def write_after_read(self, x):
    a = x + 1
    b = a * 2
    a.neg_()
    return b + a


def write_through_view(self, x):
    a = x + 1
    a[:2].zero_()
    return a * 2


def write_through_undeclared_view(self, x):
    a = x + 1
    F.dropout(a, 0.5, training=False).type_as(x).neg_()
    return a * 2


def write_to_input(self, x):
    y = x.sin()
    x.mul_(2)
    return y + x.cos()


def write_to_buffer(self, x):
    y = x + self.state
    self.state.add_(1)
    return y * 2


def write_by_keyword(self, x):
    a = x - 2
    b = a.sin()
    F.relu(a, inplace=True)
    return b + a.cos()


def write_to_out(self, x):
    a = x + 1
    b = a.sin()
    torch.neg(x, out=a)
    return b + a.cos()


def running_statistics(self, x):
    before = self.state.sin()
    y = F.batch_norm(torch.stack([x, x * 2]), self.state, x.abs() + 1, training=True)
    return y + before + self.state.cos()


def two_draws(self, x):
    a = torch.rand_like(x)
    b = torch.randn_like(x)
    return a + 1, b


def tensor_as_index(self, x):
    return x.sin()[x.argmax()]


TRAPS = [
    write_after_read,
    write_through_view,
    write_through_undeclared_view,
    write_to_input,
    write_to_buffer,
    write_by_keyword,
    write_to_out,
    running_statistics,
    two_draws,
]


@pytest.mark.parametrize("capture", [exported, unlifted, functional, traced])
@pytest.mark.parametrize("forward", TRAPS)
def test_effects_stay_in_order_whichever_op_is_refused(capture, forward):
    model = capture(forward)
    expected = observe(capture(forward), X)
    for refused in calls(model).keys() - {"getitem"}:
        result = fused(model, refusing(refused))
        assert calls(result)[refused] == calls(model)[refused]
        torch.testing.assert_close(observe(result, X), expected, msg=f"with {refused} refused")


def test_indexing_a_tensor_is_an_op_of_its_own():
    model = traced(tensor_as_index)
    plan = pw.partition(model, refusing("argmax"))
    assert [[op_name(node) for node in part.nodes] for part in plan.partitions] == [["sin", "getitem"]]
    assert [each.name for each in pw.partition(model, refusing("getitem")).fallback] == ["getitem"]
    assert pw.fuse(model, plan)(X) == model(X)


@pytest.mark.parametrize("capture", [exported, traced])
def test_a_tuple_stays_with_its_getitems(capture):
    model = capture(lambda self, x: x.view(2, 2).max(0)[0].sin() + x.chunk(2)[1])
    assert len(pw.partition(model, refusing("getitem")).fallback) == 0
    assert calls(fused(model, refusing("max", "chunk")))["getitem"] >= 2
    assert [each.name for each in pw.partition(model, refusing("max")).fallback] == ["max_1"]


def test_in_place_modules_and_modules_with_state():
    def forward(self, x):
        a = torch.stack([x - 2, x * x])
        b = a.sin()
        self.act(self.same(a))
        mean = self.norm.running_mean.cos()
        return self.drop(self.norm(b)) + a.exp() + mean + torch.rand_like(b) + self.norm.running_mean.tan()

    def make():
        return traced(forward, act=nn.ReLU(True), same=nn.Identity(), drop=nn.Dropout(), norm=nn.BatchNorm1d(4)).train()

    for refused in calls(make()):
        torch.testing.assert_close(observe(fused(make(), refusing(refused)), X), observe(make(), X))


LOG = []


@torch.fx.wrap
def unknown(x):
    LOG.append(x.sum().item())
    x.add_(1)


def test_nothing_moves_across_unknown_code():
    def forward(self, x):
        a = x.sin()
        b = a.cos()
        unknown(a)
        unknown(x)
        return b + a.tan()

    seen = []
    for model in (traced(forward), *(fused(traced(forward), refusing(name)) for name in ("unknown", "cos", "tan"))):
        LOG.clear()
        seen.append((observe(model, X), list(LOG)))
    for each in seen[1:]:
        torch.testing.assert_close(each, seen[0])


@pytest.mark.parametrize("refused", ["_set_grad_enabled", "mul", "add"])
def test_no_grad_keeps_its_extent(refused):
    def function(x):
        with torch.no_grad():
            frozen = x * 2
        return frozen + x

    graph, _ = compiled_graph(function, X.clone().requires_grad_())
    x = X.clone().requires_grad_()
    fused(pw.optimize(graph).model, refusing(refused))(x)[0].sum().backward()
    assert x.grad.tolist() == [1, 1, 1, 1]


@pytest.mark.parametrize("refused", ["_enter_autocast", "_exit_autocast", "matmul"])
def test_autocast_keeps_its_extent(refused):
    def function(x):
        with torch.autocast("cpu"):
            low = x @ x
        return low, x @ x

    graph, _ = compiled_graph(function, torch.ones(2, 2))
    results = fused(pw.optimize(graph).model, refusing(refused))(torch.ones(2, 2))
    assert [each.dtype for each in results] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("capture", [unlifted, traced])
def test_an_assertion_runs_before_what_it_guards(capture):
    def forward(self, x):
        torch._assert_async((x < 4).all(), "too large")
        return self.state[x.long()]

    for refused in ("_assert_async", "all"):
        with pytest.raises(RuntimeError, match="too large"):
            fused(capture(forward), refusing(refused))(X + 9)


@pytest.mark.parametrize("capture", [exported, traced])
def test_a_write_orders_only_what_shares_its_memory(capture):
    def forward(self, x):
        a = x.sin().neg().relu_()
        b = x.cos().neg().relu_()
        return a + b

    assert len(pw.partition(capture(forward), refusing("neg")).partitions) == 2


def test_dropout_in_eval_mode_orders_nothing():
    def forward(self, x):
        return sum(F.dropout(F.dropout(x + n, 0.5, False).neg(), 0.5, False) for n in range(4))

    for capture in (exported, traced):
        assert len(pw.partition(capture(forward), refusing("neg")).partitions) == 2


def test_a_refused_op_cannot_hide_in_a_branch():
    model = export(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),)) * 2, X)
    (refusal,) = pw.partition(model, ~pw.ops("cos")).fallback
    assert (refusal.op, refusal.reason) == (
        "higher_order.cond",
        "inside it, excluded because aten.cos.default is listed",
    )
    whole = fused(model, ~pw.ops("tan"))
    whole.validate()
    assert calls(whole)["cond"] == 0
    for x in (X, -X):
        torch.testing.assert_close(whole.module()(x), model.module()(x))


def test_effects_inside_a_fused_submodule_count():
    once = fused(traced(write_after_read), pw.ops("neg_"))
    twice = fused(once, pw.ops("add", "mul"))
    torch.testing.assert_close(observe(twice, X), observe(traced(write_after_read), X))


STEPS = {
    "sin": lambda a, b: a.sin(),
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * 1,
    "clone": lambda a, b: a.clone(),
    "ones": lambda a, b: a.new_ones(4) * 2,
    "view": lambda a, b: a.view(4),
    "t": lambda a, b: a.view(2, 2).t().t().reshape(4),
    "neg_": lambda a, b: a.neg_(),
    "add_": lambda a, b: a.add_(b.cos()),
    "zero_": lambda a, b: (a[1:3].zero_(), a)[1],
    "rand_like": lambda a, b: torch.rand_like(a),
    "normal_": lambda a, b: a.normal_(),
    "dropout": lambda a, b: F.dropout(a, 0.5, True),
}


def random_program(rng):
    steps = [(rng.choice(list(STEPS)), rng.randrange(at + 2), rng.randrange(at + 2)) for at in range(14)]
    results = rng.sample(range(2, 16), 5)

    def forward(self, x):
        values = [x, self.state]
        for name, first, second in steps:
            values.append(STEPS[name](values[first], values[second]))
        return [values[at] for at in results]

    return forward


@pytest.mark.parametrize(("capture", "count"), [(traced, 150), (exported, 25), (unlifted, 15), (functional, 10)])
def test_random_programs_with_views_writes_and_draws(capture, count):
    for seed in range(count):
        rng = random.Random(seed)
        forward = random_program(rng)
        model, support = capture(forward), refusing(*rng.sample([*STEPS, "cos", "slice", "getitem", "copy"], 5))
        candidates = [fused(model, support), fused(pw.optimize(model, verify=False).model, support)]
        if capture in (traced, unlifted):
            options = {"allows_single_node_partition": seed % 2, "skip_horizontal_fusion": seed % 3 == 0}
            candidates.append(CapabilityBasedPartitioner(capture(forward), support, **options).partition_and_fuse())
        expected = observe(model, X)
        for candidate in candidates:
            actual = observe(candidate, X)
            torch.testing.assert_close(actual[:2], expected[:2], msg=f"seed {seed}")
            if actual[2] is not None:  # an unused buffer is dead code
                torch.testing.assert_close(actual[2], expected[2], msg=f"seed {seed}")
