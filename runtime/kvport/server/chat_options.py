"""Defines the fields that shape a chat's prompt beside its messages: tools, and the chat template's switches.

Chat completions write a tool as `{"type": T, T: {"name": ...}}`, and responses as `{"type": T, "name": ...}`. Every
route takes both.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from kvport.server.errors import Refusal
from kvport.server.limits import MAX_TOOLS
from kvport.server.parsing import RequestObject
from kvport.text.chat.messages import Json, ToolOffer

Tools = Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

_TOOL_NAME = re.compile(r"[\w.\-]{1,128}")
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class ChatOptions(RequestObject):
    """Those fields, for every body that has messages."""

    tools: Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: Tools | None = None
    function_call: Literal["auto", "none"] | Json | None = None
    """With `functions`, the older form of `tools` and `tool_choice`."""
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None

    @field_validator("tools", "functions")
    @classmethod
    def _check_tools(cls, tools: list[Json] | None) -> list[Json] | None:
        names: set[str] = set()
        for function in map(_as_function, tools or ()):
            name, schema = function.get("name"), function.get("parameters") or {}
            if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name) or name in names:
                raise ValueError("Each needs a name of its own, of up to 128 letters, digits, _, . and -")
            if not isinstance(schema, dict) or schema.get("type", "object") != "object":
                raise ValueError(f"The parameters of {name} must be the JSON schema of an object")
            names.add(name)
        return tools

    def offer(self) -> ToolOffer:
        """Work out which tools the model is shown, and which it may or must call."""
        if self.tools and self.functions:
            raise Refusal(400, "Give tools or functions, not both.", param="functions")
        functions = {own["name"]: own for own in map(_as_function, self.tools or self.functions or ())}
        mode, names = _read_choice(self.tool_choice or self.function_call or "auto")
        if mode == "none":
            return ToolOffer()
        allowed = {name: own for name, own in functions.items() if names is None or name in names}
        if (mode != "auto" and not allowed) or not functions.keys() >= set(names or ()):
            raise Refusal(400, "tool_choice asks for a tool that `tools` does not have.", param="tool_choice")
        shown = functions if mode == "named" else allowed
        return ToolOffer(
            tools=[{"type": "function", "function": own} for own in shown.values()],
            callable={name: own.get("parameters") or {} for name, own in allowed.items()},
            strict=frozenset(name for name, own in allowed.items() if own.get("strict") is True),
            required=mode != "auto",
            several=self.parallel_tool_calls is not False and mode != "named" and not self.functions,
        )

    def custom_tools(self) -> frozenset[str]:
        """Name the tools that take free text in place of JSON arguments."""
        return frozenset(_as_function(tool)["name"] for tool in self.tools or () if tool.get("type") == "custom")

    def template_switches(self, given: Json | None) -> Json | None:
        """Add the switches that OpenAI's fields stand for to those that the request gives by name."""
        return switches_for(self.reasoning_effort, self.verbosity) | (given or {}) or None


def switches_for(effort: Effort | None, verbosity: Verbosity | None) -> Json:
    """Translate to a template's variables. Templates that have no levels of effort read `enable_thinking`."""
    switches: Json = {"verbosity": verbosity} if verbosity else {}
    return switches | ({"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {})


def _definition(tool: Json) -> Json:
    """Find the object that has a tool's name, in either spelling."""
    nested = tool.get("custom" if tool.get("type") == "custom" else "function")
    return nested if isinstance(nested, dict) else tool


def _as_function(tool: Json) -> Json:
    """Describe a tool as a function. Its fields stay in their order, as templates print them."""
    kind, own = tool.get("type") or "function", _definition(tool)
    if kind == "custom":
        parameters = {"type": "object", "properties": {"input": _custom_input(own)}, "required": ["input"]}
        own = own | {"parameters": parameters | {"additionalProperties": False}, "strict": True}
    elif kind != "function":
        raise ValueError(f"This server runs no tools of its own, such as {str(kind)[:50]!r}. Give function tools")
    kept = own if own is tool.get("function") else _FUNCTION_FIELDS
    return {key: value for key, value in own.items() if value is not None and key in kept}


def _custom_input(custom: Json) -> Json:
    """Make the schema of a custom tool's text."""
    match custom.get("format"):
        case None | {"type": "text"}:
            return {"type": "string"}
        case {"syntax": "regex", "definition": str(regex)} | {"grammar": {"syntax": "regex", "definition": str(regex)}}:
            return {"type": "string", "pattern": f"^(?:{regex})$"}
    raise ValueError("The format of a custom tool may be text or a regex, and not a Lark grammar")


def _read_choice(choice: str | Json) -> tuple[str, list[str] | None]:
    """Split a `tool_choice` into its mode (none, auto, required or named) and the names that it allows, if any."""
    if isinstance(choice, str):
        return choice, None
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            return mode, list(map(_chosen_name, tools))
    return "named", [_chosen_name(choice)]


def _chosen_name(tool: Any) -> str:
    if not isinstance(tool, dict) or not isinstance(name := _definition(tool).get("name"), str):
        raise Refusal(400, "tool_choice should be none, auto, required, a tool, or allowed_tools.", param="tool_choice")
    return name
