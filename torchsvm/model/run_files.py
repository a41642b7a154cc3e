"""The files of a run folder, and how they are told from a user's own of the same names."""

from pathlib import Path

CONFIG, METRICS, CHECKPOINT = "config.yaml", "metrics.json", "checkpoint.ckpt"
UNFINISHED = "unfinished-run.json"
# A run's config spells out every option, but not `resume`, which --print_config does show.
RESOLVED_KEYS = {"plots", "checkpoint_seconds", "model", "data", "network", "trainer"}


def has_run_config(folder: Path) -> bool:
    """Whether a run wrote the folder's config."""
    import yaml

    try:
        text = (folder / CONFIG).read_text("utf-8")
        config = yaml.safe_load(text)
    except FileNotFoundError, NotADirectoryError, ValueError, yaml.YAMLError:
        return False
    if not (isinstance(config, dict) and config.keys() >= RESOLVED_KEYS and "resume" not in config):
        return False
    # Standing alone it may be a copy, and is the user's own once it has been worked on.
    return _has_output(folder) or text == yaml.safe_dump(
        config, sort_keys=False, allow_unicode=True
    )


def holds_run(folder: Path) -> bool:
    """Whether ``torchsvm fit`` works here, or has left something to keep."""
    return (folder / UNFINISHED).exists() or (_has_output(folder) and has_run_config(folder))


def _has_output(folder: Path) -> bool:
    return (folder / METRICS).exists() or (folder / CHECKPOINT).exists()
