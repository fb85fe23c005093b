"""Convert tools and tool calls from the forms in which they are published to OpenAI's."""

from typing import Any

from batchwell_server.sources.faults import Fault, kind_of
from batchwell_server.sources.remarks import Remarks, remark_others
from batchwell_server.sources.values import check_depth, listed, parsed
from batchwell_server.sources.weights import stated_weights


def read_tools(value: Any, remarks: Remarks) -> list[dict[str, Any]] | None:
    tools = []
    for given in listed(parsed(value, "the list of tools") if value != "" else None):
        tool = parsed(given, "a tool")
        if not isinstance(tool, dict):
            raise Fault(f"a tool is {kind_of(tool)}, not an object")
        check_depth(tool)
        if "name" in tool and "function" not in tool and tool.get("type", "function") == "function":
            tool = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
        if _has_null_parameter(tool):
            remarks.append("noted.null_fields")
        tools.append(tool)
    return tools or None


def read_call(call: Any, path: str, remarks: Remarks) -> tuple[dict[str, Any], int | None]:
    """The call, and the weight that it states."""
    function: Any = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Fault('has a tool call with no "name"')
    key = "arguments" if "arguments" in function else "parameters"
    given = function.get(key)
    arguments = parsed(given or {}, "has a tool call whose list of arguments")
    if isinstance(arguments, str):  # Encoded twice.
        arguments = parsed(arguments, "has a tool call whose list of arguments")
    if not isinstance(arguments, dict):
        raise Fault(f"has a tool call whose arguments are {kind_of(arguments)}, not an object")
    check_depth(arguments)
    if isinstance(given, dict) and None in arguments.values():
        remarks.append("noted.null_fields")

    weights: dict[str, int] = {}
    if function is not call and len(function) > 2:
        remark_others(function, ("name", key), f"{path}.function", remarks)
    own = {"id", "type", *(("name", key) if function is call else ("function",))}
    if not own.issuperset(call):
        weights = stated_weights(call)
        remark_others(call, {*own, *weights}, path, remarks)
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    read = {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return read, min(weights.values(), default=None)


def _has_null_parameter(tool: Any) -> bool:
    """Arrow gives each tool the parameters of all the others, as nulls."""
    for key in ("function", "parameters", "properties"):
        tool = tool.get(key) if isinstance(tool, dict) else None
    return isinstance(tool, dict) and None in tool.values()
