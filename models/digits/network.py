"""The MNIST network of the DeepCSHAP paper (Eilers and Jiang, arXiv 2403.08428)."""

from itertools import pairwise

from torch import nn

from models.layers import Classifier, CReLU, Flatten, MagnitudePool, complex_conv, complex_dense

DIGIT_SHAPE = (1, 28, 28, 2)


def digits_cnn() -> Classifier:
    features: list[nn.Module] = []
    for inputs, outputs in pairwise((1, 16, 32, 64)):
        features += [complex_conv(inputs, outputs, 3), CReLU(), MagnitudePool(2, 2)]
    head = [Flatten(), complex_dense(576, 128), CReLU(), complex_dense(128, 10)]
    return Classifier(*features, *head)
