import pytest
from click.testing import CliRunner

from deploycc import progress
from deploycc.cli.main import cli


def invoke(*arguments, status=0):
    """Run `deploycc` in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(progress.console, "quiet", True)  # The command turns it on; this restores it.
        result = CliRunner().invoke(cli, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def output_of(*arguments, status=0):
    return invoke(*arguments, status=status).output
