"""Shapley values by enumeration, from ONNX Runtime alone."""

import math

import numpy as np
from judge import run_one_at_a_time


def shapley_values(worth, count):
    """`worth` takes booleans, true for the players that are present."""
    members = (np.arange(2**count)[:, None] >> np.arange(count)) & 1 == 1
    return _from_worths(np.array([worth(present) for present in members]), members)


def _from_worths(worths, members):
    count = members.shape[1]
    values = np.zeros(count)
    for player in range(count):
        for lacking in np.flatnonzero(~members[:, player]):
            weight = 1 / (count * math.comb(count - 1, int(members[lacking].sum())))
            values[player] += weight * (worths[lacking + 2**player] - worths[lacking])
    return values


def exact_values(model, x, references, players=None, target=0):
    """For a model of one input. `players` numbers its entries; by default each is its own."""
    players = np.arange(x.size).reshape(x.shape) if players is None else players
    count = players.max() + 1
    members = (np.arange(2**count)[:, None] >> np.arange(count)) & 1 == 1
    worths = 0
    for r in references:
        mixes = np.where(members[:, np.broadcast_to(players, x.shape)], x, r).astype(x.dtype)
        outputs = run_one_at_a_time(model, {model.graph.input[0].name: mixes})[0]
        worths = worths + outputs.reshape(len(mixes), -1)[:, target] / len(references)
    return _from_worths(worths, members)


def distance(values, truth):
    return np.linalg.norm(np.ravel(values) - truth) / np.linalg.norm(truth)


def excess(values, truth):
    """The error, over the larger of the values' norm and their sum."""
    error = np.linalg.norm(np.ravel(values) - truth)
    return error / max(np.linalg.norm(truth), abs(truth.sum()))
