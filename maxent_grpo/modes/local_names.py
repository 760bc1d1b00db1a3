"""Rename what a Python program names for its own use to `$1`, `$2`, ..., by Python's rules of scope."""

import ast
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
# The other nodes that bind a name, and the field that holds it.
_BINDING_FIELDS = {
    ast.alias: "asname",
    ast.ExceptHandler: "name",
    ast.MatchAs: "name",
    ast.MatchStar: "name",
    ast.MatchMapping: "rest",
}


@dataclass(eq=False)
class _Scope:
    kind: Literal["module", "function", "class", "comprehension"]
    parent: "_Scope | None" = None
    bound: set[str] = field(default_factory=set)
    declared: dict[str, ast.Global | ast.Nonlocal] = field(default_factory=dict)
    definitions: dict[str, "_Scope"] = field(default_factory=dict)

    def owner(self, name: str) -> "_Scope":
        """The scope whose variable `name` means here. Built-in and undefined names fall to the module."""
        if self.parent is None or (name in self.bound and name not in self.declared):
            return self
        outer = self.parent
        while outer.parent and (outer.kind == "class" or isinstance(self.declared.get(name), ast.Global)):
            outer = outer.parent
        return outer.owner(name)

    def is_within(self, other: "_Scope") -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


class _Mention(NamedTuple):
    name: str
    scope: _Scope
    node: ast.AST
    field: str


def rename_locals(tree: ast.Module) -> None:
    """Number the names in place, in the order of their first mention.

    Names that others must know stay: attributes, methods, what is imported or built in, and the top-level functions
    and classes that the rest of the program does not use, which are what its tests call.
    """
    reader = _Reader()
    reader.visit(tree)
    module, numbers = reader.scope, dict[tuple[_Scope, str], str]()
    entry_points = set(module.definitions) - {
        name
        for name, scope, node, _ in reader.mentions
        if isinstance(node, ast.Name) and name in module.definitions and scope.owner(name) is module
        if not scope.is_within(module.definitions[name])
    }

    def renamed(name: str, scope: _Scope) -> str:
        owner = scope.owner(name)
        if name not in owner.bound or owner.kind == "class" or (owner is module and name in entry_points):
            return name
        return numbers.setdefault((owner, name), f"${len(numbers) + 1}")

    for mention in reader.mentions:
        setattr(mention.node, mention.field, renamed(mention.name, mention.scope))
    for declaration, scope in reader.declarations:
        declaration.names = [renamed(name, scope) for name in declaration.names]
    for callee, keyword, scope in reader.keywords:
        function = scope.owner(callee).definitions.get(callee)
        if function and keyword.arg in function.bound:
            keyword.arg = renamed(keyword.arg, function)


class _Reader(ast.NodeVisitor):
    """Records each mention of a name with the scope that it stands in, and what each scope binds."""

    def __init__(self) -> None:
        self.scope = _Scope("module")
        self.mentions: list[_Mention] = []
        self.declarations: list[tuple[ast.Global | ast.Nonlocal, _Scope]] = []
        self.keywords: list[tuple[str, ast.keyword, _Scope]] = []

    def _mention(self, node: ast.AST, field: str, scope: _Scope, *, binds: bool) -> None:
        if name := getattr(node, field):
            self.mentions.append(_Mention(name, scope, node, field))
            if binds:
                (scope.owner(name) if name in scope.declared else scope).bound.add(name)

    def _visit_in(self, scope: _Scope, *nodes: ast.AST | None) -> None:
        outer, self.scope = self.scope, scope
        for node in filter(None, nodes):
            self.visit(node)
        self.scope = outer

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, inner: _Scope) -> None:
        self._mention(node, "name", self.scope, binds=True)
        self.scope.definitions[node.name] = inner
        self._visit_in(self.scope, *node.decorator_list)

    def generic_visit(self, node: ast.AST) -> None:
        if binding_field := _BINDING_FIELDS.get(type(node)):
            self._mention(node, binding_field, self.scope, binds=True)
        super().generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        self._mention(node, "id", self.scope, binds=not isinstance(node.ctx, ast.Load))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> None:
        scope = self.scope
        while scope.parent and scope.kind == "comprehension":
            scope = scope.parent
        self._visit_in(scope, node.target)
        self.visit(node.value)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.scope.declared |= dict.fromkeys(node.names, node)
        self.declarations.append((node, self.scope))

    def visit_Call(self, node: ast.Call) -> None:
        if isinstance(node.func, ast.Name):
            self.keywords += [(node.func.id, keyword, self.scope) for keyword in node.keywords]
        self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        inner = _Scope("class", self.scope)
        self._define(node, inner)
        self._visit_in(self.scope, *node.bases, *node.keywords)
        self._visit_in(inner, *node.body)

    def visit_FunctionDef(self, node: _Function) -> None:
        inner, signature = _Scope("function", self.scope), node.args
        if not isinstance(node, ast.Lambda):
            self._define(node, inner)
            self._visit_in(self.scope, node.returns)
        self._visit_in(self.scope, *signature.defaults, *signature.kw_defaults)
        parameters = *signature.posonlyargs, *signature.args, signature.vararg, *signature.kwonlyargs, signature.kwarg
        for parameter in filter(None, parameters):
            self._mention(parameter, "arg", inner, binds=True)
            self._visit_in(self.scope, parameter.annotation)
        self._visit_in(inner, *([node.body] if isinstance(node, ast.Lambda) else node.body))

    def visit_ListComp(self, node: _Comprehension) -> None:
        # Python evaluates the first iterable outside the comprehension, as in `[x for x in x]`.
        first, *others = node.generators
        self.visit(first.iter)
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        self._visit_in(_Scope("comprehension", self.scope), first.target, *first.ifs, *others, *results)

    visit_Nonlocal = visit_Global
    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef
    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp
