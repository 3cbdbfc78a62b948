// Messages. A user's own data may only resemble one, so nothing about it is taken for granted.

const isToolCall = (call) => typeof call?.name === "string" && typeof call.arguments === "string";
const callText = (call) => `${call.name}(${call.arguments})`;
const isMessage = (value) =>
  typeof value?.role === "string" &&
  typeof value.text === "string" &&
  Array.isArray(value.tool_calls) &&
  value.tool_calls.every(isToolCall);

const messageBlock = (message) =>
  isMessage(message) ? field(message.role, messageParts(message)) : valueBlock(message);

const messageParts = (message) => [
  spokenParts(message),
  message.tool_calls.map((call) => textBlock(callText(call), "pre.call")),
];

/** All of a message but its calls. */
function spokenParts(message, pattern = null) {
  const { reasoning, text, is_error } = message;
  return [
    reasoning && disclosure("Reasoning", () => textBlock(String(reasoning)), pattern?.test(reasoning) ?? false),
    text && (is_error ? errorBlock(text) : textBlock(text)),
    attachments(message),
  ];
}

/** Embedded images are shown. Anything else is only named, since the page loads nothing. */
function attachments(holder) {
  const all = (name) => [holder?.[name] ?? []].flat();
  const named = (file) => {
    const name = file?.name || file?.url;
    return h("pre", typeof name === "string" ? name.replace(/;base64,.*/s, "") : pretty(file));
  };
  const isEmbedded = (image) => String(image?.url).startsWith("data:image/");
  return [
    all("images").map((image) =>
      isEmbedded(image) ? h("img", { src: image.url, alt: "An image" }) : named(image),
    ),
    all("documents").map((file) => h("div.document", h("span.facts", "Document"), named(file))),
  ];
}
