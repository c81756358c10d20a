// A trial on an agent in JavaScript. It needs Node 18 or later, and no packages.
//
//   stepin serve-trial trial.db --reviewer reviewer.py:review
//   node agent.mjs http://127.0.0.1:8000 300
//   stepin evaluate trial.db --policy always
//
// If the service has a --token-file, put the token in STEPIN_TOKEN. You may restart the service while this runs.

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";

const [url, episodes = "300"] = process.argv.slice(2);
if (!/^https?:\/\//.test(url) || !/^\d+$/.test(episodes)) {
  console.error("Usage: node agent.mjs URL [EPISODES]");
  process.exit(2);
}
const token = process.env.STEPIN_TOKEN?.trim();
const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
const ANSWER_MS = 90_000; // longer than the service's --timeout for a review
const RETRY_MS = 60_000;

// Any request may be sent again: a decision has its key, and a repeated result or outcome changes nothing.
async function post(route, fields) {
  const address = new URL(`${url.replace(/\/$/, "")}/v1/${route}`);
  const request = { method: "POST", headers, body: JSON.stringify(fields) };
  for (let pause = 50, giveUpAt; ; pause = Math.min(2 * pause, 1000)) {
    let status, text;
    try {
      const response = await fetch(address, { ...request, signal: AbortSignal.timeout(ANSWER_MS) });
      [status, text] = [response.status, await response.text()];
    } catch (error) {
      text = String(error.cause ?? error);
    }
    if (status === 200) return JSON.parse(text);
    const isOutage = [undefined, 502, 503, 504].includes(status);
    giveUpAt ??= Date.now() + RETRY_MS;
    if (!isOutage || Date.now() > giveUpAt) throw new Error(`${address} failed (${status ?? "no answer"}): ${text}`);
    await sleep(pause);
  }
}

// Put this between your agent and its tools. It returns what the agent is to see as the call's result.
async function callTool(episode, tools, tool, proposed) {
  const decision = await post("decide", { episode, key: randomUUID(), tool, arguments: proposed });
  if (!decision.run) return decision.message;
  let result, error;
  try {
    result = await tools[tool](decision.arguments); // The reviewer may have replaced them.
  } catch (cause) {
    error = String(cause);
  }
  if (decision.step !== null) await post("record", { episode, step: decision.step, result, error });
  return error ?? result;
}

// The toy agent is to refund an order once. Of every four tickets, it overpays on one, and pays twice on another.
async function handleTicket(order, episode) {
  const price = 20 + (order % 7) * 10;
  let refunded = 0;
  const tools = { look_up: () => ({ price }), refund: ({ amount }) => ({ refunded: (refunded += amount) }) };
  const call = (tool, proposed) => callTool(episode, tools, tool, proposed);

  await call("look_up", { order });
  await call("refund", { order, amount: order % 4 === 0 ? 10 * price : price });
  if (order % 4 === 1) await call("refund", { order, amount: price });
  return refunded === price;
}

let successes = 0;
for (let order = 0; order < Number(episodes); order++) {
  const episode = randomUUID();
  const outcome = await handleTicket(order, episode);
  await post("finish", { episode, outcome });
  successes += outcome;
  console.log(`Ticket ${order}: ${outcome ? "right" : "wrong"}`);
}
console.log(`${successes} of ${episodes} tickets were handled correctly.`);
