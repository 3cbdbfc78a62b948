// The official AG-UI client: says a message, then resumes any interrupts with the given payload.
const { HttpAgent } = require("@ag-ui/client");

async function main(url, user, payload) {
  const agent = new HttpAgent({ url, threadId: "t", headers: { Authorization: `Bearer ${user}` } });
  const outcomes = [];
  const watcher = { onRunFinishedEvent: ({ event }) => void outcomes.push(event.outcome) };
  agent.addMessage({ id: "m1", role: "user", content: "Refund 240." });
  await agent.runAgent({}, watcher);
  const resume = outcomes[0].interrupts.map(({ id }) => ({
    interruptId: id,
    status: "resolved",
    payload: JSON.parse(payload),
  }));
  await agent.runAgent({ resume }, watcher);
  agent.addMessage({ id: "m2", role: "user", content: "Thanks." });
  await agent.runAgent({}, watcher);
  console.log(JSON.stringify({ outcomes, messages: agent.messages }));
}

main(...process.argv.slice(2));
