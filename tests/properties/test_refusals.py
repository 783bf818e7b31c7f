"""Whatever is in a spec, a spec file or a call, it works or raises `SpecError`, and nothing else."""

import contextlib
import json
from dataclasses import replace

import torch
from hypothesis import strategies as st

import convgen
from convgen.codegen.planning.target import TARGETS
from convgen.codegen.specs import specfile
from convgen.tools.explain import explain
from tests.properties import strategies


def survives_a_file(spec, folder):
    (folder / "again.toml").write_text(specfile.dumps([spec := replace(spec, name="a")]))
    assert specfile.load(folder / "again.toml") == [spec]
    with contextlib.suppress(convgen.SpecError):
        assert explain([spec], TARGETS["sm_90"]).lines


def test_a_spec(holds, tmp_path):
    def check(table):
        try:
            spec = convgen.Spec(**table)
        except convgen.SpecError:
            return
        survives_a_file(spec, tmp_path)

    holds(0.3, strategies.damaged_tables(strategies.in_python), check)


@st.composite
def damaged_files(draw):
    table = draw(strategies.damaged_tables(strategies.in_files))
    lines = (
        f"{key} = {json.dumps(value).replace('NaN', 'nan').replace('Infinity', 'inf')}" for key, value in table.items()
    )
    data = "\n".join([f"[ops.{draw(st.sampled_from(['a', 'a', 'a', 'class', 'a.b', '1']))}]", *lines]).encode()
    for _ in range(draw(st.sampled_from([0, 0, 0, 1, 2]))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 4)) :]
    return data


def test_a_spec_file(holds, tmp_path):
    def check(data):
        (tmp_path / "ops.toml").write_bytes(data)
        try:
            specs = specfile.load(tmp_path / "ops.toml")
        except convgen.SpecError as error:
            assert str(error).startswith(str(tmp_path / "ops.toml"))
            return
        for spec in specs:
            survives_a_file(spec, tmp_path)

    holds(0.3, damaged_files(), check)


@st.composite
def damaged_calls(draw):
    step = draw(strategies.steps([op for op in strategies.OPS if "sparse" not in op and "unpool" not in op]))
    op, shapes = step.spec.op, {"x": step.shape} | ({} if step.spec.pool else {"weight": step.geometry.weight})
    table, function = step.spec.table(), getattr(convgen, step.spec.op)
    names = function.__code__.co_varnames[: function.__code__.co_argcount + function.__code__.co_kwonlyargcount]
    keys = {key: value for key, value in table.items() if key in names and key not in ("bias", "residual", "prefix")}
    keys |= {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    tensors = st.lists(st.integers(0, 4), max_size=5).map(lambda shape: torch.empty(shape, device="meta"))
    for key in draw(st.lists(st.sampled_from(names), min_size=1, max_size=2)):
        keys[key] = draw(st.one_of(strategies.in_python, tensors))
    return op, keys


def test_a_call(holds):
    def check(case):
        op, keys = case
        try:
            result = getattr(convgen, op)(**keys)
        except convgen.SpecError as error:
            assert str(error).startswith(op)
            return
        assert (result[0] if isinstance(result, tuple) else result).ndim == keys["x"].ndim

    holds(0.25, damaged_calls(), check)
