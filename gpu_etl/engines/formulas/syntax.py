"""Parsing an expression, and refusing what lies outside the language."""

import ast
import re
from functools import lru_cache

from gpu_etl.core.errors import WorkflowError
from gpu_etl.core.names import suggest
from gpu_etl.core.python_parser import PARSER_LOCK

MAX_LENGTH = 100_000
MAX_DEPTH = 100
FUNCTIONS = (
    *("sqrt", "log", "log1p", "exp", "floor", "ceil", "round"),
    *("startswith", "endswith", "contains", "lower", "upper"),
    *("min", "max", "abs", "coalesce", "isnull", "notnull", "len"),
)
_QUOTED = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]+)`""")
_MASK = "_quoted_"


class _DottedNames(ast.NodeTransformer):
    """Turns `geo.city`, which Python takes for an attribute, into one name."""

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        parent = self.visit(node.value)
        if not isinstance(parent, ast.Name) or parent.id.startswith(_MASK) or node.attr.startswith((_MASK, "__")):
            return node
        return ast.copy_location(ast.Name(f"{parent.id}.{node.attr}"), node)


@lru_cache(maxsize=256)
def parse(text: str) -> ast.expr:
    """Parse an expression, and refuse what is too long, too deep or outside the language.

    The tree is cached and shared by threads, so no caller may change it.
    """
    # A name in backticks is masked as an identifier for Python's parser, and restored in the tree.
    masked = _QUOTED.sub(lambda match: match[1] or _MASK + match[2].encode().hex(), text.strip())
    if len(text) > MAX_LENGTH:
        raise WorkflowError(f"the expression is longer than {MAX_LENGTH:,} characters.")
    try:
        with PARSER_LOCK:
            tree = ast.parse(f"({masked}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise WorkflowError(
            f"{text!r:.80} is not an expression. Compare with ==, and put odd column names in `backticks`."
        ) from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise WorkflowError(f"the expression is nested more than {MAX_DEPTH} deep.")
    tree = _DottedNames().visit(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and re.fullmatch(f"{_MASK}([0-9a-f]{{2}})+", node.id):
            node.id = bytes.fromhex(node.id.removeprefix(_MASK)).decode(errors="replace")
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            if name not in FUNCTIONS:
                raise WorkflowError(f"expressions have no function {name:.40}. {suggest(name, FUNCTIONS)}")
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Lambda | ast.comprehension | ast.NamedExpr):
            raise WorkflowError(f"{text!r:.80} goes beyond the expression language. Use a LambdaOp.")
    return tree


def columns_in(text: str) -> list[str]:
    """Name the columns that an expression reads, in the order in which it mentions them."""
    nodes = list(ast.walk(parse(text)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = sorted((n for n in nodes if isinstance(n, ast.Name) and n not in called), key=lambda n: n.col_offset)
    if not names:
        raise WorkflowError(f"{text!r:.80} names no column.")
    return list(dict.fromkeys(name.id for name in names))
