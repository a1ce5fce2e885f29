// Talks to the URL in its first argument with @ag-ui/client, and prints what it saw as JSON.
import { createRequire } from "node:module";

const { HttpAgent } = createRequire(`${process.cwd()}/`)("@ag-ui/client");
const agent = new HttpAgent({ url: process.argv[2] });
const runs = [];

async function run(parameters = {}) {
  const seen = { deltas: 0, error: null };
  const { newMessages } = await agent.runAgent(parameters, {
    onTextMessageContentEvent: () => void seen.deltas++,
    onRunErrorEvent: ({ event }) => void (seen.error = event.code),
  });
  const texts = newMessages.filter((message) => message.role === "assistant" && message.content);
  const text = texts.map((message) => message.content).join("|");
  runs.push({ ...seen, text, interrupts: agent.pendingInterrupts.map(({ reason }) => reason) });
}

async function say(content) {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  await run();
}

const reply = (fields) =>
  run({ resume: agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, ...fields })) });

await say("one");
await say("two");
await say("refund");
await reply({ status: "resolved", payload: { approved: true, editedArgs: { amount: 120 } } });
await say("ask");
await reply({ status: "cancelled" });
await say("forbidden");
await say("break");
console.log(JSON.stringify({ runs, messages: agent.messages }));
