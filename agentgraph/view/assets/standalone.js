// Starts the viewer on the run that is in the page.

const run = parseJson(document.getElementById("data").textContent);
const linkedStep = () => location.hash.match(/^#step=(.+)/)?.[1];
const origin = ({ id, step }) =>
  step === null ? `Follows run ${id}` : `Forked from step ${step} of run ${id}`;
const viewer = new Viewer({
  linkTo: (id) => `#step=${id}`,
  tools: themeButton(),
  notices: run.parent && h("p.facts", origin(run.parent)),
});

document.body.append(viewer.element);
viewer.show(run, linkedStep());
addEventListener("keydown", (event) => viewer.onKey(event));
addEventListener("hashchange", () => viewer.select(linkedStep()));
