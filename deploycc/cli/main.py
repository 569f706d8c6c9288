"""The `deploycc` command. Exit status: 0 done, 1 a check or the job failed, 2 wrong usage or input."""

import gc
import signal
import sys
import warnings
from typing import Any

import click

from deploycc import __version__
from deploycc.cli import bench, calibrate, check, compile, embed, info, make, predict, run
from deploycc.errors import DeployccError


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In the order of use, not of the alphabet.

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DeployccError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f" ({error.filename})" if error.filename else ""
            click.echo(f"Error: {error.strerror or error}{place}. Put that right and run it again.", err=True)
            ctx.exit(1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="deploycc")
def cli() -> None:
    """Compile a trained model to a TensorRT engine, and prove that it matches PyTorch."""
    from deploycc import progress

    progress.console.quiet = False
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # The bundle's own limit refuses these.


for command in (
    compile.demo,
    compile.compile_,
    make.export,
    calibrate.calibrate,
    make.build_engine,
    predict.predict,
    run.run,
    check.verify,
    check.eval_,
    bench.bench,
    embed.build_plugins,
    embed.package,
    info.inspect,
    info.doctor,
):
    cli.add_command(command)


def main() -> None:
    gc.set_threshold(50_000)  # With the default, a seventh of an export is spent looking for cycles.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Lets temporary files be removed.
    cli(prog_name="deploycc")
