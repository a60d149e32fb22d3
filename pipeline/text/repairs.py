"""Reshapes a conversation that a chat template would refuse, or would drop a part of."""

import hashlib
import re
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby, takewhile

from pipeline.errors import InvalidInput, PipelineError
from pipeline.reply import Message
from pipeline.text.messages import QUOTED, map_strings
from pipeline.text.tool_formats import GENERIC, GPT_OSS, ToolFormat

Chat = list[Message]
Repair = Callable[[Chat], Chat]

_SYSTEM_ROLES = ("system", "developer")
_TAG_EDGE = "8091726354"  # digits, which no filter of a template changes
# Given a bare or tagged result, SmolLM2-1.7B-Instruct repeats its call instead of answering.
_RESULT = "The function returned:\n{}\n\n"
_AFTER_RESULTS = "Use this to answer my question in plain text."


def fitted(chat: Chat, render: Callable[[Chat], str], form: ToolFormat) -> Chat:
    """``chat`` with only the repairs that ``render`` needs to show all of its text.

    Trial renderings have a unique tag in place of each text. A tag that is missing from one
    shows what the template dropped, whatever the messages say.
    """
    trial, tags = _tagged(chat)

    def problem(repaired: Chat) -> PipelineError | None:
        try:
            shown = set(render(repaired).split(_TAG_EDGE))
        except PipelineError as error:
            return error
        lost = next((where for tag, where in tags.items() if tag not in shown), None)
        return InvalidInput(f"The model's chat template leaves out {lost}.") if lost else None

    if problem(trial) is None:
        return chat
    as_text = partial(with_calls_as_text, form=form)
    # Together, these leave only alternating turns of the user and the assistant.
    repairs: list[Repair] = [
        _with_short_call_ids,
        as_text,
        with_results_from_user,
        _without_empty_replies,
        _with_one_opening_system,
        _with_late_system_from_user,
        _with_system_in_first_turn,
        _with_user_first,
        _with_runs_joined,
        # These two matter only where calls need not become text.
        _with_text_before_calls,
        _with_one_call_a_turn,
    ]
    if remaining := problem(accepted := _repaired(trial, repairs)):
        raise remaining
    # Now leave out each repair that the template does not need, the most drastic first.
    drastic: list[list[Repair]] = [
        [as_text, with_results_from_user],
        [_with_system_in_first_turn],
        [as_text],
    ]
    for spared in drastic + [[each] for each in [with_results_from_user, *repairs[::-1]]]:
        others = [each for each in repairs if each not in spared]
        if (repaired := _repaired(trial, others)) == accepted or not problem(repaired):
            repairs, accepted = others, repaired
    return _repaired(chat, repairs)


def with_calls_as_text(chat: Chat, form: ToolFormat) -> Chat:
    form = GENERIC if form is GPT_OSS else form  # whose calls cannot lie within a message

    def rewritten(message: Message) -> Message:
        rest = dict(message)
        calls = [call["function"] for call in rest.pop("tool_calls")]
        quoted = [form.call.written(call["name"], call["arguments"]) for call in calls]
        written = (form.separator or "\n").join(quoted)
        block = form.opener + form.before + written + form.after + form.closer
        content = "\n".join(filter(None, (message["content"], block)))
        return rest | {"content": content, QUOTED: quoted}

    return [rewritten(message) if "tool_calls" in message else message for message in chat]


def with_results_from_user(chat: Chat) -> Chat:
    changed: Chat = []
    for role, run in groupby(chat, lambda message: message["role"]):
        if role == "tool":
            results = "".join(_RESULT.format(message["content"]) for message in run)
            changed.append({"role": "user", "content": results + _AFTER_RESULTS})
        else:
            changed += run
    return changed


def _with_short_call_ids(chat: Chat) -> Chat:
    """Nine letters and digits, as Mistral's templates insist on."""

    def shortened(fields: Message, key: str) -> Message:
        given = str(fields.get(key))
        is_short = re.fullmatch("[a-zA-Z0-9]{9}", given)
        return fields | {key: given if is_short else hashlib.sha256(given.encode()).hexdigest()[:9]}

    def changed(message: Message) -> Message:
        if "tool_calls" in message:
            return message | {"tool_calls": [shortened(c, "id") for c in message["tool_calls"]]}
        return shortened(message, "tool_call_id") if message["role"] == "tool" else message

    return list(map(changed, chat))


def _with_text_before_calls(chat: Chat) -> Chat:
    changed: Chat = []
    for message in chat:
        if "tool_calls" in message and message["content"]:
            changed.append({"role": "assistant", "content": message["content"]})
            message = message | {"content": ""}
        changed.append(message)
    return changed


def _with_one_call_a_turn(chat: Chat) -> Chat:
    """Each is followed by its result: the one with its id, or else the next."""
    changed: Chat = []
    rest = deque(chat)
    while rest:
        message, results = rest.popleft(), []
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            changed.append(message)
            continue
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        places = {str(call.get("id")): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), 0))
        for at, call in enumerate(calls):
            turn = {"role": "assistant", "content": ""} if at else message
            changed += [turn | {"tool_calls": [call]}, *results[at : at + 1]]
        changed += results[len(calls) :]
    return changed


def _without_empty_replies(chat: Chat) -> Chat:
    return [m for m in chat if m["role"] != "assistant" or m["content"] or "tool_calls" in m]


def _with_one_opening_system(chat: Chat) -> Chat:
    opening = _opening(chat)
    return [_joined(opening) | {"role": "system"}, *chat[len(opening) :]] if opening else chat


def _with_late_system_from_user(chat: Chat) -> Chat:
    """Late system messages and unusual roles become user turns in place, which keeps the cache."""
    opening, usual = _opening(chat), ("user", "assistant", "tool")
    rest = chat[len(opening) :]
    return opening + [each if each["role"] in usual else each | {"role": "user"} for each in rest]


def _with_system_in_first_turn(chat: Chat) -> Chat:
    count = len(_opening(chat))
    if count and count < len(chat) and chat[count]["role"] == "user":
        count += 1
    return [_joined(chat[:count]) | {"role": "user"}, *chat[count:]] if count else chat


def _with_user_first(chat: Chat) -> Chat:
    opening = _opening(chat)
    rest = chat[len(opening) :]
    if rest and rest[0]["role"] == "user":
        return chat
    return [*opening, {"role": "user", "content": ""}, *rest]


def _with_runs_joined(chat: Chat) -> Chat:
    changed: Chat = []
    for role, run in groupby(chat, lambda message: message["role"]):
        messages = list(run)
        changed += messages if role == "tool" else [_joined(messages)]
    return changed


def _opening(chat: Chat) -> Chat:
    return list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, chat))


def _joined(run: Chat) -> Message:
    joined = run[-1] | {"content": "\n\n".join(filter(None, (each["content"] for each in run)))}
    for key in ("tool_calls", QUOTED):
        if together := [each for message in run for each in message.get(key, ())]:
            joined[key] = together
    return joined


def _repaired(chat: Chat, repairs: Sequence[Repair]) -> Chat:
    return reduce(lambda changed, repair: repair(changed), repairs, chat)


def _tagged(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """``chat`` with a tag for each text and call, and each tag's place for an error message."""
    places: dict[str, str] = {}

    def tag(place: str) -> str:
        places[name := f"-{len(places)}-"] = place
        return _TAG_EDGE + name + _TAG_EDGE

    def with_tag(call: Message, place: str) -> Message:
        given, new = call["function"]["arguments"], tag(place)
        arguments = new if isinstance(given, str) else map_strings(given, _letters) | {"tag": new}
        return call | {"function": call["function"] | {"arguments": arguments}}

    tagged = list(map(dict, chat))
    for index, message in enumerate(tagged):
        if message["content"].strip():
            message["content"] = tag(f"the text of messages[{index}]")
        if calls := message.get("tool_calls"):
            place = f"a call in messages[{index}]"
            message["tool_calls"] = [with_tag(call, place) for call in calls]
    return tagged, places


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text[:32]))
