"""The small logistic regressions that calibrate scores.

Each starts from the class frequencies and moves away from them only as far as the evidence goes.
They run in NumPy, whose calls on small arrays cost a fraction of torch's.
"""

import numpy as np

POOLED_DEVIATION = 10.0  # of a shared coefficient, in logits: all but free
OWN_DEVIATION = 0.7  # of one pair's or class's departure from the shared fit
LEAST_SLOPE = 1e-3  # logits for each deviation of the scores; keeps their order when all is noise
OUTLYING = 10  # times the scores' ninth decile; a score beyond says nothing more
# Platt's prior expects one error in a class's n rows where none was seen. Less will do here,
# since the evidence is discounted as well.
DOUBT = 0.25
KEPT_LEADS = 4096  # enough to fix a slope within a few percent
KEPT_LABEL_SCORES = 1 << 14  # more, since every label has a fit of its own
MANY_PAIRS = KEPT_LEADS // 4  # with fewer leads for each, a pair's own fit would be noise
LEAST_LEADS = 8  # fewer may lie close together by chance, and would give their pair a huge slope
KEPT_RIVALS = 16  # of a row's nearest, and as many that stand for the rest
NEWTON_STEPS, SETTLED = 30, 1e-3  # the latter in units of the summed log loss


def fit_pairs(
    leads: np.ndarray, labels: np.ndarray, weight: np.ndarray, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's slope and offset, such that ``slope * score + offset`` is its log odds.

    Args:
        leads: ``(rows, classes - 1)``: by how much each row's class leads each rival, or NaN.
        labels: The rows' class indices.
        weight: The rows' weights.
        totals: Each class's weight in the data. The rows given need not be in that proportion.
    """
    classes = len(totals)
    first, second = np.triu_indices(classes, 1)
    odds: np.ndarray = totals[first] / totals[second]
    prior, count = np.log(odds), len(first)
    if count > MANY_PAIRS:
        slope, of_prior = _fit_all_rivals(leads, labels, weight, totals)
        return np.array(slope), (1 + of_prior) * prior
    row, slot = np.nonzero(~np.isnan(leads))
    own = labels[row]
    is_second = slot < own
    low, high = np.where(is_second, slot, own), np.where(is_second, own, slot + 1)
    pair = low * (2 * classes - low - 3) // 2 + high - 1
    side = 2 * pair + is_second
    sides = np.bincount(side, weight[row], 2 * count)
    is_known = (sides[::2] > 0) & (sides[1::2] > 0)
    if not (usable := is_known[pair]).any():
        return np.zeros(count), prior
    row, slot, own, is_second, pair, side = (
        values[usable] for values in (row, slot, own, is_second, pair, side)
    )
    lead, rows_of = _tamed(leads[row, slot]), np.bincount(labels, minlength=classes)
    mass = weight[row] / sides[side] * totals[own] * (len(labels) / totals.sum())
    chance = _chance_to_keep(lead, rows_of[own])
    kept = np.random.default_rng(0).random(len(chance)) < chance
    own, is_second, pair, mass = own[kept], is_second[kept], pair[kept], (mass / chance)[kept]
    score = np.where(is_second, -lead[kept], lead[kept])

    def mean_by_pair(values: np.ndarray) -> np.ndarray:
        return np.bincount(pair, mass * values, count) / np.bincount(pair, mass, count).clip(1e-30)

    centre = mean_by_pair(score)
    score -= centre[pair]
    doubt = DOUBT / (rows_of[own] * is_known.sum() + 2)
    target = np.stack(
        [np.where(is_second, doubt, 1 - doubt), np.where(is_second, 1 - doubt, doubt)]
    )
    features = _against_zero(score, centre[pair], prior[pair])
    # A row's leads over its rivals are alike, so together they tell less than as many rows.
    rivals = max(1.0, (is_known.sum() / count) * classes / 2)
    slope, of_centre, of_prior = _fit_shared(features[2], features, target, mass / rivals)
    at_centre = of_centre * centre + (1 + of_prior) * prior
    is_few = np.bincount(pair, minlength=count) < LEAST_LEADS
    least = np.sqrt(np.average(score**2, weights=mass)) * is_few
    deviation = np.sqrt(mean_by_pair(score**2)).clip(least + 1e-12)
    slopes = np.full(count, slope)
    if count > 1:
        base = _against_zero(slope * score + at_centre[pair])[0]
        features = _against_zero(score / deviation[pair], np.ones(len(pair)))
        steeper, higher = _fit(base, features, target, mass, OWN_DEVIATION, pair, count).T
        slopes, at_centre = (slope + steeper / deviation).clip(slope / 10), at_centre + higher
    return slopes, at_centre - slopes * centre


def fit_classes(
    scores: np.ndarray, labels: np.ndarray, weight: np.ndarray, totals: np.ndarray
) -> tuple[float, np.ndarray]:
    """A slope and each class's offset, such that ``slope * scores + offsets`` are logits."""
    classes, prior = len(totals), np.log(totals)
    present = np.bincount(labels, weight, classes)
    if np.count_nonzero(present) < 2:
        return LEAST_SLOPE, prior
    mass = weight / present[labels] * totals[labels] * (len(labels) / totals.sum())
    scores = _tamed(scores - np.median(scores, 1, keepdims=True)).T
    centre = scores @ mass / mass.sum()
    doubt = DOUBT / (np.bincount(labels)[labels] * classes + 2)
    target = np.where(np.arange(classes)[:, None] == labels, 1 - doubt, doubt / (classes - 1))
    scores = scores - centre[:, None]
    features = np.stack(np.broadcast_arrays(scores, centre[:, None], prior[:, None]))
    slope, of_centre, of_prior = _fit_shared(features[2], features, target, mass)
    offsets = of_centre * centre + (1 + of_prior) * prior
    if classes > 2:  # each class against the rest
        logits = slope * scores + offsets[:, None]
        shares = np.exp(logits - _log_sum_exp(logits)).clip(1e-12, 1 - 1e-12)
        mass = mass / _dispersion(shares, target, mass)
        pull, firmness = (target - shares) @ mass, (shares * (1 - shares)) @ mass
        higher = pull / (firmness + np.abs(pull) + OWN_DEVIATION**-2)
        offsets = offsets + higher * _trust(higher @ pull, _freedom(firmness, OWN_DEVIATION))
    return slope, offsets - slope * centre


def fit_labels(
    scores: np.ndarray, has_label: np.ndarray, weight: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each label's slope and offset, from ``(rows, labels)`` scores that may be NaN.

    `shares` are the labels' frequencies in the data, of which the rows are a fair sample.
    """
    prior, count = np.log(shares / (1 - shares)), len(shares)
    row, label = np.nonzero(~np.isnan(scores) & (weight > 0)[:, None])
    if not len(row):
        return np.zeros(count), prior
    is_on, score = has_label[row, label] > 0, _tamed(scores[row, label].astype(float))
    alike = np.bincount(side := 2 * label + is_on)[side]
    chance = _chance_to_keep(np.where(is_on, score, -score), alike, KEPT_LABEL_SCORES)
    kept = np.random.default_rng(0).random(len(chance)) < chance
    label, is_on, score, mass = label[kept], is_on[kept], score[kept], (weight[row] / chance)[kept]
    centre = np.bincount(label, mass * score, count) / np.bincount(label, mass, count).clip(1e-30)
    score, mass = score - centre[label], mass / weight[row].mean()
    doubt = DOUBT / (alike[kept] * count + 2)
    target = np.where(is_on, 1 - doubt, doubt)
    target = np.stack([target, 1 - target])
    features = _against_zero(score, centre[label], prior[label])
    slope, of_centre, of_prior = _fit_shared(features[2], features, target, mass)
    at_centre = of_centre * centre + (1 + of_prior) * prior
    deviation = np.sqrt(np.average(score**2, weights=mass)) + 1e-12
    base = _against_zero(slope * score + at_centre[label])[0]
    features = _against_zero(score / deviation, np.ones(len(label)))
    steeper, higher = _fit(base, features, target, mass, OWN_DEVIATION, label, count).T
    slopes = (slope + steeper / deviation).clip(slope / 10)
    return slopes, at_centre + higher - slopes * centre


def _against_zero(*values: np.ndarray) -> np.ndarray:
    """Features of a choice between two, as `_fit` takes them."""
    return np.stack([values, np.zeros_like(values)], 1)


def _fit_all_rivals(
    leads: np.ndarray, labels: np.ndarray, weight: np.ndarray, totals: np.ndarray
) -> tuple[float, float]:
    """One slope for all pairs, and a coefficient of their priors, as in `_fit_shared`.

    Coupling gives a row's own class the share that a softmax over its negated leads does.
    """
    classes, known = len(totals), np.count_nonzero(~np.isnan(leads), 1)[:, None]
    if not len(labels):
        return 0.0, 0.0
    # Unknown leads sort last. Each evenly spaced far rival counts for all in its stretch.
    near, stretch = np.arange(KEPT_RIVALS), (known - KEPT_RIVALS).clip(0) / KEPT_RIVALS
    places = np.hstack([near + 0 * known, (KEPT_RIVALS + (near + 0.5) * stretch).astype(int)])
    counts = np.hstack([near < known, stretch + 0 * near]).T
    slots = np.take_along_axis(leads.argsort(1), places, 1)
    lead = _tamed(np.nan_to_num(np.take_along_axis(leads, slots, 1)))
    rivals: np.ndarray = slots + (slots >= labels[:, None])
    odds: np.ndarray = totals[rivals] / totals[labels, None]  # nested, mypy takes minutes on it
    prior = np.log(odds)
    features = np.pad(np.stack([-lead.T, 0 * lead.T, prior.T]), ((0, 0), (1, 0), (0, 0)))
    base = features[2] + np.log(np.vstack([np.ones(len(labels)), counts.clip(1e-30)]))
    doubt = DOUBT / (len(labels) + 2)
    target = np.vstack([np.full(len(labels), 1 - doubt), doubt * counts / counts.sum(0)])
    mass = weight / np.bincount(labels, weight, classes)[labels] * totals[labels]
    slope, _, of_prior = _fit_shared(base, features, target, mass / mass.mean())
    return slope, of_prior


def _tamed(scores: np.ndarray) -> np.ndarray:
    limit = OUTLYING * np.quantile(np.abs(scores.flat[:: 1 + scores.size // KEPT_LEADS]), 0.9)
    return scores.clip(-limit, limit) if limit else scores


def _chance_to_keep(lead: np.ndarray, class_rows: np.ndarray, most: int = KEPT_LEADS) -> np.ndarray:
    """Of many leads, the close calls and those of rare classes tell the most."""
    if len(lead) <= most:
        return np.ones(len(lead))
    interest = (np.exp(-3 * lead.clip(0, None)) + 0.01) / class_rows
    chance = interest * most / interest.sum()
    return chance.clip(most / 4 / len(lead), 1)


def _fit_shared(
    base: np.ndarray, features: np.ndarray, target: np.ndarray, mass: np.ndarray
) -> tuple[float, float, float]:
    """Coefficients of the scores and two further features. Scores never count against a class."""
    size = np.sqrt(features.var(1) @ mass / mass.sum())
    size = np.where(size > 1e-9, size, np.inf)
    scaled, group = features / size[:, None, None], np.zeros(len(mass), int)
    found = _fit(base, scaled, target, mass, POOLED_DEVIATION, group, 1)[0]
    if not found[0] > LEAST_SLOPE:
        return LEAST_SLOPE / max(size[0], 1), 0.0, 0.0
    slope, of_centre, of_prior = (found / size).tolist()
    return slope, of_centre, of_prior


def _fit(
    base: np.ndarray,
    features: np.ndarray,
    target: np.ndarray,
    mass: np.ndarray,
    deviation: float,
    group: np.ndarray,
    groups: int,
) -> np.ndarray:
    """``(groups, features)`` coefficients by Newton's method, shrunk as far as chance explains.

    `base` logits and `target` shares are ``(choices, rows)``, and `features` a stack of such.
    """

    def sums(values: np.ndarray) -> np.ndarray:
        if groups == 1:
            return (values @ mass)[None]
        lines = values.reshape(-1, len(mass)) * mass
        by_group = np.array([np.bincount(group, line, groups) for line in lines])
        return by_group.T.reshape(groups, *values.shape[:-1])

    def evaluate(coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = np.einsum("fcr,fr->cr", features, coef.T.take(group, 1))
        logits += base
        logits -= logits.max(0)
        shares = np.exp(logits)
        totals = shares.sum(0)
        losses = np.log(totals) - np.einsum("cr,cr->r", target, logits)
        penalty = np.square(coef / deviation).sum(1) / 2
        return penalty + sums(losses), np.divide(shares, totals, out=shares)

    coef = np.zeros((groups, len(features)))
    mass = mass / _dispersion(np.exp(base - _log_sum_exp(base)), target, mass)
    (loss, shares), length = evaluate(coef), np.ones((groups, 1))
    first_loss, ridge = loss.sum(), np.eye(len(features)) / deviation**2
    for _ in range(NEWTON_STEPS):
        centred = features - np.einsum("fcr,cr->fr", features, shares)[:, None]
        pull = sums(np.einsum("fcr,cr->fr", centred, target)) - coef / deviation**2
        firmness = sums(np.einsum("fcr,gcr->fgr", centred * shares, centred))
        step = np.linalg.solve(firmness + ridge, pull[..., None])[..., 0]
        if (step * pull).sum() < SETTLED * groups:
            break
        new_loss, new_shares = evaluate(coef + length * step)
        is_better = new_loss <= loss
        coef = coef + length * step * is_better[:, None]
        loss, shares = np.minimum(loss, new_loss), np.where(is_better[group], new_shares, shares)
        length = np.where(is_better[:, None], np.minimum(2 * length, 1), length / 4)
    # With one group, the offsets merely keep the class frequencies: only the slope is free.
    freedom = _freedom(np.linalg.eigvalsh(firmness), deviation) if groups > 1 else 1
    return coef * _trust(2 * (first_loss - loss.sum()), freedom)


def _dispersion(shares: np.ndarray, target: np.ndarray, mass: np.ndarray) -> float:
    """The weight that counts as one row's evidence: a heavy row is still a single observation."""
    surprise = np.square(target - shares).sum(0) * mass
    return float(surprise @ mass / max(surprise.sum(), 1e-300)) or 1.0


def _freedom(firmness: np.ndarray, deviation: float) -> float:
    """How many coefficients the rows, rather than the prior, decide."""
    return float((firmness / (firmness + deviation**-2)).sum())


def _trust(evidence: float, freedom: float) -> float:
    """James and Stein's factor: noise alone gives a chi-square of about its degrees of freedom."""
    return max(0.0, 1 - freedom / evidence) if evidence > 0 else 0.0


def _log_sum_exp(logits: np.ndarray) -> np.ndarray:
    top = logits.max(0)
    return top + np.log(np.exp(logits - top).sum(0))
