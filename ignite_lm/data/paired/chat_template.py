"""A tokenizer's chat template: what it writes before a reply, and what the model must then generate.

Nothing here reads the template's code. All that is known of it comes from rendering made-up conversations.
"""

import json
import os
import re
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from ignite_lm import console
from ignite_lm.data.paired.conversation import Context, Turn
from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import load_tokenizer
from ignite_lm.errors import InputError, first_line

_MARK = "zqxjmark"
_ASKED, _ANSWERED = Turn("user", "Hello."), Turn("assistant", _MARK)
_ARGUMENTS = {"place": "zqxjplace"}
_TOOL = {"name": "zqxjtool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
_MARKERS = re.compile(r"<\|[\w-]+\|>|<(?:start|end)_of_turn>")


class Refusal(InputError):
    """A template's, of one conversation."""


def set_template(tokenizer: Any, name: str) -> None:
    """`name` is `chatml`, a file or a model. The template's markers become special tokens."""
    path = Path(name).expanduser()
    if path.is_file():
        try:
            template = path.read_text(encoding="utf-8-sig")
            template = json.loads(template)["chat_template"] if path.suffix == ".json" else template
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot read --chat-template {name}: {first_line(error)}. Give a Jinja file."
            ) from None
    elif name.lower() == "chatml":
        template = resources.files(__package__).joinpath("chatml.jinja").read_text("utf-8")
    elif path.is_dir() or re.fullmatch(r"[\w-]+/[\w.-]+(?<!\.jinja)", name):
        template = load_tokenizer(name).chat_template
    else:
        raise InputError(
            f"--chat-template {name} is not a file. Give `chatml`, a Jinja file or a model's name."
        )
    if not template:
        raise InputError(f"--chat-template {name} has no template. Give `chatml` or a Jinja file.")
    tokenizer.chat_template = template
    markers = dict.fromkeys(_MARKERS.findall(str(template)))
    if new := [marker for marker in markers if marker not in tokenizer.get_added_vocab()]:
        console.remark(f"The chat template's {console.some(new, 10)} are added as special tokens.")
        tokenizer.add_tokens(
            [AddedToken(t, special=True, normalized=False) for t in new], special_tokens=True
        )


class ChatTemplate:
    def __init__(self, codec: Codec) -> None:
        self._codec, self._source = codec, str(codec.tokenizer.chat_template)
        try:
            text = self.render((_ASKED, _ANSWERED))
        except Refusal as error:
            raise InputError(
                f"The chat template fails on a plain question and reply: "
                f"{first_line(error.__cause__ or error)}. Name another with --chat-template."
            ) from None
        if _MARK not in text or _ASKED.content not in text:
            raise InputError(
                "The chat template leaves out the messages' text. Name another with --chat-template."
            )
        tail = text.rpartition(_MARK)[2]
        added = {token: id_ for token, id_ in codec.tokenizer.get_added_vocab().items() if token.strip()}
        closing = min(
            (token for token in added if token in tail), key=lambda t: (tail.index(t), -len(t)), default=""
        )
        # The token that ends a reply. A template whose turns end in plain text has none.
        self.end_id: int | None = added.get(closing)
        self.marker_ids = sorted(id_ for token, id_ in added.items() if token in text)
        self._after_end = tail.partition(closing)[2] if closing else tail

    def __repr__(self) -> str:
        return self._source

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self._codec.escape(value) if isinstance(value, str) else value

    def _message(self, turn: Turn) -> dict[str, Any]:
        role = "system" if turn.role == "developer" and "developer" not in self._source else turn.role
        fields = json.loads(turn.fields) if turn.fields else {}
        for call in fields.get("tool_calls", ()):
            if isinstance(function := isinstance(call, dict) and call.get("function", call), dict):
                function["arguments"] = self._as_taken(function.get("arguments") or {})
        return {"role": role, "content": self._codec.escape(turn.content), **self._escaped(fields)}

    def _apply(self, messages: list[dict[str, Any]], opens_reply: bool = False, **variables: Any) -> str:
        return self._codec.tokenizer.apply_chat_template(
            messages, **variables | {"tokenize": False, "add_generation_prompt": opens_reply}
        )

    def render(self, turns: Context, variables: str = "", opens_reply: bool = False) -> str:
        messages, more = list(map(self._message, turns)), self._escaped(json.loads(variables or "{}"))
        try:
            # A row's variables reach the template, and never take its place.
            return self._apply(messages, opens_reply, **more | {"chat_template": None})
        except Exception as error:  # a template can raise anything
            raise Refusal(
                f"The chat template refuses the conversation: {first_line(error)}. "
                "Mend or remove it, or name another --chat-template."
            ) from error

    def exchange(self, turns: Context, variables: str) -> tuple[str, str]:
        """The prompt for the last turn, and what follows it up to and with the end of that turn."""
        prompt, whole = self.render(turns[:-1], variables, opens_reply=True), self.render(turns, variables)
        start = len(prompt)
        if not whole.startswith(
            prompt
        ):  # the prompt is written in a way of its own, so the reply is lifted out
            before = self.render((*turns[:-1], _ANSWERED), variables).rpartition(_MARK)[0]
            start = len(os.path.commonprefix([before if prompt[-1:].isspace() else before.rstrip(), whole]))
        return prompt, whole[start:].removesuffix(self._after_end)

    def _tool_use(self, arguments: Any, **variables: Any) -> str:
        """A conversation with a call, or nothing if the template refuses it."""
        call = {
            "id": "a1b2c3d4e",
            "type": "function",
            "function": {"name": "zqxjcall", "arguments": arguments},
        }
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "Hello."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "zqxjanswer", "tool_call_id": call["id"], "name": "zqxjname"},
            {"role": "assistant", "content": "Done."},
        ]
        try:
            return self._apply(messages, **variables)
        except Exception:
            return ""

    @cached_property
    def _argument_forms(self) -> list[type]:
        """OpenAI's files have a call's arguments as a JSON text, which many templates would quote again."""
        as_text, as_object = self._tool_use(json.dumps(_ARGUMENTS)), self._tool_use(_ARGUMENTS)
        takes_text = json.dumps(_ARGUMENTS) in as_text or '"function": {' in as_text
        return [str] * takes_text + [dict] * (not takes_text or '"zqxjplace"' in as_object)

    def _as_taken(self, arguments: Any) -> Any:
        if type(arguments) in self._argument_forms:
            return arguments
        try:
            return (
                json.loads(arguments)
                if isinstance(arguments, str)
                else json.dumps(arguments, ensure_ascii=False)
            )
        except ValueError:  # a model's call need not be JSON
            return arguments

    @cached_property
    def _ignored(self) -> set[str]:
        text = self._tool_use(self._as_taken(_ARGUMENTS), tools=[{"type": "function", "function": _TOOL}])
        signs = {"tools": "zqxjtool", "tool_calls": "zqxjcall", "tool": "zqxjanswer"}
        return {name for name, sign in signs.items() if sign not in text}

    @cached_property
    def _drops_system(self) -> bool:
        return _MARK not in self.render((Turn("system", _MARK), _ASKED), opens_reply=True)

    def check(self, turns: Context, variables: str) -> None:
        """Refuse a conversation of which the template would leave something out."""
        used = {turn.role for turn in turns} | set(json.loads(variables or "{}"))
        used |= {name for turn in turns if turn.fields for name in json.loads(turn.fields)}
        lost = sorted(used & self._ignored) if used & {"tools", "tool_calls", "tool"} else []
        lost += ["system"] if used & {"system", "developer"} and self._drops_system else []
        if lost:
            what = {"tool": "the answers of tools", "system": "system prompts"}
            raise InputError(
                f"The data has {' and '.join(what.get(name, name) for name in lost)}, which the chat "
                "template ignores. Name one that has them, such as --chat-template chatml."
            )
