"""A scripted model on loopback, which speaks the streaming APIs of Anthropic, OpenAI and Google."""

import json
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from stepin import Call

DELEGATED = "Do the delegated part."  # the prompt by which a sub-agent's requests are known


class Model:
    """Proposes the calls of each of its `turns`, and then says that it is done.

    Attributes:
        turns: Each is a list of calls, or a function that is run between two turns. Text is a shell command.
        delegated_turns: The same, for a sub-agent.
        ids: Those of the calls that it has proposed, in order.
    """

    def __init__(self):
        self.url, self.turns, self.delegated_turns, self.ids = None, [], [], []
        self._results = {}

    @property
    def told(self):
        """What the agent has reported of each call, as text."""
        return [json.dumps(self._results.get(id)) for id in self.ids]

    def anthropic(self, request):
        blocks = [
            each
            for message in request["messages"]
            if isinstance(message["content"], list)
            for each in message["content"]
        ]
        self._results |= {each["tool_use_id"]: each["content"] for each in blocks if "tool_use_id" in each}
        turns = self.delegated_turns if DELEGATED in json.dumps(request["messages"][0]) else self.turns
        calls = self._propose(turns if request.get("tools") else [], lambda line: Call("Bash", {"command": line}))
        contents = [
            (
                {"type": "tool_use", "id": id, "name": call.tool, "input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)},
            )
            for id, call in calls.items()
        ] or [({"type": "text", "text": ""}, {"type": "text_delta", "text": "Done."})]
        message = {"id": _new_id(), "type": "message", "role": "assistant", "model": request["model"], "content": []}
        events = [{"type": "message_start", "message": message | {"usage": {"input_tokens": 9, "output_tokens": 0}}}]
        for index, (start, delta) in enumerate(contents):
            steps = {"start": {"content_block": start}, "delta": {"delta": delta}, "stop": {}}
            events += [{"type": f"content_block_{step}", "index": index, **fields} for step, fields in steps.items()]
        ending = {"delta": {"stop_reason": "tool_use" if calls else "end_turn"}, "usage": {"output_tokens": 9}}
        return [*events, {"type": "message_delta", **ending}, {"type": "message_stop"}]

    def openai(self, request):
        self._results |= {each["call_id"]: each["output"] for each in request["input"] if "output" in each}
        calls = self._propose(self.turns, lambda line: Call("exec_command", {"cmd": line, "login": False}))
        items = [
            {"call_id": id, "name": call.tool}
            | (
                {"type": "custom_tool_call", "input": call.arguments["input"]}
                if call.tool == "apply_patch"
                else {"type": "function_call", "arguments": json.dumps(call.arguments)}
            )
            for id, call in calls.items()
        ] or [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}]
        events = [{"type": "response.output_item.done", "item": item} for item in items]
        return [*events, {"type": "response.completed", "response": {"id": _new_id()}}]

    def google(self, request):
        answers = [part.get("functionResponse") for content in request["contents"] for part in content["parts"]]
        self._results |= {each["id"].rpartition("__")[2]: each["response"] for each in answers if each}
        calls = self._propose(self.turns, lambda line: Call("run_shell_command", {"command": line}))
        parts = [{"functionCall": {"id": id, "name": call.tool, "args": call.arguments}} for id, call in calls.items()]
        content = {"role": "model", "parts": parts or [{"text": "Done."}]}
        return [{"candidates": [{"content": content, "finishReason": "STOP"}]}]

    def _propose(self, turns, in_shell):
        while turns and callable(turns[0]):
            turns.pop(0)()
        calls = {
            _new_id(): in_shell(each) if isinstance(each, str) else each for each in (turns.pop(0) if turns else ())
        }
        self.ids += calls
        return calls


def _new_id():
    return f"id{uuid.uuid4().hex}"


@contextmanager
def serving():
    """Yield a `Model` that answers at its `url`."""
    model = Model()
    apis = {"/messages": model.anthropic, "/responses": model.openai, ":streamGenerateContent": model.google}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = self.rfile.read(int(self.headers["Content-Length"]))
            api = next((api for end, api in apis.items() if self.path.partition("?")[0].endswith(end)), None)
            if api is None:
                return self.send_error(404)
            events = api(json.loads(request))
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events:
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        model.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield model
        finally:
            server.shutdown()
