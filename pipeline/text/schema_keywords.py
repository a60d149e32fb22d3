"""The keywords of one schema, as libraries write them, in terms that llguidance can enforce.

A rewrite may allow less than the keyword does, but never more.
"""

import math
import re
from typing import Any, TypeGuard

Keywords = dict[str, Any]

COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
# llguidance ignores a keyword that it does not know. pipeline.text.sets reads this one.
IS_SET = "x-set"

_AS_THEY_ARE = ("type", "const", "enum", "required", "multipleOf")
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_BOUND, _SMALLEST_BOUND, _LARGEST_COUNT = 9.2e18, 1e-40, 2**31 - 1  # that llguidance takes
# What it cannot enforce, each with the values that rule nothing out.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "not": (False,),
    **dict.fromkeys(["if", "contains", "$dynamicRef", "$recursiveRef"], ()),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ({},)),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], (True, {})),
}

_DAY_OF_YEAR = r"(0[13578]|1[02])-31|(0[13-9]|1[0-2])-(29|30)|(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])"
_YEAR = r"[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9]"
_FOURS = r"(0[48]|[2468][048]|[13579][26])"
_DATE = rf"(({_YEAR})-({_DAY_OF_YEAR})|(\d\d{_FOURS}|{_FOURS}00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_UUID = "{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}"
_HEX = "[0-9a-fA-F]"

# llguidance's own dates allow 29 February in any year, and its times a 60th second.
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _UUID.format(_HEX, _HEX, _HEX),
    **{f"uuid{version}": _UUID.format(_HEX, version, "[89abAB]") for version in range(1, 9)},
    "base64": "({0}{{4}})*({0}[AQgw]==|{0}{0}[AEIMQUYcgkosw048]=)?".format("[A-Za-z0-9+/]"),
    "fraction": r"-?\d+(/[1-9]\d*)?",
}
_BUILT_IN_FORMATS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
# llguidance takes only a pattern for a key.
_KEY_FORMATS = {
    "ipv4": {"pattern": rf"^{_OCTET}(\.{_OCTET}){{3}}$"},
    "uri": {"pattern": r"^[a-z][a-z\d]*://[a-zA-Z\d.-]+(:\d+)?(/[\w.~/-]*)?(\?[\w.~=&-]*)?$"},
}

# Look-aheads in the patterns of zod and pydantic.
_EMAIL = r"^(?!\.)(?!.*\.\.)"
_HOSTNAME = r"^(?=.{1,253}\.?$)"
_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)
_EMOJI = r"^(?=[\s\S]*[\p{Extended_Pictographic}\p{Regional_Indicator}\u20E3])"
_DECIMAL = r"^(?!^[-+.]*$)"
_DECIMAL_DIGITS = re.compile(r"\(\?=\[\\d\.]\{1,(\d+)}0\*\$\)")


class Unenforceable(Exception):
    """Its message completes a sentence whose subject is the schema's place: "... has contains"."""


def own_rules(schema: Keywords) -> Keywords:
    """The keywords that hold no other schema, without annotations and those about strings."""
    for key, harmless in _UNSUPPORTED.items():
        if key in schema and schema[key] not in harmless:
            raise Unenforceable(f"has {key}, which cannot be enforced")
    own = {key: schema[key] for key in (*_AS_THEY_ARE, *_COUNTS, *_BOUNDS) if key in schema}
    for key, value in own.items():
        if key in _BOUNDS and is_number(value):
            own[key] = _narrowed_bound(value, _BOUNDS[key])
        elif key in _COUNTS and is_number(value) and value == int(value):
            own[key] = min(int(value), _LARGEST_COUNT) if key.startswith("max") else int(value)

    if isinstance(own.get("required"), bool):  # how draft 3 marked a property
        del own["required"]
    required = own.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise Unenforceable("must list names under required")
    if is_number(least := own.get("minProperties")):
        if least <= len(set(required)):
            del own["minProperties"]
        elif least > 1:  # the grammar would count a repeated key twice, and a validator once
            raise Unenforceable('has minProperties above 1, which needs "required" instead')
    if schema.get("uniqueItems"):
        is_tuple = isinstance(schema.get("prefixItems", schema.get("items")), list)
        if is_tuple or own.get("minItems", 0) not in (0, 1):
            raise Unenforceable("has uniqueItems in a tuple, or beside minItems above 1")
        own[IS_SET] = True
    return own


def with_plain_properties(schema: Keywords, names: Any) -> Keywords:
    """Without ``unevaluatedProperties``, and without ``names``, its ``propertyNames``."""
    schema = dict(schema)
    if schema.get("unevaluatedProperties") is False and COMBINERS.isdisjoint(schema):
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    if not isinstance(names, dict):
        return schema if names else schema | {"maxProperties": 0}
    own, rules = own_rules(names), string_rules(names)
    if "format" in names and "pattern" in names:
        rules = rules[1:] or rules  # zod's pattern is that of its format
    rules = [_KEY_FORMATS.get(rule.get("format", ""), rule) for rule in rules]
    implied = (0, 1) if rules and "format" in names else (0,)
    if own.get("minLength", 0) not in implied or "maxLength" in own:
        rules.append(
            {"pattern": rf"^[\s\S]{{{own.get('minLength', 0)},{own.get('maxLength', '')}}}$"}
        )
    listed = listed_values(own)
    value, known = schema.get("additionalProperties", True), schema.get("properties", {})
    closed, can_close = schema | {"additionalProperties": False}, "patternProperties" not in schema
    match listed, rules, known:
        case _ if not COMBINERS.isdisjoint(names) or own.get("type", "string") != "string":
            pass
        case None, [], _:
            return schema
        case None, [{"pattern": key}], dict() if can_close and not known:
            return closed | {"patternProperties": {key: value}}
        case list(), [], dict() if can_close:
            keys = (key for key in listed if isinstance(key, str))
            return closed | {"properties": {key: known.get(key, value) for key in keys}}
    raise Unenforceable("has propertyNames of a kind that cannot be enforced")


def string_rules(schema: Keywords) -> list[Keywords]:
    """Schemas that together stand for its format and pattern. An unknown format is left out."""
    format_name = schema.get("format", schema.get("contentEncoding"))
    pattern = schema.get("pattern")
    if not isinstance(format_name, str | None) or not isinstance(pattern, str | None):
        raise Unenforceable("must have a string for its format and its pattern")
    rules: list[Keywords] = []
    if format_name in _FORMAT_PATTERNS:
        rules.append({"pattern": f"^({_FORMAT_PATTERNS[format_name]})$"})
    elif format_name in _BUILT_IN_FORMATS:
        rules.append({"format": format_name})
    elif format_name == "ipvanyaddress":
        rules.append({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    return rules if pattern is None else rules + _without_look_ahead(pattern, format_name)


def listed_values(schema: Keywords) -> Any:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _narrowed_bound(bound: float, outwards: int) -> float:
    """Moves a bound inwards to one that llguidance takes. ``outwards`` is 1 for a maximum."""
    if bound * outwards > _LARGEST_BOUND:
        return _LARGEST_BOUND * outwards
    if 0 < abs(bound) < _SMALLEST_BOUND:
        return 0 if bound * outwards > 0 else -_SMALLEST_BOUND * outwards
    if isinstance(bound, int) and 2**53 < abs(bound) < 2**64:  # it could be rounded outwards
        return math.nextafter(bound, -outwards * math.inf)
    return bound


def _without_look_ahead(pattern: str, format_name: str | None) -> list[Keywords]:
    def after(prefix: str) -> Keywords:
        return {"pattern": "^" + pattern.removeprefix(prefix)}

    if format_name == "email" and pattern.startswith(_EMAIL):
        return [after(_EMAIL)]  # the format has the same rule about dots
    if format_name == "duration" and pattern == _DURATION:
        return []
    if pattern.startswith(_HOSTNAME):
        return [after(_HOSTNAME), {"minLength": 1, "maxLength": 253, "pattern": "^.*$"}]
    if pattern.startswith(_EMOJI):
        return [after(_EMOJI), {"pattern": r"^[\p{Extended_Pictographic}\p{Regional_Indicator}]"}]
    if pattern.startswith(_DECIMAL):
        digits = _DECIMAL_DIGITS.search(pattern)
        rest = {"pattern": _DECIMAL_DIGITS.sub("", after(_DECIMAL)["pattern"])}
        length = f"{{1,{digits[1]}}}" if digits else "+"
        return [rest, {"pattern": r"^[+-]?\d+(\.\d+)?$"}, {"pattern": rf"^[+-]?[\d.]{length}$"}]
    return [{"pattern": pattern}]
