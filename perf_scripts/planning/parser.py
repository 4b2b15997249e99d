"""The parser of every command that takes options. Its flags are made from those options."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NoReturn

from launchers.settings import Launch
from launchers.slurm.cluster import Cluster
from perf_scripts.planning.spellings import fix_for_unknown, respelled
from perf_scripts.sizing.settings import Sizing
from recipes.spec.data import has_weight
from recipes.spec.family import Family, find_family
from recipes.spec.faults import Fault, refusal, shown
from recipes.spec.options import BOOLEAN_WORDS, Option, as_typed, options_of
from recipes.spec.yaml import plain_key

# Flags that carry a secret, by the variable that takes it from them.
SECRET_FLAGS = {
    "HF_TOKEN": ("--hf-token", "-hf", "--hf_token"),
    "WANDB_API_KEY": ("--wandb-key", "-wdk", "--wandb_key"),
}
HELP_ALL = "--help-all"
SECRETS_TAKEN = "MEGARECIPES_SECRETS"  # names the variables that those flags set


def _switch(name: str, help: str, *aliases: str) -> Option:
    return Option(name, name, bool, False, help, aliases=aliases, negatable=False)


def _text(name: str, placeholder: str, help: str, *aliases: str) -> Option:
    return Option(name, name, str, None, help, aliases=aliases, placeholder=placeholder)


JSON = _switch("json", "print one JSON object on stdout, and all else on stderr")
DRY_RUN = _switch("dry_run", "check and show the plan, and launch nothing", "-d", "--dryrun")
REHEARSE = _switch("rehearse", "check the plan, then train its tiny twin on CPU ranks here")
WRITE_ONLY = _switch("write_only", "write the run folder and its script for plain sbatch, and submit nothing")
SHOW_SETTINGS = _switch(
    "show_settings",
    "show how the plan differs from the preset, as --dry-run does",
    "-dcdfr",
    "--dump_config_diff_from_base_recipe",
)
SHOW_SAMPLES = Option(
    "show_samples", "show_samples", int, None, "show the first samples of --data as the model will see them", most=1000
)
TRACE = _switch("trace", "first run two steps of the plan on an emulated GPU, and show its peak memory")
CONFIG = _text("config", "FILE", "YAML or a saved plan.json; flags win over it")
CLUSTER = _text("cluster", "NAME", "a cluster's profile; turns Slurm on")
SET = Option("set", "assignments", tuple, (), "any key of a config, such as optimizer.lr=1e-4", placeholder="KEY=VALUE")
AB = _text("ab", "FLAG", "time a switch on against off, or FLAG=A,B")
REPEATS = Option("repeats", "repeats", int, None, "runs of each setting; 6 with --ab, and 3 in a sweep", most=1000)
FRESH = _switch("fresh", "measure again, and do not go on from the same command's earlier runs")
# These say what to do with a plan, and each is a field of `Command`.
COMMAND_OPTIONS = (
    DRY_RUN,
    REHEARSE,
    WRITE_ONLY,
    SHOW_SETTINGS,
    SHOW_SAMPLES,
    TRACE,
    CONFIG,
    CLUSTER,
    SET,
    AB,
    REPEATS,
    FRESH,
)


@dataclass(frozen=True)
class Command:
    """What was typed. `values` are parsed but not yet accepted."""

    values: dict[str, Any]  # by option name, and "model"
    faults: list[Fault] = field(default_factory=list)
    assignments: Sequence[str] = ()  # of --set
    config: str | None = None
    cluster: str | None = None
    dry_run: bool = False
    rehearse: bool = False
    write_only: bool = False
    show_settings: bool = False
    show_samples: object = None
    trace: bool = False
    ab: str | None = None
    repeats: object = None
    fresh: bool = False
    sweep_keys: tuple[str, ...] = ()  # those of the config file that a sweep has read already


class Parser(argparse.ArgumentParser):
    """Parses the options of `groups`, and --json. Other arguments are added as to any argparse parser."""

    full_help = "--help"  # the flag that lists all others

    def __init__(self, command: str, summary: str | None, groups: Mapping[str, Iterable[Option]] | None = None) -> None:
        super().__init__(prog=f"megarecipes {command}", description=summary, allow_abbrev=False)
        self.groups = {title: tuple(options) for title, options in (groups or {}).items()}
        self.options = {option.name: option for options in self.groups.values() for option in options}
        self.by_flag = {name: each for each in self.options.values() for name in (*flags_of(each), *each.aliases)}
        on_or_off = [flags_of(each) for each in self.options.values() if each.kind is bool]
        self._switches = {name: flags for flags in on_or_off for name in flags}
        self.add_argument(JSON.flag, action="store_true", help=JSON.help)
        for title, options in self.groups.items():
            group = self.add_argument_group(title)
            for option in options:
                _add_option(group, option)

    @classmethod
    def for_run(cls, command: str, summary: str | None) -> "Parser":
        parser = cls(command, summary)
        parser.add_argument("run", metavar="RUN", help="a run folder")
        return parser

    def error(self, message: str) -> NoReturn:
        raise refusal("usage", message[:300], f"see {self.prog} --help")

    def respelled(self, arguments: Sequence[str]) -> list[str]:
        """The arguments with our flags in place of those of other tools."""
        return respelled(arguments, {JSON.flag, "--help", HELP_ALL, *self.by_flag}, self.options)

    def command(self, arguments: list[str]) -> Command:
        """Read the options. Unknown and contradictory flags become faults, so that one refusal can list them all."""
        parsed, unknown = self.parse_known_args(self._without_switch_values(arguments))
        values, faults = self._values(parsed)
        own = {}
        for option in (each for each in COMMAND_OPTIONS if each.name in values):
            own[option.field] = value = values.pop(option.name)
            if option.kind is bool and not isinstance(value, bool):
                message = f"{as_typed(option.name, value)[:80]} is neither true nor false"
                faults.append(Fault("value", message, "drop the value"))
        return Command(values, self._unknown_flags(unknown) + faults, **own)

    def _values(self, parsed: argparse.Namespace) -> tuple[dict[str, Any], list[Fault]]:
        """The value of each flag that was used, and a fault for each that was given two."""
        values, faults = dict[str, Any](), []
        for name in filter(vars(parsed).get, self.options):
            option, uses = self.options[name], [value for value in getattr(parsed, name) if value is not None]
            if uses and option.kind is tuple:
                values[name] = [item for use in uses for item in (use if isinstance(use, list) else [use])]
            elif name == "data" and len(uses) > 1 and all(map(has_weight, uses)):
                values[name] = ",".join(uses)
            elif len(distinct := list(dict.fromkeys(uses))) > 1:
                both = " and ".join(as_typed(name, value)[:80] for value in distinct)
                to_mix = "; or mix them, with a weight after each: --data a=3 --data b=1" if name == "data" else ""
                faults.append(Fault("repeated", f"{both} contradict each other", f"keep one{to_mix}"))
            elif uses:
                values[name] = uses[0]
        return values, faults

    def _without_switch_values(self, arguments: list[str]) -> list[str]:
        """Rewrite `--flag true` and `--flag=no` as bare switches. NeMo's users type `--wandb` and `--detach` so."""
        switches = self._switches
        rewritten: list[str] = []
        for word in arguments:
            name, equals, value = word.partition("=")
            if rewritten[-1:] == [AB.flag] and word != JSON.flag:  # whose value may be written with its dashes
                rewritten[-1] = f"{AB.flag}={word}"
                continue
            if equals and name in switches and value.lower() in BOOLEAN_WORDS:
                rewritten.append(name)
            elif rewritten and rewritten[-1] in switches and word.lower() in BOOLEAN_WORDS:
                value = word
            else:
                rewritten.append(word)
                continue
            if not BOOLEAN_WORDS[value.lower()]:
                rewritten[-1:] = [other for other in switches[rewritten[-1]] if other != rewritten[-1]]
        return rewritten

    def _unknown_flags(self, words: list[str]) -> list[Fault]:
        known = ["--help", HELP_ALL, JSON.flag, *self.by_flag]
        flags = [word.partition("=")[0] for word in words if word.startswith("-")]
        # Beside an unknown flag, a bare word is most likely its value.
        return [
            Fault(
                "usage",
                f"unknown argument {shown(word)}",
                fix_for_unknown(word, known, f"see {self.prog} {self.full_help}"),
            )
            for word in flags or words
        ]


class FamilyParser(Parser):
    """Its --help has examples and the usual flags. --help-all has every flag, with its default."""

    full_help = HELP_ALL

    def __init__(self, command: str, summary: str, groups: Mapping[str, Iterable[Option]]) -> None:
        super().__init__(command, summary, groups)
        self.family = command
        self.add_argument(HELP_ALL, action="help", help="list every flag, with its default")
        self.shows_all = False

    def command(self, arguments: list[str]) -> Command:
        self.shows_all = HELP_ALL in arguments
        return super().command(arguments)

    def format_help(self) -> str:
        from perf_scripts.planning.help import short_help, with_default

        family = find_family(self.family)
        if not self.shows_all:
            return short_help(family, self.options, placeholder_of)
        groups = {title: [with_default(each, family) for each in options] for title, options in self.groups.items()}
        whole = Parser(self.family, f"{self.description} Defaults are those of {family.presets[0].name}.", groups)
        whole.usage, whole.epilog = self.usage, self.epilog
        return whole.format_help()


def sections(family: Family) -> dict[str, type]:
    return {**family.parts, "sizing": Sizing, "launch": Launch, "slurm": Cluster}


def all_options(family: Family) -> dict[str, Option]:
    return {option.name: option for part in sections(family).values() for option in options_of(part)}


def model_option(help: str) -> Option:
    return _text("model", "PRESET", help)


def family_parser(family: Family) -> Parser:
    presets = ", ".join(preset.name for preset in family.presets)
    # For --help alone: `take_secrets` removes them before anything is parsed.
    secrets = [
        _text(plain_key(name), "SECRET", f"sets {variable}; better, export it", *aliases)
        for variable, (name, *aliases) in SECRET_FLAGS.items()
    ]
    groups = {"run": (model_option(f"{presets}; when unset, the largest that fits"), *COMMAND_OPTIONS, *secrets)}
    summary = f"{family.summary}. Unset flags follow the preset and each other; --dry-run shows how."
    parser = FamilyParser(
        family.name, summary, groups | {title: options_of(part) for title, part in sections(family).items()}
    )
    parser.usage = "%(prog)s [flags]"
    parser.epilog = "Exit status: 0 done, 1 the job failed, 2 refused before launch, 130 interrupted."
    return parser


@cache
def parser_of(family: str) -> Parser:
    return family_parser(find_family(family))


def parse(family: Family, arguments: list[str]) -> Command:
    parser = parser_of(family.name)
    return parser.command(parser.respelled(arguments))


def flags_of(option: Option) -> tuple[str, ...]:
    """Its flag, and the --no- form if it has one."""
    return (option.flag, as_typed(option.name, False)) if option.kind is bool and option.negatable else (option.flag,)


def help_of(option: Option) -> str:
    return f"{option.help} (NeMo: {', '.join(option.aliases)})" if option.aliases else option.help


def placeholder_of(option: Option) -> str:
    if option.choices:
        return ("," if option.kind is tuple else "|").join(option.choices)
    return option.placeholder or ("PATH" if option.path else {int: "N", float: "X"}.get(option.kind, "TEXT"))


def _add_option(group: Any, option: Option) -> None:
    text, shared = help_of(option).replace("%", "%%"), {"dest": option.name, "action": "append"}
    if option.kind is bool:
        group.add_argument(*flags_of(option), dest=option.name, action=_Switch, nargs=0, help=text)
        nemo = {"nargs": "?", "const": True}  # NeMo's switches take an optional value
    else:
        group.add_argument(option.flag, **shared, type=option.parse, metavar=placeholder_of(option), help=text)
        nemo = {"nargs": "+" if option.kind is tuple else "?"}  # a bare -et leaves it unset
    if option.aliases:
        group.add_argument(*option.aliases, **shared, type=option.parse, help=argparse.SUPPRESS, **nemo)


class _Switch(argparse.Action):
    """`--flag` and `--no-flag`. Every use is kept, so that a contradiction can be refused."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest) or []), option_string == self.option_strings[0]])


def take_secrets(arguments: list[str]) -> tuple[list[str], dict[str, str]]:
    """Split off the flags that carry secrets, so that no message can repeat one.

    Returns the other arguments, and the secrets by variable.
    """
    variables = {name: variable for variable, names in SECRET_FLAGS.items() for name in names}
    kept, secrets, words = [], {}, iter(arguments)
    for word in words:
        name, equals, value = word.partition("=")
        if name in variables:
            secrets[variables[name]] = value if equals else next(words, "")
        else:
            kept.append(word)
    return kept, secrets
