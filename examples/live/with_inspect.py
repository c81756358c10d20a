"""A trial on an Inspect task: python with_inspect.py URL MODEL"""

import sys

import shop
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import ToolDef

import stepin
from stepin.adapters.inspect_ai import attach


async def refund(order: int, amount: int) -> str:
    return shop.refund(order, amount)


tool = ToolDef(refund, "refund", "Refund an order.", {"order": "Its number.", "amount": "In whole dollars."})
task = Task([Sample("Refund orders 1 and 2.", target="done")], solver=[use_tools(tool), generate()], scorer=includes())
model = get_model(f"openai-api/local/{sys.argv[2]}", base_url=sys.argv[1], api_key="none")

with stepin.Trial("trial.db", shop.reviewer) as trial:  # stepin
    eval(attach(trial, task), model=model, display="none")  # stepin
