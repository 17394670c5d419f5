"""The two ways a command fails, each with its exit status."""

import click


class InputError(click.ClickException):
    """Bad input. The message names the file, the key and the fix."""

    exit_code = 2


class VerificationError(click.ClickException):
    """Generated code that is wrong or out of date."""

    exit_code = 1
