import dataclasses

import pytest

from convgen import SpecError
from convgen.codegen.specs import specfile
from tests import random_specs
from tests.support import write_spec

TEXT = '[ops.stem]  # café\nop = "conv"\ndims = 2\nkernel_size = [1, 10]\npadding = ["Same", [0, 2]]\n'


def test_a_table_becomes_a_spec_that_knows_its_file(tmp_path):
    (spec,) = specfile.load(write_spec(tmp_path, TEXT))
    assert (spec.name, spec.kernel_size, spec.padding) == ("stem", (1, 10), ("same", (0, 2)))
    assert spec.subject == f'{tmp_path / "ops.toml"}, op "stem"'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_windows_saves_it_reads_the_same(tmp_path, encoding):
    (tmp_path / "windows.toml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert specfile.load(tmp_path / "windows.toml") == specfile.load(write_spec(tmp_path, TEXT))


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r"),
        TEXT.replace(" = ", "\u00a0=\t").replace("\n", "  \u200b\n"),
        TEXT.replace('op = "conv"', 'OP = " Conv "').replace("kernel_size", "Kernel_Size").replace("[ops", "[Ops"),
    ],
)
def test_old_line_ends_odd_spaces_and_capitals_read_the_same(tmp_path, saved):
    (folder := tmp_path / "données d'été").mkdir()
    (folder / "ops.toml").write_bytes(saved.encode())
    assert specfile.load(folder / "ops.toml") == specfile.load(write_spec(tmp_path, TEXT))


def test_written_specs_read_back_equal(tmp_path):
    specs = [dataclasses.replace(random_specs.draw(seed).spec, name=f"é{seed}") for seed in range(200)]
    specs += [
        dataclasses.replace(random_specs.draw(seed, op).spec, name=f"{op}{seed}")
        for op in random_specs.POOLS
        for seed in range(20)
    ]
    specs.append(dataclasses.replace(specs[0], name="sloped", activation=("leaky_relu", 1e-20)))
    assert specfile.load(write_spec(tmp_path, specfile.dumps(specs))) == specs


def test_only_picks_ops_and_leaves_the_others_unread(tmp_path):
    path = write_spec(tmp_path, TEXT + TEXT.replace("stem", "stem2") + '[ops.other]\nop = "unknown"\n')
    assert [spec.name for spec in specfile.load(path, ["stem*"])] == ["stem", "stem2"]
    with pytest.raises(SpecError, match='Did you mean "stem"'):
        specfile.load(path, ["stme"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (TEXT + "strides = 2", """op "stem": 'strides' is not a key. Did you mean "stride"?"""),
        (TEXT + "channel_axis = -1", "Use layout"),
        (TEXT + 'name = "other"', "'name' is not a key"),
        (TEXT + "Dims = 3", "'dims' is given twice"),
        (TEXT + "bias = True", "line 6, column 8). In 'bias = True', write true or false in lower case"),
        (TEXT + "stride = (1, 2)", "square brackets"),
        (TEXT + "dtype = float32", "put words in double quotes"),
        (TEXT + "dtype = \u201cfloat32\u201d", "straight quotes"),
        (TEXT + "stride: 2", "write = between"),
        ("```toml\n" + TEXT, "Markdown fence"),
        (TEXT.replace("stem", "étage"), "name with accents"),
        (TEXT + "stride = ", "is not valid TOML"),
        (TEXT + "stride = " + "[" * 5000, "is not valid TOML"),
        (TEXT.replace('op = "conv"\n', ""), "op is missing"),
        ("dims = 2\n" + TEXT, "'dims' is outside any op"),
        ("format = 2\n" + TEXT, "Upgrade convgen"),
        ("[ops]\nstem = 3", "is not a table"),
        ("", "holds no op"),
        (TEXT.replace("op =", "opp ="), 'Did you mean "op"?'),
        (TEXT.replace("stem", "layer1.conv"), "'conv' is a table inside it"),
        ("fromat = 1\n" + TEXT, 'Did you mean "format"?'),
        (TEXT.replace("ops.", "op."), 'Did you mean "ops"?'),
        ('format = "1"\n' + TEXT, "Use a whole number"),
        ('format = "1"\n' + TEXT, "The quotes make it text: write format = 1."),
        (TEXT.replace("[1, 10]", '"3"'), "The quotes make it text: write kernel_size = 3."),
        (TEXT.replace("[1, 10]", '["1", 10]'), "The quotes make it text: write kernel_size = [1, 10]."),
        (TEXT.replace("[1, 10]", '"3x5"'), "write kernel_size = [3, 5]."),
        (TEXT.replace("[1, 10]", '"0"'), "The quotes make it text, too."),
        (TEXT.replace("[1, 10]", "3.0"), "The decimal point makes it no whole number: write kernel_size = 3."),
        (TEXT.replace("[1, 10]", "[[1, 10]]"), "a pair of brackets too many: write kernel_size = [1, 10]."),
        (TEXT.replace('["Same", [0, 2]]', '"1"'), "The quotes make it text: write padding = 1."),
        (TEXT.replace('["Same", [0, 2]]', '"same, valid"'), 'write padding = ["same", "valid"].'),
        (TEXT + 'groups = "4"', "The quotes make it text: write groups = 4."),
        (TEXT + 'bias = "True"', "The quotes make it text: write bias = true."),
        (TEXT + "bias = 1", "write bias = true."),
        (TEXT + 'activation = ["elu", "0.5"]', 'write activation = ["elu", 0.5].'),
        (TEXT + 'activation = "None"', "For none, leave activation out."),
        (TEXT + "shapes = [1, 2, 9, 9]", "lacks a pair of brackets: write shapes = [[1, 2, 9, 9]]."),
        (TEXT.replace("[ops.stem]", "[[ops]]"), "[[ops]] has double brackets"),
        (TEXT.replace("[ops.stem]", "[[op]]"), "[[op]] has double brackets"),
        (TEXT.replace("[ops.stem]", "[[ops.stem]]"), "double brackets make a list of tables. Write [ops.stem]"),
        (TEXT + "[[ops]]", "use single brackets"),
        (TEXT.replace("ops.stem", "ops"), "[ops] lacks the op's name"),
        (TEXT.replace("ops.stem", "stem"), "Write [ops.stem]"),
        (TEXT.replace("ops.stem", "ops stem"), "with a dot"),
        (TEXT + TEXT, "'[ops.stem]' stands twice"),
        ("ops = 3", "ops = 3 is not a table"),
        ('{"ops": {}}', "not JSON or YAML"),
        (TEXT.replace("10]", "10"), "In 'kernel_size = [1, 10', close the bracket"),
        (TEXT + "stride = 1x2", "a list with commas"),
        (TEXT + "stride = 1, 2", "a list with commas"),
        (TEXT + "stride = 2,", "remove the last comma"),
        (TEXT + "stride = 2, bias = true", "a line of its own"),
        (TEXT + "stride = 2 // half", "start a comment with #"),
        (TEXT + "stride = 02", "remove the zero"),
        (TEXT + "bias = yes", "write true or false"),
        (TEXT + "in channels = 2", "underscores"),
        (TEXT + "in_channels = 1,024", "digits only"),
        (TEXT + 'dtype = "float32', "close the quotes"),
        (TEXT + "dims = 3", "line 6, column 9). Correct 'dims = 3'"),
        (".".join('"#,"' for _ in range(30_000)) + " = 1", "too many dots"),
        ("".join(f"a{index}.b.c.d.e = 1\n" for index in range(70_000)), "too many dots"),
        (TEXT + f"stride = [0x{'f' * 5000}, 1]", "a number of 20000 bits"),
        (TEXT + f"bias = [0x{'f' * 5000}]", "[a number of 20000 bits]"),
        (f'[ops.a]\nop = "lp_pool"\ndims = 1\nkernel_size = 2\np = {10**400}', "Use a finite number"),
        ("#" * 2**22 + "\n" + TEXT, "larger than 4 MiB"),
        ("".join(f"[ops.a{index}]\n" for index in range(4097)), "at most 4096"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, said):
    with pytest.raises(SpecError, match=r"ops\.toml") as caught:
        specfile.load(write_spec(tmp_path, text))
    assert said in str(caught.value)


@pytest.mark.parametrize("line", ['dtype = "16"', "padding = [[1, 0]]"])
def test_no_slip_is_named_whose_remedy_would_mean_something_else(tmp_path, line):
    with pytest.raises(SpecError) as caught:
        specfile.load(write_spec(tmp_path, TEXT.partition("padding")[0] + line))
    assert "quotes" not in str(caught.value) and "brackets" not in str(caught.value)


def test_an_unreadable_file_is_refused(tmp_path):
    (tmp_path / "latin.toml").write_bytes(TEXT.replace("stem", '"é"').encode("latin-1"))
    for name, said in (("absent.toml", "cannot be read"), (".", "cannot be read"), ("latin.toml", "line 1 .* UTF-8")):
        with pytest.raises(SpecError, match=said):
            specfile.load(tmp_path / name)
