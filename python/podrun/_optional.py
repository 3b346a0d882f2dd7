"""Packages that only some features need."""

import importlib.util


def require(module: str, purpose: str, package: str | None = None) -> None:
    spec = importlib.util.find_spec(module)
    # A folder of that name, such as the one that holds the logs, passes for a package.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            f"{purpose} needs a package that is missing; run `pip install {package or module}`",
            name=module,
        )
