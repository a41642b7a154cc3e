"""Draw docs/images/decision-regions.png: python scripts/draw_readme_picture.py"""

from pathlib import Path

import numpy as np

from torchsvm import SVC, plots

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "decision-regions.png"
ROWS_PER_ARM = 90


def spiral() -> tuple[np.ndarray, np.ndarray]:
    arm = np.repeat(np.arange(3), ROWS_PER_ARM)
    radius = np.tile(np.linspace(0.2, 1, ROWS_PER_ARM), 3)
    angle = 2 * np.pi * arm / 3 + 4 * radius
    points = radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1)
    noise = np.random.default_rng(0).normal(0, 0.055, points.shape)
    return points + noise, np.array(["arm A", "arm B", "arm C"])[arm]


def main() -> None:
    X, y = spiral()
    svc = SVC(C=10, gamma=3, tol=0.01, random_state=0).fit(X, y)
    PICTURE.parent.mkdir(exist_ok=True)
    plots.decision_regions(svc, X, y).savefig(PICTURE, dpi=100)


if __name__ == "__main__":
    main()
