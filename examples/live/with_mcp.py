"""A trial between an MCP client and its server: python with_mcp.py"""

import asyncio
import subprocess
import sys
from pathlib import Path

import shop
from mcp import Client, StdioServerParameters
from mcp.server import MCPServer

STEPIN, LOG = [sys.executable, "-m", "stepin"], str(Path("trial.db").resolve())  # stepin


async def agent():
    command = [sys.executable, __file__, "serve"]
    command = [*STEPIN, "proxy", LOG, "--reviewer", f"{shop.__file__}:reviewer", "--", *command]  # stepin
    async with Client(StdioServerParameters(command=command[0], args=command[1:])) as client:
        for order, amount in ((1, 500), (2, 5)):
            meta = {"stepin/episode": "ticket-17"}  # stepin
            result = await client.call_tool("refund", {"order": order, "amount": amount}, meta=meta)
            print(result.content[0].text)
    subprocess.run([*STEPIN, "finish", LOG, "--episode", "ticket-17", "--outcome", "1"], check=True)  # stepin


if sys.argv[1:] == ["serve"]:
    server = MCPServer("shop")
    server.add_tool(shop.refund)
    server.run()
else:
    asyncio.run(agent())
