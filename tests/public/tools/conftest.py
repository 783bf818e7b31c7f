import json

import pytest

from convgen.cli import main


@pytest.fixture
def run(capsys):
    def command(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status, capsys.readouterr()
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in arguments else printed.out

    return command
