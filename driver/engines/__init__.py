"""Spark, Ray and Dask on a cluster of their own, for the life of one application.

Each is an application master that uses only the public API. The user's program runs beside it, as
the engine's driver.
"""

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
