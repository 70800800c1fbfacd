"""The fault that ends a command with one line and exit status 2."""


class CommandError(ValueError):
    pass
