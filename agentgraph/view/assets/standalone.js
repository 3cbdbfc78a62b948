// Starts the viewer on the run that is in the page.

const run = merged(null, parseJson(document.getElementById("data").textContent));
const linkedPlace = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const origin = ({ id, step }) =>
  step === null ? `Follows run ${id}` : `Forked from step ${step} of run ${id}`;
const viewer = new Viewer({
  linkTo: (place) => `#${new URLSearchParams(place)}`,
  tools: themeButton(),
  notices: run.parent && h("p.facts", origin(run.parent)),
  lead: bothReplies(run),
});

document.body.append(viewer.element);
viewer.show(run);
viewer.showTurns(run.turns);
viewer.visit(linkedPlace());
addEventListener("keydown", (event) => viewer.onKey(event));
addEventListener("hashchange", () => viewer.visit(linkedPlace()));
