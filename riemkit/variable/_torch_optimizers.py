"""Keep tagged parameters on their manifolds under PyTorch's own optimizers."""


class RiemannianMarker:
    """A base class of the `torch.optim.Optimizer`s that keep to manifolds by themselves.

    After a step of any other optimizer, the tagged parameters that it moved are projected, with a
    warning. One that holds a marked optimizer as an attribute counts as marked.
    """
