"""Small chat templates with the demands of real ones, and random conversations to try on them."""

import json

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
_ANSWER = "<|im_start|>assistant\n"
_BY_TURNS = """{%- if (m.role == 'user') != (loop.index0 is even) %}
{{ raise_exception('Take turns') }}{% endif -%}"""
_WITHOUT_SYSTEM = """{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set rest = messages[1:] if messages[0].role == 'system' else messages -%}"""

TEMPLATES = {
    "no system role": f"{{% for m in messages %}}{_BY_TURNS}{_TURN}{{% endfor %}}{_ANSWER}",
    "system in the first turn": f"""{_WITHOUT_SYSTEM}
{{%- for m in rest %}}{_BY_TURNS}{{{{ system if loop.first }}}}{_TURN}{{% endfor %}}{_ANSWER}""",
    "system in the last turn, short ids": _WITHOUT_SYSTEM
    + """{%- for m in rest %}
{%- if m.role == 'user' %}[user]{{ system if loop.last }}{{ m.content }}
{%- elif m.tool_calls %}{% for call in m.tool_calls %}
{{- raise_exception('Bad id') if call.id | length != 9 }}[call]{{ call | tojson }}{% endfor %}
{%- elif m.role == 'tool' %}{{ raise_exception('Bad id') if m.tool_call_id | length != 9 -}}
[result {{ m.tool_call_id }}]{{ m.content }}
{%- elif m.role == 'assistant' %}{{ m.content or raise_exception('Say something') }}
{%- else %}{{ raise_exception('Unknown role') }}{% endif %}{% endfor %}[assistant]""",
    "last system only, thinking dropped": """
{{- messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}
{%- for m in messages if m.role in ('user', 'assistant', 'tool') -%}
[{{ m.role }}]{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}
{%- endfor %}[assistant]""",
    "one call a turn, no markers": """
{%- for m in messages %}{{ raise_exception('A marker') if '<|channel|>' in m.content }}
{%- if m.tool_calls %}{{ raise_exception('One call') if m.tool_calls | length > 1 }}
{%- for name, value in m.tool_calls[0].function.arguments | items %}{{ name }}={{ value }};
{%- endfor %}{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}""",
}

_AWKWARD = ["</think>", "<think>", "<|im_end|>", "<|channel|>", "{{ 1 }}", '"\\', "\ud83d", "\0"]


def conversation(random):
    """Messages that OpenAI's API accepts, and words that must all reach the model."""
    words = []

    def text():
        words.extend(f"word{len(words) + step}x" for step in (0, 1))
        return words[-2] + (random.choice(_AWKWARD) if random.random() < 0.2 else " ") + words[-1]

    def content():
        parts = lambda: [{"type": "text", "text": text()} for _ in range(2)]  # noqa: E731
        return random.choice([text, text, text, parts, str])()

    def function():
        whole, cut = lambda: json.dumps({"city": text()}), lambda: '{"city": "' + text()
        arguments = random.choice([whole, whole, whole, cut, str, lambda: "null"])()
        return {"name": "get_weather", "arguments": arguments}

    def calls():
        made = [
            {"id": f"call_{random.getrandbits(64):x}", "type": "function", "function": function()}
            for _ in range(random.choice([1, 1, 2]))
        ]
        said = content() if random.random() < 0.5 else None
        results = [{"role": "tool", "tool_call_id": c["id"], "content": content()} for c in made]
        return [{"role": "assistant", "content": said, "tool_calls": made}, *results]

    def older_call():
        result = {"role": "function", "name": "get_weather", "content": text()}
        return [{"role": "assistant", "function_call": function()}, result]

    def plain():
        role = random.choice(["system", "developer", "user", "user", "user", "assistant"])
        return [{"role": role, "content": content()}]

    def refusal():
        return [{"role": "assistant", "content": None, "refusal": text()}]

    kinds = random.choices(
        [plain, calls, older_call, refusal], [12, 3, 1, 1], k=random.randint(1, 6)
    )
    return [message for kind in kinds for message in kind()], words
