"""The CLI. Command NAME is function NAME of module NAME, which is imported on demand."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

import click

from tcpforensics.errors import InputError, SignalExit
lazy from tcpforensics import __version__
lazy from tcpforensics.common.installation import is_compiled
lazy from tcpforensics.common.outputs import escape_unprintable
lazy from tcpforensics.rule_engine.expressions import format_suggestion

COMMANDS = (
    "analyze", "transactions", "explain", "events", "series", "plot", "annotate", "locate", "follow", "crosscheck",
    "watch", "grade", "tables", "compare", "rules",
)  # fmt: skip
EXIT_CHECK_FAILED = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130  # 128 + SIGINT
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


class LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"tcpforensics.cli.{cmd_name}"), cmd_name)
        command.short_help = (command.help or "").partition("\n")[0]  # click would truncate it
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in COMMANDS and not ctx.resilient_parsing:
            hint = "; put `analyze` before a capture" if os.path.exists(name) else format_suggestion(name, COMMANDS)
            ctx.fail(f"no command is called {name!r}{hint}")
        return super().resolve_command(ctx, args)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _configure_stdout()
        with _handle_errors(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _handle_errors(ctx):
            try:
                return super().invoke(ctx)
            except SignalExit:
                _discard_output()  # flushing to a full pipe would block
                raise
            finally:
                sys.stdout.flush()


def _configure_stdout() -> None:
    if sys.stdout is None:
        _exit_with_error("standard output is closed")
    stdout = sys.__stdout__
    if stdout is not None and stdout is sys.stdout and isinstance(stdout.buffer, io.RawIOBase):
        # Under PYTHONUNBUFFERED a short write loses data silently. A buffered writer retries it, or raises.
        buffered = open(stdout.fileno(), "w", buffering=1, encoding=stdout.encoding, closefd=False)  # noqa: SIM115
        sys.stdout = sys.__stdout__ = buffered  # type: ignore[misc]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # an unencodable character becomes "?"


@contextmanager
def _handle_errors(ctx: click.Context) -> Iterator[None]:
    """Map each exception to a one-line message and an exit status. Status 1 is reserved for a failed check."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        _exit_with_error(f"{' '.join(error.format_message().split())} (see `{(error.ctx or ctx).command_path} --help`)")
    except (InputError, ImportError) as error:
        _exit_with_error(str(error))
    except MemoryError as error:
        error.__traceback__ = None  # frees the frames' data, since printing needs memory
        _exit_with_error("out of memory; narrow the selection with --host, --port, --from or --to, or lower --jobs")
    except BrokenPipeError:
        _discard_output()
        sys.exit(EXIT_BROKEN_PIPE)
    except OSError as error:
        _discard_output()
        _exit_with_error(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error))
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def _exit_with_error(message: str) -> NoReturn:
    click.echo(f"tcpforensics: {escape_unprintable(message)}", err=True)
    sys.exit(EXIT_ERROR)


def _discard_output() -> None:
    """Redirect stdout to the null device, so that the flush at exit cannot fail (`signal` docs, note on SIGPIPE)."""
    if sys.__stdout__ and sys.stdout is sys.__stdout__:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stdout__.fileno())


def _format_version(_: click.Context) -> str:
    return f"tcpforensics {__version__} ({'compiled' if is_compiled() else 'plain Python'})"


@click.group(cls=LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.custom_version_option(_format_version, help="Show the version, and whether it is compiled.")
def main() -> None:
    """Read a packet capture and say why TCP was slow or failed.

    \b
    Start with:  tcpforensics analyze capture.pcap
    Exit status: 0 done, 1 a check that you asked for failed, 2 bad usage or unreadable input.
    Completion:  eval "$(_TCPFORENSICS_COMPLETE=bash_source tcpforensics)"   (or zsh_source, fish_source)
    """
