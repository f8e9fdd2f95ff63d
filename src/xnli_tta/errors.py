"""Exceptions that stop a command with a message instead of a traceback."""


class InputError(Exception):
    """Invalid arguments or input data. The command line prints the message and exits with status 2."""


class TranslatorError(Exception):
    """A translator failed or returned no translations. The input is valid, and the same call may succeed later."""


class Interrupted(SystemExit):
    """A signal terminated the command. The exit status is 128 plus the signal's number, as in a shell."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
