"""Errors that a user can fix, and the one way that programs show them."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType


class InputError(ValueError):
    """The input is at fault. The message names the cause and the fix."""


class LoadError(OSError):
    """A model or dataset could not be read from its folder or from the Hub."""


class RewardError(LoadError):
    """A reward's server gave no answer, even after further tries."""


class IncompleteError(Exception):
    """A job did what could be done, and more of its input failed than the user accepts."""


@contextmanager
def loading(kind: str, name: str | Path) -> Iterator[None]:
    """Turn the many ways in which a Hugging Face loader fails into one short `LoadError`."""
    try:
        yield
    except (InputError, LoadError):
        raise
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if isinstance(error, ImportError):  # such as torchvision, which Qwen's processors need
            need = cause.partition(". ")[0]
            raise LoadError(f"The {kind} {name} needs a package. Install it with pip. ({need})") from error
        if Path(name).exists():
            raise LoadError(f"Cannot load the {kind} in {name}: {cause}") from error
        raise LoadError(
            f"Cannot load the {kind} '{name}': there is no such folder, and the Hugging Face Hub did not serve it. "
            f"Check the name, the connection and `hf auth login`, or pass a local folder. ({cause})"
        ) from error


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f'{purpose} needs the `{extra}` extra. In the clone, run: pip install ".[{extra}]"') from None


@contextmanager
def without_message(logger: str, text: str) -> Iterator[None]:
    """Hold back a library's warning that is not true here."""

    def is_other(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logging.getLogger(logger).addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger(logger).removeFilter(is_other)


@contextmanager
def as_program() -> Iterator[None]:
    """Print this project's notices to stderr, and exit on a user's error without a traceback."""
    handler = logging.StreamHandler()
    loggers = [logging.getLogger(name) for name in ("vqar_reward", "vqar_trainers")]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except IncompleteError as error:
        print(f"Incomplete: {error}", file=sys.stderr)
        raise SystemExit(3) from None  # 2 is for a wrong command line.
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
