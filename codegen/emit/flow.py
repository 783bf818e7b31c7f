"""A kernel's body as values, each set once. It tells which assignment every read of a name gets.

Triton makes a tensor of a constant that is assigned without `tl.constexpr`, so such a copy is more than a new name.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

_PURE = ("arange", "cast", "cdiv", "expand_dims", "full", "maximum", "minimum", "to", "where", "zeros")
_ONE_TURN = ("range(1)", "tl.static_range(1)")


class Scope(dict[str, "Value"]):
    def __missing__(self, name: str) -> "Value":
        return _given(name)


@dataclass(eq=False)
class Value:
    kind: str  # "=" for an assignment that does nothing else, so that it counts only if it is read
    expression: ast.expr | None = None
    names: list[ast.Name] = field(default_factory=list)  # that the expression reads
    scope: Scope = field(default_factory=Scope)  # what each name held then
    parts: tuple["Value", ...] = ()  # where paths meet: the `if` or the loop, and what each path brings
    constant: bool = False  # a constexpr

    @property
    def counts(self) -> bool:
        """Whether it is the constant that an unrolled loop counts up from 0."""
        return self.kind == "for" and self.constant and len(getattr(self.expression, "args", ())) == 1

    @cached_property
    def known(self) -> bool:
        """Whether it is arithmetic on constants."""
        if self.constant or self.kind != "=" or not self.expression:
            return self.constant
        terms = _terms(self.expression)
        return all(isinstance(term, ast.Name | ast.Constant) and not self._varies(term) for term in terms)

    @cached_property
    def lenient(self) -> set[ast.Name]:
        """The reads at which a constant from 0 up does the same as a tensor that holds it."""
        return set(self._lenient(self.expression)) if self.expression and not self.constant else set()

    def _lenient(self, node: ast.AST) -> Iterator[ast.Name]:
        match node:
            case (ast.Name() as name) | ast.BinOp(ast.Name() as name, ast.FloorDiv() | ast.Mod(), ast.Constant()):
                yield name
            case ast.BinOp(op=ast.FloorDiv() | ast.Mod() | ast.Div()) if not self._varies(node):
                pass  # constants round down, and tensors towards zero
            case ast.Call(ast.Attribute(attr="cdiv")):
                pass
            case ast.Attribute(base) | ast.Subscript(base) if not (isinstance(base, ast.Call) or self._varies(base)):
                pass  # only tensors have methods and axes
            case _:
                for child in ast.iter_child_nodes(node):
                    yield from self._lenient(child)

    def _varies(self, node: ast.expr) -> bool:
        """Whether it stays a tensor whichever constants stand in."""
        return any(isinstance(term, ast.Name) and not self.scope[term.id].known for term in _terms(node))


class Flow:
    """It raises ValueError at what kernels do not use. With `flat`, a loop of one turn is only its body."""

    def __init__(self, function: ast.FunctionDef, flat: bool = False) -> None:
        self.steps: list[Value] = []  # in the order of the text
        self.targets: dict[ast.expr, Value] = {}
        constants = (one.arg for one in function.args.args if one.annotation)
        self._scope, self._flat = Scope({name: Value(f"given {name}", constant=True) for name in constants}), flat
        self._run(function.body)

    def _run(self, body: list[ast.stmt]) -> None:
        for statement in body:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)):
                    self._assign(targets, [self._step("=", source) for source in sources])
                case ast.Assign([ast.Tuple(targets)], source):
                    whole = self._step(f"unpack {len(targets)}", source)
                    self._assign(targets, [Value(f"part {index}", parts=(whole,)) for index in range(len(targets))])
                case ast.Assign([target], source):
                    self._assign([target], [self._step("=", source)])
                case ast.AugAssign(target, operator, source):
                    self._assign([target], [self._step("=", ast.BinOp(target, operator, source))])
                case ast.AnnAssign(target, ast.Attribute(ast.Name("tl"), "constexpr"), ast.expr() as source):
                    self._assign([target], [self._step("=", source, constant=True)])
                case ast.Expr(source) | ast.Return(source):
                    self._step(type(statement).__name__, source)
                case ast.If():
                    self._branch(statement)
                case ast.For(orelse=[], iter=ast.Call(ast.Name("range") | ast.Attribute(attr="range"))):
                    self._loop(statement)
                case ast.For(orelse=[], iter=ast.Call(ast.Attribute(attr="static_range"))):
                    self._loop(statement, unrolled=True)
                case ast.While(orelse=[]):
                    self._loop(statement)
                case _:
                    raise ValueError(f"a kernel cannot have `{ast.unparse(statement)}`")

    def _step(self, kind: str, expression: ast.expr | None = None, constant: bool = False) -> Value:
        names: list[ast.Name] = []
        nodes: list[ast.AST] = [expression] if expression else []
        for node in nodes:
            if isinstance(node, ast.Name):
                names.append(node)
                continue
            if isinstance(node, ast.Lambda | ast.NamedExpr | ast.comprehension):
                raise ValueError("an expression in a kernel cannot have names of its own")
            if kind == "=" and isinstance(node, ast.Call) and getattr(node.func, "attr", "") not in _PURE:
                kind = "call"
            nodes += ast.iter_child_nodes(node)
        self.steps.append(Value(kind, expression, names, Scope(self._scope), constant=constant))
        return self.steps[-1]

    def _assign(self, targets: list[ast.expr], values: list[Value]) -> None:
        for target, value in zip(targets, values, strict=True):
            if not isinstance(target, ast.Name):
                raise ValueError(f"a kernel cannot assign to `{ast.unparse(target)}`")
            self._scope[target.id] = self.targets[target] = value

    def _branch(self, statement: ast.If) -> None:
        branch, before = self._step("if", statement.test), Scope(self._scope)
        self._run(statement.body)
        self._step("else")
        taken, self._scope = self._scope, before
        self._run(statement.orelse)
        self._step("end")
        for name in {*taken, *self._scope}:
            if (one := taken[name]) is not (other := self._scope[name]):
                self._scope[name] = Value("either", parts=(branch, one, other), constant=one.constant or other.constant)

    def _loop(self, statement: ast.For | ast.While, unrolled: bool = False) -> None:
        if self._flat and isinstance(statement, ast.For) and ast.unparse(statement.iter) in _ONE_TURN:
            self._assign([statement.target], [self._step("=", ast.Constant(0), unrolled)])
            return self._run(statement.body)
        before = Scope(self._scope)
        carried = {name: Value("carried", constant=before[name].constant) for name in _written(statement)}
        if isinstance(statement, ast.For):
            loop = self._step("for", statement.iter, unrolled)
            self._scope |= carried
            self._assign([statement.target], [loop])
        else:
            self._scope |= carried
            loop = self._step("while", statement.test)
        self._run(statement.body)
        self._step("end")
        for name, value in carried.items():
            value.parts = (loop, before[name], self._scope[name])
            value.constant |= self._scope[name].constant
        self._scope |= carried


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """At any depth."""
    for statement in body:
        yield statement
        yield from statements(getattr(statement, "body", []) + getattr(statement, "orelse", []))


def _written(loop: ast.stmt) -> Iterator[str]:
    for statement in statements([loop]):
        match statement:
            case ast.Assign([target]) | ast.AugAssign(target) | ast.AnnAssign(target) | ast.For(target):
                yield from (node.id for node in ast.walk(target) if isinstance(node, ast.Name))


@cache
def _given(name: str) -> Value:
    return Value(f"given {name}", constant=name.isupper())


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BinOp):
        return _terms(node.left) + _terms(node.right)
    return _terms(node.operand) if isinstance(node, ast.UnaryOp) else [node]
