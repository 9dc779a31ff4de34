"""Attention that the driver would decline stays on the device, by the math backend."""

from tests.sdk.vendor import conformance, run_forking, verdicts
from tests.support import once

pytestmark = once

# Of the head sizes, 9 has no kernel, 4 no backward kernel, and 32 takes no mask.
CASES = """
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    def route(size, gradient=False, keys=5, mask=None, wrap=lambda x: x, **options):
        '''That of the fused operator, or "math". The results must be right either way.'''
        given = [torch.randn(2, 2, n, size, dtype=torch.float64) for n in (5, keys, keys)]

        def run(move):
            inputs = [move(each).requires_grad_(gradient) for each in given]
            out = attend(*inputs, None if mask is None else mask.to(inputs[0].device), **options)
            return out, *(torch.autograd.grad(out.square().sum(), inputs) if gradient else ())

        torch.tenon.reset_op_stats()
        got = run(lambda x: wrap(x.float().to("tenon")))
        rows = torch.tenon.op_stats()
        for ours, exact in zip(got, run(torch.clone), strict=True):
            torch.testing.assert_close(getattr(ours, "a", ours).cpu(), exact.float())
        (fused,) = {row.route for row in rows if "attention" in row.op} or {"math"}
        assert fused != "math" or {row.route for row in rows} == {"driver"}, rows
        return fused

    def asks():
        load("declines_some_heads", TENON_STAGING="quiet")
        assert [route(size) for size in (8, 9, 4, 32)] == ["driver", "math", "driver", "driver"]
        assert [route(size, gradient=True) for size in (8, 9, 4)] == ["driver", "math", "math"]
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
        assert [route(size, mask=mask) for size in (8, 32)] == ["driver", "math"]
        assert [route(32, keys=n, is_causal=True) for n in (5, 7)] == ["driver", "math"]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            assert route(9) == "staged"

    def asks_while_tracing():
        load("declines_some_heads")
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.testing._internal.two_tensor import TwoTensor

        def trace(size, mode):
            x = torch.ones(2, 3, 5, size, device="tenon")
            return make_fx(lambda x: attend(x, x, x), tracing_mode=mode)(x)

        for mode in ("fake", "symbolic"):
            assert "softmax" in trace(9, mode).code
            graph = trace(8, mode)
            assert "softmax" not in graph.code
        *others, _ = next(iter(graph.graph.nodes)).meta["val"].shape
        assert all(size.node.expr.is_Symbol for size in others)
        twice = lambda x: TwoTensor(x, x.clone())
        assert [route(size, wrap=twice) for size in (8, 9)] == ["driver", "math"]

    def takes(expected, alteration, **settings):
        load(alteration, TENON_STAGING="quiet", **settings)
        assert route(9) == expected

    join(
        fork(asks_while_tracing),
        fork(asks),
        fork(lambda: takes("borrowed", "declines_some_heads", TENON_SIM_UNIFIED="1")),
        fork(lambda: takes("staged", "extensions_in_minor_0")),
        fork(lambda: takes("staged", "support_is_cut_short")),
    )
"""


def test_the_math_backend_is_chosen_exactly_where_it_saves_staging(altered_driver):
    run_forking(altered_driver, CASES)


DROPOUT = """
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention as attend

    def step(size):
        torch.manual_seed(0)
        inputs = [torch.randn(1, 2, 23, size, device="tenon", requires_grad=True) for _ in range(3)]
        out = attend(*inputs, dropout_p=0.3, is_causal=True)
        return out, torch.autograd.grad(out.square().sum(), inputs), torch.tenon.get_rng_state()

    def takes(alteration, size, expected):
        load(alteration, TENON_STAGING="quiet")
        got = step(size)
        rows = torch.tenon.op_stats()
        assert {row.op.split("_")[-1] for row in rows if "attention" in row.op} == expected, rows
        with sdpa_kernel(SDPBackend.MATH):
            torch.testing.assert_close(got, step(size), rtol=1e-4, atol=1e-4)

    join(
        fork(lambda: takes("declines_some_heads", 4, {"forward"})),
        fork(lambda: takes("extensions_in_minor_0", 8, set())),
        fork(lambda: takes("random_declines", 8, {"forward", "backward"})),
    )
"""


def test_dropout_is_the_math_backends_whatever_the_driver_declines(altered_driver):
    run_forking(altered_driver, DROPOUT)


def test_true_answers_conform(altered_driver):
    done = conformance("--only=kernel.attention*", altered_driver, ALTERATION="declines_some_heads")
    assert set(verdicts(done.stdout).values()) == {"passed"}
    assert "declined" in done.stdout
