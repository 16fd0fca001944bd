"""The version of an upstream package that offroad plays."""

from offroad.hooks import catalog


def text(distribution: str) -> str:
    """Such as "2.8.3+offroad", for `__version__`."""
    return f"{catalog.DISTRIBUTIONS[distribution][0]}+offroad"


def is_before(distribution: str, *release: int) -> bool:
    """Whether the version played is older than `release`."""
    numbers = text(distribution).partition("+")[0].split(".")
    return tuple(int(number) for number in numbers if number.isdigit()) < release
