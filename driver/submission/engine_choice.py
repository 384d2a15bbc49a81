"""Decides whether an application needs an engine, and names the program that starts one."""

import ast
from pathlib import Path

LAUNCHER = ("-m", "gpuyard.driver.engines")


def needs_spark(app: str) -> bool:
    if app.lower().endswith((".jar", ".r")):
        return True
    try:
        nodes = list(ast.walk(ast.parse(Path(app).read_bytes()))) if app.endswith(".py") else []
    except (OSError, SyntaxError, ValueError, RecursionError):
        return False  # Python will say what is wrong with it
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return any(module.partition(".")[0] == "pyspark" for module in modules)
