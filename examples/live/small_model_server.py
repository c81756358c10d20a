"""Serves a small open model on loopback, for real_model.py: python small_model_server.py [PORT] [MODEL]

Needs torch and transformers. The default model was not trained to call tools, so its decoding is constrained to
valid calls. With a larger model, use llama.cpp or vLLM instead.
"""

import itertools
import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


def allowed_calls(tools):
    """Return every call that the schemas allow, keyed by the text that the model writes for it."""
    calls = {}
    for tool in (each["function"] for each in tools):
        properties = tool["parameters"]["properties"]
        for values in itertools.product(*(each["enum"] for each in properties.values())):
            arguments = json.dumps(dict(zip(properties, values, strict=True)))
            calls[" ".join([tool["name"], *values])] = {"name": tool["name"], "arguments": arguments}
    return calls


def complete(request):
    calls, messages = allowed_calls(request["tools"]), request["messages"]
    messages[0]["content"] += f" The calls are: {', '.join(calls)}."
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    prompt_length = inputs["input_ids"].shape[1]
    paths = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in calls]

    def allowed(_, tokens):
        written = tokens[prompt_length:].tolist()
        return [path[len(written)] for path in paths if path[: len(written)] == written]

    sampling = {"do_sample": True, "temperature": request["temperature"]} if request.get("temperature") else {}
    output = model.generate(**inputs, **sampling, max_new_tokens=60, prefix_allowed_tokens_fn=allowed)
    written = output[0, prompt_length:]
    text = tokenizer.decode(written, skip_special_tokens=True)
    call = {"id": f"call_{len(messages)}", "type": "function", "function": calls[text]}
    choice = {"index": 0, "message": {"role": "assistant", "content": text, "tool_calls": [call]}}
    return {"choices": [choice], "usage": {"prompt_tokens": prompt_length, "completion_tokens": len(written)}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.dumps(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 8080), Handler).serve_forever()
