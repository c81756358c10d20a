"""Serves a small open model on loopback, for real_model.py: python small_model_server.py [PORT] [MODEL]

Needs torch and transformers. The default model knows no tool calls, so the tools are listed in its prompt, and its
reply is begun for it. With a larger model, use llama.cpp or vLLM instead.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


def complete(request):
    messages, opening = request["messages"], '{"name": "' * ("tools" in request)
    for tool in request.get("tools", ()):
        arguments = {name: each["enum"][0] for name, each in tool["function"]["parameters"]["properties"].items()}
        messages[0]["content"] += "\n" + json.dumps({"name": tool["function"]["name"], "arguments": arguments})
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + opening
    inputs, heat = tokenizer(prompt, return_tensors="pt"), request.get("temperature", 0)
    limits = {"max_new_tokens": request.get("max_tokens", 40), "stop_strings": ["}}", "\n"], "tokenizer": tokenizer}
    tokens = model.generate(**inputs, **limits, **({"do_sample": True, "temperature": heat} if heat else {}))
    given = inputs["input_ids"].shape[1]
    message = {"role": "assistant", "content": opening + tokenizer.decode(tokens[0, given:], skip_special_tokens=True)}
    usage = {"prompt_tokens": given, "completion_tokens": tokens.shape[1] - given}
    return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.dumps(complete(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", int(sys.argv[1]) if len(sys.argv) > 1 else 8080), Handler).serve_forever()
