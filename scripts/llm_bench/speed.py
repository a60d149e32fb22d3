"""The parts that time replies, with every engine alive and taking each prompt in turn."""

from collections import defaultdict

from llm_bench.bench import Bench
from llm_bench.lineup import DRAFTING, LENGTHS_REPLY, STATIC, is_ours
from llm_bench.process import Spec
from llm_bench.prompts import opening, texts, user
from llm_bench.timing import Request, speeds
from pipeline.reply import Message

FOLLOW_UP_AFTER = 900
LONG_PROMPT = 2000  # tokens, above which a prompt gets --long-rounds samples
_LEAST_TOKENS = 8  # for a reply to give a decode speed


def workloads(bench: Bench) -> None:
    args = bench.args
    for sampling in args.sampling:
        for workload in args.workloads:
            case, questions = f"{workload}, {sampling}", texts(workload)
            for index in range(args.rounds * args.prompts):
                messages = [opening(case, index), user(questions[index % len(questions)])]
                seed = None if sampling == "greedy" else index
                request = Request(bench.prompts.encode(messages), args.reply_tokens, seed)
                for spec in bench.interleaved():
                    _measure(bench, spec, "workloads", case, request)


def unguessable(bench: Bench) -> None:
    """What drafts cost where none is right."""
    args, questions = bench.args, texts("chat")
    for index in range(args.rounds * args.prompts):
        messages = [opening("unguessable", index), user(questions[index % len(questions)])]
        prompt = bench.prompts.encode(messages)
        request = Request(prompt, args.reply_tokens, index, ignore_eos=True, at_random=True)
        for spec in bench.interleaved():
            if is_ours(spec.name):
                _measure(bench, spec, "unguessable", "random text", request)


def lengths(bench: Bench) -> None:
    args = bench.args
    for length in args.lengths:
        for index in range(args.long_rounds if length > LONG_PROMPT else args.rounds):
            prompt = bench.prompts.of_length(length, index)
            request = Request(prompt, LENGTHS_REPLY, ignore_eos=True)
            for spec in bench.interleaved(without=DRAFTING):
                _measure(bench, spec, "lengths", f"{length} tokens", request)


def follow_up(bench: Bench) -> None:
    """Short turns in a chat that already holds a long text."""
    prompts, start = bench.prompts, opening("follow-up")
    room = FOLLOW_UP_AFTER - len(prompts.encode([start, user("")]))
    history = [start, user(prompts.text_of(prompts.of_length(room)))]
    chats: dict[str, list[Message]] = {}
    for spec in bench.interleaved(without=DRAFTING):
        with bench.attempt(spec.name, "follow-up"):
            reply = bench.worker(spec).generate(Request(prompts.encode(history), 3))
            chats[spec.name] = [*history, prompts.answer(reply["token_ids"])]
    questions = texts("follow_up")
    for index in range(bench.args.rounds):
        for spec in bench.interleaved():
            if chat := chats.get(spec.name):
                chat.append(user(questions[index % len(questions)]))
                request = Request(prompts.encode(chat), 3, continues=True)
                case = f"after {FOLLOW_UP_AFTER} tokens"
                chat.append(prompts.answer(_measure(bench, spec, "follow-up", case, request)))


def turns(bench: Bench) -> None:
    """One chat, in which each engine continues from its own replies."""
    args, prompts = bench.args, bench.prompts
    for sampling in args.sampling:
        case = f"{args.turns} turns, {sampling}"
        chats: dict[str, list[Message]] = defaultdict(lambda: [opening(case)])  # noqa: B023
        for turn, question in enumerate(texts("turns")[: args.turns]):
            seed = None if sampling == "greedy" else turn
            for spec in bench.interleaved(without=DRAFTING):
                chat = chats[spec.name]
                chat.append(user(question))
                request = Request(prompts.encode(chat), args.turn_tokens, seed, continues=turn > 0)
                chat.append(prompts.answer(_measure(bench, spec, "turns", case, request)))


def _measure(bench: Bench, spec: Spec, part: str, case: str, request: Request) -> list[int]:
    """Returns the reply, which is empty if the engine sat this prompt out."""
    taken = len(bench.run.matching(part=part, case=case, engine=spec.name))
    if spec.name == STATIC and taken >= bench.args.static_prompts:
        return []
    if len(request.prompt) > spec.longest_prompt:
        bench.run.notes.append(f"{spec.name} takes at most {spec.longest_prompt} prompt tokens.")
        return []
    with bench.attempt(spec.name, f"{part}, {case}"):
        reply = bench.worker(spec).generate(request)
        least = _LEAST_TOKENS if part == "follow-up" else min(_LEAST_TOKENS, request.new_tokens)
        figures = speeds(reply, spec.weight_bytes, least)
        bench.record(part, case, spec.name, figures | {"prompt_tokens": len(request.prompt)})
        bench.run.first_replies.setdefault(spec.name, bench.prompts.text_of(reply["token_ids"]))
        return reply["token_ids"]
    return []
