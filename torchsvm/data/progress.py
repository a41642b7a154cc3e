"""A progress bar on stderr, for work that takes over a second."""

from tqdm import tqdm


def row_bar(doing: str, is_shown: bool, total: int | None = None) -> tqdm:
    return tqdm(
        desc=doing, total=total, unit=" rows", unit_scale=True, delay=1, disable=not is_shown
    )
