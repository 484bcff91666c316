"""`tcpforensics rules`."""

import click

from tcpforensics.errors import InputError
from tcpforensics.report.text.rule_listing import format_metrics_markdown, print_metrics, print_rule, print_rules
from tcpforensics.rule_engine.expressions import format_suggestion
from tcpforensics.rule_engine.rules import Rule, RuleSet


@click.command()
@click.argument("name", metavar="[ID]", required=False)
@click.option("--metrics", is_flag=True, help="List the metrics and variables that rules and rubrics can use.")
@click.option("--markdown", is_flag=True, help="With --metrics: as a Markdown page.")
@click.option("--toml", is_flag=True, help="Print the rule's file, to start one of your own from.")
@click.option("--rules", "directories", type=click.Path(), multiple=True, metavar="DIR", help="Check and add rules.")
def rules(name: str | None, metrics: bool, markdown: bool, toml: bool, directories: tuple[str, ...]) -> None:
    """List the conclusions, verdicts and findings, or explain one.

    \b
    tcpforensics rules
    tcpforensics rules bufferbloat
    tcpforensics rules bufferbloat --toml > mine/bufferbloat.toml
    tcpforensics rules --rules mine          (also runs their examples)
    """
    if metrics and (name or toml):
        raise click.UsageError("--metrics takes no ID")
    if markdown and not metrics:
        raise click.UsageError("--markdown needs --metrics")
    if toml and not name:
        raise click.UsageError("--toml needs the ID of a rule")
    all_rules = list(RuleSet(directories))
    if markdown:
        click.echo(format_metrics_markdown().encode(), nl=False)
    elif metrics:
        print_metrics()
    elif name is None:
        print_rules(all_rules)
    elif toml:
        click.echo(_find_rules(name, all_rules)[0].path.read_bytes(), nl=False)
    else:
        print_rule(_find_rules(name, all_rules))


def _find_rules(name: str, all_rules: list[Rule]) -> list[Rule]:
    """Return the rule with ID `name`, followed by the rules whose verdict or conclusion is `name`."""
    normalized_name = name.strip().lower().replace("-", "_")
    matches = [rule for rule in all_rules if rule.id.replace("-", "_") == normalized_name]
    matches += [rule for rule in all_rules if "." in normalized_name and rule.id == f"conclusion.{normalized_name}"]
    matches += [rule for rule in all_rules if rule.verdict == normalized_name and rule not in matches]
    matches += [rule for rule in all_rules if rule.conclusion == normalized_name and rule not in matches]
    if not matches:
        names = {alias for rule in all_rules for alias in (rule.id, rule.verdict, rule.conclusion) if alias}
        hint = format_suggestion(name, names) or "; `tcpforensics rules` lists them"
        raise InputError(f"no rule is called {name!r}{hint}")
    return matches
