import pytest
import torch

from support import operations
from triptych.runners.backends.torch.eager import EagerKernels


@pytest.mark.parametrize("name", operations.CASES)
def test_matches_torch(open_native, name):
    expected = operations.run(name, EagerKernels(1))
    torch.testing.assert_close(operations.run(name, open_native()), expected, atol=1e-4, rtol=1e-4)
