"""A trained `ManifoldBatchNorm` keeps the transport that it was trained with."""

import numpy as np
import pytest

from riemkit.layers import ManifoldBatchNorm
from riemkit.manifolds import Product, Reshaped, SPDBuresWasserstein, Sphere, Stiefel
from tests.budget import beyond_share
from tests.support import array, assert_close, tensor

pytestmark = beyond_share
CASES = {
    "Stiefel": (Stiefel(), (3, 2)),
    "BuresWasserstein": (SPDBuresWasserstein(), (2, 2)),
    "Product": (Product((Stiefel("canonical"), (3, 2)), (Sphere(), 3)), (9,)),
    "Reshaped": (Reshaped(Stiefel(), (2, 2, 2)), (2, 2, 2)),
}


def output(manifold, shape):
    """What a layer whose mean and centre differ makes of one point, and those three."""
    layer = ManifoldBatchNorm(manifold, dtype="float64")
    layer.build((None, *shape))
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (3, *shape))
    x, mean, centre = points = array(manifold.projx(layer.beta.numpy() + noise))
    layer.moving_mean.assign(tensor(mean))
    layer.beta.assign(tensor(centre))
    return array(layer(tensor(x[None])))[0], *points


# The first and the last entry of each output, from release 0.1.
RELEASED = {
    "Stiefel": [0.9739421619, 0.6029787202],
    "BuresWasserstein": [0.9042223775, 0.3692683673],
    "Product": [0.8564700006, 0.2498771616],
    "Reshaped": [0.9531497167, 0.420244991],
}


@pytest.mark.parametrize("name", CASES)
def test_the_outputs_of_release_0_1(name):
    assert_close(output(*CASES[name])[0].ravel()[[0, -1]], RELEASED[name], 1e-9)


def test_a_subclass_is_recentred_by_its_own_ptransp():
    class Halving(Stiefel):
        def ptransp(self, x, y, v):
            return self.transp(x, y, v) / 2

    m = Halving()
    y, x, mean, centre = output(m, (3, 2))
    assert_close(y, m.exp(centre, m.ptransp(mean, centre, m.log(mean, x))), 1e-12)
