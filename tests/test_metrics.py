"""Each figure against an independent implementation."""

import math
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from pycocoevalcap.cider.cider import Cider
from scipy import optimize, special, stats
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve

from vqar_reward.evaluation import protocols
from vqar_reward.fitting.fit_heads import rating_loss, vote_weights
from vqar_reward.fitting.pretrain import contrastive_loss
from vqar_reward.stats import intervals, metrics, thresholds
from vqar_reward.stats.logistic import fit_logistic
from vqar_reward.text.cider import cider


@pytest.fixture(params=range(3))
def sample(request):
    """Scores with ties, and three votes for each pair."""
    rng = np.random.default_rng(request.param)
    scores = rng.random(120).round(2)
    votes = rng.random((120, 3)) < scores[:, None] ** 2
    return scores, votes.mean(1), votes


def test_agreement_equals_scipy_and_scikit_learn(sample):
    scores, shares, votes = sample
    observed, predicted = calibration_curve(votes.ravel(), scores.repeat(3), n_bins=10)
    sizes = pd.cut(scores, np.linspace(0, 1, 11), include_lowest=True).value_counts()
    assert metrics.agreement(scores, shares) == pytest.approx(
        {
            "spearman": stats.pearsonr(stats.rankdata(scores), stats.rankdata(shares)).statistic,
            "kendall_b": stats.mstats.kendalltau(scores, shares).statistic,
            "mse": sk.mean_squared_error(shares, scores),
            "auc": sk.auc(*sk.roc_curve(votes.sum(1) >= 2, scores)[:2]),
            "brier": sk.brier_score_loss(votes.ravel(), scores.repeat(3)),
            "ece": np.average(abs(observed - predicted), weights=sizes[sizes > 0]),
        }
    )


def test_kendall_c_follows_stuarts_formula(sample):
    scores, grades, _ = sample
    net = sum(np.sign((scores[i] - scores[j]) * (grades[i] - grades[j])) for i, j in combinations(range(120), 2))
    assert metrics.kendall_c(scores, grades) == pytest.approx(2 * net / (120**2 * 3 / 4))


@pytest.mark.parametrize("metric", [metrics.spearman, metrics.kendall_b, metrics.kendall_c, metrics.auc])
def test_constant_ratings_have_no_correlation(metric):
    assert math.isnan(metric(np.array([0.1, 0.9]), np.ones(2)))


@pytest.mark.parametrize(("point", "beta"), thresholds.BETAS.items())
def test_each_threshold_is_the_best_of_all_for_its_f_score(sample, point, beta):
    scores, good = sample[0], sample[1] > 0.5
    passed = scores >= thresholds.best_thresholds(scores, good)[point]
    best = max(sk.fbeta_score(good, scores >= cut, beta=beta) for cut in set(scores))
    assert thresholds.f_score(passed, good, beta) == pytest.approx(best)
    assert thresholds.precision(passed, good) == pytest.approx(sk.precision_score(good, passed))
    assert thresholds.recall(passed, good) == pytest.approx(sk.recall_score(good, passed))


def test_filtering_figures_on_a_case_worked_by_hand():
    scores, good = np.linspace(1, 0, 10), np.array([1, 0, 1, 1, 1, 0, 0, 0, 0, 1], dtype=bool)
    assert thresholds.top_20_precision(scores, good) == 1 / 2
    assert thresholds.top_20_recall(scores, good) == 1 / 5
    assert thresholds.recall_at_precision_80(scores, good) == 4 / 5
    assert thresholds.pr_auc(scores, good) == pytest.approx((1 + 2 / 3 + 3 / 4 + 4 / 5 + 5 / 10) / 5)


def test_within_photo_accuracy_ignores_pairs_across_photos():
    rated = pd.DataFrame({"image": list("aaabb"), "rating": [1, 0.5, 0, 1, 0]})
    figures = protocols.on_ratings({"reward": np.array([0.9, 0.7, 0.8, 0.1, 0.1])}, rated)
    assert figures["within_photo_accuracy"]["reward"].value == (2 + 0.5) / 4


def test_the_interval_equals_scipys_bootstrap_over_photos(monkeypatch):
    monkeypatch.setattr(intervals, "RESAMPLES", 2000)
    by_photo = np.random.default_rng(0).normal(size=100)
    expected = stats.bootstrap([by_photo], np.mean, method="percentile", rng=0).confidence_interval
    found = intervals.mean_interval(by_photo.repeat(9), np.arange(100).repeat(9))
    assert found == pytest.approx((by_photo.mean(), *expected), abs=0.015)


def test_a_difference_is_paired():
    values = np.random.default_rng(0).normal(size=50)
    assert intervals.compare_means({"a": values + 1, "b": values}, range(50))["difference"] == pytest.approx((1, 1, 1))


def test_cider_equals_pycocoevalcap():
    captions = [tiny.sentence(seed) for seed in range(18)] + ["a dog a dog a dog", "dog"]
    references = [[tiny.sentence(100 * n + seed) + " with a man" * n for n in range(3)] for seed in range(20)]
    _, expected = Cider().compute_score(dict(enumerate(references)), {at: [c] for at, c in enumerate(captions)})
    np.testing.assert_allclose(cider(captions, references), expected)


def test_the_rating_loss_is_cross_entropy_plus_squared_error(sample):
    scores, shares, votes = sample
    scores = scores.clip(0.01, 0.99)
    counts = np.resize([1.0, 3.0, 3.0, 9.0], len(scores))
    capped = counts.clip(max=3)
    expected = sk.log_loss(votes.ravel(), scores.repeat(3), sample_weight=capped.repeat(3))
    expected += 2 * sk.mean_squared_error(shares, scores, sample_weight=capped)
    loss = rating_loss(torch.tensor(scores).logit(), torch.tensor(shares), vote_weights(torch.tensor(counts)), 2.0, 0.0)
    assert loss.item() == pytest.approx(expected)


def test_the_contrastive_loss_is_info_nce():
    photos, captions = np.random.default_rng(0).normal(size=(2, 5, 3))
    expected = -special.log_softmax(photos @ captions.T / 0.5, axis=1).diagonal().mean()
    assert contrastive_loss(torch.tensor(photos), torch.tensor(captions), 0.5).item() == pytest.approx(expected)


def test_calibration_finds_the_most_likely_line():
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000)
    shares = rng.binomial(3, special.expit(2 * values - 1)) / 3

    def surprise(line):
        return -stats.binom.logpmf(np.round(3 * shares), 3, special.expit(line[0] * values + line[1])).sum()

    slope, intercept = fit_logistic(torch.tensor(values)[:, None], torch.tensor(shares))
    assert [slope.item(), intercept] == pytest.approx(optimize.minimize(surprise, [1, 0]).x, rel=0.01)


@pytest.mark.parametrize("share", [0, 1])
def test_a_share_of_none_or_of_all_has_the_exact_binomial_interval(share):
    exact = stats.binomtest(12 * share, 12).proportion_ci()
    events, photos = np.full(36, share), np.arange(12).repeat(3)
    found = [
        intervals.share_interval(events, photos),
        intervals.mean_interval(events.astype(bool), photos),
        intervals.ratio_interval(np.column_stack([events, np.ones(36)]), photos),
    ]
    assert found == [pytest.approx((share, *exact))] * 3


def test_a_perfect_precision_rests_only_on_the_photos_that_were_kept():
    kept, good = np.arange(100) < 4, np.arange(100) < 50
    found = intervals.compare(thresholds.precision, {"reward": kept}, good, range(100))["reward"]
    assert found == pytest.approx((1, *stats.binomtest(4, 4).proportion_ci()))


def test_two_shares_with_no_events_may_still_differ_either_way():
    most = stats.binomtest(0, 20).proportion_ci().high
    found = intervals.compare_means({"first": np.zeros(20), "second": np.zeros(20)}, range(20))
    assert found["difference"] == pytest.approx((0, -most, most))
    assert intervals.mean_interval(np.zeros(20)) == (0, 0, 0)  # Changes on any scale are no share.
