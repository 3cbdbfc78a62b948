// Numbers and times as short text.

const number = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const pretty = (value) => JSON.stringify(value, null, 2);
const localTime = (seconds) =>
  new Date(seconds * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function duration(seconds) {
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800
    ? `${Math.round(seconds / 3600)} h`
    : `${Math.round(seconds / 86400)} days`;
}

/** The sum of what these things `spent`. See `spent` in agentgraph/view/page.py. */
function sumSpent(spenders = []) {
  const sum = { tokens: 0 };
  for (const { spent = {} } of spenders) {
    for (const [name, amount] of Object.entries(spent)) sum[name] = (sum[name] ?? 0) + amount;
  }
  return sum;
}

/** What a call, or a sum of calls, used up. */
function spentText({ tokens, input, output, cached, cost, unpriced }) {
  if (input === undefined) return tokens ? counted(tokens, "token") : "";
  const fromCache = cached ? ` (${number(cached)} cached)` : "";
  return `${counted(input, "token")} in${fromCache}, ${number(output)} out, ${unpriced ? "cost unknown" : dollars(cost)}`;
}

/** A small cost keeps two digits, so that only nothing looks like nothing. */
const dollars = (cost) => `$${cost.toFixed(cost ? Math.max(2, 1 - Math.floor(Math.log10(cost))) : 2)}`;

/** What "dearest" compares: the cost, and where there is none, the tokens. */
const dearness = (spent) => (spent.cost ?? 0) * 1e12 + spent.tokens;
