"""Aggregation methods as a user would write them, valid and invalid."""

import numpy as np


class Stateless:
    def fit_scores(self, data):
        pass

    def predict_probabilities(self, scores, language):
        probability_sums = np.exp(scores.log_probabilities).sum(axis=0)
        return probability_sums / probability_sums.sum(axis=0)


class WeightByAccuracy:
    def fit_scores(self, data):
        correct_mask = data.pooled.scores.log_probabilities.argmax(axis=1) == data.pooled.labels
        self.weights = (1 + correct_mask.sum(axis=1)) ** 2.0

    def predict_probabilities(self, scores, language):
        probability_sums = np.tensordot(self.weights, np.exp(scores.log_probabilities), 1)
        return probability_sums / probability_sums.sum(axis=0)

    def export_state(self):
        return self.weights.tolist()

    def load_state(self, state):
        self.weights = np.array(state)


class IncompleteState(WeightByAccuracy):
    def load_state(self, state):
        self.weights = np.ones(len(state))


class ArrayState(WeightByAccuracy):
    def export_state(self):
        return self.weights


class NoneState(WeightByAccuracy):
    def export_state(self):
        return None


class OverwritesInputs(Stateless):
    def fit_scores(self, data):
        for sample in (data.pooled, *data.languages.values()):
            sample.labels[:] = 0
            sample.scores.log_probabilities[:] = 0

    def predict_probabilities(self, scores, language):
        scores.log_probabilities[:] = 0
        return super().predict_probabilities(scores, language)


class RaisesInFit(Stateless):
    def fit_scores(self, data):
        raise ZeroDivisionError("no rows")


class Transposed(Stateless):
    def predict_probabilities(self, scores, language):
        return super().predict_probabilities(scores, language).T


class ReturnsNan(Stateless):
    def predict_probabilities(self, scores, language):
        return super().predict_probabilities(scores, language) * np.nan


class ReturnsLogarithms(Stateless):
    def predict_probabilities(self, scores, language):
        return scores.log_probabilities[0]


class UnrelatedClass:
    def __init__(self):
        raise AssertionError("constructed")
