"""Least squares on which categories each photo holds."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy.linalg import null_space
from scipy.stats import false_discovery_control

from vqar_reward.errors import import_extra

OLS = import_extra("statsmodels.regression.linear_model", "audit", "Regressing on categories").OLS

MIN_ROWS = 5  # for each coefficient, and with and without each category
MAX_CATEGORIES = 200  # The commonest are kept. It bounds the size of the design matrix.
SIGNIFICANT = 0.01  # A slope is significant if its p lies below this.


def regress(values: np.ndarray, categories: Sequence[Collection[str]]) -> dict[str, Any]:
    """R squared and each category's slope, or else under `not_fitted` the reason why there is no meaningful fit."""
    rows = len(values)
    counts = Counter(name for row in categories for name in sorted(row))
    usable = [name for name, count in counts.most_common() if MIN_ROWS <= count <= rows - MIN_ROWS]
    names = sorted(usable[:MAX_CATEGORIES])
    about: dict[str, Any] = {"rows": rows, "left_out": sorted(set(counts).difference(names))}
    if names and all(len(set(row).intersection(names)) == 1 for row in categories):
        about["baseline"] = usable[0]  # With one category a row, slopes can only be relative to one of them.
        names.remove(usable[0])
    if not names:
        return about | {"not_fitted": f"No category is in {MIN_ROWS} of the {rows} rows and absent from as many."}
    needed = MIN_ROWS * (len(names) + 1)
    if rows < needed:
        return about | {"not_fitted": f"{rows} rows are too few for {len(names)} categories, which need {needed}."}
    if np.ptp(values) == 0:
        return about | {"not_fitted": "Every row has the same value."}
    # The first column is the intercept, and each other says whether the row has a category.
    design = np.array([[True, *(name in row for name in names)] for row in categories], dtype=float)
    # A category that has a part in the null space follows from the other columns. The tolerances allow for rounding.
    null_vectors = null_space(design.T @ design, 1e-10)
    is_collinear = np.abs(null_vectors[1:]).sum(1) > 1e-6
    if is_collinear.any():
        listed = ", ".join(np.array(names)[is_collinear])
        return about | {"not_fitted": f"These categories determine each other, so have no separate effects: {listed}."}

    fit = OLS(values, design).fit()
    slopes = fit.params[1:]
    p_values = fit.pvalues[1:]
    q_values = false_discovery_control(p_values)
    coefficients = {
        name: {"slope": slope, "p": p, "q": q, "significant": bool(p < SIGNIFICANT), "rows": counts[name]}
        for name, slope, p, q in zip(names, slopes, p_values, q_values, strict=True)
    }
    return about | {"r_squared": fit.rsquared, "adjusted_r_squared": fit.rsquared_adj, "coefficients": coefficients}
