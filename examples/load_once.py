"""Loads a model once in each task slot, with two slots sharing every GPU.

Run it as any script, or paste it into a notebook: `python examples/load_once.py`.
"""

import os

import gpuyard


def load_model() -> dict[str, int]:
    """A real one would return `Model().to(f"cuda:{gpuyard.task_context().devices[0]}")`."""
    print(f"loading in process {os.getpid()}")
    return {word: len(word) for word in ("one", "yard", "many", "machines")}


def score(word: str) -> str:
    task = gpuyard.task_context()
    return f"{word}: {task.state[word]} (GPU {task.resources['gpu'][0]} of {task.worker})"


if __name__ == "__main__":
    conf = {"spark.executor.resource.gpu.amount": 1, "spark.task.resource.gpu.amount": 0.5}
    with gpuyard.Context(conf, initializer=load_model) as ctx:
        print(*ctx.map(score, ["one", "yard", "many", "machines"]), sep="\n")
