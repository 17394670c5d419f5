"""The commands. Each imports what it needs when it runs, so `--help` is quick."""

from typing import Any

import click

from ropegen.cli import add, audit, bench, build, run


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except run.Handover as handover:
            start = handover.start
        start()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ropegen")
def main() -> None:
    """Generate exact, fast and verified rotary position embeddings for MLX."""
    from ropegen.installation import warn_of_hidden_cuda

    warn_of_hidden_cuda()


main.add_command(audit.audit)
main.add_command(run.run)
main.add_command(build.build)
main.add_command(build.verify)
main.add_command(build.list_variants)
main.add_command(add.add)
main.add_command(bench.bench)
