"""What several commands share."""

import sys
from pathlib import Path

import click

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The configuration.  [default: the nearest pyproject.toml]",
)
yarn_option = click.option(
    "--yarn",
    type=float,
    metavar="FACTOR",
    help="Extend a model that has no scaling to FACTOR times its context, with YaRN.",
)
max_len_option = click.option(
    "--max-len",
    type=float,
    metavar="N",
    help="The context that will be used. It picks LongRoPE's factors.",
)


def hide_torch() -> None:
    """transformers would spend seconds importing torch, which no configuration needs."""
    if "transformers" not in sys.modules:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
