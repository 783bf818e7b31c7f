"""Small random programs, changes to a program, and a way to run one with Triton's rules for constants."""

import ast
import itertools
import operator
import random
from types import SimpleNamespace

VARIABLES = "abcd"
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def draw():
    for seed in itertools.count():
        body = "".join(f"    {line}\n" for line in _block(random.Random(seed), VARIABLES, 2))
        yield f"def one({', '.join(VARIABLES)}, C: tl.constexpr):\n{body}"


def _block(chance, names, depth):
    def value(depth):
        if depth == 0 or chance.random() < 0.5:
            return chance.choice([*names, *names, "0", "0", "3", "C"])
        sign = chance.choice(["+", "-", "-", "*", "//", "%"])
        return f"({value(depth - 1)} {sign} {2 if sign in '//%' else value(depth - 1)})"

    for _ in range(chance.randint(1, 3 + depth)):
        one, other = chance.sample(VARIABLES, 2)
        simple = [f"{one} = {value(2)}", f"{one} -= {value(1)}", f"{one}, {other} = {value(1)}, {value(1)}"]
        loop = f"for j in {chance.choice(['range', 'tl.static_range'])}({chance.choice('13C')}):"
        yield (line := chance.choice(simple * 2 + [loop, f"if {one} % 2:"] * (depth > 0)))
        if line.endswith(":"):
            yield from (f"    {inner}" for inner in _block(chance, names + "j" * (line == loop), depth - 1))
    yield f"tl.store({value(2)})"


def run(source):
    """All that it stores, for a few arguments."""
    stored, function = [], ast.parse(source).body[-1]
    for *numbers, constant in ((-7, 2, 5, -4, 0), (4, -3, -8, 1, 2), (1, 9, -5, -11, 3)):
        scope = {name: _tensor(number) for name, number in zip(VARIABLES, numbers, strict=True)}
        _execute(function.body, scope | {"C": SimpleNamespace(number=constant, tensor=False)}, stored)
    return stored


def _tensor(number):
    return SimpleNamespace(number=number, tensor=True)


def _evaluate(node, scope):
    if isinstance(node, ast.Name):
        return scope[node.id]
    if isinstance(node, ast.Constant):
        return SimpleNamespace(number=node.value, tensor=False)
    left, right = _evaluate(node.left, scope), _evaluate(node.right, scope)
    tensor = left.tensor or right.tensor
    sign = -1 if tensor and left.number < 0 and isinstance(node.op, ast.FloorDiv | ast.Mod) else 1  # towards zero
    return SimpleNamespace(number=sign * _OPERATORS[type(node.op)](sign * left.number, right.number), tensor=tensor)


def _execute(body, scope, stored):
    for statement in body:
        match statement:
            case ast.Assign([target], value):
                pairs = zip(getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=True)
                scope |= {
                    name.id: _tensor((_evaluate(one, scope).number + 2**31) % 2**32 - 2**31) for name, one in pairs
                }
            case ast.AugAssign(target, sign, value):
                _execute([ast.Assign([target], ast.BinOp(target, sign, value))], scope, stored)
            case ast.If(test, taken):
                _execute(taken if _evaluate(test, scope).number else [], scope, stored)
            case ast.For(target, ast.Call(kind, [count]), inner):
                for turn in range(min(_evaluate(count, scope).number, 4)):
                    scope[target.id] = SimpleNamespace(number=turn, tensor=isinstance(kind, ast.Name))
                    _execute(inner, scope, stored)
            case ast.Expr(ast.Call(args=[value])):
                stored.append(_evaluate(value, scope).number)


def mutants(source, count):
    """Up to `count` copies, each with one slip in the function's body."""
    tree = ast.parse(source)
    body = tree.body[-1].body
    del body[: ast.get_docstring(tree.body[-1]) is not None]
    nodes = [node for statement in body for node in ast.walk(statement)]
    names = sorted({node.id for node in nodes if isinstance(node, ast.Name)} - {"tl", "range"})
    chance, slips = random.Random(0), []
    for node in [tree.body[-1], *nodes]:
        match node:
            case ast.Name(name, ast.Load()) if name in names and len(names) > 1:
                slips.append((node, "id", chance.choice([other for other in names if other != name])))
            case ast.Constant(int(number)):
                slips.append((node, "value", number + 1))
            case ast.BinOp(op=sign) | ast.AugAssign(op=sign):
                slips.append((node, "op", ast.Add() if isinstance(sign, ast.Sub) else ast.Sub()))
            case ast.Compare(ops=[sign]):
                slips.append((node, "ops", [ast.LtE() if isinstance(sign, ast.Lt) else ast.Lt()]))
            case ast.Attribute(attr=name) | ast.keyword(arg=name):
                slips.append((node, "attr" if isinstance(node, ast.Attribute) else "arg", name + "s"))
            case ast.FunctionDef(body=block) | ast.For(body=block) | ast.If(body=block) if len(block) > 1:
                for at, (one, other) in enumerate(itertools.pairwise(block)):
                    slips += [(node, "body", [*block[:at], *new, *block[at + 2 :]]) for new in ([other, one], [other])]
                    if isinstance(one, ast.For | ast.If):  # the next statement slips into it
                        inside = type(one)(**vars(one) | {"body": [*one.body, other]})
                        slips.append((node, "body", [*block[:at], inside, *block[at + 2 :]]))
    for node, field, value in chance.sample(slips, min(count, len(slips))):
        right = getattr(node, field)
        setattr(node, field, value)
        yield ast.unparse(tree)
        setattr(node, field, right)
