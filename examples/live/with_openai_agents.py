"""A trial on an agent of the OpenAI Agents SDK: python with_openai_agents.py URL MODEL"""

import asyncio
import sys

import shop
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

import stepin
from stepin.adapters.openai_agents import attach


async def main(client):
    agent = Agent("shop", model=OpenAIChatCompletionsModel(sys.argv[2], client), tools=[function_tool(shop.refund)])
    async with client, stepin.Trial("trial.db", shop.reviewer) as trial:  # stepin
        with trial.episode(task="refunds") as episode:  # stepin
            await Runner.run(attach(trial, agent), "Refund orders 1 and 2.")  # stepin
            episode.finish(outcome=shop.succeeded())  # stepin


set_tracing_disabled(True)
asyncio.run(main(AsyncOpenAI(base_url=sys.argv[1], api_key="none")))
