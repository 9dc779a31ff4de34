import pytest
import torch

from tests.support import assert_matches, put


@pytest.mark.parametrize("shapes", [((), ()), ((32, 1), (1, 48))], ids=["by tensor", "by row"])
def test_a_scaled_product_of_float8_matrices(shapes):
    if shapes[0] and torch.__version__ < "2.13":
        pytest.skip("this torch's CPU kernel may scale only by tensor")
    a, b = torch.randn(32, 64), torch.randn(48, 64)
    scales = [torch.rand(shape) + 0.5 for shape in shapes]
    left, right = put(a).to(torch.float8_e4m3fn), put(b).to(torch.float8_e5m2).T
    got = torch._scaled_mm(left, right, *map(put, scales), out_dtype=torch.float32)
    a, b = a.to(torch.float8_e4m3fn).double(), b.to(torch.float8_e5m2).double().T
    assert_matches(got, ((a * scales[0]) @ (b * scales[1])).float(), atol=1e-4, rtol=1e-5)
