// Puts the charts in their places. Each is drawn when it comes near the screen, and again when it is out of date.

const painters = new Map();
const stale = new Set();
const near = new Set();
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];

const steps = [...(data.span ?? []), ...data.marks.map((mark) => mark.step)];
const margin = Math.max(0.5, 0.004 * (Math.max(...steps) - Math.min(...steps)));
const WHOLE_RUN = [Math.min(...steps) - margin, Math.max(...steps) + margin];
let stepRange = WHOLE_RUN;
const byStep = [];

function paint(element) {
  if (!element.checkVisibility() || !stale.delete(element)) return;
  const first = !element.on;
  const { painter, listeners } = painters.get(element);
  painter(element);
  if (first) Object.entries(listeners).forEach(([event, listener]) => element.on(`plotly_${event}`, listener));
}

function refresh(...elements) {
  elements.forEach((element) => stale.add(element));
  near.forEach(paint);
}

const approaches = new IntersectionObserver((entries) => {
  entries.forEach(({ target, isIntersecting }) => (isIntersecting ? near.add(target) : near.delete(target)));
  near.forEach(paint);
}, { rootMargin: "400px" });
const resizes = new ResizeObserver((entries) => {
  const misfits = ({ layout, clientWidth, clientHeight }) => layout?.width !== clientWidth || layout.height !== clientHeight;
  refresh(...entries.map(({ target }) => target).filter(misfits));
});

function place(element, painter, listeners = {}) {
  painters.set(element, { painter, listeners });
  stale.add(element);
  approaches.observe(element);
  resizes.observe(element);
}

// Charts over the whole run zoom together.
function placeByStep(element, painter, listeners) {
  const zoom = (range) => {
    stepRange = range;
    setTimeout(() => refresh(...byStep));
  };
  byStep.push(element);
  place(element, painter, {
    ...listeners,
    doubleclick: () => zoom(WHOLE_RUN),
    relayout: (change) => "xaxis.range[0]" in change && zoom([...element.layout.xaxis.range]),
  });
}

function reveal(anchor) {
  const target = document.getElementById(anchor);
  for (const fold of all("details")) fold.open ||= fold.contains(target);
  target.scrollIntoView({ behavior: "smooth" });
}

for (const card of all("[data-curve]")) {
  const [chart, plot, log] = [data.curves[card.dataset.curve], ...all(".plot", card), ...all("input", card)];
  log.checked = wantsLog(chart);
  log.onchange = () => refresh(plot);
  const follow = ({ points: [point] }) => point.customdata && reveal(point.customdata);
  placeByStep(plot, () => drawCurve(plot, chart, log.checked, [...stepRange]), { click: follow });
}

for (const card of all("[data-heat]")) {
  const ofLayers = card.dataset.heat === "layers";
  const grid = data[card.dataset.heat];
  const [plot, relative, note] = [".plot", "input", ".note"].map((selector) => card.querySelector(selector));
  const tabs = all("button", card);
  let map = grid.maps[0];
  const suitsRatios = () => !ofLayers || map.title === "Gradient norm";
  relative.checked = suitsRatios();
  tabs.forEach((tab, index) => {
    tab.onclick = () => {
      tabs.forEach((other) => other.setAttribute("aria-pressed", other === tab));
      map = grid.maps[index];
      relative.checked = suitsRatios();
      refresh(plot);
    };
  });
  relative.onchange = () => refresh(plot);
  // At least a pixel a row.
  plot.style.height = `${40 + Math.max(90, Math.min(rowCount(grid) * (rowCount(grid) > 8 ? 13.5 : 26), ofLayers ? 700 : 400))}px`;
  const rings = data.marks
    .map((mark) => ({ step: mark.step, index: ofLayers ? grid.labels.indexOf(mark.parameter) : (mark.rank ?? -1) }))
    .filter(({ index }) => index >= 0)
    .map(({ step, index }) => ({ step, row: Math.floor(index / grid.perRow) }));
  const painter = () => {
    note.textContent = [
      `Each cell is the ${map.summary} over its steps${grid.perRow > 1 ? ` and ${grid.perRow} neighbours` : ""}.`,
      rings.length ? "Rings mark incidents." : "",
      map.values.includes(Infinity) ? "Magenta is not finite." : "",
    ].join(" ");
    const against = relative.checked && (ofLayers ? "row" : "column");
    drawHeat(plot, grid, map, { against, reach: Math.log10(ofLayers ? 16 : 4), range: [...stepRange], rings });
  };
  placeByStep(plot, painter);
}

for (const plot of all("[data-peers]")) place(plot, () => drawPeers(plot, data.flights[plot.dataset.peers]));

for (const plot of all("[data-flight]")) {
  const grid = data.flights[plot.dataset.flight].parameters;
  place(plot, () => drawHeat(plot, grid, grid.maps[0], { against: "row", reach: 2 }));
}

for (const choice of all("#histograms select")) {
  const plots = all("[data-histogram]");
  choice.onchange = () => refresh(...plots);
  for (const plot of plots) place(plot, () => drawHistogram(plot, data.histograms[choice.selectedIndex][plot.dataset.histogram]));
}

matchMedia("(prefers-color-scheme: dark)").onchange = () => refresh(...painters.keys());
addEventListener("beforeprint", () => painters.forEach((_, element) => paint(element)));
document.body.dataset.ready = "";
