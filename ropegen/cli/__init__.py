"""The commands. Each imports what it needs when it runs, so `--help` is quick."""

import click

from ropegen.cli import add, bench, build


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ropegen")
def main() -> None:
    """Generate exact, fast and verified rotary position embeddings for MLX."""


main.add_command(build.build)
main.add_command(build.verify)
main.add_command(build.list_variants)
main.add_command(add.add)
main.add_command(bench.bench)
