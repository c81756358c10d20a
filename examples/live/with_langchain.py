"""A trial on a LangChain agent: python with_langchain.py URL MODEL"""

import sys

import shop
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from langsmith import tracing_context

import stepin
from stepin.adapters.langchain import attach

model, tools = ChatOpenAI(base_url=sys.argv[1], model=sys.argv[2], api_key="none"), [shop.refund]

with tracing_context(enabled=False), stepin.Trial("trial.db", shop.reviewer) as trial:  # stepin
    agent = create_agent(model, tools, middleware=attach(trial, tools))  # stepin
    with trial.episode(task="refunds") as episode:  # stepin
        agent.invoke({"messages": "Refund orders 1 and 2."})
        episode.finish(outcome=shop.succeeded())  # stepin
