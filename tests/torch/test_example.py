import torch_classifier


def test_the_example_learns():
    assert torch_classifier.main() > 0.95
