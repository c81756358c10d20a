"""The pages' templates."""

from importlib import metadata

from jinja2 import Environment, PackageLoader, StrictUndefined, Template


def template(name: str) -> Template:
    environment = Environment(
        loader=PackageLoader("stepin.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = lambda value, spec: "n/a" if value is None else format(value, spec)
    return environment.get_template(name, globals={"version": metadata.version("stepin")})
