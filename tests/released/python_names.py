"""Finds the public Python names in the source, and writes them as a list and as a page."""

from pathlib import Path

import griffe

SOURCE = Path(__file__).resolve().parents[2] / "python"
OPENING = """# The Python API

This page is made from the code. Names with a leading underscore are private. For Rust, run
`cargo doc --open --package podrun`.
"""
PROTOCOLS = ("__enter__", "__exit__", "__iter__", "__len__")
# Methods of others' classes, which those promise.
OVERRIDES = ("error", "parse_known_args", "on_train_begin")
BY_POSITION = (griffe.ParameterKind.positional_only, griffe.ParameterKind.positional_or_keyword)
STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def is_public(name):
    return not name.startswith("_")


def modules():
    loader = griffe.GriffeLoader(search_paths=[SOURCE], allow_inspection=False)
    packages = [loader.load(name) for name in ("podrun", "popdist")]
    loader.resolve_aliases(implicit=True, external=False)
    for package in packages:
        yield package
        children = sorted(package.members.items(), reverse=True)
        yield from (
            one for name, one in children if is_public(name) and not one.is_alias and one.is_module
        )


def names_in(module):
    """Those in `__all__`, or else those that it defines."""
    own = [name for name, one in module.members.items() if is_public(name) and not one.is_alias]
    if module.path == "popdist":
        return {name: module[name] for name in module["popdist_core"].exports}
    return {name: module[name] for name in module.exports or own}


def members_of(thing):
    """Its own, and those of podrun's classes from which it inherits."""
    members = thing.all_members.items() if thing.is_class else ()
    ours = {name: one for name, one in members if name not in OVERRIDES}
    return {name: one for name, one in ours.items() if is_public(name) or name in PROTOCOLS}


def parameters_of(thing):
    """None for what is not called by users."""
    function = thing.members.get("__init__") if thing.is_class else thing
    if function is None or not function.is_function or "dataclass" in thing.labels:
        return None
    return [one for one in function.parameters if one.name not in ("self", "cls")]


def spelled(parameter):
    if stars := STARS.get(parameter.kind):
        return stars + parameter.name
    return parameter.name + ("" if parameter.default is None else f"={parameter.default}")


def lines():
    """One for each name and each parameter, so that what only adds changes no line."""

    def of(path, thing):
        yield path
        for base in thing.bases if thing.is_class else ():
            if not str(base).startswith(("Generic", "BaseLoader")):
                yield f"{path} is a {base}"
        parameters = () if path.endswith(PROTOCOLS) else parameters_of(thing) or ()
        for place, parameter in enumerate(parameters, start=1):
            yield f"{path}({f'{place}: ' * (parameter.kind in BY_POSITION)}{spelled(parameter)})"
        for name, member in members_of(thing).items():
            yield from of(f"{path}.{name}", member)

    things = [(f"{one.path}.{name}", it) for one in modules() for name, it in names_in(one).items()]
    return {line for path, thing in things for line in of(path, thing)}


def signature(name, thing):
    if (parameters := parameters_of(thing)) is None:
        return name
    words = [spelled(one) for one in parameters]
    kinds = [one.kind for one in parameters]
    if (
        griffe.ParameterKind.keyword_only in kinds
        and griffe.ParameterKind.var_positional not in kinds
    ):
        words.insert(kinds.index(griffe.ParameterKind.keyword_only), "*")
    if by_position := kinds.count(griffe.ParameterKind.positional_only):
        words.insert(by_position, "/")
    return f"{name}({', '.join(words)})"


def paragraphs(thing):
    for section in thing.docstring.parse("google", warnings=False) if thing.docstring else ():
        if section.kind is griffe.DocstringSectionKind.parameters:
            yield "\n".join(f"- `{one.name}`: {indented(one.description)}" for one in section.value)
        else:
            yield section.value


def indented(text):
    return text.replace("\n", "\n  ")


def entry(name, thing):
    return f"**`{signature(name, thing)}`**\n" + "\n\n".join(paragraphs(thing))


def section(module):
    names = {name: thing for name, thing in names_in(module).items() if thing.docstring}
    yield f"## `{module.path}`"
    yield from paragraphs(module)
    yield from (entry(name, thing) for name, thing in names.items() if not members_of(thing))
    shown = set()
    for name, thing in names.items():
        if members := members_of(thing):
            yield f"### `{module.path}.{name}`"
            yield entry(name, thing)
            for own, member in members.items():
                if is_public(own) and member.docstring and member.canonical_path not in shown:
                    shown.add(member.canonical_path)
                    yield entry(f".{own}", member)


def page():
    shown = [module for module in modules() if not module.path.startswith("popdist.")]
    return "\n\n".join([OPENING.strip(), *(part for one in shown for part in section(one))]) + "\n"
