// Every open question.

function inboxPage(first, signal) {
  let cards;
  const list = h("div.inbox");
  const foot = h("div");
  const clear = () => fill(list, (cards = new Cards({ showsRun: true })).element);
  const filters = new Filters("inbox", first, ["search", "graph"], clear);
  const drawFoot = redrawn(foot, ({ isEmpty, problems, more, query }) => [
    isEmpty &&
      h("p.empty", filters.isOn ? "No open question matches." : "No run is waiting for an answer."),
    problems.map(errorBlock),
    pager("inbox", query, more),
  ]);
  clear();
  keepFresh(signal, async () => {
    const [{ query }, { watched }, asked] = [filters, cards, performance.now()];
    const { questions, problems, more } = await request("inbox", {
      query: { ...query, watch: watched },
      signal,
    });
    if (query !== filters.query) return;
    cards.show(questions, asked, watched);
    drawFoot({ isEmpty: cards.isEmpty, problems, more, query });
  });
  const tidy = button("Clear answered", () => cards.dropClosed());
  const bar = h("div.bar", h("h1", "Inbox"), filters.element, tidy);
  return { title: "Inbox", element: h("main.page.narrow", bar, list, foot) };
}
