import numpy as np
import pytest

from hecompile.crypto.ring.cuda.view import View, dense_strides

AT = np.s_


@pytest.mark.parametrize(
    "key",
    [1, -1, AT[2:99], AT[:, -1:], AT[:, 1, :-1], AT[..., 1:2, 3:], AT[1:, ..., 2], AT[::2], ...],
)
def test_views_slice_as_numpy_does(key):
    array = np.zeros((4, 3, 5, 8))
    view = View(
        None, array.ctypes.data, array.shape, dense_strides(array.shape, 8), array.dtype, None
    )
    ours, expected = view[1:][key], array[1:][key]
    assert (ours.address, ours.shape) == (expected.ctypes.data, expected.shape)
    assert ours.strides == expected.strides
