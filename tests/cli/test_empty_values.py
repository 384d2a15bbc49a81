"""An empty value, as an unset shell variable gives, is refused wherever it cannot be meant."""

import click
import pytest

import gpuyard
from gpuyard.cli import MODULES, load_command
from gpuyard.cli.empty_values import MAY_BE_EMPTY
from gpuyard.driver.client.client import Client
from gpuyard.driver.submission.job_spec import JobOptions
from gpuyard.driver.submission.upload import uploads
from gpuyard.model.errors import BadInput


def every_command():
    for command in map(load_command, MODULES):
        yield from command.commands.values() if isinstance(command, click.Group) else [command]


def parse(command, *words):
    return command.make_context(command.name, list(words)).params


def with_value(command, chosen, value):
    """A command line that is right but for this one value."""
    words, arguments = [], []
    for parameter in command.params:
        valid = parameter.type.choices[0] if isinstance(parameter.type, click.Choice) else "1"
        text = value if parameter is chosen else valid
        if isinstance(parameter, click.Argument):
            arguments.append(text)
        elif parameter is chosen or parameter.required:
            words += [parameter.opts[-1], text]
    return [*words, "--", *arguments]


@pytest.mark.parametrize("value", ["", " \t"])
def test_every_parameter_of_every_command(value):
    tried = 0
    for command in every_command():
        for parameter in command.params:
            if getattr(parameter, "is_flag", False):
                continue
            words, tried = with_value(command, parameter, value), tried + 1
            if parameter.name in MAY_BE_EMPTY.get(command.name, ()):
                parse(command, *words)
                continue
            with pytest.raises(click.BadParameter) as refusal:
                parse(command, *words)
            assert refusal.value.param is parameter, (command.name, words)
            assert refusal.value.exit_code == 2
    assert tried > 200


@pytest.mark.parametrize(
    "flag",
    ["--after=1,", "--after=,1", "--files=a,,b", "--gpu-model=a100|", "--on=a=", "--resource=a= "],
)
def test_an_empty_part_is_refused_too(flag):
    with pytest.raises(click.BadParameter, match=r"a part of .* is empty"):
        parse(load_command("run"), flag, "true")


def test_what_can_be_meant_is_accepted():
    given = parse(load_command("run"), "--env", "K=", "--", "echo", "", " ")
    assert (given["env"], given["command"]) == (("K=",), ("echo", "", " "))
    parse(load_command("submit"), "--jars=", "--files=a,", "--conf=spark.executorEnv.K=", "a", "")
    parse(load_command("forward"), "1")


def test_the_refusal_names_the_flag(bare):
    assert "'--after': it is empty" in bare.cli("run", "--after", "", "true", code=2).err
    assert "'--state': it is empty" in bare.cli("systemd", "master", "--state", "", code=2).err


def test_a_path_or_its_new_name_is_not_empty():
    with pytest.raises(BadInput, match="PATH#NAME is empty"):
        uploads([f"{__file__}#"])


def test_the_python_api_refuses_before_it_sends_anything():
    client = Client(contact=None)
    cases = [{keyword: ""} for keyword in (*JobOptions.__optional_keys__, "key", "id")]
    cases += [{"after": [1, ""]}, {"on": {"a": ""}}, {"files": [" "]}, {"env": {"": "secret"}}]
    for case in cases:
        with pytest.raises(BadInput, match=rf"^{min(case)}\b.* is empty") as refusal:
            client.run(["true"], **case)
        assert "secret" not in str(refusal.value)
    for call in (
        lambda: client.run([""]),
        lambda: client.submit(""),
        lambda: client.drain(""),
        lambda: client.resume("w1", [""]),
        lambda: client.service(""),
        lambda: client.create_token(""),
        lambda: client.revoke_token(""),
        lambda: client.start_service("web", ["true"], cwd=""),
        lambda: client.start_service("web", ["true"], key=""),
        lambda: gpuyard.connect(""),
        lambda: gpuyard.connect(token_file=""),
        lambda: gpuyard.Context(master=""),
        lambda: gpuyard.ApplicationMaster(master=""),
    ):
        with pytest.raises(BadInput, match="is empty"):
            call()
