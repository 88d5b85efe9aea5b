"""The one error that users are meant to see, and the one warning."""


class InputError(ValueError):
    """Bad input. The message names the file or setting, the cause and the remedy."""


class InputNotice(UserWarning):
    """Input that was used, in a way that its owner should know of."""
