"""Serves a small open model on loopback, for real_model.py or tau2: python small_model_server.py [PORT] [MODEL]

Needs torch and transformers. The default model was not trained to call tools, so its decoding is constrained to
valid calls and to any schema. With a larger model, use llama.cpp or vLLM instead.
"""

import itertools
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

NAME = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
writers = {}  # the latest for each role


def allowed_calls(tools):
    """Return every call that the schemas allow, keyed by the text that the model writes for it."""
    calls = {}
    for tool in (each["function"] for each in tools):
        properties = tool["parameters"]["properties"]
        for values in itertools.product(*(each["enum"] for each in properties.values())):
            arguments = json.dumps(dict(zip(properties, values, strict=True)))
            calls[" ".join([tool["name"], *values])] = {"name": tool["name"], "arguments": arguments}
    return calls


class Writer:
    """Writes one reply, a piece at a time. The tokens that it shares with `earlier`, a Writer, are not read again."""

    def __init__(self, messages, temperature, earlier):
        self.tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        self.prompt_length, self.temperature = len(self.tokens), temperature
        self.cache = earlier.cache if earlier else DynamicCache()
        if earlier:
            matches = (old == new for old, new in zip(earlier.tokens, self.tokens[:-1], strict=False))
            shared = sum(itertools.takewhile(bool, matches))
            if (extra := self.cache.get_seq_length() - shared) > 0:
                self.cache.crop(-extra)

    @torch.inference_mode()
    def next_token(self, allowed=None):
        unread = torch.tensor([self.tokens[self.cache.get_seq_length() :]])
        logits = model(unread, cache=self.cache, logits_to_keep=1).logits[0, -1]
        logits = logits[allowed] if allowed else logits
        best = torch.multinomial((logits / self.temperature).softmax(0), 1) if self.temperature else logits.argmax()
        self.tokens.append(allowed[int(best)] if allowed else int(best))
        return self.tokens[-1]

    def choose(self, options):
        paths = {(*tokenizer.encode(text), *tokenizer.encode("\n")): text for text in options}
        written = ()
        while written not in paths:
            allowed = {path[len(written)] for path in paths if path[: len(written)] == written}
            written += (self.next_token(sorted(allowed)),)
        return paths[written]

    def write(self, most, until=None):
        written = []
        while len(written) < most and not (until and until in tokenizer.decode(written)):
            if (token := self.next_token()) == tokenizer.eos_token_id:
                break
            written.append(token)
        text = tokenizer.decode(written)
        return (text.partition(until)[0] if until else text).strip()

    def fill(self, schema):
        """Return an object with the schema's required fields. Each is one of its `enum`, or else a line of text."""
        values = {}
        for name in schema.get("required", ()):
            field = schema["properties"][name]
            self.tokens += tokenizer.encode(f"{name}: ")
            value = self.choose(field["enum"]) if "enum" in field else self.write(12, until="\n")
            values[name] = [value] if field.get("type") == "array" else value
        return values


def as_text(message):
    """The model's chat template has no place for calls, so they are shown as the model writes them."""
    calls = [f"{each['function']['name']} {each['function']['arguments']}" for each in message.get("tool_calls") or ()]
    return {"role": message["role"], "content": message["content"] or "\n".join(calls)}


def complete(request):
    tools = {each["function"]["name"]: each["function"]["parameters"] for each in request.get("tools", ())}
    is_closed = tools and all("enum" in each for tool in tools.values() for each in tool["properties"].values())
    calls, messages = allowed_calls(request["tools"]) if is_closed else {}, list(map(as_text, request["messages"]))
    if tools:
        messages[0]["content"] += f" The calls are: {', '.join(calls or ['say', *tools])}."
    # Each role has its own long instructions, and so its own cache.
    role = messages[0]["content"][:200]
    writers[role] = writer = Writer(messages, request.get("temperature"), writers.pop(role, None))

    function, text = None, None
    if calls:
        function = calls[text := writer.choose(calls)]
    elif tools and (name := writer.choose(["say", *tools])) != "say":
        function = {"name": name, "arguments": json.dumps(writer.fill(tools[name]))}
    elif schema := request.get("response_format", {}).get("json_schema"):
        text = json.dumps(writer.fill(schema["schema"]))
    else:
        text = writer.write(request.get("max_tokens", 60))
    message = {"role": "assistant", "content": text}
    if function:
        message["tool_calls"] = [{"id": f"call_{len(messages)}", "type": "function", "function": function}]
    usage = {"prompt_tokens": writer.prompt_length, "completion_tokens": len(writer.tokens) - writer.prompt_length}
    return {"choices": [{"index": 0, "message": message}], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.dumps(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 8080), Handler).serve_forever()
