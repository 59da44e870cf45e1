"""Questions whose right answers are known, a scripted reader of them, and a judge."""

import json
import re
from contextlib import contextmanager

from tests import standin

FILLER = "The weather was mild. Nobody came to the market. The road was closed for a week."
PREAMBLE = (
    "Thank you for the question, which I looked into with great care and at some length. " * 4
)
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS, OLLAMA = "/v1/completions", "/api/chat"
ROUTES = CHAT, MESSAGES, RESPONSES, COMPLETIONS, OLLAMA


def texts(n, hidden):
    """The third chunk holds the answer. If that is `hidden`, a decoy outscores its sentence."""
    third = f"{FILLER} The code of vault {n} is K{n}. {FILLER}"
    if hidden:
        answer = f"Enter K{n} there, and wait until the green lamp by the handle has come on."
        third = f"{f'A code guards vault {n}. ' * 8}{FILLER} {answer}"
    return [f"First {n}.", f"Second {n}.", third]


def question(n):
    return f"What is the code of vault {n}?"


def prompt(n, hidden=False):
    return "\n".join([*(f"<doc>{text}</doc>" for text in texts(n, hidden)), question(n)])


def body(text, route=CHAT, **more):
    field = {RESPONSES: "input", COMPLETIONS: "prompt"}.get(route)
    said = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
    return {"model": "m", **said, **more}


def read(text):
    """A long answer, of which one word matters."""
    return f"{PREAMBLE}The code is {(re.findall(r'K[0-9]+', text) or ['unknown'])[0]}."


def agree(_question, first, second):
    return re.findall(r"K[0-9]+|unknown", first) == re.findall(r"K[0-9]+|unknown", second)


def blind(_question, _first, _second):
    return True


def judged(text):
    """Return the reply to a judge's prompt, or None for any other."""
    answers = [json.loads(each) for each in re.findall(r"^\w+ answer: (.*)", text, re.MULTILINE)]
    if text.startswith("Compare two answers"):
        return "Yes." if agree("", *answers) else "**NO**, they differ."
    if text.startswith("Choose between"):
        return "second" if "unknown" in answers[0] else "FIRST"
    return None


def text_of(sent):
    messages = sent.get("messages", ())
    contents = (each["content"] for each in messages if isinstance(each["content"], str))
    return sent.get("input") or sent.get("prompt") or "\n".join(contents)


class _Buffered(standin.Handler):
    wbufsize = -1


@contextmanager
def engine():
    """Give a server, whose `read` and `judge` a test may replace. A number is a status."""

    def reply(sent, path):
        text = text_of(sent)
        answer = server.judge(text) or server.read(text)
        if isinstance(answer, int):
            return answer, {"error": {"message": "Not this one."}}
        if sent.get("stream"):
            return 200, standin.words(answer, finish_reason="stop") + standin.DONE
        return 200, _whole(answer, path)

    with standin.serving(standin.vllm() | dict.fromkeys(ROUTES, reply)) as server:
        server.RequestHandlerClass = _Buffered
        del server.routes["/tokenize"]
        server.read, server.judge = read, judged
        server.calls = lambda: [
            (headers, sent) for headers, sent in server.seen if "stream" in sent
        ]
        server.asked = lambda: [sent for _, sent in server.calls() if not judged(text_of(sent))]
        yield server


def _whole(answer, path):
    message = {"role": "assistant", "content": answer}
    usage = {"prompt_tokens": 100, "completion_tokens": 7}
    counts = {"input_tokens": 100, "output_tokens": 7}
    output = {"type": "message", "content": [{"type": "output_text", "text": answer}]}
    return {
        CHAT: {"choices": [{"message": message}], "usage": usage},
        COMPLETIONS: {"choices": [{"text": answer}], "usage": usage},
        MESSAGES: {"content": [{"type": "text", "text": answer}], "usage": counts},
        RESPONSES: {"output": [output], "usage": counts},
        OLLAMA: {"message": message, "done": True, "prompt_eval_count": 100, "eval_count": 7},
    }[path]
