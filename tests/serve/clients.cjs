// Presses a chat's buttons through an official client, and prints what is on the screen after each.
const [protocol, url, ...actions] = process.argv.slice(2);
const headers = { Authorization: "Bearer solo" };
const zoom = { description: "Zoom.", parameters: { type: "object" } };

function agUi() {
  const { HttpAgent } = require("@ag-ui/client");
  const agent = new HttpAgent({ url, headers, threadId: "t" });
  let pending = [], ids = 0;
  const run = (more) => agent.runAgent(
    { tools: [{ name: "zoom", ...zoom }], ...more },
    { onRunFinishedEvent: ({ event }) => void (pending = event.outcome.pendingToolCallIds ?? []) },
  );
  const send = async (content) => {
    agent.addMessage({ id: `m${ids++}`, role: "user", content });
    for (await run(); pending.length; await run())
      agent.addMessage({ id: `m${ids++}`, role: "tool", toolCallId: pending[0], content: "Zoomed." });
  };
  const answer = (approved) => run({
    resume: agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved } })),
  });
  const regenerate = () => {
    agent.setMessages(agent.messages.slice(0, agent.messages.findLastIndex((m) => m.role === "user") + 1));
    return run();
  };
  const screen = () => agent.messages.map((m) => m.content ?? m.toolCalls[0].function.name);
  return { send, answer, regenerate, screen };
}

function aiSdk() {
  const ai = require("ai");
  const chat = new (require("@ai-sdk/react").Chat)({
    id: "t",
    transport: new ai.DefaultChatTransport({ api: url, headers, body: { tools: { zoom } } }),
    sendAutomaticallyWhen: (state) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) || ai.lastAssistantMessageIsCompleteWithToolCalls(state),
    onToolCall: ({ toolCall }) => void chat.addToolOutput({ toolCallId: toolCall.toolCallId, output: "Zoomed." }),
  });
  const parts = () => chat.messages.flatMap((message) => message.parts);
  const settled = async (action) => {
    await action;
    do await new Promise((resolve) => setTimeout(resolve, 20));
    while (["submitted", "streaming"].includes(chat.status));
    if (chat.error) throw chat.error;
    await ai.validateUIMessages(await (await fetch(`${url}/t/messages`, { headers })).json());
  };
  const answer = async (approved) => {
    for (const { approval } of parts().filter((part) => part.state === "approval-requested"))
      await settled(chat.addToolApprovalResponse({ id: approval.id, approved }));
  };
  const shown = (part) => {
    if (part.type === "text") return part.providerMetadata?.agentgraph.retracted ? [] : [part.text];
    const result = part.output ?? (part.state === "output-denied" ? "No result." : []);
    return part.toolCallId ? [part.type.slice(5), result].flat() : [];
  };
  const send = (text) => settled(chat.sendMessage({ text }));
  return { send, answer, regenerate: () => settled(chat.regenerate()), screen: () => parts().flatMap(shown) };
}

(async () => {
  const client = protocol === "ag-ui" ? agUi() : aiSdk();
  for (const action of actions) {
    if (action === "regenerate") await client.regenerate();
    else await (["yes", "no"].includes(action) ? client.answer(action === "yes") : client.send(action));
    console.log(JSON.stringify(client.screen()));
  }
})();
